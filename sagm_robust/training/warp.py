"""Random shifts and flips that a carried perturbation can follow."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Warp:
    """For each image and output pixel, the input pixel that it shows."""

    sources: Tensor

    @classmethod
    def random(cls, images: Tensor, shift: int, flip: bool) -> "Warp":
        """Shift by up to `shift` pixels, reflecting at the borders, and perhaps mirror."""
        count, _, height, width = images.shape
        down, across = (_shifted(count, side, shift) for side in (height, width))
        if flip:
            across = across.where(torch.rand(count, 1) < 0.5, across.flip(1))
        sources = down[:, :, None] * width + across[:, None, :]
        return cls(sources.view(count, 1, -1).to(images.device))

    def __getitem__(self, rows: Tensor | slice) -> "Warp":
        return Warp(self.sources[rows])

    def apply(self, images: Tensor) -> Tensor:
        flat = images.flatten(2)
        return flat.gather(2, self.sources.expand_as(flat)).view(images.shape)

    def undo(self, warped: Tensor, background: Tensor) -> Tensor:
        """Put pixels back where they came from; those shifted out of view keep `background`."""
        flat = warped.flatten(2)
        placed = background.flatten(2).scatter(2, self.sources.expand_as(flat), flat)
        return placed.view(warped.shape)


def _shifted(count: int, side: int, shift: int) -> Tensor:
    places = torch.arange(side) + torch.randint(-shift, shift + 1, (count, 1))
    return side - 1 - (side - 1 - places.abs()).abs()
