"""Gradients through soft ReLUs, for plateaus where the true gradient misses the inactive units.

Only the backward pass is changed: the answers stay the model's own.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sagm_robust.attacks.audit.tracing import has_gradient, operator_name, watching
from sagm_robust.attacks.momentum import MomentumPGD
from sagm_robust.attacks.state import Iterate
from sagm_robust.core.access import Access
from sagm_robust.core.norms import TINY
from sagm_robust.core.oracle import LpOracle, Oracle

SOFTNESS = 0.2
"""As a share of a layer's RMS input. Tuned on MNIST networks fitted by least squares."""


class SoftReLU(TorchFunctionMode):
    """A context in which ReLU has the slope of softplus, so that gradients reach inactive units.

    Args:
        softness: The width of the bend, as a share of the layer's RMS input.
    """

    def __init__(self, softness: float) -> None:
        super().__init__()
        self.softness = softness

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator_name(function) != "relu" or not args or not has_gradient(args[0]):
            return function(*args, **(kwargs or {}))
        given, values = args[0], args[0].detach()
        axes = tuple(range(1, values.ndim)) or (0,)
        width = values.square().mean(axes, keepdim=True).sqrt() * self.softness + TINY
        output = values.relu().addcmul(given - values, (values / width).sigmoid_())
        in_place = "relu_" in function.__name__ or any(args[1:]) or (kwargs or {}).get("inplace")
        return given.copy_(output) if in_place else output


def softly(oracle: Oracle, softness: float = SOFTNESS) -> AbstractContextManager[None]:
    """A block under a `SoftReLU` of that `softness`, if `oracle` may look inside its model."""
    allowed = softness > 0 and oracle.limit == Access.GRADIENTS
    return watching(SoftReLU(softness)) if allowed else nullcontext()


def descend_softly(oracle: LpOracle, pgd: MomentumPGD, start: Iterate, rivals: Tensor) -> None:
    """Run `pgd` through `oracle` toward several classes. ReLUs harden over two thirds of it.

    `rivals` has the classes of each image of the batch, and `start` repeats its rows as often.
    Under a budget, give one class at a time.
    """
    steps, width = count(), rivals.shape[1]

    def loss(logits: Tensor, keys: Tensor) -> Tensor:
        return oracle.goal[keys // width].margin_to(logits, rivals.flatten()[keys])

    def gradient_at(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        keys = rows * width + torch.arange(len(rows), device=rows.device) % width
        with softly(oracle, 1.5 * SOFTNESS * (1 - 1.5 * next(steps) / pgd.steps)):
            gradient = oracle.ask_gradient(points, rows, loss, keys=keys)[1]
        return oracle.region.relaxed(points, rows), gradient

    last = pgd.descend(oracle.threat, start, gradient_at, oracle)
    if last.drop_finished(oracle):
        oracle.ask(last.images, last.rows)
