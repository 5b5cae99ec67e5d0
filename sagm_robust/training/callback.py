"""One line in a Lightning Trainer: measure robustness, and optionally train for it."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from sagm_robust.attacks import SAGM
from sagm_robust.core.attack import Attack
from sagm_robust.core.ball import Threat
from sagm_robust.core.errors import InputError, require_positive
from sagm_robust.core.threat import ThreatModel
from sagm_robust.training.batches import Keys
from sagm_robust.training.best import BestWeights
from sagm_robust.training.hardener import Hardener
from sagm_robust.training.reader import BatchReader
from sagm_robust.training.selection import end_on, go_back, validated_weights
from sagm_robust.training.step import HardenedStep
from sagm_robust.training.trainer import refuse_sharding, tell
from sagm_robust.training.validation import ValidationSubset

STATE_VERSION = 3
_MAX_STEPS = 10


class AdversarialCallback(Callback):
    """Attacks validation and test images, and logs figures such as `val/robust_accuracy`.

    Args:
        threat: The threat model, in [0, 1] pixels whatever `mean` and `std` are. With a list of
            them, each gets its own figures, and its share of each training batch.
        harden: Also perturb the training batches, go back to the most robust epoch if robust
            accuracy collapses, and end on that epoch.
        certify: Train for proofs: add a loss on interval bounds to the module's own, log
            `certified_accuracy`, and choose the epoch by it.
        mean: The mean that the loader subtracts, if it normalises its images.
        std: The standard deviation that it divides them by.
        attacks: Train on these attacks, in place of the default momentum PGD.
        share: The part of each training batch that is perturbed.
        steps: The default attack's gradient steps for each image and epoch.
        attack_loss: What it raises: "labels" is the loss against the labels, and "kl" the KL
            divergence from the answer to the clean image, for a TRADES loss.
        overshoot: The radius to train at, over the one that is measured.
        restart_noise: The random noise on each perturbation that the default attack resumes, as a
            share of the radius.
        grey_starts: The share of its runs that start from the point nearest to mid-grey instead,
            under an L∞ radius of 0.1 or more. A network that ignores nearly black or white pixels
            has gradients for them there.
        limit: How many validation or test images are attacked.
        queries: SAGM's budget for each of those that it attacks.
        keys: Where a batch keeps its images and labels, if that cannot be told.
        seed: The seed of all attacks.
    """

    def __init__(
        self,
        # Naming `Threat` lets LightningCLI take its bare fields.
        threat: Threat | ThreatModel | Sequence[Threat | ThreatModel],
        *,
        harden: bool = False,
        certify: bool = False,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        attacks: Sequence[Attack] = (),
        share: float = 1.0,
        steps: int = 2,
        attack_loss: str = "labels",
        overshoot: float = 1.0,
        restart_noise: float = 0.0,
        grey_starts: float = 0.0,
        limit: int = 256,
        queries: int = 50,
        keys: Keys | None = None,
        seed: int = 0,
    ) -> None:
        self.mean, self.std = (torch.as_tensor(x).flatten().tolist() for x in (mean, std))
        require_positive(limit=limit, queries=queries, std=min(self.std))
        threats: list[Any] = list(threat) if isinstance(threat, list | tuple) else [threat]
        if not threats or not all(isinstance(each, ThreatModel) for each in threats):
            raise InputError(f'{threat!r} is not a threat: give one such as Threat("linf", 0.1).')
        self.limit, self.sagm, self.keys, self.seed = limit, SAGM(queries=queries), keys, seed
        self.harden, self.certify = harden or certify, certify
        self.hardeners = [
            Hardener(
                each, attacks, share, steps, seed + place, attack_loss, overshoot, restart_noise,
                grey_starts, certify,
            )
            for place, each in enumerate(threats)
        ]  # fmt: skip
        for hardener in self.hardeners * self.harden:
            hardener.check()
        self.best, self._scores = BestWeights(), list[float]()
        self._declined = False  # whether the latest validation fell short of `best`
        self._step: HardenedStep | None = None

    @property
    def state_key(self) -> str:
        """Tells several of these callbacks apart in a checkpoint."""
        threat = " and ".join(each.threat.describe((3, 224, 224)).name for each in self.hardeners)
        return self._generate_state_key(threat=threat, harden=self.harden)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_sharding(trainer)
        if self.certify and stage == "fit" and not pl_module.automatic_optimization:
            raise InputError("certify=True adds to your loss, so it needs automatic optimisation.")
        self._reader = BatchReader(self.mean, self.std, self.keys)
        if stage == "fit" and not trainer.ckpt_path:
            self.best, self._declined = BestWeights(), False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.harden:
            everyone = _hardeners(trainer, harden=True)
            self._step = HardenedStep(trainer, self._reader, self.hardeners, everyone)
            vars(trainer.strategy)["training_step"] = self._step

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._step:
            self._step.end_batch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_exception(trainer)
        if (reach := self.hardeners[0].reach) < 1:
            tell(
                trainer,
                f"Training ended while the radius was still growing, at {reach:.0%} "
                "of the one asked for: train for longer, or give the Trainer the true max_steps.",
            )
        elif self.harden and self._scores and not any(self._scores) and not self.best.best:
            tell(
                trainer, "No validation image was robust: train for longer, or at a smaller radius."
            )
        if self._declined:
            end_on(trainer, pl_module, self.best)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Again, for a later callback that changed the weights, or a resumed run with no epoch left.
        if self._declined:
            self.best.restore(pl_module)

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        vars(trainer.strategy).pop("training_step", None)
        self._step = None

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._subset = ValidationSubset(trainer, self.limit)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:  # fmt: skip
        if dataloader_idx == 0:
            self._subset.add(*self._reader.read(trainer, batch))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not (model := self._reader.model):
            return
        with validated_weights(trainer, pl_module, self):
            measured = [
                self._subset.measure(
                    model, each.threat, each.attacks, self.sagm, self.seed, proofs=self.certify
                )
                for each in self.hardeners
            ]
            self._scores = [figures.score for figures in measured]
            if trainer.state.fn == "fit" and _peers(trainer, harden=True)[-1:] == [self]:
                self._choose(trainer, pl_module, measured[0].images)
        stage = "test" if trainer.testing else "val"
        for place, figures in enumerate(measured, _hardeners(trainer).index(self.hardeners[0])):
            for name, value in figures.logged().items():
                key = f"{stage}/{name}_{place + 1}" if place else f"{stage}/{name}"
                # Every process holds the same figures, so syncing changes nothing but a warning.
                pl_module.log(key, value, sync_dist=True, prog_bar=name == figures.headline)

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def state_dict(self) -> dict[str, Any]:
        if not self.harden:
            return {}
        return {
            "format_version": STATE_VERSION,
            "hardeners": [hardener.state_dict() for hardener in self.hardeners],
            "best": dict(vars(self.best)),
            "declined": self._declined,
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states, first_key = checkpoint["callbacks"], type(self).__qualname__
        if self.harden and first_key in states:  # version 1 had no threat in its key
            states[self.state_key] = states.pop(first_key)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict["format_version"]) > STATE_VERSION:
            raise InputError(f"The callback's state has version {version}: upgrade sagm-robust.")
        if version == 1:
            best = state_dict["keeper"]
            state_dict = state_dict | {
                "best": best,
                "declined": best["epoch"] < state_dict["latest"],
            }
        states = state_dict["hardeners"] if version >= 3 else [state_dict["hardener"]]
        for hardener, state in zip(self.hardeners, states, strict=True):
            hardener.load_state_dict(state)
        self.best, self._declined = BestWeights(**state_dict["best"]), state_dict["declined"]

    def _choose(self, trainer: Trainer, module: LightningModule, count: int) -> None:
        """Keep these weights or go back, by the mean score under all threats in training."""
        robust = fmean(score for peer in _peers(trainer, harden=True) for score in peer._scores)
        collapsed = self.best.collapsed(robust)
        self._declined = collapsed or not self.best.offer(
            module, trainer.current_epoch, robust, count
        )
        if collapsed:
            go_back(trainer, module, self.best)
            for hardener in _hardeners(trainer, harden=True):
                hardener.steps = max(hardener.steps, min(_MAX_STEPS, 2 * hardener.steps))
            tell(
                trainer,
                f"Robust accuracy collapsed from {self.best.best:.0%} to {robust:.0%}: going back "
                f"to epoch {self.best.epoch + 1}, with {self.hardeners[0].steps} attack steps.",
            )


def _peers(trainer: Trainer, harden: bool = False) -> list[AdversarialCallback]:
    """The trainer's callbacks of this kind; with `harden`, only those that harden."""
    found = [each for each in trainer.callbacks if isinstance(each, AdversarialCallback)]  # type: ignore[attr-defined]
    return [each for each in found if each.harden or not harden]


def _hardeners(trainer: Trainer, harden: bool = False) -> list[Hardener]:
    """One for each threat of `_peers`."""
    return [hardener for peer in _peers(trainer, harden) for hardener in peer.hardeners]
