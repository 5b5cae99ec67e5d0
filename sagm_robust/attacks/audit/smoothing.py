"""Gradients through soft ReLUs, for plateaus where the true gradient misses the inactive units.

Only the backward pass is changed: the answers stay the model's own.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.overrides import TorchFunctionMode

from sagm_robust.attacks.audit.tracing import has_gradient, operator_name, watching
from sagm_robust.core.access import Access
from sagm_robust.core.norms import TINY
from sagm_robust.core.oracle import Oracle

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
