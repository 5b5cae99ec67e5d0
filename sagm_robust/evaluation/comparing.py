"""Sets runs on the same images against the first of them. It needs no torch."""

from collections.abc import Iterator, Sequence

import numpy as np

from sagm_robust.core.errors import InputError
from sagm_robust.evaluation.change import (
    SIGNIFICANT,
    Change,
    change_between,
    profile_changes,
    same_everyday,
)
from sagm_robust.evaluation.comparison import ClassChange, Comparison, Entry
from sagm_robust.evaluation.differences import incomparable
from sagm_robust.evaluation.manifest import Check, Provenance
from sagm_robust.evaluation.profile import scores
from sagm_robust.evaluation.records import Report
from sagm_robust.evaluation.statistics import mcnemar
from sagm_robust.evaluation.store import Run
from sagm_robust.evaluation.verdict import Verdict

MOST_RUNS = 20


def compare_runs(runs: Sequence[Run], provenance: Provenance) -> Comparison:
    """Compare `runs` with the first, and record that `provenance`. Unlike runs are refused."""
    if not 2 <= len(runs) <= MOST_RUNS:
        raise InputError(f"Give 2 to {MOST_RUNS} runs to compare, not {len(runs)}.")
    before, names = runs[0], [run.report.model.name for run in runs]
    for run in runs[1:]:
        if found := incomparable(before.report, run.report):
            raise InputError(
                f"{before.folder} and {run.folder} differ in {', '.join(found)}: "
                "evaluate both with the same options."
            )
    names = [
        f"{n} ({r.folder})" if names.count(n) > 1 else n for n, r in zip(names, runs, strict=True)
    ]
    ranking = sorted(
        (_entry(names[position], position, before, run) for position, run in enumerate(runs)),
        key=lambda entry: (bool(entry.verdict.doubts), -entry.robust.after, -entry.clean.after),
    )
    best = next(entry for entry in ranking if entry.position)
    old, new = before.report, (after := runs[best.position]).report
    was, now, images = before.rows.robust(), after.rows.robust(), before.rows.images.name
    checks = [
        check.model_copy(update={"title": f"{side}: {check.title}"})
        for side, report in (("Before", old), ("After", new))
        for check in report.checks
    ]
    checks += _own_checks(old, new, best)
    doubts = [check.title for check in checks if check.weakens]
    idle = new.verdict.key == "not_attacked"
    return Comparison(
        provenance=provenance,
        verdict=new.verdict
        if idle
        else _proved(before, after, best) or _verdict(best.robust, doubts),
        images=old.images,
        before=names[0],
        after=best.name,
        threat=new.threat,
        threats=list(new.threats),
        clean=best.clean,
        robust=best.robust,
        certified=best.certified,
        smoothed=best.smoothed,
        by_threat=best.by_threat,
        everyday=best.everyday,
        profile=sorted(best.profile, key=lambda line: line.after),
        by_class=[
            ClassChange(
                name=first.name,
                images=first.images,
                clean_before=first.clean_accuracy,
                clean_after=second.clean_accuracy,
                robust_before=first.robust_accuracy,
                robust_after=second.robust_accuracy,
                robust_interval=second.robust_interval,
            )
            for first, second in zip(old.by_class, new.by_class, strict=True)
        ],
        ranking=ranking,
        checks=checks,
        fixed=images[now & ~was].tolist(),
        broken=images[was & ~now].tolist(),
    )


