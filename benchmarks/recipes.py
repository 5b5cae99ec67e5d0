"""What `train` reaches with its defaults, and how long it takes.

    python -m benchmarks.recipes lenet5-adv --out FOLDER
    python -m benchmarks.recipes faces --photos PEOPLE --out FOLDER

The stages are `train`, `judge` and `confirm`, which sets AutoAttack beside the audit. `--stage`
picks some, so that the slow attacks can run on a GPU.
"""

import argparse
import json
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import outside
from benchmarks.audit import audit, autoattack, measure
from benchmarks.commands import command
from benchmarks.common import DATA, DEVICE, Subject
from benchmarks.records import store, stored
from sagm_robust import Audit, Corruptions, Threat, certify, everyday_accuracy, load_model
from sagm_robust.core.shortcut import shortcuts
from sagm_robust.data import load_data
from sagm_robust.data.imageset import ImageSet
from sagm_robust.evaluation.threats import parse_threat
from sagm_robust.models.fast import fast

SETTINGS = "epochs", "batch_size", "lr", "optimiser", "precision", "steps", "objective"


@dataclass(frozen=True)
class Case:
    flags: str
    dataset: str | None
    threat: str
    factory: str | None = None
    """The outside model that is fine-tuned."""
    baseline: str | None = None
    """The shipped model that the gain is measured from."""


CASES = {
    "lenet5-adv": Case("--adv", "mnist", "linf:0.3"),
    "alexnet-adv": Case("--adv --model alexnet --half", "cifar10", "linf:8/255"),
    "cifar10_resnet20": Case("--adv", "cifar10", "linf:8/255", factory="cifar10_resnet20"),
    "faces": Case(
        "--adv --model timm/resnet18.a1_in1k --download --faces --eps 4/255", None, "linf:4/255"
    ),
    "everyday": Case(
        "--adv --init alexnet --threat everyday", "cifar10", "everyday", baseline="alexnet"
    ),
    "spatial-anew": Case("--adv --threat spatial:30,3", "mnist", "spatial:30,3"),
    "spatial": Case(
        "--adv --init lenet5 --threat spatial:30,3", "mnist", "spatial:30,3", baseline="lenet5"
    ),
    "mnist-certified": Case("--certify --half", "mnist", "linf:0.3"),
}


def train(name: str, data: str, out: Path) -> None:
    case, before = CASES[name], resource.getrusage(resource.RUSAGE_CHILDREN)
    model = ["--model", f"{outside.__file__}:{case.factory}"] if case.factory else []
    where = "--dataset", data, "--data-dir", DATA, "--out", out, "--accelerator", DEVICE
    usage = command("train", *case.flags.split(), *model, *where, quiet=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    settings = json.loads((out / "training.json").read_text())
    minutes = (seconds if DEVICE == "cpu" else usage.seconds) / 60
    chosen = {key: settings[key] for key in SETTINGS}
    store("recipes", name, flags=case.flags, minutes=minutes, device=DEVICE, **chosen)


def loaded(name: str, data: str, source: Path | str, count: int) -> tuple[nn.Module, ImageSet]:
    """The model in `source`, and up to `count` test images."""
    if factory := CASES[name].factory:
        model = load_model(
            f"{outside.__file__}:{factory}", weights=Path(source, "model.safetensors")
        )
    else:
        model = load_model(source)
    test = load_data(data, "test", model.spec, data_dir=DATA).sample(count, 0)
    return model.requires_grad_(False).to(DEVICE), test


def judge(name: str, data: str, source: Path | str, key: str) -> None:
    """Clean and proved accuracy on all test images, and robust accuracy on 1,000."""
    threat, (model, test) = parse_threat(CASES[name].threat), loaded(name, data, source, 10**9)
    images, labels = test.images().to(DEVICE), test.labels.to(DEVICE)
    right = torch.cat([model(part).argmax(1) for part in images.split(100)]) == labels
    found = {"all_images": len(images), "clean": float(right.double().mean())}
    if "--certify" in CASES[name].flags:
        found["proved"] = certify(model, images, labels, threat).accuracy
    model, test = fast(model), loaded(name, data, source, 1000)[1]
    images, labels = test.images().to(DEVICE), test.labels.to(DEVICE)
    if isinstance(threat, Corruptions):
        held = everyday_accuracy(model, images, labels)
    else:
        held = ~Audit()(model, images, labels, threat).success
    found |= {"images": len(images), "robust": float(held.double().mean())}
    store("recipes-judged", key, **found)
    print(key, found)


def hastened(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    """AutoAttack on the audit's shortcut, where one gives the model's answers."""
    plain = model(probe := images[:2])
    quick = (found.applied_to(model) for found in shortcuts(model, lambda: model(probe)))
    same = (each for each in quick if torch.allclose(each(probe), plain, atol=1e-4))
    return autoattack(next(same, model), images, labels, threat)


def robust_in_part(name: str, data: str, out: Path, count: int, part: slice) -> list[list[int]]:
    """Which of these test images the audit leaves robust, and which AutoAttack does."""
    model, test = loaded(name, data, out, count)
    case, threat = Subject(name, fast(model), test.subset(part)), parse_threat(CASES[name].threat)
    return [measure(side, case, threat)["robust"] for side in (audit, hastened)]


def confirm(name: str, data: str, out: Path, count: int, jobs: int) -> None:
    """AutoAttack beside the audit, with the images dealt out to `jobs` processes."""
    if not isinstance(parse_threat(CASES[name].threat), Threat):
        return
    hands = [slice(first, None, jobs) for first in range(jobs)]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        parts = list(pool.map(partial(robust_in_part, name, data, out, count), hands))
    pairs = [pair for part in parts for pair in zip(*part, strict=True)]
    ours, peers = map(sum, zip(*pairs, strict=True))
    found = {"images": len(pairs), "audit": ours, "autoattack": peers}
    store("recipes-confirmed", name, **found, missed=pairs.count((1, 0)))
    print(name, stored("recipes-confirmed")[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--out", type=Path, required=True, help="the run's folder")
    parser.add_argument("--photos", help="for faces: photos in train/ and test/ class folders")
    parser.add_argument("--images", type=int, default=200, help="how many AutoAttack gets")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share them")
    parser.add_argument("--stage", action="append", choices=["train", "judge", "confirm"])
    options = parser.parse_args()
    name, out, stages = options.case, options.out, options.stage or ["train", "judge", "confirm"]
    if not (data := CASES[name].dataset or options.photos):
        parser.error(f"{name} needs --photos")
    if "train" in stages:
        if out.exists():  # a resumed run would be timed in part
            parser.error(f"{out} exists")
        train(name, data, out)
    if "judge" in stages:
        judge(name, data, out, name)
        if baseline := CASES[name].baseline:
            judge(name, data, baseline, f"{name}, before")
    if "confirm" in stages:
        confirm(name, data, out, options.images, options.jobs)


if __name__ == "__main__":
    main()
