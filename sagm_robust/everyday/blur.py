"""Blur from a lens that is out of focus, a camera that moves, or one that zooms."""

import math

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional as F

from sagm_robust.everyday.rng import RowRNG

_ZOOMS = 11  # as many as the common-corruptions benchmark averages at most severities at 224 pixels


def defocus_blur(images: Tensor, rng: RowRNG, reach: float) -> Tensor:
    """`images` averaged over a disc that passes each pixel's edge by `reach`. `rng` is unused."""
    steps = torch.arange(-math.ceil(reach), math.ceil(reach) + 1).to(images)
    disc = (1 + reach - steps[:, None].hypot(steps)).clamp(0, 1)
    return _filtered(images, disc[None])


def motion_blur(images: Tensor, rng: RowRNG, sigma: float) -> Tensor:
    """`images` with a half-Gaussian trail of `sigma` pixels, at an angle from `rng`."""
    reach = math.ceil(3 * sigma)
    steps, side = torch.arange(reach + 1).to(images), 2 * reach + 1
    angles = (rng.uniform(1) - 0.5) * math.pi / 2
    down, right = ((steps * way).round().long() + reach for way in (angles.sin(), angles.cos()))
    weights = (-0.5 * (steps / sigma).square()).exp().expand(len(images), -1)
    trails = images.new_zeros(len(images), side * side).scatter_add(1, down * side + right, weights)
    return _filtered(images, trails.view(-1, side, side))


def zoom_blur(images: Tensor, rng: RowRNG, zoom: float) -> Tensor:
    """`images` averaged over enlargements from none to the share `zoom`. `rng` is unused."""
    planes = images.flatten(0, 1)[None]  # as one image, so that all share a grid
    grid = F.affine_grid(torch.eye(2, 3)[None].to(images), list(planes.shape), align_corners=False)
    total = planes.clone()
    for step in range(1, _ZOOMS):
        scale = 1 + zoom * step / (_ZOOMS - 1)
        total += F.grid_sample(planes, grid / scale, padding_mode="border", align_corners=False)
    return total.view(images.shape) / _ZOOMS


def _filtered(images: Tensor, kernels: Tensor) -> Tensor:
    """Convolve with one odd, square kernel, or one for each image. Edges are repeated outwards.

    By FFT, since the kernels grow with the image.
    """
    side, (height, width) = kernels.shape[-1], images.shape[2:]
    padded = F.pad(images, [side // 2] * 4, mode="replicate")
    size = [next_fast_len(length, real=True) for length in padded.shape[2:]]
    kernels = kernels[:, None] / kernels.sum((1, 2)).view(-1, 1, 1, 1)
    full = torch.fft.irfft2(torch.fft.rfft2(padded, size) * torch.fft.rfft2(kernels, size), size)
    return full[..., side - 1 : side - 1 + height, side - 1 : side - 1 + width]
