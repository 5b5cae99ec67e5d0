"""SAGM's simulated gradient: a Kalman filter on how the leading logits change with each cell.

The constants were tuned on validation images of MNIST and CIFAR-10, for mean queries.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sagm_robust.attacks.sagm.spectrum import Spectrum
from sagm_robust.attacks.state import BatchState
from sagm_robust.core.best import possibly
from sagm_robust.core.goal import Goal

_CLASSES, _TARGETED_CLASSES = 6, 10  # a target has to overtake them all
_NONLINEAR = 0.15  # the variance that no gradient explains, as a share of the prior's
_FADING = 0.4  # the log of the decay of the mean, after a move across the whole ball
_TRUST = 0.4  # in the blank image's answer, on line art. On photos it bought nothing.
_OPTIMISM = 2.0  # the factor on a trial's standard deviation


@dataclass
class Trials(BatchState):
    """The trials that are sent in one generation, and what the posterior predicts for them.

    Args:
        steps: (images, trials, cells) Each trial less its parent.
        expected: (images, trials, outputs) The predicted leads, or on labels the predicted gain.
        covariance: (images, trials, trials) Of the errors of that prediction, noise included.
        responses: (images, trials, cells) The prior covariance times each step.
        by_band: (images, trials, bands) Each band's part of a trial's variance.
    """

    steps: Tensor
    expected: Tensor
    covariance: Tensor
    responses: Tensor
    by_band: Tensor


@dataclass
class GradientPosterior(BatchState):
    """A Gaussian over the gradient of each rival's lead: its logit less that of the first class.

    Args:
        spectrum: Its covariance, which stays stationary.
        classes: (images, rivals + 1) The label or target, then the rivals that are tracked.
        slopes: (images, rivals, cells) Its mean.
        updates: How many generations it has seen.
    """

    spectrum: Spectrum
    classes: Tensor
    slopes: Tensor
    updates: int = 0

    @classmethod
    def start(cls, spectrum: Spectrum, goal: Goal, logits: Tensor) -> Self:
        """A zero mean with covariance `spectrum`, for the classes in `logits` nearest to `goal`."""
        classes = goal.contenders(logits, _CLASSES if goal.targets is None else _TARGETED_CLASSES)
        cells = math.prod(spectrum.basis.shape)
        return cls(spectrum, classes, logits.new_zeros(len(classes), classes.shape[1] - 1, cells))

    def assume_blank(self, clean: Tensor, logits: Tensor) -> None:
        """Condition on a query that is never sent: with no contrast left, all classes tie.

        Args:
            clean: (images, cells) The clean images, on the grid.
            logits: (images, classes) The answers to them.
        """
        basis, planes = self.spectrum.basis, clean.unflatten(1, (self.spectrum.basis.shape[0], -1))
        step = (planes.mean(2, keepdim=True) - planes).flatten(1)[:, None]
        response = basis.response(basis.transform(step), self.spectrum.powers())[0]
        trust = _TRUST * self.spectrum.line_art[:, None, None]
        weights = trust / (step @ response.mT).clamp_min_(1e-3)
        self.slopes.baddbmm_(-weights * self.leads(logits)[..., None], response)

    def leads(self, logits: Tensor) -> Tensor:
        """Each rival's lead in `logits`, which hold one answer for each image, or several."""
        classes = self.classes if logits.ndim == 2 else self.classes[:, None]
        chosen = logits.take_along_dim(classes, -1)
        return chosen[..., 1:] - chosen[..., :1]

    def downhill(self, goal: Goal, logits: Tensor) -> Tensor:
        """The direction in which `goal`'s loss is expected to fall, at a point with `logits`."""
        return (goal.pressure(self.leads(logits))[:, None] @ self.slopes)[:, 0]

    def screen(
        self, goal: Goal, logits: Tensor, steps: Tensor, powers: Tensor, count: int, bonus: Tensor
    ) -> Trials:
        """Predict each candidate's leads, and `screen` them.

        Args:
            goal: Gives the loss.
            logits: (images, classes) The answer to each parent.
            steps: (images, population, cells) The candidates.
            powers: The spectrum's present powers.
            count: How many to choose for each image.
            bonus: Added to each candidate's expected gain.
        """
        leads = self.leads(logits)[..., None]
        expected = leads + self.slopes @ steps.mT
        gains = goal.loss_of_leads(leads) - goal.loss_of_leads(expected) + bonus
        return screen(self.spectrum, steps, gains, expected.mT, powers, count)

    @torch.inference_mode()
    def update(self, trials: Trials, logits: Tensor, travel: Tensor, momentum: float) -> None:
        """Condition on the `logits` of `trials`.

        The mean then decays by `momentum`, and with `travel`: the square of the parent's move, as
        a share of the ball's diameter.
        """
        variances, scale = trials.covariance.diagonal(0, 1, 2), self.spectrum.levels[:, -1:]
        informative = variances > 1e-19
        errors = (self.leads(logits) - trials.expected).clamp_(-1e6, 1e6)
        scales = (errors.square().mean(2) / variances).clamp_(1e-20, 1e20).log_()
        if self.updates:
            # The log of a few squares falls about 0.3 short of the log of their expectation.
            self.spectrum.adapt(trials.by_band, (scales - scale + 0.3).clamp_(-3, 3) * informative)
        else:
            counted = informative.sum(1, keepdim=True).clamp_min(1)
            scale.copy_((scales * informative).sum(1, keepdim=True) / counted)
        weights = torch.linalg.solve_ex(trials.covariance, errors * informative[..., None]).result
        fading = momentum * (-_FADING * travel).exp_()
        self.slopes.baddbmm_(weights.mT, trials.responses).mul_(fading[:, None, None])
        self.updates += 1

    def track_leader(self, goal: Goal, logits: Tensor) -> None:
        """Now and then, track `goal`'s strongest rival in `logits` in place of the weakest."""
        if logits.shape[1] > self.classes.shape[1] and self.updates % 4 == 1:
            front = goal.contenders(logits, 2)[:, 1:]
            if possibly(new := (self.classes != front).all(1, keepdim=True)):
                last = self.leads(logits).argmin(1, keepdim=True)
                swap = new & (torch.arange(self.slopes.shape[1], device=last.device) == last)
                self.classes[:, 1:] = front.where(swap, self.classes[:, 1:])
                self.slopes.lerp_(self.slopes.mean(1, keepdim=True), swap[..., None].to(logits))


