"""The whole of `compare`, for Python. It needs no torch."""

from pathlib import Path

from sagm_robust.core.files import numbered
from sagm_robust.evaluation.comparison import Comparison
from sagm_robust.evaluation.store import Record, Run, write_record
from sagm_robust.evaluation.workspace import RUNS, claim
from sagm_robust.report.pages import write_comparison
from sagm_robust.report.terminal import show_comparison


def compare(
    before: Run | str | Path,
    after: Run | str | Path,
    *,
    out: str | Path | None = None,
    quiet: bool = False,
) -> Record:
    """Write compare.html and compare.json for two runs, and return what the JSON holds."""
    comparison = Comparison(*(r if isinstance(r, Run) else Run.load(r) for r in (before, after)))
    summary = comparison.summary()
    folder = Path(out) if out else next(filter(claim, numbered(RUNS / "compare")))
    folder.mkdir(parents=True, exist_ok=True)
    write_comparison(comparison, summary, page := folder / "compare.html")
    write_record(folder / "compare.json", summary)
    if not quiet:
        show_comparison(summary, comparison.before.summary["data"]["notice"], page)
    return summary
