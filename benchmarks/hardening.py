"""Training time against audited robust accuracy, for `train --adv` and four other inner attacks.

    python -m benchmarks.hardening mnist
    python -m benchmarks.hardening cifar10

Each peer gets the same CPU time, and all that `train` has but for its attack and loss: the network,
optimiser, rate, schedule, batch size, augmentation, radius ramp, memory layout and precision.
On CIFAR-10, only ours starts with its residual branches scaled down.
Neither side validates, and only ours is timed with the reading of its data.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torchattacks
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import outside
from benchmarks.common import DATA
from benchmarks.records import store
from benchmarks.views.hardening import table
from sagm_robust import Audit, Threat, load_model
from sagm_robust.data.imageset import ImageSet
from sagm_robust.data.named import load_named
from sagm_robust.training.arithmetic import MIXED, channels_last
from sagm_robust.training.defaults import completed
from sagm_robust.training.fit import fit
from sagm_robust.training.module import augmentation, optimiser_for
from sagm_robust.training.recipe import Recipe
from sagm_robust.training.start import starting_point
from sagm_robust.training.thresholds import fix_thresholds

RECIPES = {
    "mnist": Recipe(dataset="mnist", adv=True),
    "cifar10": Recipe(model=f"{outside.__file__}:cifar10_resnet20", dataset="cifar10", adv=True),
}
SECONDS = {"mnist": 200, "cifar10": 600}
OUR_EPOCHS = {"mnist": [2], "cifar10": [0.72]}

Peer = Callable[[nn.Module, Tensor, Tensor, float, Tensor], Tensor]
"""From a model, images, labels, radius and last epoch's perturbation, the images to train on."""


def ascent(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    images = images.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(model(images), labels), images)[0].sign()


def pgd(model: nn.Module, images: Tensor, labels: Tensor, eps: float, _: Tensor) -> Tensor:
    """Madry et al. 2018."""
    return torchattacks.PGD(model, eps, alpha=eps / 4, steps=10)(images, labels)


def fgsm_rs(model: nn.Module, images: Tensor, labels: Tensor, eps: float, _: Tensor) -> Tensor:
    """Wong et al. 2020."""
    return torchattacks.FFGSM(model, eps, alpha=1.25 * eps)(images, labels)


def n_fgsm(model: nn.Module, images: Tensor, labels: Tensor, eps: float, _: Tensor) -> Tensor:
    """De Jorge et al. 2022: noise of twice the radius, one step, and no projection."""
    noisy = (images + torch.empty_like(images).uniform_(-2 * eps, 2 * eps)).clamp(0, 1)
    return (noisy + eps * ascent(model, noisy, labels)).clamp(0, 1)


def atta(model: nn.Module, images: Tensor, labels: Tensor, eps: float, last: Tensor) -> Tensor:
    """After Zheng et al. 2020: sign steps from the image's perturbation of the epoch before."""
    found = (images + last).clamp(0, 1)
    for _ in range(2 if images.shape[1] == 1 else 1):
        found = found + eps / 2 * ascent(model, found, labels)
        found = found.clamp(images - eps, images + eps).clamp(0, 1)
    return found


PEERS: dict[str, Peer] = {"pgd-10": pgd, "fgsm-rs": fgsm_rs, "n-fgsm": n_fgsm, "atta": atta}


def train_peer(peer: Peer, recipe: Recipe, seconds: float) -> tuple[nn.Module, float]:
    """The model after so many CPU `seconds`, which the schedules follow, and its epochs."""
    torch.manual_seed(recipe.seed)
    start = starting_point(recipe, DATA, download=False)
    model, data, recipe = start.model, start.train, completed(recipe, start, torch.device("cpu"))
    fix_thresholds(start, recipe)
    if recipe.channels_last:
        model.register_forward_pre_hook(lambda _, given: channels_last(*given))
    optimizer, schedule = optimiser_for(model, recipe, 1000)
    last = torch.empty(len(data), *data.shape, dtype=torch.half).uniform_(-1, 1)
    begun, batches, seen = time.process_time(), [], 0
    while (spent := time.process_time() - begun) < seconds:
        batches = batches or list(torch.randperm(len(data)).split(recipe.batch_size)[:-1])
        rows, eps = batches.pop(), recipe.eps * min(1, 4 * spent / seconds + 1e-3)
        images, labels, stored = data.images(rows), data.labels[rows], last[rows].float()
        warp = augmentation(images, data.natural, attacked=True)
        images, moved = (warp.apply(each) if warp else each for each in (images, stored))
        with torch.autocast("cpu", enabled=recipe.precision == MIXED):
            found = peer(model.eval(), images, labels, eps, eps * moved)
            loss = F.cross_entropy(model.train()(found).float(), labels)
        if peer is atta:
            delta = (found - images) / eps
            last[rows] = (warp.undo(delta, stored) if warp else delta).half()
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = recipe.lr * schedule.lr_lambdas[0](1000 * spent / seconds)
        optimizer.step()
        seen += len(rows)
    return model.eval(), seen / len(data)


def train_ours(recipe: Recipe, epochs: float) -> tuple[nn.Module, float]:
    limits = {"limit_train_batches": float(min(1, epochs)), "limit_val_batches": 0}
    with tempfile.TemporaryDirectory() as folder:
        recipe = replace(recipe, epochs=max(1, round(epochs)))
        path = fit(recipe, data_dir=DATA, out=Path(folder), accelerator="cpu", **limits)
        model = load_model(recipe.model, weights=path) if recipe.model else load_model(path)
    return model, epochs


def audited(model: nn.Module, data: ImageSet) -> tuple[float, float]:
    """Clean and robust accuracy."""
    threat = Threat("linf", data.radius("linf"))
    model = model.to(memory_format=torch.channels_last).requires_grad_(False)
    result = Audit()(model, data.images(), data.labels, threat)
    flags = result.clean_predictions == data.labels, ~result.success
    return tuple(round(float(flag.float().mean()), 4) for flag in flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=RECIPES)
    parser.add_argument("--recipe", action="append", choices=["ours", *PEERS])
    parser.add_argument("--epochs", action="append", type=float, help="the lengths of our runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--images", type=int, default=1000, help="how many are audited")
    options = parser.parse_args()
    dataset, recipe = options.dataset, replace(RECIPES[options.dataset], seed=options.seed)
    test = load_named(dataset, "test", DATA).sample(options.images, seed=0)
    for name in options.recipe or ["ours", *PEERS]:
        for length in (
            [SECONDS[dataset]] if name in PEERS else options.epochs or OUR_EPOCHS[dataset]
        ):
            begun = time.process_time()
            if name in PEERS:
                (model, epochs), seconds = train_peer(PEERS[name], recipe, length), length
            else:
                (model, epochs), seconds = train_ours(recipe, length), time.process_time() - begun
            clean, robust = audited(model, test)
            store(
                "hardening", f"{dataset}, {name}, {length:g}, seed {options.seed}", dataset=dataset,
                recipe=name, length=length, epochs=epochs, seconds=seconds, images=len(test),
                clean=clean, robust=robust,
            )  # fmt: skip
    print(table())


if __name__ == "__main__":
    main()
