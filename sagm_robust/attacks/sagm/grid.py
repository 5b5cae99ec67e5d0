"""The search grid: the cells that SAGM breeds on. Large images get cells of several pixels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from sagm_robust.attacks.state import BatchState
from sagm_robust.core.ball import Ball
from sagm_robust.core.norms import per_image

_MOST_CELLS = 256  # along a side


@dataclass
class Bounds(BatchState):
    """What each image's radius, the pixel range and the mask allow on the grid.

    Args:
        radii: (images,) The radius, in the threat's norm.
        middle: (images, cells) The middle of each cell's range of perturbations.
        reach: (images, cells) Half the width of that range.
        length: (images,) The L2 length, on the grid, of a perturbation that fills the radius.
    """

    radii: Tensor
    middle: Tensor
    reach: Tensor
    length: Tensor


class SearchGrid:
    """Converts between the images of `region` and flat rows of cell values."""

    def __init__(self, region: Ball) -> None:
        self.region, self.norm = region, region.threat.norm
        channels, height, width = self._planes = region.planes
        self._cell = down, across = tuple(math.ceil(side / _MOST_CELLS) for side in (height, width))
        self.shape = channels, math.ceil(height / down), math.ceil(width / across)
        self.size, pixels, eps = math.prod(self.shape), math.prod(self._planes), region.threat.eps
        self.cell_length = math.sqrt(self.size / pixels)
        """The L2 length, on the grid, of a perturbation whose length in the image is one."""
        self.largest_radius = 1.0 if self.norm == "linf" else pixels**0.5
        unbounded = 0.1 if self.norm == "linf" else 0.05 * self.largest_radius
        self.first_radius = eps if eps < math.inf else unbounded

    def chunk_size(self, population: int) -> int:
        """For how many images a `population` is bred at once, to fit the cache or fill a GPU."""
        values = 2**20 if self.region.clean.device.type == "cpu" else 2**26
        return max(1, values // (population * self.size))

    def pooled(self, images: Tensor) -> Tensor:
        """The mean of `images` in each cell."""
        if self.shape != self._planes:
            images = F.avg_pool2d(images.reshape(-1, *self._planes), self._cell, ceil_mode=True)
        return images.flatten(1)

    def unpooled(self, cells: Tensor) -> Tensor:
        """Images in which each pixel has the value of its cell in `cells`."""
        if self.shape != self._planes:
            cells = F.interpolate(cells.view(-1, *self.shape), scale_factor=self._cell)
            cells = cells[..., : self._planes[1], : self._planes[2]]
        return cells.reshape(-1, *self.region.clean.shape[1:])

    def bounds(self, rows: Tensor, radii: Tensor) -> Bounds:
        """The bounds of those `rows` at those `radii`."""
        clean = self.region.clean[rows]
        span = per_image(radii, clean)
        if self.region.mask is not None:
            span = span * self.region.mask[rows]
        low, high = (self.pooled(x.minimum(span)) for x in (clean, 1 - clean))
        middle, reach = (high - low) / 2, (high + low) / 2
        if self.norm == "linf":
            return Bounds(radii, middle, reach, torch.linalg.vector_norm(reach, dim=1))
        return Bounds(radii, middle, reach, radii * self.cell_length)

    def moved(
        self, clean: Tensor, parents: Tensor, steps: Tensor, radii: Tensor, shrink: bool
    ) -> Tensor:
        """The images `parents` after each of their `steps`, within `radii` of `clean`.

        `steps` has shape (images, trials, cells). Under L∞, the pixels of a cell that moves go to
        an edge of the ball. Unless they `shrink`, the oracle's projection is left to see to that.
        """
        count = steps.shape[1]
        if self.norm == "linf":
            steps = (steps * per_image(100 / radii, steps)).trunc_()
        steps = self.unpooled(steps).unflatten(0, (-1, count))
        if not shrink:
            return (parents[:, None] + steps).flatten(0, 1)
        delta = ((parents - clean)[:, None] + steps).flatten(0, 1)
        delta = self.region.threat.shrink(delta, radii.repeat_interleave(count))
        return delta.unflatten(0, (-1, count)).add_(clean[:, None]).flatten(0, 1)
