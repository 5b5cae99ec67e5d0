"""Bad light and wrong colour."""

import math

import torch
from torch import Tensor

from sagm_robust.core.norms import TINY
from sagm_robust.everyday.rng import RowRNG

_GAMMA = 2.2


def brightness(images: Tensor, rng: RowRNG, lift: float) -> Tensor:
    """`images` with `lift` added to HSV's value. `rng` is unused."""
    value = images.amax(1, keepdim=True)
    shares = torch.where(value > 0, images / value.clamp_min(TINY), 1)
    return shares * (value + lift).clamp_max(1)


def darkness(images: Tensor, rng: RowRNG, stops: float) -> Tensor:
    """`images` underexposed by so many `stops`, each a halving of the light. `rng` is unused."""
    return images * 0.5 ** (stops / _GAMMA)


def contrast(images: Tensor, rng: RowRNG, factor: float) -> Tensor:
    """`images` with each channel's spread round its mean times `factor`. `rng` is unused."""
    return images.mean((2, 3), keepdim=True).lerp(images, factor)


def fog(images: Tensor, rng: RowRNG, weight: float, decay: float) -> Tensor:
    """`images` mixed with a fractal cloud from `rng`, which has that `weight` against white.

    The cloud's power falls by `decay` to the fourth with each halving of the scale.
    """
    size = images.shape[2], images.shape[3]
    cloud = rng.smooth(2, size)
    for octave in range(1, math.ceil(math.log2(min(size)))):
        cloud += rng.smooth(2 << octave, size) / decay ** (2 * octave)
    cloud -= cloud.amin((2, 3), keepdim=True)
    cloud /= cloud.amax((2, 3), keepdim=True).clamp_min(TINY)
    peak = images.amax((1, 2, 3), keepdim=True)
    return images.add(cloud, alpha=weight) * (peak / (peak + weight))


def colour_cast(images: Tensor, rng: RowRNG, share: float) -> Tensor:
    """RGB `images` with red raised and blue lowered by that `share`, or by `rng` the reverse."""
    warmth = share * (2 * rng.uniform(1, 1, 1).round() - 1)
    return images * (1 + warmth * images.new_tensor([1, 0, -1]).view(3, 1, 1))
