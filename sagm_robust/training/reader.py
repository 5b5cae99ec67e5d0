"""Reads a user's batches for the attacks, and writes perturbed images back."""

from collections.abc import Sequence
from typing import Any

from lightning import Trainer
from torch import Tensor

from sagm_robust.core.eval_mode import eval_mode
from sagm_robust.core.scorer import Scorer
from sagm_robust.training.batches import Keys, find_keys, with_entry
from sagm_robust.training.normalised import Normalised
from sagm_robust.training.targets import checked_targets, labelled, main_classes
from sagm_robust.training.trainer import find_network, tell

_IGNORE_INDEX = -100


class BatchReader:
    """Meets the network with the first batch, by when `configure_model` has built it.

    Args:
        mean: What the loader subtracts from [0, 1] pixels.
        std: What it then divides them by.
        keys: Where a batch keeps its images and labels, if that cannot be told.
    """

    scorer: Scorer
    """`model`, for the training attacks."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], keys: Keys | None) -> None:
        self.mean, self.std, self.keys = mean, std, keys
        self.model: Normalised | None = None
        self._classes, self._augmented, self._told_of_labels = 0, False, False

    def read(self, trainer: Trainer, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The images of `trainer`'s `batch` in [0, 1], its targets, and the rows not ignored."""
        given, labels = (batch[key] for key in self.keys or find_keys(batch))
        if not self.model:
            network = find_network(trainer.lightning_module)
            self.model = Normalised(network, self.mean, self.std, given)
            self.scorer = Scorer(self.model)
        # Random augmentation may stray far in some batch, so training is checked on its first.
        if not (trainer.training and self._augmented):
            self._augmented |= trainer.training
            if self.model.leaves_range(given, augmented=trainer.training) and self.model.plain:
                tell(
                    trainer,
                    "Some training pixels lie outside [0, 1], which is taken for augmentation. If "
                    "the loader normalises, give AdversarialCallback the same mean= and std=.",
                )
        images, targets = self.model.pixels(given)[0], checked_targets(labels, given)
        if not self._classes:
            with eval_mode(self.model, images.device, 0):
                # Labels tell the scores from any other outputs.
                known = main_classes(targets).clamp_min(0)
                self._classes = self.scorer(images, known).shape[1]
        wanted = labelled(targets, self._classes)
        rows = wanted.nonzero()[:, 0]
        unnamed = len(rows) < len(wanted) and not self._told_of_labels
        if unnamed and (odd := [x for x in targets[~wanted].tolist() if x != _IGNORE_INDEX]):
            self._told_of_labels = True
            tell(trainer, f"The label {odd[0]:g} is no class, so its images are not attacked.")
        return images, targets, rows

    def with_images(self, batch: Any, images: Tensor) -> Any:
        """A copy of `batch` with `images`, normalised. Pixels outside [0, 1] stay as far out."""
        assert self.model
        key = (self.keys or find_keys(batch))[0]
        excess = self.model.pixels(batch[key])[1]
        return with_entry(batch, key, self.model.normalise(images + excess).to(batch[key]))
