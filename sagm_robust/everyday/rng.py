"""The random numbers of one change, which depend on each image alone."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from sagm_robust.core.rng import SampleRNG


@dataclass(frozen=True)
class RowRNG:
    """`rng` held to some `rows` of its batch. Each draw has one row for each, of that `dtype`."""

    rng: SampleRNG
    rows: Tensor
    dtype: torch.dtype

    def uniform(self, *shape: int) -> Tensor:
        """Numbers in [0, 1), of that `shape` for each image."""
        return self.rng.uniform(self.rows, *shape).to(self.dtype)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal numbers, of that `shape` for each image."""
        return self.rng.normal(self.rows, *shape).to(self.dtype)

    def poisson(self, rates: Tensor) -> Tensor:
        """Counts with the means `rates`. They are drawn on the CPU, to be the same everywhere."""
        seeds, generator = self.rng.integers(self.rows, 2**24).tolist(), torch.Generator()
        pairs = zip(rates.cpu(), seeds, strict=True)
        counts = [torch.poisson(rate, generator.manual_seed(seed)) for rate, seed in pairs]
        return torch.stack(counts).to(rates)

    def smooth(self, cells: int, size: tuple[int, int]) -> Tensor:
        """One plane of that `size`, interpolated from a random lattice of `cells` a side."""
        lattice = self.uniform(1, cells + 1, cells + 1)
        return F.interpolate(lattice, size, mode="bilinear", align_corners=True)
