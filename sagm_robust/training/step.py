"""A Trainer's training step, on perturbed images or with a loss on their bounds."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning import Trainer
from torch import Tensor

from sagm_robust.training.certified import bound_loss, with_loss
from sagm_robust.training.hardener import Hardener
from sagm_robust.training.reader import BatchReader
from sagm_robust.training.warp import WarpedBatch


class HardenedStep:
    """Stands in for the strategy's `training_step`, since no hook can replace a batch.

    Args:
        trainer: The trainer that is fitting.
        reader: Reads its batches.
        own: The hardeners that this step applies.
        everyone: Those of all callbacks. They share out each batch, so no image gets two changes.
    """

    def __init__(
        self, trainer: Trainer, reader: BatchReader, own: Sequence[Hardener],
        everyone: Sequence[Hardener],
    ) -> None:  # fmt: skip
        self._trainer, self._reader, self._step = trainer, reader, trainer.strategy.training_step
        self._own, self._everyone = own, everyone
        self._batch: Any = None
        self._bounds: list[Callable[[], Tensor]] = []

    def __call__(self, batch: Any, *rest: Any) -> Any:
        if self._batch is None:  # an optimiser such as LBFGS steps on one batch again
            with self._trainer.precision_plugin.forward_context():
                self._batch = self._prepared(batch)
        output = self._step(self._batch, *rest)
        for loss in self._bounds:
            output = with_loss(output, loss())
        return output

    def end_batch(self) -> None:
        """Forget the current batch."""
        self._batch, self._bounds = None, []

    def _prepared(self, batch: Any) -> Any:
        trainer, count = self._trainer, len(self._everyone)
        warp = batch.warp if isinstance(batch, WarpedBatch) else None
        images, targets, labelled = self._reader.read(trainer, batch)
        scorer, epoch = self._reader.scorer, trainer.current_epoch
        for hardener in self._own:
            turn = self._everyone.index(hardener) + trainer.fit_loop.total_batch_idx
            rows = hardener.advance(trainer, labelled[turn % count :: count])
            if not hardener.certify:
                images = hardener.perturb(scorer, images, targets, rows, warp, epoch)
                batch = self._reader.with_images(batch, images)
            elif len(rows) > 1:  # BatchNorm needs two
                chosen = images[rows], targets[rows]
                self._bounds.append(partial(bound_loss, scorer.model, hardener.current, *chosen))
        return batch
