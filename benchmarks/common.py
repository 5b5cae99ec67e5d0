"""What the benchmarks share: models with their images, one counter, and the result files."""

import json
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sagm_robust import Threat, load_model
from sagm_robust.data import load_data
from sagm_robust.data.imageset import ImageSet
from sagm_robust.data.named import Split
from sagm_robust.models.fast import fast

RESULTS = Path(__file__).with_name("results")
DATA = Path(os.environ.get("SAGM_ROBUST_DATA", "data"))
SOURCE_HELP = "as for `evaluate --model`; add @DATASET if the model names no data set"


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    data: ImageSet

    def threat(self, norm: str, eps: float | None = None) -> Threat:
        return Threat(norm, eps or self.data.radius(norm))


def subject(source: str, count: int, split: Split = "test") -> Subject:
    """A model on its fast path, which every contestant then gets, and a seeded sample."""
    source, _, dataset = source.partition("@")
    model = load_model(source, download=True)
    data = load_data(dataset or model.spec.dataset, split, model.spec, data_dir=DATA)
    name = Path(source).name.rpartition(":")[2].removesuffix(".safetensors")
    return Subject(name, fast(model).requires_grad_(False), data.sample(count, seed=0))


class Counter(nn.Module):
    """Counts the images that go through a model, forward and backward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.forwards, self.backwards = model, 0, 0

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        self.forwards += len(images)
        if logits.requires_grad:
            logits.register_hook(self._backward)
        return logits

    def _backward(self, gradient: Tensor) -> None:
        self.backwards += len(gradient)


def stored(name: str) -> dict[str, Any]:
    """The entries of a result file."""
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text())["entries"] if path.exists() else {}


def store(name: str, key: str, entry: Any) -> None:
    """Add or replace one entry, so that a long benchmark can be run in parts."""
    lines = [
        f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in (stored(name) | {key: entry}).items()
    ]
    setting = (
        f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} thread(s)"
    )
    RESULTS.mkdir(exist_ok=True)
    body = ",\n".join(sorted(lines))
    text = f'{{"setting": "{setting}", "entries": {{\n{body}\n}}}}\n'
    (RESULTS / f"{name}.json").write_text(text)


def listed(name: str, header: list[str]) -> str:
    """The table of a result file whose entries are rows of cells."""
    return table(header, [[key, *cells] for key, cells in stored(name).items()])


def table(header: list[str], rows: list[list[Any]]) -> str:
    """Markdown, as the docs show it."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
