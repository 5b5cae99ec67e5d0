"""Turns clean training batches into adversarial ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from sagm_robust.attacks import PGD
from sagm_robust.core.attack import Attack
from sagm_robust.core.ball import Threat
from sagm_robust.core.errors import InputError, require_choice, require_positive
from sagm_robust.core.eval_mode import eval_mode
from sagm_robust.core.norms import per_image, unit
from sagm_robust.core.rng import SampleRNG, fingerprints
from sagm_robust.core.scorer import Scorer
from sagm_robust.core.threat import ThreatModel
from sagm_robust.everyday.threat import Corruptions
from sagm_robust.proofs.intervals import require_ball
from sagm_robust.training.cache import PerturbationCache
from sagm_robust.training.inner import inner_attack
from sagm_robust.training.mixture import mixture
from sagm_robust.training.sampling import worst_sample
from sagm_robust.training.targets import Loss, attack_loss, is_multilabel, main_classes, soft_loss
from sagm_robust.training.trainer import ramp_length
from sagm_robust.training.warp import Warp

_FIRST_STEPS, _COLD_STEPS = 3, 5  # with nothing cached: in the first epoch, and in later ones
_WIDE = 0.1


@dataclass(eq=False)
class Hardener:
    """Hardens against one threat, whose radius grows from zero at the start of the run.

    In an Lp ball, each image resumes `inner_attack` from its perturbation of the epoch before, so
    that a few steps suffice. Images without one take more. Everyday changes get the `mixture`, and
    any other threat its `worst_sample`.

    Args:
        threat: The threat model.
        attacks: A mixture of ordinary attacks, in place of the default.
        share: The part of each batch that is perturbed.
        steps: The default attack's gradient steps for each image and epoch.
        seed: The seed of the attacks.
        loss: What the default attack raises: "labels" is the loss against the labels, and "kl"
            the KL divergence from the answer to the clean image, as in TRADES.
        overshoot: The radius to train at, over the threat's.
        restart_noise: The random noise on a resumed perturbation, as a share of the radius.
        grey_starts: The share of attacks that start nearest to mid-grey, in a wide L∞ ball.
        certify: Leave the images as they are, for `bound_loss`.
    """

    threat: ThreatModel
    attacks: Sequence[Attack] = ()
    share: float = 1.0
    steps: int = 2
    seed: int = 0
    loss: str = "labels"
    overshoot: float = 1.0
    restart_noise: float = 0.0
    grey_starts: float = 0.0
    certify: bool = False
    batches: int = field(default=0, init=False)
    reach: float = field(default=1.0, init=False)
    """The share of the radius that the latest batch got."""
    multilabel: bool = field(default=False, init=False)
    cache: PerturbationCache = field(default_factory=PerturbationCache, init=False, repr=False)

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, overshoot=self.overshoot)
        require_choice("attack_loss", self.loss, ("labels", "kl"))
        if not 0 < self.share <= 1:
            raise InputError(f"share must be above 0 and at most 1, not {self.share}.")
        if not 0 <= self.grey_starts <= 1:
            raise InputError(f"grey_starts must lie between 0 and 1, not {self.grey_starts}.")

    def check(self) -> None:
        """Refuse a threat that the attacks, or the bounds, cannot work in."""
        if self.certify:
            require_ball(self.threat)
            if self.attacks:
                raise InputError("Training for proofs uses bounds, not attacks: give only one.")
        elif self.attacks and isinstance(self.threat, Corruptions):
            raise InputError("Attacks would train on the tested everyday changes: leave them out.")
        for attack in self.attacks or [PGD()] * isinstance(self.threat, Threat):
            attack.check(self.threat)

    @property
    def current(self) -> ThreatModel:
        """The threat that the latest batch was trained against."""
        overshoot = self.overshoot
        if isinstance(self.threat, Threat) and self.threat.norm == "linf" and self.threat.eps:
            overshoot = min(overshoot, 1 / self.threat.eps)  # the pixel range is the limit
        return self.threat.scaled(self.reach * overshoot)

    def advance(self, trainer: Trainer, rows: Tensor) -> Tensor:
        """Begin a batch of `trainer`, and choose this hardener's share of those `rows`."""
        self.batches += 1
        self.reach = min(1.0, self.batches / ramp_length(trainer))
        count = math.ceil(self.share * len(rows))
        # The chosen images rotate, so that an unshuffled loader still has them all perturbed.
        return rows.roll(-trainer.current_epoch * count)[:count]

    def perturb(
        self, scorer: Scorer, images: Tensor, targets: Tensor, rows: Tensor, warp: Warp | None,
        epoch: int,
    ) -> Tensor:  # fmt: skip
        """The batch to train on.

        Args:
            scorer: The classifier.
            images: The batch, in [0, 1].
            targets: Its labels, as `checked_targets` gives them.
            rows: The images to perturb, as `advance` chose them.
            warp: The augmentation that made `images`, if the cache is to follow it.
            epoch: The epoch, from 0.
        """
        self.multilabel = self.multilabel or is_multilabel(targets)  # some batches look one-hot
        threat, batch, seed = self.current, images.clone(), self.seed * 2**32 + self.batches
        if not self.attacks:
            with eval_mode(scorer, images.device, seed):
                clean, wanted = images[rows], targets[rows]
                if isinstance(threat, Threat):
                    found = self._resume(
                        scorer, threat, clean, wanted, warp and warp[rows], epoch, seed
                    )
                elif not len(rows):
                    found = clean
                elif isinstance(threat, Corruptions):
                    threat.bind(clean)  # refuses what are not pictures
                    with torch.autocast(images.device.type, enabled=False):
                        found = mixture(clean, self.reach)
                else:
                    loss = self._loss(scorer, clean, wanted)
                    found = worst_sample(scorer, threat.bind(clean), loss, self.steps)
                batch[rows] = found.to(batch)
        elif self.multilabel:
            raise InputError(
                "attacks= need one class for each image: drop it for multi-label data."
            )
        for turn, attack in enumerate(self.attacks, self.batches):
            own = rows[turn % len(self.attacks) :: len(self.attacks)]
            labels = main_classes(targets[own])
            batch[own] = attack(scorer, batch[own], labels, threat, seed=seed).images
        return batch

    def _loss(self, scorer: Scorer, clean: Tensor, targets: Tensor) -> Loss:
        if self.loss == "kl":
            return soft_loss(scorer(clean).softmax(1))
        return attack_loss(targets, self.multilabel)

    def _resume(
        self, scorer: Scorer, threat: Threat, clean: Tensor, targets: Tensor,
        warp: Warp | None, epoch: int, seed: int,
    ) -> Tensor:  # fmt: skip
        """Run the default attack from the cached perturbations, and cache the new ones."""
        if epoch >= 2 and self.cache.hits < len(self.cache) / 10:
            self.cache.close()
        if not len(clean):
            self.cache.remember([], clean)  # the other processes wait for this
            return clean
        keys, steps = fingerprints(warp.originals.float() if warp else clean), self.steps
        stored, known = self.cache.recall(keys, clean)
        delta = threat.eps * unit(warp.apply(stored) if warp else stored, threat.norm)
        wide = threat.norm == "linf" and self.threat.radius >= _WIDE
        if self.restart_noise or (self.grey_starts and wide) or not known.all():
            rows = torch.arange(len(clean), device=clean.device)
            noise = SampleRNG(rows.new_tensor(keys), seed).uniform(rows, *clean.shape[1:])
            start = threat.random_start(noise)
            delta = delta.add_(start, alpha=self.restart_noise) if known.any() else start
            if known.any() and not known.all():
                delta = delta.where(per_image(known.to(clean.device), delta), start)
            if self.grey_starts and wide:
                grey = per_image(noise.flatten(1)[:, 0] < self.grey_starts, delta)
                delta = (0.5 - clean).where(grey, delta)
        if known.sum() < len(clean) / 2:
            cold = _COLD_STEPS if epoch else min(_FIRST_STEPS, 2 * steps - 1)
            steps = max(steps, round(cold * self.reach))
        loss = self._loss(scorer, clean, targets)
        found = inner_attack(scorer, threat.bind(clean), clean + delta, loss, steps)
        delta = unit(found - clean, "linf")
        self.cache.remember(keys, warp.undo(delta, stored) if warp else delta)
        return found

    def state_dict(self) -> dict[str, Any]:
        """The progress of the ramp, the steps and the cache, for a checkpoint."""
        return {"batches": self.batches, "steps": self.steps, "carry": self.cache.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the `state` that `state_dict` gave."""
        self.batches, self.steps = state["batches"], state["steps"]
        self.cache.load_state_dict(state["carry"])
