"""The Lp ball: the usual threat model, whose parameters are the images themselves."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sagm_robust.core.description import ThreatInfo, describe_ball
from sagm_robust.core.errors import InputError, require_choice
from sagm_robust.core.norms import ORDERS, TINY, norm_of, per_image, unit
from sagm_robust.core.text import parse_radius
from sagm_robust.core.threat import LEVELS, Region, ThreatModel, rounded, within

_COARSE = 2 / 255  # rounding a pixel to bfloat16 changes it by up to a quarter of this


@dataclass(frozen=True, init=False)
class Threat(ThreatModel):
    """An Lp ball round each image.

    Args:
        norm: "linf", "l2", "l1" or "l0".
        eps: The radius, in [0, 1] pixels before any normalisation. It may be text, as "8/255".
        grid: Also keep every pixel on a multiple of 1/255, so examples survive an 8-bit file.

    >>> Threat("linf", 8 / 255)
    Threat(norm='linf', eps=0.03137254901960784, grid=False)
    """

    norm: str
    eps: float
    _: KW_ONLY
    grid: bool = False

    def __init__(self, norm: str, eps: float | str, *, grid: bool = False) -> None:
        radius = parse_radius(eps) if isinstance(eps, str) else float(eps)
        vars(self).update(norm=norm, eps=radius, grid=grid)
        require_choice("norm", self.norm, ORDERS)
        if not self.eps >= 0:
            raise InputError(f"The radius must be 0 or more, not {self.eps}.")
        if self.norm == "linf" and 1 < self.eps < math.inf:
            raise InputError(
                f"An L∞ radius of {self.eps:g} is more than the whole pixel range [0, 1]: "
                f"did you mean {self.eps:g}/255?"
            )

    @property
    def radius(self) -> float:
        return self.eps

    def bind(self, clean: Tensor, mask: Tensor | None = None) -> "Ball":
        return Ball(self, clean, mask)

    def scaled(self, share: float) -> Self:
        return replace(self, eps=self.eps * share)

    def describe(self, shape: Sequence[int]) -> ThreatInfo:
        return describe_ball(self.norm, self.eps, self.grid, shape)

    def outlasts_bfloat16(self, shape: Sequence[int]) -> bool:
        """Whether its changes to images of that `shape` are well above bfloat16's rounding."""
        return self.eps >= _COARSE * (math.prod(shape) ** 0.5 if self.norm == "l2" else 1)

    def distance(self, first: Tensor, second: Tensor) -> Tensor:
        """The distance, in this norm, from each image of `first` to its match in `second`."""
        return norm_of(first - second, self.norm)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of size one that gains most along `gradient` (L∞ and L2)."""
        return gradient.sign() if self.norm == "linf" else unit(gradient, "l2")

    def shrink(self, delta: Tensor, radius: Tensor | None = None) -> Tensor:
        """The perturbations `delta`, projected onto the ball. `radius` overrides `eps` by image."""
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
        """A random perturbation inside the ball, made from `uniform` draws in [0, 1)."""
        noise = 2 * uniform - 1
        return self.eps * (noise if self.norm == "linf" else unit(noise, self.norm))


class Ball(Region):
    """The ball, the pixel range, the mask and the 8-bit grid together.

    `lower` and `upper` bound each pixel; under L∞ they are the whole constraint.

    Args:
        threat: The norm and radius.
        clean: The batch at the centre.
        mask: True where pixels may change, in the shape of `clean`.
    """

    def __init__(self, threat: Threat, clean: Tensor, mask: Tensor | None = None) -> None:
        super().__init__(clean, mask, origin=clean)
        self.threat = threat
        reach = 1.0 if threat.norm == "l0" else min(threat.eps, 1.0)
        if threat.grid:
            if not _on_grid(clean).all():
                raise InputError(
                    "grid=True needs 8-bit images: round the pixels to multiples of 1/255 first."
                )
            reach = int(reach * LEVELS + 1e-4) / LEVELS
        span = reach if mask is None else reach * mask.to(clean.dtype)
        self.lower, self.upper = (clean - span).clamp_(0, 1), (clean + span).clamp_(0, 1)

    def sample(self, uniform: Tensor, rows: Tensor) -> Tensor:
        return self.clean[rows] + self.threat.random_start(uniform)

    def project(self, parameters: Tensor, rows: Tensor) -> Tensor:
        images = self.relaxed(parameters, rows)
        if not self.threat.grid:
            return images
        nearest, clean = rounded(images), self.clean[rows]
        inward = rounded(clean + ((images - clean) * LEVELS).trunc() / LEVELS)
        fits = per_image(self.contains(nearest, rows), images)
        return self._boxed(nearest.where(fits, inward), rows)

    def render(self, parameters: Tensor, rows: Tensor) -> Tensor:
        return parameters

    def distance(self, parameters: Tensor, rows: Tensor) -> Tensor:
        return self.threat.distance(parameters, self.clean.index_select(0, rows))

    def contains(self, parameters: Tensor, rows: Tensor) -> Tensor:
        return within(self.distance(parameters, rows), self.threat.eps)

    def valid(self, parameters: Tensor, rows: Tensor) -> Tensor:
        return self._boxed(rounded(parameters) if self.threat.grid else parameters, rows)

    def masked(self, gradient: Tensor, rows: Tensor) -> Tensor:
        if self.mask is None:
            return gradient
        mask = self.mask[rows]
        return gradient * (mask if gradient.ndim == mask.ndim else mask[:, None])

    def locate(self, images: Tensor, parameters: Tensor, rows: Tensor) -> Tensor:
        distances = self.distance(images, rows)
        inside = within(distances, self.threat.eps)
        return distances.where(inside & _on_grid(images) if self.threat.grid else inside, torch.inf)

    def quantise(self, images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        centre = rounded(self.clean)
        # A source that is finer than 8 bits spends part of the radius on its own rounding.
        radius = max(0.0, self.threat.eps - float(self.threat.distance(centre, self.clean).max()))
        coarse = Ball(replace(self.threat, eps=radius, grid=True), centre, self.mask)
        images = coarse.project(images, rows)
        return images, self.contains(images, rows)

    def relaxed(self, images: Tensor, rows: Tensor) -> Tensor:
        """Like `project` for the `images` of those `rows`, but free of the 8-bit grid."""
        if self.threat.norm == "linf":
            return images.clamp(self.lower.index_select(0, rows), self.upper.index_select(0, rows))
        clean = self.clean.index_select(0, rows)
        return self.threat.shrink(self._boxed(images, rows).sub_(clean)).add_(clean).clamp_(0, 1)

    def movable(self, gradient: Tensor, images: Tensor) -> Tensor:
        """`gradient` without the pixels of `images` that a step against it pushes out of [0, 1]."""
        return gradient * ((images - gradient.sign()).clamp_(0, 1) - images).sign_().abs_()

    def _boxed(self, images: Tensor, rows: Tensor) -> Tensor:
        images = images.clamp(0, 1)
        return images if self.mask is None else images.where(self.mask[rows], self.clean[rows])


def _on_grid(images: Tensor) -> Tensor:
    return norm_of(images - rounded(images), "linf") <= 1e-5
