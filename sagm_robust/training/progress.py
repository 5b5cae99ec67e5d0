"""What `sagm-robust train` shows, and its choice of epoch when it does not harden."""

import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from rich.console import Console
from rich.progress import Progress

from sagm_robust.training.batches import own_samples
from sagm_robust.training.keeper import Keeper


class Accuracy(Callback):
    """Logs `val/accuracy` over the whole validation set; with `choose`, ends on the best epoch."""

    def __init__(self, choose: bool) -> None:
        self.choose, self.keeper = choose, Keeper()

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._right: list[bool] = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._right += outputs.tolist()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        right = self._right[: own_samples(trainer)]
        counts = next(pl_module.parameters()).float().new_tensor([sum(right), len(right)])
        correct, count = trainer.strategy.reduce(counts, reduce_op="sum").tolist()
        pl_module.log("val/accuracy", correct / count, sync_dist=True)
        if self.choose:
            self.keeper.offer(pl_module, trainer.current_epoch, correct / count, count)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.keeper.restore(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return self.keeper.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.keeper.load_state_dict(state_dict)


class EpochLines(Callback):
    """A bar while an epoch runs, and a line after each validation."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.monotonic()
        self._bar = Progress(console=Console(quiet=not trainer.is_global_zero), transient=True)
        self._task = self._bar.add_task("Training", total=trainer.estimated_stepping_batches)
        self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._bar.update(self._task, completed=trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1):
            return
        figures = trainer.callback_metrics
        self._bar.console.print(
            f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}  "
            f"validation: clean {figures['val/accuracy']:.1%}, "
            f"robust {figures['val/robust_accuracy']:.1%}  "
            f"({time.monotonic() - self._started:.0f} s)",
            highlight=False,
        )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if hasattr(self, "_bar"):
            self._bar.stop()

    on_exception = on_train_end
