"""Differential evolution over a population for each image, as the SAGM paper states it.

Populations have shape (images, individuals, values), and fitness (images, individuals).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sagm_robust.attacks.families import BlackBox
from sagm_robust.core.errors import InputError
from sagm_robust.core.norms import TINY
from sagm_robust.core.oracle import LpOracle
from sagm_robust.core.rng import SampleRNG


@dataclass(frozen=True, kw_only=True)
class Evolution(BlackBox):
    """A black-box attack that sends a whole `population` to the model at once."""

    population: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population < 4:
            raise InputError(f"A population of {self.population} cannot breed: give 4 or more.")

    @property
    def footprint(self) -> int:  # type: ignore[override]
        return 16 * self.population


def pick(population: Tensor, members: Tensor) -> Tensor:
    """Each image's individuals of `population` at `members`, which has shape (images, count)."""
    return population[torch.arange(len(members), device=members.device)[:, None], members]


def mutate(population: Tensor, scale: Tensor | float, draws: SampleRNG, rows: Tensor) -> Tensor:
    """Eq. 16: for each individual, one other plus `scale` times the difference of two more.

    They are picked from `population` by the `draws` of those `rows`.
    """
    size = population.shape[1]
    lots = draws.uniform(rows, size, size) + torch.eye(size, device=rows.device)
    others = lots.topk(3, largest=False).indices
    base, plus, minus = (pick(population, members) for members in others.unbind(2))
    return plus.sub_(minus).mul_(scale).add_(base)


def cross(
    population: Tensor, mutants: Tensor, rate: Tensor | float, draws: SampleRNG, rows: Tensor
) -> Tensor:
    """Eq. 18: `population` takes each value from `mutants` at `rate`, and at least one.

    The `draws` of those `rows` decide which.
    """
    _, size, values = population.shape
    taken = draws.uniform(rows, size, values) < rate
    taken.scatter_(2, draws.integers(rows, values, size, 1), True)
    return mutants.where(taken, population)


def adaptive_f(fitness: Tensor, largest: float) -> Tensor:
    """Eq. 17: the worse an individual's `fitness`, the nearer its F is to `largest`."""
    return largest * fitness / fitness.amax(1, keepdim=True).clamp_min(TINY)


def adaptive_cr(fitness: Tensor, largest: float) -> Tensor:
    """Eq. 19: the worse its `fitness`, the nearer its CR is to `largest`. Equals count as worst."""
    low, high = fitness.aminmax(dim=1, keepdim=True)
    return largest * ((fitness - low) / (high - low)).nan_to_num(1)


def confidence_gaps(oracle: LpOracle, images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Ask `oracle` about a population of `images` for `rows`: those it saw, and Eq. 3 for each.

    Probabilities are taken in double precision, where they saturate later, but for a Mac's GPU.
    """
    owners = rows.repeat_interleave(images.shape[1])
    answer = oracle.ask(images.reshape(-1, *oracle.clean.shape[1:]), owners)
    logits = answer.logits.double() if images.is_cpu or images.is_cuda else answer.logits
    gaps = oracle.goal[owners].margin(logits.softmax(1))
    return answer.images.view(images.shape), gaps.view(images.shape[:2])
