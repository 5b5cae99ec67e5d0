"""What SAGM expects of a gradient before any query, and how that expectation adapts.

The prior is Gaussian, strongest in the middle of the image, and independent across cosine
frequencies. Each image refines the power of each band of frequencies from its own queries.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from sagm_robust.attacks.simba import cosines
from sagm_robust.attacks.walkers import Walkers

# The centre and width of each bell of power, where 1 is the finest stripe that the cells can hold.
_BRIGHTNESS, _COLOUR, _STROKES = (0.65, 0.5), (0.1, 0.2), (0.2, 0.25)
_KNOTS = 5  # bands along each axis
_BAND_DOUBT, _SCALE_DRIFT, _SURPRISE_NOISE = 0.5, 0.01, 1.5  # variances of log powers


class Spectrum:
    """Powers have shape (rows, 2, cells of a plane): brightness first, then colour."""

    def __init__(self, shape: tuple[int, int, int], like: Tensor, adaptive: bool) -> None:
        self.shape = _, height, width = shape
        self._down, self._across = (_weighted_cosines(side).to(like) for side in (height, width))
        down, across = (torch.arange(side).to(like) / side for side in (height, width))
        radial = torch.hypot(down[:, None], across).flatten()
        self._photo = torch.stack([_bell(radial, *_BRIGHTNESS), _bell(radial, *_COLOUR)]).log()
        self._drawing = _bell(radial, *_STROKES).log() - self._photo

        knots = torch.linspace(0, 1, _KNOTS).to(like)
        hats = ((1 - (x - knots[:, None]).abs() * (_KNOTS - 1)).relu() for x in (down, across))
        self._bands = torch.kron(*hats)
        near = (-((knots[:, None] - knots) ** 2) / 0.18).exp()
        together = torch.kron(like.new_tensor([[1, 0.3], [0.3, 1]]), torch.kron(near, near))
        self._doubt = torch.block_diag(adaptive * _BAND_DOUBT * together, like.new_ones(1, 1))

    def start(self, state: Walkers) -> None:
        """`levels` are log powers by band, and last the log of the logits' squared scale."""
        state.doubt = self._doubt.repeat(len(state.rows), 1, 1)
        state.levels = torch.zeros_like(state.doubt[:, 0])
        # Networks read strokes in drawings, which are mostly black or white, and texture in photos.
        extreme = ((state.clean - 0.5).abs() > 0.49).flatten(1).to(state.levels).mean(1)
        state.drawn = (2.5 * extreme - 0.75).clamp(0, 1)

    def powers(self, state: Walkers) -> Tensor:
        learnt = (state.levels[:, :-1].reshape(-1, _KNOTS**2) @ self._bands).unflatten(0, (-1, 2))
        return learnt.add_(self._photo).addcmul_(state.drawn[:, None, None], self._drawing).exp_()

    def transform(self, steps: Tensor) -> Tensor:
        """From (rows, trials, cells) to coefficients, (rows, trials, channels, frequencies)."""
        channels, height, width = self.shape
        planes = self._down @ (steps.view(-1, height, width) @ self._across.T)
        return planes.view(*steps.shape[:2], channels, -1)

    def variances(self, coefficients: Tensor, powers: Tensor) -> Tensor:
        """How much each trial is expected to move a logit, before any query."""
        channels = self.shape[0]
        brightness, colour = powers.split(1, 1)
        if channels == 1:
            return (brightness @ coefficients[:, :, 0].square().mT)[:, 0]
        grey = ((brightness - colour) / channels) @ coefficients.sum(2).square_().mT
        return (grey + colour.repeat(1, 1, channels) @ coefficients.flatten(2).square().mT)[:, 0]

    def response(self, coefficients: Tensor, powers: Tensor) -> tuple[Tensor, Tensor]:
        """For each trial: the covariance times its step, and each band's part of its variance."""
        channels, height, width = self.shape
        powers, grey = powers[:, None], coefficients.mean(2, keepdim=True)
        tint = coefficients - grey
        energy = torch.cat([channels * grey.square(), tint.square().sum(2, keepdim=True)], 2)
        scaled = torch.addcmul(grey * powers[:, :, :1], tint, powers[:, :, 1:])
        smoothed = self._down.T @ (scaled.view(-1, height, width) @ self._across)
        return smoothed.view(*grey.shape[:2], -1), (energy.mul_(powers) @ self._bands.T).flatten(2)

    def adapt(self, state: Walkers, parts: Tensor, surprises: Tensor) -> None:
        """A Kalman step on the levels. A surprise is the log of seen over expected variance."""
        shares = F.pad(F.normalize(parts, 1, 2, eps=1e-30), (0, 1), value=1)
        gains = shares @ state.doubt
        covariance = gains @ shares.mT
        covariance.diagonal(0, 1, 2).add_(_SURPRISE_NOISE)
        damped = torch.linalg.inv_ex(covariance).inverse @ gains
        state.levels += (surprises[:, None] @ damped)[:, 0]
        state.doubt.baddbmm_(gains.mT, damped, alpha=-1)
        state.doubt[:, -1, -1] += _SCALE_DRIFT * parts.shape[1]


def _bell(frequencies: Tensor, centre: float, width: float) -> Tensor:
    return (-0.5 * ((frequencies - centre) / width) ** 2).exp() + 0.02


def _weighted_cosines(side: int) -> Tensor:
    off_centre = (2 * torch.arange(side) + 1) / side - 1
    return cosines(side) * (-0.5 * off_centre**2).exp()
