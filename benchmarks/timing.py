"""Where the time goes: each command by the clock, and each attack through the Python API.

    python -m benchmarks.timing startup commands earlier attacks compile

Run it on a quiet machine. `startup` takes seconds, and the others minutes. `attacks` uses networks
that nothing was tuned to, with a budget of 41.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.commands import command, evaluated
from benchmarks.common import DATA, subject
from benchmarks.records import ROOT, store
from benchmarks.views.timing import table
from sagm_robust import Audit, Threat
from sagm_robust.attacks import ATTACKS, make_attack
from sagm_robust.core.shipped import shipped
from sagm_robust.core.spec import Spec
from sagm_robust.evaluation.meter import Meter
from sagm_robust.models.classifier import build
from sagm_robust.models.fast import fast

Rows = Iterator[tuple[str, dict[str, Any]]]
FIRST_RELEASE = "aa3f750"
SIZES = (
    ("lenet5", (1, 28, 28), (1, 100, 5000)),
    ("five-stage", (3, 32, 32), (1, 100)),
    ("five-stage", (3, 224, 224), (1, 8)),
)


def startup() -> Rows:
    """The commands that need no model: the least of three runs."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = [Path(scratch, name) for name in ("lenet5", "lenet5-adv")]
        for run in runs:
            evaluated("--model", run.name, "--attack", "pgd", out=run)
        for name in "--help", "models":
            yield name, {"seconds": min(command(name).seconds for _ in range(3))}
        times = [command("compare", *runs, "--out", Path(scratch, n)).seconds for n in "abc"]
        yield "compare", {"seconds": min(times)}


def commands() -> Rows:
    """The whole command, start-up included, and the share of the attacking spent in the model."""
    runs = [(name, ()) for name in shipped()] + [("lenet5", ("--limit", n)) for n in (1, 5000)]
    for name, flags in runs:
        summary, usage = evaluated("--model", name, *flags)
        label = " ".join(map(str, ["evaluate --model", name, *flags]))
        share = summary["model_seconds"] / summary["seconds"]
        yield label, {"seconds": usage.seconds, "share": share}


def earlier(names: tuple[str, ...] = ("lenet5-adv", "alexnet-adv")) -> Rows:
    """Default `evaluate` of the hardened models, beside release 0.1.0 on the same weights."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", FIRST_RELEASE, "sagm_robust"], cwd=ROOT
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for name in names:
            flags = (
                "--model",
                ROOT / f"checkpoints/{name}.safetensors",
                "--data-dir",
                DATA.resolve(),
            )
            (old, before), (new, now) = (
                evaluated(*flags, source=at) for at in (Path(folder), ROOT)
            )
            yield name, {
                "before": before.seconds, "seconds": now.seconds,
                "ratio": now.seconds / before.seconds,
                "share": new["model_seconds"] / new["seconds"],
                "robust_before": old["robust_accuracy"], "robust": new["robust_accuracy"],
            }  # fmt: skip


def attacks() -> Rows:
    """Microseconds a query, and their share in the model, at a radius too small to succeed."""
    torch.manual_seed(0)
    cases = []
    for architecture, shape, counts in SIZES:
        spec = Spec(shape=shape, classes=tuple("0123456789"))
        model = fast(build(architecture, spec, [0.5], [0.25]))
        for images in (torch.rand(count, *shape) for count in counts):
            cases.append((model, images, model(images).argmax(1)))
    for name, kind in ATTACKS.items():
        cells, attack = [], make_attack(name, queries=41)
        for model, images, labels in cases:
            meter, start = Meter(model), time.perf_counter()
            budget = make_attack(name, queries=21) if len(images) > 100 else attack
            budget(meter, images, labels, Threat(kind.norms[0], 1e-5))
            seconds = time.perf_counter() - start
            cost = {"microseconds": 1e6 * seconds / meter.queries, "share": meter.seconds / seconds}
            cells.append({"pixels": images.shape[-1], "images": len(images)} | cost)
        yield name, {"cases": cells}


def compiled() -> Rows:
    """An audit with and without `torch.compile`, compile time included."""
    case = subject("alexnet-adv", 100)
    task = case.data.images(), case.data.labels, case.threat("linf")
    models: dict[str, nn.Module] = {"eager": case.model, "compiled": torch.compile(case.model)}
    for name, model in models.items():
        start = time.perf_counter()
        Audit()(model, *task)
        yield name, {"seconds": time.perf_counter() - start}


PARTS = {
    "startup": startup,
    "commands": commands,
    "earlier": earlier,
    "attacks": attacks,
    "compile": compiled,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--model", action="append", help="for earlier; by default both")
    options = parser.parse_args()
    for part in options.parts:
        rows = earlier(options.model) if part == "earlier" and options.model else PARTS[part]()
        for key, values in rows:
            store(f"timing-{part}", key, **values)
        print(table(part))


if __name__ == "__main__":
    main()
