"""From rows to the figures in report.json."""

import numpy as np

from sagm_robust.attacks.sagm import SAGM
from sagm_robust.evaluation.batch import DEFAULT_ATTACKS, SWEEP
from sagm_robust.evaluation.certified import CURVE_POINTS, Certified, proved_curve, smoothing
from sagm_robust.evaluation.checks import checks, spared
from sagm_robust.evaluation.chunk import SHRINK
from sagm_robust.evaluation.manifest import Manifest
from sagm_robust.evaluation.plan import Plan
from sagm_robust.evaluation.profile import everyday_report
from sagm_robust.evaluation.records import (
    AttackReport,
    Binary,
    ClassReport,
    Curve,
    Examples,
    Rates,
    Report,
    ThreatReport,
    worst,
)
from sagm_robust.evaluation.statistics import median, share
from sagm_robust.evaluation.tables import Rows
from sagm_robust.proofs.smoothing import ERROR_RATE


def summarise(manifest: Manifest, plan: Plan, rows: Rows) -> Report:
    """The report on `rows`, from the run that `manifest` records and `plan` made."""
    weights = manifest.data.weights_of(rows.images.label)
    clean, robust = share(rows.images.correct, weights), share(rows.robust(), weights)
    threats = [_threat(manifest, plan, rows, index, weights) for index in range(len(plan.threats))]
    lowest = threats[index := worst(threats)]
    saved = int((rows.outcomes.saved_as != "").sum())
    lost = int((rows.outcomes.broken_by != "").sum()) - saved
    return Report(
        **manifest.model_dump(exclude={"threats", "attacks", "everyday"}),
        **dict(Certified.among(rows.proved(), weights)),
        smoothing=smoothing(manifest, rows, weights, ERROR_RATE) if plan.smooth else None,
        threats=threats,
        attacks=lowest.attacks,
        everyday=everyday_report(manifest.everyday, rows, weights) if manifest.everyday else None,
        clean_accuracy=clean[0],
        clean_interval=clean[1],
        robust_accuracy=robust[0],
        robust_interval=robust[1],
        checks=checks(manifest, plan, rows),
        by_class=_by_class(rows, manifest.data.classes, index if lowest.curve else None),
        binary=_binary(manifest, rows) if len(manifest.data.classes) == 2 else None,
        examples=Examples(saved=saved, lost_to_rounding=lost) if plan.save_images else None,
        total_queries=manifest.probe.queries + int(rows.costs.queries.sum()),
        seconds=rows.costs.seconds.sum(),
        model_seconds=rows.costs.model_seconds.sum(),
    )


def _threat(
    manifest: Manifest, plan: Plan, rows: Rows, index: int, weights: np.ndarray
) -> ThreatReport:
    robust, threat = share(rows.robust(index), weights), manifest.threats[index]
    unspent = {DEFAULT_ATTACKS[1]: spared(plan, rows, index) * (SAGM().queries - 1)}
    attacks = {
        name: AttackReport.of(
            rows.attempts.of(index, name),
            rows.images.correct,
            unspent.get(name, 0),
            **dict(setting),
        )
        for name, setting in manifest.attacks.items()
        if (name == SWEEP) == threat.exhaustive
    }
    # Other attacks stop at the edge of the threat, so their distances would flatter the model.
    shrunk = manifest.probe.shrinks and SHRINK.supports(plan.threats[index])
    measured = shrunk or any(plan.attacks[name].minimises for name in attacks if name != SWEEP)
    return ThreatReport(
        **dict(threat),
        **dict(Certified.among(rows.proved(index), weights)),
        certified_curve=proved_curve(rows, index, threat.eps, weights),
        robust_accuracy=robust[0],
        robust_interval=robust[1],
        attacks=attacks,
        curve=_curve(rows, index, threat.eps, weights) if measured and threat.eps else None,
    )


def _curve(rows: Rows, threat: int, eps: float, weights: np.ndarray) -> Curve:
    correct, outcomes = rows.images.correct, rows.under(threat)
    distances = outcomes.distance.astype(float)
    reach = np.where(outcomes.broken, distances.clip(np.finfo(float).tiny, eps), np.inf)
    radii = np.linspace(0, eps, CURVE_POINTS).tolist()
    return Curve(
        radii=radii,
        accuracy=[np.average(correct & (reach > radius), weights=weights) for radius in radii],
        median_distance=median(distances[correct & outcomes.broken]),
    )


def _binary(manifest: Manifest, rows: Rows) -> Binary:
    def rates(own: np.ndarray) -> Rates | None:
        if not own.any():
            return None
        clean, attacked = share(rows.images.correct[own]), share(rows.robust()[own])
        return Rates(
            clean=clean[0],
            clean_interval=clean[1],
            attacked=attacked[0],
            attacked_interval=attacked[1],
        )

    settings = manifest.settings
    return Binary(
        positive=manifest.data.classes[settings.positive],
        threshold=settings.threshold or 0.5,
        sensitivity=rates(rows.images.label == settings.positive),
        specificity=rates(rows.images.label != settings.positive),
    )


def _by_class(rows: Rows, classes: list[str], measured: int | None) -> list[ClassReport]:
    """`measured` is the threat whose distances are given, if any."""
    order = rows.images.label.argsort(kind="stable")
    labels, starts = np.unique(rows.images.label[order], return_index=True)
    correct, robust, outcomes = rows.images.correct, rows.robust(), rows.under(measured or 0)
    proved = rows.proved()
    known = correct & outcomes.broken & (measured is not None)
    return [
        ClassReport(
            name=classes[label],
            images=len(own),
            clean_accuracy=correct[own].mean(),
            robust_accuracy=robust[own].mean(),
            median_distance=median(outcomes.distance[own][known[own]]),
            certified_accuracy=None if proved is None else proved[own].mean(),
        )
        for label, own in zip(labels, np.split(order, starts[1:]), strict=True)
    ]
