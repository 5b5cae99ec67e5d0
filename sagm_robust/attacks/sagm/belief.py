"""SAGM's simulated gradient: a Kalman filter on how the leading logits change with each cell."""

import math

import torch
from torch import Tensor

from sagm_robust.attacks.sagm.spectrum import Spectrum
from sagm_robust.attacks.walkers import Walkers
from sagm_robust.core.goal import Goal

_CLASSES = 6
_REMEMBERED = 4  # the latest queries, whose directions count as explored
_NONLINEAR = 0.2  # the variance that no slope explains, as a share of the prior's
_OPTIMISM = 2.0, 0.9  # the factor on a trial's spread, for photos and for drawings


class Belief:
    """`state.slopes` holds, for each contending class, the gradient of its lead over the first."""

    def __init__(self, spectrum: Spectrum, goal: Goal, momentum: float) -> None:
        self.spectrum, self.goal, self.momentum, self.turn = spectrum, goal, momentum, 0

    def start(self, state: Walkers) -> None:
        count, size = state.delta.shape
        self.spectrum.start(state)
        state.classes = self.goal[state.rows].contenders(state.logits, _CLASSES)
        state.slopes = state.delta.new_zeros(count, state.classes.shape[1] - 1, size)
        state.explored = state.delta.new_zeros(count, _REMEMBERED, size)
        state.trust = state.delta.new_zeros(count, _REMEMBERED)

    def downhill(self, state: Walkers) -> Tensor:
        """The direction in which the loss is believed to fall."""
        weights = self.goal.pressure(leads_of(state, state.logits))
        learnt = (weights[:, None] @ state.slopes)[:, 0]
        return learnt + state.weight[:, None] * state.hint if hasattr(state, "hint") else learnt

    def screen(self, state: Walkers, steps: Tensor, powers: Tensor) -> Walkers:
        """Of each row's `steps`, the one with the most expected gain, and its forecast."""
        coefficients = self.spectrum.transform(steps)
        prior = self.spectrum.variances(coefficients, powers).clamp_min_(1e-20)
        changes, overlaps = state.slopes @ steps.mT, state.explored @ steps.mT
        weighted = overlaps * state.trust[..., None]
        known = (overlaps * weighted).sum(1)
        # The prior shifts under the remembered queries, so they could seem to explain too much.
        damping = (0.8 * prior / known.clamp_min(1e-30)).clamp_max_(1)
        variances = prior * (1 + _NONLINEAR) - damping * known

        leads = leads_of(state, state.logits)[..., None]
        gains = self.goal.loss_of_leads(leads) - self.goal.loss_of_leads(leads + changes)
        optimism = _OPTIMISM[0] + (_OPTIMISM[1] - _OPTIMISM[0]) * state.drawn[:, None]
        spreads = (variances * state.levels[:, -1:].exp()).sqrt_().mul_(optimism)
        if hasattr(state, "hint"):
            gains += (state.weight[:, None, None] * (state.hint[:, None] @ steps.mT))[:, 0]
        best = torch.arange(len(steps), device=steps.device), _improvement(gains, spreads).argmax(1)

        response, parts = self.spectrum.response(coefficients[best], powers)
        explained = (weighted.mT[best] * damping[best][:, None])[:, None]
        return Walkers(
            step=steps[best],
            change=changes.mT[best],
            variance=variances[best],
            gain=response.sub_((explained @ state.explored)[:, 0]),
            parts=parts,
        )

    @torch.inference_mode()
    def learn(self, state: Walkers, trial: Walkers, logits: Tensor, travel: Tensor) -> None:
        """Take in the answer to `trial`. Beliefs fade with `travel`, a share of the ball."""
        errors = (leads_of(state, logits) - leads_of(state, state.logits) - trial.change).clamp(
            -1e6, 1e6
        )
        informative = trial.variance > 1e-19
        scale = (errors.square().mean(1) / trial.variance).clamp_(1e-20, 1e20).log_()
        if self.turn:
            # The log of a few squares falls about 0.3 short of the log of their expectation.
            surprise = (scale - state.levels[:, -1] + 0.3).clamp_(-3, 3)
            self.spectrum.adapt(state, trial.parts, surprise * informative)
        else:
            state.levels[:, -1] = scale * informative
        trust, slot = informative / trial.variance, self.turn % _REMEMBERED
        state.slopes.addcmul_((errors * trust[:, None])[..., None], trial.gain[:, None])
        state.explored[:, slot], state.trust[:, slot] = trial.gain, trust
        fading = self.momentum * (-travel).exp_()
        state.slopes.mul_(fading[:, None, None])
        state.trust.mul_(fading[:, None] ** 2)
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
    """How far each other contending class is ahead of the first."""
    chosen = logits.gather(1, state.classes)
    return chosen[:, 1:] - chosen[:, :1]


def _improvement(gains: Tensor, spreads: Tensor) -> Tensor:
    """The mean of max(0, gain) where the gain is normal."""
    scores = (gains / spreads.clamp_min(1e-30)).clamp_(-4, 1e6)
    density = (-0.5 * scores.square()).exp_() / math.sqrt(2 * math.pi)
    return spreads * (density + scores * torch.special.ndtr(scores))
