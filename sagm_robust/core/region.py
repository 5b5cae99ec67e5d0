"""A threat bound to a batch: the ball, the pixel range, the mask and the 8-bit grid together."""

import math

import torch
from torch import Tensor

from sagm_robust.core.errors import InputError
from sagm_robust.core.threat import Threat, per_image

LEVELS = 255


class Region:
    """The images that an attacker may send. Methods take the `rows` that their images belong to.

    `lower` and `upper` bound each pixel; under L∞ they are the whole constraint.
    """

    def __init__(self, threat: Threat, clean: Tensor, mask: Tensor | None = None) -> None:
        self.threat, self.clean, self.mask = threat, clean, mask
        reach = 1.0 if threat.norm == "l0" else min(threat.eps, 1.0)
        if threat.grid:
            if not torch.allclose(clean, _rounded(clean), rtol=0, atol=1e-5):
                raise InputError(
                    "grid=True needs 8-bit images: round the pixels to multiples of 1/255 first."
                )
            reach = int(reach * LEVELS + 1e-4) / LEVELS
        span = reach if mask is None else reach * mask.to(clean.dtype)
        self.lower, self.upper = (clean - span).clamp_(0, 1), (clean + span).clamp_(0, 1)

    def project(self, images: Tensor, rows: Tensor) -> Tensor:
        """A nearby image that the threat allows. Allowed images stay where they are."""
        images = self.relaxed(images, rows)
        if not self.threat.grid:
            return images
        nearest, clean = _rounded(images), self.clean[rows]
        inward = _rounded(clean + ((images - clean) * LEVELS).trunc() / LEVELS)
        fits = per_image(self.contains(nearest, rows), images)
        return self._boxed(nearest.where(fits, inward), rows)

    def relaxed(self, images: Tensor, rows: Tensor) -> Tensor:
        """Like `project`, but free of the 8-bit grid."""
        if self.threat.norm == "linf":
            return images.clamp(self.lower.index_select(0, rows), self.upper.index_select(0, rows))
        clean = self.clean.index_select(0, rows)
        return self.threat.shrink(self._boxed(images, rows).sub_(clean)).add_(clean).clamp_(0, 1)

    def valid(self, images: Tensor, rows: Tensor) -> Tensor:
        """Like `project`, but at any distance: only the pixel range, mask and grid apply."""
        return self._boxed(_rounded(images) if self.threat.grid else images, rows)

    def contains(self, images: Tensor, rows: Tensor) -> Tensor:
        """Whether each valid image lies in the ball, give or take float rounding."""
        distance = self.threat.distance(images, self.clean.index_select(0, rows))
        return distance <= self.threat.eps * (1 + 1e-6) + 1e-7

    def movable(self, gradient: Tensor, images: Tensor) -> Tensor:
        """`gradient` without the pixels that a step against it would push out of [0, 1]."""
        return gradient * ((images - gradient.sign()).clamp_(0, 1) - images).sign_().abs_()

    @property
    def planes(self) -> tuple[int, int, int]:
        """Any image shape, read as channels, height and width."""
        *channels, height, width = 1, *self.clean.shape[1:]
        return math.prod(channels), height, width

    def _boxed(self, images: Tensor, rows: Tensor) -> Tensor:
        images = images.clamp(0, 1)
        return images if self.mask is None else images.where(self.mask[rows], self.clean[rows])


def _rounded(images: Tensor) -> Tensor:
    return (images * LEVELS).round_().div_(LEVELS)
