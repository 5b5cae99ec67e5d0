"""Someone else's Lightning project, which knows nothing of this package."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sagm_robust.data.named import load_sample

MEAN, STD = 0.1307, 0.3081


class Digits(lightning.LightningModule):
    def __init__(self, keys=(0, 1)):
        super().__init__()
        torch.manual_seed(0)
        self.keys, self.seen = keys, []
        self.net = nn.Sequential(
            nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 10)
        )

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, _):
        self.seen.append(batch)
        return F.cross_entropy(self(batch[self.keys[0]]), batch[self.keys[1]])

    def validation_step(self, batch, _):
        pass

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def loader(split="train", count=64, normalise=False, **options):
    data = load_sample("mnist", split).sample(count, seed=0)
    images = (data.images() - MEAN) / STD if normalise else data.images()
    return DataLoader(TensorDataset(images, data.labels), 32, **options)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 1, "accelerator": "cpu", "enable_checkpointing": False}
    return lightning.Trainer(callbacks=list(callbacks), **quiet | defaults | options)
