"""The LightningModule behind `sagm-robust train`."""

from typing import Any

import lightning
import torch
from torch import Tensor

from sagm_robust.models.classifier import Classifier
from sagm_robust.training.hardener import Hardener
from sagm_robust.training.muon import Muon
from sagm_robust.training.objectives import OBJECTIVES
from sagm_robust.training.warp import Warp

_WARM_UP = 0.03
_WEIGHT_DECAY = 0.05


class Learner(lightning.LightningModule):
    """Trains a classifier on shifted and mirrored batches, perturbed if there is a `hardener`.

    A network trained from scratch uses Muon; `fine_tune` uses AdamW, which disturbs it less.
    """

    def __init__(
        self,
        model: Classifier,
        *,
        lr: float,
        hardener: Hardener | None = None,
        objective: str = "cross-entropy",
        shift: int = 0,
        flip: bool = False,
        fine_tune: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.model, self.hardener, self.objective = model.train(), hardener, OBJECTIVES[objective]
        self.lr, self.shift, self.flip, self.fine_tune, self.seed = lr, shift, flip, fine_tune, seed

    def forward(self, images: Tensor) -> Any:
        return self.model(images)

    def on_train_epoch_start(self) -> None:
        # Each epoch's draws stand alone, so a resumed run repeats an unbroken one.
        torch.manual_seed((self.seed * 100_003 + self.current_epoch) * 1009 + self.global_rank)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        warp = Warp.random(images, self.shift, self.flip) if self.shift or self.flip else None
        clean = perturbed = warp.apply(images) if warp else images
        if self.hardener:
            perturbed = self.hardener(self.trainer, self.model, images.float(), labels, warp)
        loss = self.objective(self.model, clean, perturbed.to(clean), labels)
        if self.global_step % 50 == 49:
            self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Which images are right, for the callbacks to count."""
        images, labels = batch
        return self(images).argmax(1) == labels

    def configure_optimizers(self) -> Any:
        kind: Any = torch.optim.AdamW if self.fine_tune else Muon
        optimizer = kind(self.parameters(), lr=self.lr, weight_decay=_WEIGHT_DECAY)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]