def screen(
    spectrum: Spectrum, steps: Tensor, gains: Tensor, expected: Tensor, powers: Tensor, count: int
) -> Trials:
    """Each image's `count` candidates of the highest expected improvement.

    Args:
        spectrum: The covariance of the gradient.
        steps: (images, population, cells) The candidates.
        gains: (images, population) The mean of each one's gain.
        expected: (images, population, outputs) Predictions to keep with those that are chosen.
        powers: The spectrum's present powers.
        count: How many to choose for each image.
    """
    basis = spectrum.basis
    if basis.large:
        coefficients, variances = None, basis.rough_variances(steps, powers)
    else:
        variances = basis.variances(coefficients := basis.transform(steps), powers)
    spreads = (variances.clamp_min_(1e-20) * spectrum.scale[:, None]).sqrt_().mul_(_OPTIMISM)
    best = _expected_improvement(gains, spreads).topk(count, 1).indices
    best += torch.arange(0, gains.numel(), gains.shape[1], device=best.device)[:, None]

    def chosen(values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, best.flatten()).unflatten(0, best.shape)

    steps, expected = chosen(steps), chosen(expected)
    coefficients = basis.transform(steps) if coefficients is None else chosen(coefficients)
    responses, by_band = basis.response(coefficients, powers)
    covariance = steps @ responses.mT
    covariance.diagonal(0, 1, 2).mul_(1 + _NONLINEAR).clamp_min_(1e-20)
    return Trials(steps, expected, covariance, responses, by_band)


def _expected_improvement(gains: Tensor, spreads: Tensor) -> Tensor:
    """The mean of max(0, gain) where the gain is normal."""
    scores = (gains / spreads.clamp_min(1e-30)).clamp_(-4, 1e6)
    density = (-0.5 * scores.square()).exp_() / math.sqrt(2 * math.pi)
    return spreads * (density + scores * torch.special.ndtr(scores))
