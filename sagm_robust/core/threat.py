"""How far an attacker may move an image, and the geometry of that norm."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from sagm_robust.core.errors import InputError, require_choice

ORDERS = {"linf": math.inf, "l2": 2.0, "l1": 1.0, "l0": 0.0}
DUALS = {"linf": "l1", "l2": "l2", "l1": "linf"}
TINY = 1e-30


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per image so that it broadcasts over `like`."""
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def norm_of(delta: Tensor, norm: str) -> Tensor:
    """The size of each row of `delta`."""
    flat = delta.flatten(1)
    if norm == "linf":  # many times faster than vector_norm on CPUs
        return flat.abs().amax(1)
    return torch.linalg.vector_norm(flat, ORDERS[norm], dim=1)


def unit(delta: Tensor, norm: str) -> Tensor:
    """Each row scaled to size one, however small it was. Zero rows stay zero."""
    delta = delta / per_image(norm_of(delta, "linf").clamp_min(1e-38), delta)
    if norm == "linf":
        return delta
    return delta / per_image(norm_of(delta, norm).clamp_min(TINY), delta)


@dataclass(frozen=True)
class Threat:
    """A ball of radius `eps` round each image, in [0, 1] pixels.

    `grid=True` also keeps every pixel on a multiple of 1/255, so examples survive an 8-bit file.

    >>> Threat("linf", 8 / 255)
    Threat(norm='linf', eps=0.03137254901960784, grid=False)
    """

    norm: str
    eps: float
    _: KW_ONLY
    grid: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", float(self.eps))
        require_choice("norm", self.norm, ORDERS)
        if not self.eps >= 0:
            raise InputError(f"The radius must be 0 or more, not {self.eps}.")
        if self.norm == "linf" and 1 < self.eps < math.inf:
            raise InputError(
                f"An L∞ radius of {self.eps:g} is more than the whole pixel range [0, 1]: "
                f"did you mean {self.eps:g}/255?"
            )

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """The distance between matching images, in this norm."""
        return norm_of(first - second, self.norm)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of size one that gains most along `gradient` (L∞ and L2)."""
        return gradient.sign() if self.norm == "linf" else unit(gradient, "l2")

    def shrink(self, delta: Tensor, radius: Tensor | None = None) -> Tensor:
        """The nearest perturbation inside the ball; `radius` overrides `eps` per image."""
        if radius is None:
            radius = delta.new_full((len(delta),), self.eps)
        flat, radius = delta.flatten(1), radius[:, None]
        if self.norm == "linf":
            return flat.clamp(-radius, radius).view(delta.shape)
        if self.norm == "l2":
            scale = radius / norm_of(flat, "l2").clamp_min(TINY)[:, None]
            return (flat * scale.clamp_max(1)).view(delta.shape)
        sizes, order = flat.abs().sort(dim=1, descending=True)
        ranks = torch.arange(1, flat.shape[1] + 1, device=flat.device)
        if self.norm == "l0":
            kept = torch.zeros_like(flat, dtype=torch.bool).scatter(1, order, ranks <= radius)
            return (flat * kept).view(delta.shape)
        level = ((sizes.cumsum(1) - radius) / ranks).amax(1, keepdim=True).clamp_min(0)
        return (flat.sign() * (flat.abs() - level).clamp_min(0)).view(delta.shape)

    def random_start(self, uniform: Tensor) -> Tensor:
        """Turn draws from [0, 1) into a random perturbation inside the ball."""
        noise = 2 * uniform - 1
        return self.eps * (noise if self.norm == "linf" else unit(noise, self.norm))
