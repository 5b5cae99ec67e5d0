"""SignHunter (Al-Dujaili and O'Reilly 2020): find the gradient's signs by divide and conquer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

import torch

from sagm_robust.attacks.families import BlackBox, climb, climbers
from sagm_robust.core.oracle import Oracle


@dataclass(frozen=True, kw_only=True)
class SignHunter(BlackBox):
    """Flips all signs, then each half, each quarter and so on, keeping the flips that help."""

    def search(self, oracle: Oracle) -> None:
        state = climbers(oracle)
        size = state.images[0].numel()
        state.delta = oracle.threat.eps * oracle.threat.steepest(torch.ones_like(state.images))
        climb(oracle, state, state.images + state.delta)
        for chunk in cycle(chunks(size)):
            if not state.going(oracle):
                return
            delta = state.delta.clone()
            delta.view(-1, size)[:, chunk].neg_()
            climb(oracle, state, oracle.clean[state.rows] + delta, delta=delta)


def chunks(size: int) -> Iterator[slice]:
    """The whole range, then its halves, and so on down to single values."""
    for depth in range((size - 1).bit_length() + 1):
        length = math.ceil(size / 2**depth)
        yield from (slice(start, start + length) for start in range(0, size, length))
