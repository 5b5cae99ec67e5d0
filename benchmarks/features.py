"""Every threat, access level, format and command, timed through the CLI, the API and the callback.

    python -m benchmarks.features
    python -m benchmarks.features --route api --only patch

The network is untrained, so that nothing was tuned to it, and is loaded as a user's. Each attack
has a small, fixed budget. Times are by the clock: run it on a quiet machine.
"""

import argparse
import contextlib
import io
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import lightning
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.resnet import BasicBlock

from benchmarks.commands import command, evaluated
from benchmarks.records import store
from benchmarks.views.features import SIZES, table
from sagm_robust import AdversarialCallback, evaluate
from sagm_robust.attacks import make_attack
from sagm_robust.evaluation.batch import DEFAULT_ATTACKS
from sagm_robust.evaluation.threats import parse_threat

LINF = "linf:0.0002"
OWN = "--model", f"{__file__}:network", "--weights", "weights.safetensors"
DATA = "--dataset", "data.npz"
Cell = tuple[str, str, float, float | None]
"""A feature, its route, the seconds, and their share in the model."""


@dataclass(frozen=True)
class Evaluation:
    threat: str = LINF
    file: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    images: int | None = None
    queries: int = 20


THREATS = LINF, "l2:0.01", "spatial:2,1", "patch:2", "everyday"
EVALUATIONS = {
    **{threat.partition(":")[0]: Evaluation(threat) for threat in THREATS},
    "everyday": Evaluation("everyday", queries=80),
    **{name: Evaluation(settings={"access": name}) for name in ("scores", "top-scores", "labels")},
    **{kind: Evaluation(file=f"model.{kind}") for kind in ("onnx", "pt2", "pt")},
    "certify": Evaluation(settings={"certify": True}, images=2),
    "smooth": Evaluation("l2:0.01", settings={"smooth": 0.02}, images=1, queries=100),
}


def network() -> nn.Module:
    stem = nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 3)
    return nn.Sequential(*stem, BasicBlock(16, 16), BasicBlock(16, 16), *head)


class Learner(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self(batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


@torch.no_grad()
def prepare(side: int, count: int) -> tuple[nn.Module, Tensor, Tensor]:
    """Smooth random pictures, labelled by a network with their statistics, and both as files."""
    torch.manual_seed(0)
    images = nn.functional.interpolate(torch.rand(count, 3, 4, 4), side, mode="bilinear")
    images, model = (images * 255).round() / 255, network()
    torch.optim.swa_utils.update_bn([images], model)
    labels = model.eval()(images).argmax(1)
    np.savez("data.npz", images=images.numpy(), labels=labels.numpy())
    save_file(model.state_dict(), "weights.safetensors")
    torch.jit.save(torch.jit.trace(model, images[:2]), "model.pt")
    return model, images, labels


def cells(side: int, count: int, routes: list[str], only: str) -> Iterator[Cell]:
    model, images, labels = prepare(side, count)
    wanted = re.compile(only).search
    for kind in "onnx", "pt2":
        if wanted(f"export {kind}") or wanted(f"evaluate {kind}"):
            usage = command("export", *OWN, "--size", side, "--out", f"model.{kind}")
            yield f"export {kind}", "cli", usage.seconds, None
    for name, case in EVALUATIONS.items():
        if not wanted(feature := f"evaluate {name}"):
            continue
        settings = {"limit": case.images or count, "allow_chance": True, **case.settings}
        if "api" in routes:
            attacks = {name: make_attack(name, queries=case.queries) for name in DEFAULT_ATTACKS}
            start, task = time.perf_counter(), ((images, labels), parse_threat(case.threat))
            report = evaluate(
                case.file or model, *task, attacks=attacks, quiet=True, **settings
            ).report
            seconds = time.perf_counter() - start
            yield feature, "api", seconds, report.model_seconds / seconds
        if "cli" in routes:
            flags = [
                f"--{k.replace('_', '-')}{'' if v is True else f'={v}'}"
                for k, v in settings.items()
            ]
            source = ("--model", case.file) if case.file else OWN
            found, usage = evaluated(
                *source, *DATA, "--threat", case.threat, "--queries", case.queries, *flags
            )
            yield feature, "cli", usage.seconds, found["model_seconds"] / usage.seconds
    for threat in THREATS:
        if not wanted(feature := f"harden {threat.partition(':')[0]}"):
            continue
        if "callback" in routes:
            yield feature, "callback", hardened(threat, images, labels), None
        if "cli" in routes:
            flags = "--adv", "--threat", threat, "--epochs", 2, "--batch-size", 8
            yield feature, "cli", command("train", *OWN, *DATA, *flags).seconds, None


def hardened(threat: str, images: Tensor, labels: Tensor) -> float:
    """The seconds of two epochs, and of one validation on a fifth of the images."""
    callback = AdversarialCallback(parse_threat(threat), harden=True, limit=len(images) // 5)
    loader, start = DataLoader(TensorDataset(images, labels), 8), time.perf_counter()
    trainer = lightning.Trainer(
        max_epochs=2, check_val_every_n_epoch=2, callbacks=[callback], accelerator="cpu",
        logger=False, enable_checkpointing=False, num_sanity_val_steps=0,
    )  # fmt: skip
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(Learner(), loader, loader)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", action="append", choices=["cli", "api", "callback"])
    parser.add_argument("--only", default="", help="time just the features that match this pattern")
    parser.add_argument("--side", type=int, choices=dict(SIZES), help="by default both sizes")
    options = parser.parse_args()
    routes = options.route or ["cli", "api", "callback"]
    for side, count in (size for size in SIZES if options.side in (None, size[0])):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for feature, route, seconds, share in cells(side, count, routes, options.only):
                store("features", f"{feature}, {route}, {side}", seconds=seconds, share=share)
    print(table())


if __name__ == "__main__":
    main()
