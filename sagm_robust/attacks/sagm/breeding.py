"""One generation of trials, and the self-adaptation of F and CR.

A mutant is the simulated gradient plus F times a plane wave. It is crossed into the parent through
a rectangle that covers a share CR of the image. Each trial draws its own F and CR round its row's.
"""

import math

import torch
from torch import Tensor

from sagm_robust.attacks.sagm.spectrum import Spectrum
from sagm_robust.attacks.walkers import Walkers

_F, _F_RANGE, _F_SPREAD = 2.5, (0.2, 5.0), 1.5
_CALMER = 1.4  # how much lower log F is on drawings, whose simulated gradient is more reliable
_CR, _CR_RANGE, _CR_SPREAD = 2.0, (0.015, 2.7), 0.75
_ON_GAIN, _ON_LOSS = (-0.08, 0.2), (0.06, -0.12)  # steps of log F and log CR


class Breeder:
    def __init__(self, spectrum: Spectrum, norm: str) -> None:
        self.shape, self.norm = spectrum.shape, norm
        self.genes = 11 + self.shape[0]

    def start(self, state: Walkers) -> None:
        state.log_f = torch.full_like(state.drawn, math.log(_F))
        state.log_cr = torch.full_like(state.drawn, math.log(_CR))

    def adapt(self, state: Walkers, gains: Tensor) -> None:
        """After a gain, trust the simulated gradient with more pixels; after a loss, with fewer."""
        for values, limits, up, down in zip(
            (state.log_f, state.log_cr), (_F_RANGE, _CR_RANGE), _ON_GAIN, _ON_LOSS, strict=True
        ):
            change = torch.where(gains, up, down).sum(1)
            values.add_(change, alpha=gains.shape[1] ** -0.5).clamp_(*map(math.log, limits))

    def inherit(self, state: Walkers, steps: Tensor, runners_up: Tensor) -> None:
        """Keep the steps that gained but lost to a sibling. One trial then takes them all."""
        state.legacy = (runners_up.view(len(steps), 1, -1).to(steps) @ steps)[:, 0]

    def breed(self, state: Walkers, genes: Tensor, powers: Tensor, guide: Tensor) -> Tensor:
        """Steps from the parent, (rows, trials, cells). `genes` are uniform draws from [-1, 1)."""
        log_f = state.log_f - _CALMER * state.drawn
        scale = (log_f[:, None] + _F_SPREAD * genes[..., 0]).exp_()
        window = self._windows(state.log_cr[:, None] + _CR_SPREAD * genes[..., 1], genes[..., 2:5])
        mutants = self._waves(genes[..., 6:], powers, scale).add_(_rms_one(guide)[:, None])
        planes, inheritance = mutants.view(*window.shape[:2], self.shape[0], -1), genes[..., 5:6]
        parent, middle, reach = (x[:, None] for x in (state.delta, state.middle, state.reach))
        if self.norm == "linf":
            # Part of the parent is kept or negated, and then every cell goes to an edge.
            inheritance = 0.3 * inheritance * (1 + scale[..., None] ** 2).sqrt()
            mutants.addcmul_((parent - middle).sign_(), inheritance)
            torch.addcmul(middle - parent, mutants.sign_(), reach, out=mutants)
            planes.mul_(window)
        else:
            planes.mul_(window)
            log_cr = state.log_cr[:, None, None].clamp_max(0)
            push = 0.7 * (1.2 * inheritance + 0.35 * log_cr).exp_() * state.length[:, None, None]
            self._confine(state, mutants.mul_(push / _lengths(mutants)))
        if hasattr(state, "legacy"):
            heirs = self._confine(state, state.legacy[:, None].clone())[:, 0]
            mutants[:, 0] = heirs.where(_lengths(state.legacy) > 1e-20, mutants[:, 0])
        return mutants

    def _confine(self, state: Walkers, steps: Tensor) -> Tensor:
        """Shorten `steps` in place, so that they end in each cell's range, and on an L2 sphere."""
        parent, middle, reach = (x[:, None] for x in (state.delta, state.middle, state.reach))
        low, high = middle - reach, middle + reach
        steps.add_(parent).clamp_(low, high)
        if self.norm == "l2":
            steps.mul_(state.length[:, None, None] / _lengths(steps)).clamp_(low, high)
        return steps.sub_(parent)

    def _waves(self, genes: Tensor, powers: Tensor, heights: Tensor) -> Tensor:
        """Plane waves, with frequencies and colours drawn where the prior is strong."""
        channels, height, width = self.shape
        odds = powers[:, : min(channels, 2)].flatten(1).square().cumsum(1)
        picks = torch.searchsorted(odds, (genes[..., 0] + 1) / 2 * odds[:, -1:])
        picks.clamp_max_(odds.shape[1] - 1)
        down = (picks // width % height + genes[..., 1].abs()) * genes[..., 2].sign()
        across = picks % width + genes[..., 3].abs()
        down, across = (
            waves[..., None] * (torch.arange(side, device=genes.device) * (math.pi / side))
            for waves, side in ((down, height), (across, width))
        )
        down += math.pi * genes[..., 4:5]
        hue = genes[..., 5:]
        colour = torch.where(
            picks[..., None] < height * width, 1 + hue / 10, hue - hue.mean(2, True)
        )
        colour = _rms_one(colour) * (math.sqrt(2) * heights[..., None])
        rows = colour[..., None, None] * torch.stack([down.cos(), down.sin()], 3)[:, :, None]
        return (rows.flatten(2, 3) @ torch.stack([across.cos(), across.sin()], 2)).flatten(2)

    def _windows(self, log_share: Tensor, genes: Tensor) -> Tensor:
        """Rectangles of ones, (rows, trials, 1, cells of a plane)."""
        sides = []
        for axis, size in enumerate(self.shape[1:]):
            half = ((log_share + (1 if axis else -1) * genes[..., 0]) / 2).exp_().mul_(size / 2)
            centre = (size - 1) / 2 + genes[..., 1 + axis] * ((size - half) / 2).relu_()
            offsets = torch.arange(size, device=genes.device) - centre[..., None]
            sides.append((offsets.abs_() <= half.clamp_min_(0.5)[..., None]).to(genes))
        return (sides[0][..., None] * sides[1][..., None, :]).flatten(2)[:, :, None]


def _rms_one(values: Tensor) -> Tensor:
    return values * (math.sqrt(values.shape[-1]) / _lengths(values))


def _lengths(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=-1, keepdim=True).clamp_min_(1e-20)
