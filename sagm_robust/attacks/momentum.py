"""Step rules, and the momentum PGD that `PGD`, SAGM's transfer prior and hardening share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sagm_robust.attacks.state import Iterate, MomentumIterate
from sagm_robust.core.ball import Threat
from sagm_robust.core.norms import unit
from sagm_robust.core.oracle import Answer, LpOracle, Oracle

Gradient = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From points and their rows: the points projected into the threat, and the loss gradient there."""

LEVELS = 3.0
"""The SAGM paper's λ: the largest step, in base steps."""


def quantised(direction: Tensor, threat: Threat | None = None, levels: float = LEVELS) -> Tensor:
    """Eq. 11: `direction` in whole base steps, at least one and at most `levels` per pixel.

    Under an L2 `threat` the result is scaled to size one, like `Threat.steepest`.
    """
    scaled = levels * unit(direction, "linf")
    steps = torch.copysign(scaled.abs().round_().clamp_min_(1), scaled).mul_(direction != 0)
    return unit(steps, "l2") if threat and threat.norm == "l2" else steps


def cosine(progress: float, start: float = 1.0, end: float = 0.0) -> float:
    """From `start` to `end` along half a cosine, as `progress` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class MomentumPGD:
    """Projected gradient descent (Madry et al. 2018) with momentum (Dong et al. 2018).

    Args:
        steps: How many gradients to take.
        step_size: The length of a step, as a share of the radius.
        momentum: The decay of the sum of past gradients. With 0 there is no such sum.
        norm: The norm in which each gradient is scaled to one before it is added.
        adaptive: Take the SAGM paper's magnitude-keeping step (Eq. 11), not the steepest one.
        anneal: Shrink the step to zero along a cosine.
    """

    steps: int
    step_size: float
    momentum: float = 0.0
    norm: str = "l2"
    adaptive: bool = False
    anneal: bool = False

    def descend(
        self, threat: Threat, start: Iterate, gradient_at: Gradient, oracle: Oracle | None = None
    ) -> Iterate:
        """The rows that are left, after their last step and before its projection.

        Args:
            threat: The norm and radius that steps are measured in.
            start: The rows and their first points.
            gradient_at: Projects each point, and differentiates the loss there.
            oracle: The rows that it has finished are dropped. Without it, all take every step.
        """
        state = MomentumIterate(start.rows, start.images, torch.zeros_like(start.images))
        steps = range(self.steps)
        for step in state.while_active(oracle, steps) if oracle else steps:
            here, gradient = gradient_at(state.images, state.rows)
            if self.momentum:
                gradient = state.velocity.mul_(self.momentum).add_(unit(gradient, self.norm))
            size = threat.eps * self.step_size * (cosine(step / self.steps) if self.anneal else 1)
            direction = quantised(gradient, threat) if self.adaptive else threat.steepest(gradient)
            state.images = here.sub(direction, alpha=size)
        return state

    def attack(
        self,
        oracle: LpOracle,
        start: Iterate,
        ask: Callable[[Tensor, Tensor], tuple[Answer, Tensor]],
    ) -> None:
        """`descend` from `start` by the gradients that `ask` gets of `oracle`, and try the end."""

        def gradient_at(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            answer, gradient = ask(points, rows)
            # On the 8-bit grid small steps would round away, so the iterate stays off it.
            here = oracle.region.relaxed(points, rows) if oracle.threat.grid else answer.images
            return here, gradient

        last = self.descend(oracle.threat, start, gradient_at, oracle)
        if last.drop_finished(oracle):
            oracle.ask(last.images, last.rows)
