"""SimBA (Guo et al. 2019): try each vector of an orthonormal basis, one way and then the other."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from sagm_robust.attacks.families import BlackBox, climb, climbers
from sagm_robust.core.errors import require_choice, require_positive
from sagm_robust.core.oracle import Oracle


@dataclass(frozen=True, kw_only=True)
class SimBA(BlackBox):
    """The paper sets no radius; here every trial is projected onto the ball."""

    norms: ClassVar[tuple[str, ...]] = ("l2",)

    basis: Literal["dct", "pixel"] = "dct"
    """Pixels in random order, or cosines from the lowest frequencies up."""
    step_size: float = 0.2
    """The length of a step, as a share of the radius."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("basis", self.basis, ("dct", "pixel"))
        require_positive(step_size=self.step_size)

    def search(self, oracle: Oracle) -> None:
        state, (channels, height, width) = climbers(oracle), oracle.region.planes
        state.losses = oracle.goal[state.rows].search_loss(oracle.clean_logits[state.rows])
        state.order = self._order(oracle, state.rows)
        # Each row walks at its own pace: twice its basis vector's rank, plus one on the way back.
        state.place = torch.zeros_like(state.rows)
        colours = self.step_size * oracle.threat.eps * torch.eye(channels).to(state.images)
        down, across = (self._vectors(size).to(state.images) for size in (height, width))
        while state.going(oracle):
            rank, back = state.place // 2 % state.order.shape[1], state.place % 2
            index = state.order.gather(1, rank[:, None])[:, 0]
            channel, row, column = index // (height * width), index // width % height, index % width
            colour = colours[channel] * (1 - 2 * back[:, None])
            step = (colour[:, :, None] * down[row, None])[..., None] * across[column, None, None]
            better = climb(oracle, state, state.images + step.view(state.images.shape))
            state.place += 1 + (better & (back == 0))

    def _order(self, oracle: Oracle, rows: Tensor) -> Tensor:
        """Each row's order of basis vectors: for the DCT, the lowest eighth, then 32nds."""
        channels, height, width = oracle.region.planes
        keys = oracle.draws.uniform(rows, channels, height, width)
        if self.basis == "dct":
            down, across = (torch.arange(n, device=rows.device) * 32 // n for n in (height, width))
            keys += torch.maximum(down[:, None], across).clamp_min(3)
        return keys.flatten(1).argsort(dim=1, stable=True)

    def _vectors(self, size: int) -> Tensor:
        return cosines(size) if self.basis == "dct" else torch.eye(size)


def cosines(size: int) -> Tensor:
    """The orthonormal DCT-II basis, one vector per row."""
    places = torch.arange(size, dtype=torch.float64)
    waves = torch.cos(math.pi / size * places[:, None] * (places + 0.5))
    return waves / waves.norm(dim=1, keepdim=True)
