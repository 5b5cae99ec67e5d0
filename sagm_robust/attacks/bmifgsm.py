"""BMI-FGSM (Lin et al. 2020): MI-FGSM with the gradient's signs found by differential evolution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sagm_robust.attacks.evolution import Evolution, confidence_gaps, cross, mutate, pick
from sagm_robust.attacks.walkers import Walkers
from sagm_robust.core.errors import require_positive
from sagm_robust.core.oracle import Oracle


@dataclass(frozen=True, kw_only=True)
class BMIFGSM(Evolution):
    """The stages share `queries`. The paper's own size is `population=100, queries=100_001`."""

    queries: int = 10_000
    population: int = 20
    stages: int = 10
    scale: float = 1.0
    """F, the weight of the difference in a mutation."""
    crossover: float = 0.9
    momentum: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(stages=self.stages, scale=self.scale, crossover=self.crossover)

    def search(self, oracle: Oracle) -> None:
        rows, threat, size = oracle.active(), oracle.threat, self.population
        images = oracle.clean[rows].flatten(1)[:, None]
        state = Walkers(rows=rows, images=images, velocity=torch.zeros_like(images))
        state.signs = images[:, :0]
        # One step moves every pixel equally, so that all the steps together reach the radius.
        step = threat.eps / self.stages * float(threat.steepest(torch.ones_like(images[0]))[0, 0])
        generations = max(2, (self.queries - 1) // (self.stages * size))
        for stage in range(self.stages):
            if not state.going(oracle, size):
                return
            fresh = oracle.draws.normal(state.rows, size - state.signs.shape[1], images.shape[2])
            state.signs = torch.cat([state.signs, fresh.to(images).sign_()], 1)
            reach = step * (self.stages - stage)
            state.gaps = _score(oracle, state, state.signs, reach)
            for _ in range(generations - 1):
                if not state.going(oracle, size):
                    return
                mutants = mutate(state.signs, self.scale, oracle.draws, state.rows).sign_()
                trials = cross(state.signs, mutants, self.crossover, oracle.draws, state.rows)
                gaps = _score(oracle, state, trials, reach)
                state.adopt(gaps <= state.gaps, signs=trials, gaps=gaps)
            ranks = state.gaps.argsort(dim=1, stable=True)
            state.signs = pick(state.signs, ranks[:, : max(1, size // 10)])
            state.velocity = self.momentum * state.velocity + state.signs[:, :1]
            state.images = (state.images + step * state.velocity.sign()).clamp_(0, 1)


def _score(oracle: Oracle, state: Walkers, signs: Tensor, reach: float) -> Tensor:
    """Judge sign images at the whole radius that is left, not at the next small step."""
    return confidence_gaps(oracle, state.images.add(signs, alpha=reach), state.rows)[1]
