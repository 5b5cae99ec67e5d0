"""SAGM's simulated gradient: a Kalman filter on how the leading logits change with each cell."""

import math

import torch
from torch import Tensor

from sagm_robust.attacks.sagm.spectrum import Spectrum
from sagm_robust.attacks.walkers import Walkers
from sagm_robust.core.goal import Goal

_CLASSES = 6
_NONLINEAR = 0.15  # the variance that no slope explains, as a share of the prior's
_FADING = 0.4  # how much of a belief a move across the whole ball costs, as a log
_OPTIMISM = 2.0  # the factor on a trial's spread


class Belief:
    """`state.slopes` holds, for each contending class, the gradient of its lead over the first."""

    def __init__(self, spectrum: Spectrum, goal: Goal, momentum: float) -> None:
        self.spectrum, self.goal, self.momentum, self.turn = spectrum, goal, momentum, 0

    def start(self, state: Walkers) -> None:
        count, size = state.delta.shape
        self.spectrum.start(state)
        state.classes = self.goal[state.rows].contenders(state.logits, _CLASSES)
        state.slopes = state.delta.new_zeros(count, state.classes.shape[1] - 1, size)

    def downhill(self, state: Walkers) -> Tensor:
        """The direction in which the loss is believed to fall."""
        weights = self.goal.pressure(leads_of(state, state.logits))
        learnt = (weights[:, None] @ state.slopes)[:, 0]
        return learnt + state.weight[:, None] * state.hint if hasattr(state, "hint") else learnt

    def screen(self, state: Walkers, steps: Tensor, powers: Tensor, brood: int) -> Walkers:
        """Of each row's `steps`, the `brood` with the most expected gain, and their forecasts."""
        coefficients = self.spectrum.transform(steps)
        variances = self.spectrum.variances(coefficients, powers).clamp_min_(1e-20)
        changes = state.slopes @ steps.mT
        leads = leads_of(state, state.logits)[..., None]
        gains = self.goal.loss_of_leads(leads) - self.goal.loss_of_leads(leads + changes)
        spreads = (variances * state.levels[:, -1:].exp()).sqrt_().mul_(_OPTIMISM)
        if hasattr(state, "hint"):
            gains += (state.weight[:, None, None] * (state.hint[:, None] @ steps.mT))[:, 0]
        best = _improvement(gains, spreads).topk(brood, 1).indices
        best += torch.arange(0, gains.numel(), gains.shape[1], device=best.device)[:, None]

        steps, coefficients, expected = (
            x.flatten(0, 1).index_select(0, best.flatten()).unflatten(0, best.shape)
            for x in (steps, coefficients, (leads + changes).mT)
        )
        responses, parts = self.spectrum.response(coefficients, powers)
        covariance = steps @ responses.mT
        covariance.diagonal(0, 1, 2).mul_(1 + _NONLINEAR).clamp_min_(1e-20)
        return Walkers(
            steps=steps,
            lengths=torch.linalg.vector_norm(steps, dim=2),
            expected=expected,
            covariance=covariance,
            responses=responses,
            parts=parts,
        )

    @torch.inference_mode()
    def learn(self, state: Walkers, trials: Walkers, logits: Tensor, travel: Tensor) -> None:
        """Take in the answers to `trials`. Beliefs fade with `travel`, a share of the ball."""
        variances = trials.covariance.diagonal(0, 1, 2)
        informative = variances > 1e-19
        errors = (leads_of(state, logits) - trials.expected).clamp_(-1e6, 1e6)
        scales = (errors.square().mean(2) / variances).clamp_(1e-20, 1e20).log_()
        if self.turn:
            # The log of a few squares falls about 0.3 short of the log of their expectation.
            surprises = (scales - state.levels[:, -1:] + 0.3).clamp_(-3, 3)
            self.spectrum.adapt(state, trials.parts, surprises * informative)
        else:
            state.levels[:, -1:] = scales * informative
        weights = torch.linalg.solve_ex(trials.covariance, errors * informative[..., None]).result
        fading = self.momentum * (-_FADING * travel).exp_()
        state.slopes.baddbmm_(weights.mT, trials.responses).mul_(fading[:, None, None])
        self.turn += 1

    def follow(self, state: Walkers) -> None:
        """Now and then, track any class that has come to the front, in place of the last."""
        if state.logits.shape[1] > _CLASSES and self.turn % 4 == 1:
            front = self.goal[state.rows].contenders(state.logits, 2)[:, 1]
            new = (state.classes != front[:, None]).all(1).nonzero()[:, 0]
            last = leads_of(state, state.logits)[new].argmin(1)
            state.classes[new, last + 1] = front[new]
            state.slopes[new, last] = state.slopes[new].mean(1)


def leads_of(state: Walkers, logits: Tensor) -> Tensor:
    """How far each contender is ahead of the first, in one answer a row or several."""
    classes = state.classes if logits.ndim == 2 else state.classes[:, None]
    chosen = logits.take_along_dim(classes, -1)
    return chosen[..., 1:] - chosen[..., :1]


def _improvement(gains: Tensor, spreads: Tensor) -> Tensor:
    """The mean of max(0, gain) where the gain is normal."""
    scores = (gains / spreads.clamp_min(1e-30)).clamp_(-4, 1e6)
    density = (-0.5 * scores.square()).exp_() / math.sqrt(2 * math.pi)
    return spreads * (density + scores * torch.special.ndtr(scores))
