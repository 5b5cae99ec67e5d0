"""Scales down a fragile network's residual branches, before a short run of hardening.

Each branch magnifies small changes, and a run of an epoch or two spends much of its time in undoing
that. New networks start with quiet branches too (Goyal et al. 2017, arXiv:1706.02677).
The factor was chosen with ResNet-20, on CIFAR-10's validation images.
"""

from collections.abc import Iterator
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from sagm_robust.attacks import PGD
from sagm_robust.core.eval_mode import eval_mode
from sagm_robust.core.scorer import Scorer
from sagm_robust.training.defaults import is_brief_tuning, threats_of
from sagm_robust.training.recipe import Recipe
from sagm_robust.training.start import Start

_FACTOR = 0.2
_PROBE_IMAGES, _FRAGILE = 32, 0.9  # the share of them that five steps break


def damp_if_fragile(start: Start, recipe: Recipe) -> None:
    """Damp the network of `start` if `recipe` tunes it briefly, and it has no robustness to lose.

    With a new head there is no telling, so it is left as it is.
    """
    if not (is_brief_tuning(recipe, start) and start.original and recipe.optimiser == "muon"):
        return
    probe, threat = start.train.sample(_PROBE_IMAGES, 0), threats_of(recipe, start.train)[0]
    attack, images = PGD(steps=5), probe.images()
    if attack(start.model, images, probe.labels, threat).success.float().mean() >= _FRAGILE:
        damp_branches(start.model, images[:2])


@torch.no_grad()
def damp_branches(model: nn.Module, images: Tensor) -> None:
    """Scale each trainable BatchNorm that ends a residual branch of `model`, run on `images`."""
    with eval_mode(model, images.device, 0), torch.enable_grad():
        output = Scorer(model)(images).grad_fn
    for weight in set(_branch_ends(output)) if output else ():
        weight.mul_(_FACTOR)


def _branch_ends(output: Any) -> Iterator[Tensor]:
    """From autograd's graph, the weights of each BatchNorm that is the deeper term of a sum."""
    inputs: dict[Any, list[Any]] = {}
    waiting = [output]
    while waiting:
        if (node := waiting.pop()) not in inputs:
            inputs[node] = [each for each, _ in node.next_functions if each]
            waiting += inputs[node]
    depths: dict[Any, int] = {}
    for node in TopologicalSorter(inputs).static_order():
        below = sorted(inputs[node], key=depths.__getitem__)
        depths[node] = (depths[below[-1]] if below else 0) + ("Convolution" in node.name())
        residual = node.name() == "AddBackward0" and len({depths[each] for each in below}) == 2
        if residual and "BatchNorm" in below[-1].name():
            yield from (each.variable for each in inputs[below[-1]] if hasattr(each, "variable"))
