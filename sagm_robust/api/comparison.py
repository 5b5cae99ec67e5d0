"""The whole of `compare`, for Python. It needs no torch."""

from collections.abc import Sequence
from pathlib import Path

from sagm_robust.core.folder import RunFolder
from sagm_robust.evaluation.comparing import compare_runs
from sagm_robust.evaluation.comparison import Comparison
from sagm_robust.evaluation.manifest import Provenance
from sagm_robust.evaluation.store import Run, write_record
from sagm_robust.report.markdown import write_comparison_summary
from sagm_robust.report.pages import write_comparison
from sagm_robust.report.terminal import show_comparison

_PAGE, _SUMMARY, _RECORD = "compare.html", "compare.md", "compare.json"
_FOLDER = RunFolder(name="compare", finished=_RECORD, outputs=[_PAGE, _SUMMARY])


def compare(
    before: Run | str | Path,
    after: Run | str | Path,
    *more: Run | str | Path,
    out: str | Path | None = None,
    quiet: bool = False,
) -> Comparison:
    """Write compare.html, compare.md and compare.json, and return what the JSON holds.

    Args:
        before: The baseline: a run, or the folder that `evaluate` wrote.
        after: Another, with the same images, threats, attacks and access.
        more: Any further runs to rank with them.
        out: The folder to write to; by default a new one under runs/.
        quiet: Print nothing.
    """
    return compare_and_write([before, after, *more], out, quiet=quiet, command=None)


def compare_and_write(
    given: Sequence[Run | str | Path], out: str | Path | None, *, quiet: bool, command: str | None
) -> Comparison:
    """`compare` for the `given` runs, with its `out` and `quiet`. `command` is recorded."""
    runs = [run if isinstance(run, Run) else Run.load(run) for run in given]
    comparison = compare_runs(runs, Provenance.now(command))
    with _FOLDER.claim(Path(out) if out else None) as folder:
        write_comparison(comparison, runs, folder / _PAGE)
        write_comparison_summary(comparison, folder / _SUMMARY)
        write_record(folder / _RECORD, comparison)
    if not quiet:
        show_comparison(comparison, runs[0].report.data.notice, folder / _PAGE)
    return comparison
