"""Robustness on a fixed subset of whatever a validation loader yields."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor

from sagm_robust.attacks import SAGM, Audit
from sagm_robust.core.attack import Attack, default_batch_size
from sagm_robust.core.ball import Ball
from sagm_robust.core.errors import InputError
from sagm_robust.core.eval_mode import eval_mode
from sagm_robust.core.rng import fingerprints
from sagm_robust.core.scorer import Model, Scorer
from sagm_robust.core.threat import ThreatModel
from sagm_robust.evaluation.attack_stats import AttackStats
from sagm_robust.evaluation.batch import attempts_of, run_attacks
from sagm_robust.evaluation.tables import Attempts
from sagm_robust.everyday.sweep import everyday_accuracy
from sagm_robust.everyday.threat import Corruptions
from sagm_robust.proofs.certificate import certify
from sagm_robust.proofs.precision import full_precision
from sagm_robust.training.inner import inner_attack
from sagm_robust.training.targets import is_multilabel, main_classes
from sagm_robust.training.trainer import gathered, own_samples

_AUDIT, _SAGM_IMAGES = Audit(effort=0.1), 32
_MULTILABEL_STEPS = 20
HEADLINES = "certified_accuracy", "everyday_accuracy", "robust_accuracy"


class Figures(NamedTuple):
    """What the callback measures under one threat. A figure is None where there is none."""

    images: int
    clean_accuracy: float
    robust_accuracy: float | None = None
    sagm_success_rate: float | None = None
    sagm_queries: float | None = None
    sagm_ssim: float | None = None
    certified_accuracy: float | None = None
    everyday_accuracy: float | None = None

    @property
    def headline(self) -> str:
        """The name of the figure that epochs are chosen by."""
        return next(name for name in HEADLINES if getattr(self, name) is not None)

    @property
    def score(self) -> float:
        """That figure."""
        return float(getattr(self, self.headline))

    def logged(self) -> dict[str, float]:
        """The figures by name. SAGM's are NaN where it has none, and the others are left out."""
        return {
            name: math.nan if value is None else float(value)
            for name, value in self._asdict().items()
            if value is not None or (name.startswith("sagm") and self.everyday_accuracy is None)
        }


class ValidationSubset:
    """The images of one validation epoch that have the lowest checksums.

    That is the same images every epoch, and a fair draw even from a loader sorted by class.

    Args:
        trainer: The trainer that is validating or testing.
        limit: How many images to keep, over all processes.
    """

    def __init__(self, trainer: Trainer, limit: int) -> None:
        self.trainer = trainer
        self._limit, self._left = self._own_part(limit), own_samples(trainer)
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, images: Tensor, targets: Tensor, rows: Tensor) -> None:
        """Consider those `rows` of a batch of `images` in [0, 1], with their `targets`."""
        rows = rows[rows < self._left]
        self._left = max(0, self._left - len(images))
        if len(rows) and self._limit:
            self._parts.append(
                (torch.tensor(fingerprints(images[rows])), images[rows], targets[rows])
            )
        if sum(len(keys) for keys, _, _ in self._parts) > 4 * self._limit:
            self._parts = [self._lowest()]

    def measure(
        self, model: Model, threat: ThreatModel, others: Sequence[Attack], sagm: SAGM, seed: int,
        *, proofs: bool = False,
    ) -> Figures:  # fmt: skip
        """Audit the subset lightly. Every process must call this, and all get the same figures.

        Args:
            model: The classifier.
            threat: The threat model.
            others: The attacks to use if the audit does not support the threat.
            sagm: Also run on a few images, if it supports the threat, for its own statistics.
            seed: The attacks' seed.
            proofs: Whether to count the images that interval bounds prove.
        """
        correct: list[bool] = []
        robust: Sequence[float] = []
        proved: list[bool] = []
        tried = []
        _, images, targets = self._lowest() if self._parts else [torch.empty(0)] * 3
        if any(gathered([is_multilabel(targets)])) and self._parts:
            correct, robust = _all_labels_right(model, threat, images, targets, seed)
        elif self._parts and isinstance(threat, Corruptions):
            labels, size = main_classes(targets), default_batch_size(images)
            with eval_mode(model, images.device, seed):
                correct = (Scorer(model)(images, labels, size).argmax(1) == labels).tolist()
            robust = everyday_accuracy(model, images, labels, threat, quick=True).tolist()
        elif self._parts:
            labels = main_classes(targets)
            if proofs:  # what is proved needs no attack, but the attacks need an image
                with full_precision(images.device):
                    sure = certify(model, images, labels, threat, linear=False).certified
                proved, sure[0] = sure.tolist(), False
                images, labels = images[~sure], labels[~sure]
                correct = [True] * int(sure.sum())
            chosen = others if others and not _AUDIT.supports(threat) else [_AUDIT]
            attacks = {str(place): attack for place, attack in enumerate(chosen)}
            batch = run_attacks(model, images, labels, [threat], attacks, seed=seed)
            rows = batch.correct.nonzero()[: self._own_part(_SAGM_IMAGES), 0]
            if sagm.supports(threat):
                found = sagm(model, images[rows], labels[rows], threat, seed=seed)
                batch.robust[rows[found.success]] = False
                tried.append(attempts_of(found, images[rows]))
            correct, robust = correct + batch.correct.tolist(), correct + batch.robust.tolist()
        correct, robust, tried = gathered(correct), gathered(list(robust)), gathered(tried)
        if not correct:
            raise InputError("No validation image has one of the model's classes as its label.")
        figures, held = Figures(len(correct), fmean(correct)), fmean(robust)
        if isinstance(threat, Corruptions):
            return figures._replace(everyday_accuracy=held)
        floor = fmean(gathered(proved) or [0]) if proofs else None
        figures = figures._replace(robust_accuracy=held, certified_accuracy=floor)
        if not tried:
            return figures
        attempts = Attempts.concatenate(tried)
        stats = AttackStats.of(attempts, np.ones(len(attempts), bool))
        return figures._replace(
            sagm_success_rate=stats.success_rate,
            sagm_queries=stats.mean_queries,
            sagm_ssim=stats.ssim,
        )

    def _lowest(self) -> tuple[Tensor, Tensor, Tensor]:
        keys, images, labels = (torch.cat(column) for column in zip(*self._parts, strict=True))
        chosen = keys.argsort(stable=True)[: self._limit]
        return keys[chosen], images[chosen], labels[chosen]

    def _own_part(self, total: int) -> int:
        return len(range(self.trainer.global_rank, total, self.trainer.world_size))


def _all_labels_right(
    model: Model, threat: ThreatModel, images: Tensor, targets: Tensor, seed: int
) -> tuple[list[bool], list[bool]]:
    """Exact matches, clean and under PGD, for multi-label targets. The audit takes none."""
    scorer, correct, robust = Scorer(model), [], []
    size = default_batch_size(images)
    with eval_mode(model, images.device, seed):
        for clean, wanted in zip(images.clone().split(size), targets.split(size), strict=True):
            if not isinstance(region := threat.bind(clean), Ball):
                raise InputError("Multi-label targets are measured in Lp balls only.")
            scores, signs = scorer(clean), 2 * wanted.round() - 1
            threshold = 0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0  # after a sigmoid

            def margin(scores: Tensor, signs: Tensor = signs, at: float = threshold) -> Tensor:
                return (signs * (scores - at)).amin(1)

            found = inner_attack(scorer, region, clean, margin, _MULTILABEL_STEPS)
            correct += (right := margin(scores) > 0).tolist()
            robust += (right & (margin(scorer(found)) > 0)).tolist()
    return correct, robust
