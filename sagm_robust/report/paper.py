"""The whole of `reproduce`, for Python."""

from collections.abc import Mapping
from pathlib import Path

from sagm_robust.core.errors import InputError
from sagm_robust.core.files import atomic, numbered
from sagm_robust.core.scorer import Model
from sagm_robust.data.imageset import ImageSet
from sagm_robust.evaluation.paper.study import study
from sagm_robust.evaluation.store import Record, write_record
from sagm_robust.evaluation.workspace import RUNS, claim
from sagm_robust.report import terminal
from sagm_robust.report.pages import render
from sagm_robust.report.paper_tables import markdown, paper_tables

PAGE, TABLES, SUMMARY = "paper.html", "tables.md", "paper.json"


def reproduce(
    models: Mapping[str, tuple[Model, ImageSet]],
    *,
    queries: int,
    seed: int = 0,
    out: Path | None = None,
) -> Record:
    """Run the paper's experiments, show and store them, and return what the JSON holds."""
    if out:
        _refuse_taken(out)
    notices = list(dict.fromkeys(data.notice for _, data in models.values() if data.notice))
    for notice in notices:
        terminal.say(notice, "yellow")
    found = study(
        models, queries=queries, seed=seed, announce=lambda text: terminal.say(text, stderr=True)
    )
    tables = paper_tables(found.summary)
    for table in tables:
        terminal.say(table.title, "bold")
        terminal._table(table.grid)
        terminal.say(table.note)

    folder = out or next(filter(claim, numbered(RUNS / "reproduce")))
    folder.mkdir(parents=True, exist_ok=True)
    render("paper.html", folder / PAGE, sections=tables, galleries=found.galleries, notices=notices)
    with atomic(folder / TABLES) as scratch:
        scratch.write_text(markdown(tables), "utf-8")
    write_record(folder / SUMMARY, found.summary)
    terminal.say(f"Report: {folder / PAGE}")
    return found.summary


def _refuse_taken(folder: Path) -> None:
    """Fail before the long run, not after it."""
    if not next(path for path in (folder, *folder.parents) if path.exists()).is_dir():
        raise InputError(f"{folder} cannot be a folder, as a file is in the way: change --out.")
    for name in PAGE, TABLES, SUMMARY:
        if (folder / name).exists():
            raise InputError(f"{folder / name} would be overwritten: choose another --out.")
