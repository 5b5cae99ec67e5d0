"""The prior covariance of SAGM's simulated gradient, and how it adapts to each image.

The prior is Gaussian, strongest in the middle of the image, and independent across cosine
frequencies. Each image refines the power of each band of frequencies from its own queries.
The constants were tuned on validation images of MNIST and CIFAR-10, for mean queries.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from sagm_robust.attacks.simba import cosines
from sagm_robust.attacks.state import BatchState

# The centre and width of each bell of power, where 1 is the finest stripe that the cells can hold.
_BRIGHTNESS, _COLOUR, _STROKES = (0.65, 0.5), (0.1, 0.2), (0.2, 0.25)
_WHOLE_STROKES = 0.0, 0.2  # to reach a chosen class takes broader changes than to reach any
_BLOCK, _LARGE = 8, 64  # from this side up, candidates are screened by the spectra of blocks
_KNOTS = 5  # bands along each axis
_BAND_VARIANCE, _SCALE_DRIFT, _SURPRISE_NOISE = 0.5, 0.01, 1.5  # variances of log powers


class CosineBasis:
    """The frequencies of a grid of that `shape`, on the device and in the type of `like`.

    If the search is `targeted`, line art gets lower frequencies.

    Coefficients have shape (images, trials, channels, frequencies). Powers have shape
    (images, 2, frequencies): brightness first, then colour.
    """

    def __init__(self, shape: tuple[int, int, int], like: Tensor, targeted: bool = False) -> None:
        self.shape = _, height, width = shape
        self._down, self._across = (_weighted_cosines(side).to(like) for side in (height, width))
        down, across = (torch.arange(side).to(like) / side for side in (height, width))
        radial = torch.hypot(down[:, None], across).flatten()
        self.photo = torch.stack([_bell(radial, *_BRIGHTNESS), _bell(radial, *_COLOUR)]).log()
        self.line_art = _bell(radial, *_WHOLE_STROKES if targeted else _STROKES).log() - self.photo
        knots = torch.linspace(0, 1, _KNOTS).to(like)
        hats = ((1 - (x - knots[:, None]).abs() * (_KNOTS - 1)).relu() for x in (down, across))
        self.bands = torch.kron(*hats)
        near = (-((knots[:, None] - knots) ** 2) / 0.18).exp()
        self.correlation = torch.kron(like.new_tensor([[1, 0.3], [0.3, 1]]), torch.kron(near, near))

    def transform(self, steps: Tensor) -> Tensor:
        """The coefficients of `steps`, which have shape (images, trials, cells)."""
        channels, height, width = self.shape
        planes = self._down @ (steps.view(-1, height, width) @ self._across.T)
        return planes.view(*steps.shape[:2], channels, -1)

    def variances(self, coefficients: Tensor, powers: Tensor) -> Tensor:
        """The prior variance, under `powers`, of the change that `coefficients` make to a logit."""
        channels = self.shape[0]
        brightness, colour = powers.split(1, 1)
        if channels == 1:
            return (brightness @ coefficients[:, :, 0].square().mT)[:, 0]
        grey = ((brightness - colour) / channels) @ coefficients.sum(2).square_().mT
        return (grey + colour.repeat(1, 1, channels) @ coefficients.flatten(2).square().mT)[:, 0]

    @property
    def large(self) -> bool:
        """Whether `rough_variances` is much quicker than `transform`."""
        return min(self.shape[1:]) >= _LARGE

    @cached_property
    def _blocks(self) -> tuple[Tensor, Tensor]:
        """The weight of each cell, and the cosine transform of a block."""
        height, width = map(_envelope, self.shape[1:])
        side = cosines(_BLOCK).contiguous()
        return torch.outer(height, width).to(self._down), torch.kron(side, side).to(self._down)

    def rough_variances(self, steps: Tensor, powers: Tensor) -> Tensor:
        """Nearly the `variances` of `steps` under `powers`, which vary slowly with frequency."""
        channels, height, width = self.shape
        envelope, transform = self._blocks
        planes = steps.view(-1, height, width) * envelope
        blocks = planes.unfold(1, _BLOCK, _BLOCK).unfold(2, _BLOCK, _BLOCK).flatten(-2)
        coefficients = blocks @ transform.T
        down, across = (
            torch.arange(_BLOCK, device=steps.device) * side // _BLOCK for side in (height, width)
        )
        coarse = powers[..., (down[:, None] * width + across).flatten()]
        coefficients = coefficients.view(*steps.shape[:2], channels, -1)
        return self.variances(
            coefficients, coarse.repeat(1, 1, coefficients.shape[-1] // _BLOCK**2)
        )

    def response(self, coefficients: Tensor, powers: Tensor) -> tuple[Tensor, Tensor]:
        """The covariance of `powers` times each step of `coefficients`; its variance by band."""
        channels, height, width = self.shape
        brightness, colour = powers[:, None].split(1, 2)
        if channels == 1:
            scaled, energy = coefficients * brightness, coefficients.square().mul_(brightness)
        else:
            tint = coefficients - (grey := coefficients.mean(2, keepdim=True))
            scaled = torch.addcmul(grey * brightness, tint, colour)
            energy = torch.cat([channels * grey.square(), tint.square().sum(2, keepdim=True)], 2)
            energy.mul_(powers[:, None])
        smoothed = self._down.T @ (scaled.view(-1, height, width) @ self._across)
        by_band = F.pad(energy @ self.bands.T, (0, 0, 0, int(channels == 1)))
        return smoothed.view(*scaled.shape[:2], -1), by_band.flatten(2)


@dataclass
class Spectrum(BatchState):
    """A Kalman filter on the power spectrum of each image's gradient.

    Networks read strokes in line art, which is mostly black or white, and texture in photos.

    Args:
        basis: The frequencies, shared by all images.
        levels: (images, bands + 1) Log powers by band, then the log of the logits' squared scale.
        covariance: (images, bands + 1, bands + 1) The uncertainty of `levels`.
        line_art: (images,) The line-art score, from 0 for a photo to 1 for a drawing.
    """

    basis: CosineBasis
    levels: Tensor
    covariance: Tensor
    line_art: Tensor

    @classmethod
    def start(
        cls, shape: tuple[int, int, int], clean: Tensor, adaptive: bool, targeted: bool = False
    ) -> Self:
        """The prior for `clean` on a grid of that `shape`. Bands change only if `adaptive`.

        `targeted` says whether the search aims at one class.
        """
        basis = CosineBasis(shape, clean, targeted)
        bands = adaptive * _BAND_VARIANCE * basis.correlation
        covariance = torch.block_diag(bands, clean.new_ones(1, 1)).repeat(len(clean), 1, 1)
        extreme = ((clean - 0.5).abs() > 0.49).flatten(1).to(clean).mean(1)
        line_art = (2.5 * extreme - 0.75).clamp(0, 1)
        return cls(basis, torch.zeros_like(covariance[:, 0]), covariance, line_art)

    @property
    def scale(self) -> Tensor:
        """The factor, one for each image, that turns `CosineBasis.variances` into real ones."""
        return self.levels[:, -1].exp()

    def powers(self) -> Tensor:
        """Each image's present estimate, of shape (images, 2, frequencies)."""
        basis = self.basis
        learnt = (self.levels[:, :-1].reshape(-1, _KNOTS**2) @ basis.bands).unflatten(0, (-1, 2))
        learnt.add_(basis.photo).addcmul_(self.line_art[:, None, None], basis.line_art)
        return learnt.exp_()

    def adapt(self, by_band: Tensor, surprises: Tensor, noise: float = _SURPRISE_NOISE) -> None:
        """A Kalman step on the levels.

        Args:
            by_band: (images, trials, bands) Each band's part of a trial's variance.
            surprises: (images, trials) The log of the observed over the expected variance.
            noise: The variance of a surprise.
        """
        shares = F.pad(F.normalize(by_band, 1, 2, eps=1e-30), (0, 1), value=1)
        gains = shares @ self.covariance
        innovation = gains @ shares.mT
        innovation.diagonal(0, 1, 2).add_(noise)
        damped = torch.linalg.inv_ex(innovation).inverse @ gains
        self.levels += (surprises[:, None] @ damped)[:, 0]
        self.covariance.baddbmm_(gains.mT, damped, alpha=-1)
        self.covariance[:, -1, -1] += _SCALE_DRIFT * by_band.shape[1]


def _bell(frequencies: Tensor, centre: float, width: float) -> Tensor:
    return (-0.5 * ((frequencies - centre) / width) ** 2).exp() + 0.02


def _weighted_cosines(side: int) -> Tensor:
    return cosines(side) * _envelope(side)


def _envelope(side: int) -> Tensor:
    off_centre = (2 * torch.arange(side) + 1) / side - 1
    return (-0.5 * off_centre**2).exp()
