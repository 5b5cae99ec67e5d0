"""Sensor noise. Every function here, and in its sister modules, is an `Effect`."""

import torch
from torch import Tensor

from sagm_robust.everyday.rng import RowRNG


def gaussian_noise(images: Tensor, rng: RowRNG, std: float) -> Tensor:
    """`images` plus normal noise from `rng`, with the standard deviation `std`."""
    return images.add(rng.normal(*images.shape[1:]), alpha=std)


def shot_noise(images: Tensor, rng: RowRNG, photons: float) -> Tensor:
    """`images` as Poisson counts from `rng`, where white stands for so many `photons`."""
    return rng.poisson(images * photons) / photons


def impulse_noise(images: Tensor, rng: RowRNG, share: float) -> Tensor:
    """`images` with that `share` of their values, picked by `rng`, set to 0 or 1."""
    uniform = rng.uniform(*images.shape[1:])
    return torch.where(uniform < share, (uniform < share / 2).to(images), images)