def _own_checks(old: Report, new: Report, entry: Entry) -> Iterator[Check]:
    if entry.fallen:
        text = f"{', '.join(entry.fallen[:10])} lost more than half, which hardly moves the totals."
        yield Check(key="rare_class", title="A rare class got worse", text=text, weakens=True)
    if (old.everyday or new.everyday) and not entry.everyday:
        text = "The runs did not both show them. Evaluate both again, without --skip-everyday."
        yield Check(key="everyday", title="Everyday changes are left out", text=text, weakens=False)
    for flag, first, second in (
        ("--certify", old.settings.certify, new.settings.certify),
        ("--smooth", old.smoothing, new.smoothing),
    ):
        if bool(first) != bool(second):
            text = f"Only one of the runs tried them. Evaluate both with {flag}."
            yield Check(key="proofs", title="Proofs are left out", text=text, weakens=False)
    rules = [f"{r.binary.positive} at {r.binary.threshold:g}" for r in (old, new) if r.binary]
    if len(set(rules)) > 1:
        text = f"Each model is judged at its own: {' before, and '.join(rules)} after."
        yield Check(key="thresholds", title="The thresholds differ", text=text, weakens=False)


def _fallen(baseline: Run, run: Run, weights: np.ndarray) -> list[str]:
    """A class is rare below half of an equal share. The tests have Bonferroni's correction."""
    old, new, labels = baseline.rows, run.rows, baseline.rows.images.label
    shares, fallen = np.bincount(labels, weights) / weights.sum(), set()
    rare = np.flatnonzero((shares > 0) & (2 * np.count_nonzero(shares) * shares < 1))
    for was, now in (old.images.correct, new.images.correct), (old.robust(), new.robust()):
        had, has, gained, lost = (
            np.bincount(labels, hits).astype(int) for hits in (was, now, now & ~was, was & ~now)
        )
        halved = rare[2 * has[rare] < had[rare]]
        fallen |= {c for c in halved if mcnemar(gained[c], lost[c]) < SIGNIFICANT / len(rare)}
    return [baseline.class_name(label) for label in sorted(fallen)]


def _entry(name: str, position: int, baseline: Run, run: Run) -> Entry:
    old, new = baseline.rows, run.rows
    weights = baseline.report.data.weights_of(old.images.label)

    def if_both(was: np.ndarray | None, now: np.ndarray | None) -> Change | None:
        return None if was is None or now is None else change_between(was, now, weights)

    return Entry(
        name=name,
        position=position,
        weights=run.report.model.weights,
        verdict=run.verdict,
        clean=change_between(old.images.correct, new.images.correct, weights),
        robust=change_between(old.robust(), new.robust(), weights),
        certified=if_both(_floor(baseline, run), _floor(run, baseline)),
        smoothed=if_both(old.smoothed(), new.smoothed()),
        by_threat=[
            change_between(old.robust(index), new.robust(index), weights)
            for index in range(len(run.report.threats))
        ],
        everyday=change_between(scores(old), scores(new), weights)
        if same_everyday(baseline, run)
        else None,
        profile=profile_changes(baseline, run, weights),
        fallen=_fallen(baseline, run, weights),
    )


def _floor(run: Run, other: Run) -> np.ndarray | None:
    """What `run` proved. A model that cannot be bounded has none, beside an `other` that can."""
    proved, rival = run.rows.proved(), other.rows.proved()
    if proved is None and rival is not None and run.report.settings.certify:
        return np.zeros_like(rival)
    return proved


def _proved(before: Run, after: Run, entry: Entry) -> Verdict | None:
    """The gain is certain if clearly more is proved of `after` than attacks left of `before`."""
    proved, weights = after.rows.proved(), before.report.data.weights_of(before.rows.images.label)
    if proved is None or entry.fallen or not (before.report.provable and after.report.provable):
        return None
    if change_between(before.rows.robust(), proved, weights).direction <= 0:
        return None
    return Verdict(key="more_robust", title="Provably more robust", tone="good")


def _verdict(robust: Change, doubts: list[str]) -> Verdict:
    more = "more" if robust.direction > 0 else "less"
    if not robust.direction:
        key, title = "no_clear_change", "No clear change in robustness"
    elif doubts:
        key, title = f"seems_{more}_robust", f"Seems {more} robust"
    else:
        title, good = f"{more.title()} robust", robust.direction > 0
        return Verdict(key=f"{more}_robust", title=title, tone="good" if good else "bad")
    return Verdict(key=key, title=title, tone="mixed", doubts=doubts)
