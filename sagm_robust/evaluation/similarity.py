"""How alike two images look."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_REACH, _SIGMA = 5, 1.5
_BELL = [math.exp(-0.5 * (offset / _SIGMA) ** 2) for offset in range(-_REACH, _REACH + 1)]
_TAPS = [height / sum(_BELL) for height in _BELL]
_VALUES = 2**17  # of each image batch at a time, so that the five planes stay in cache


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """torchmetrics' SSIM for each pair; NaN where the images are under 6×6 pixels.

    The Gaussian window is applied along each axis in turn: 22 operations a pixel, not 121.
    """
    if first.ndim != 4 or min(first.shape[2:]) <= _REACH or not len(first):
        return first.new_full((len(first),), torch.nan)
    size = max(1, _VALUES // first[0].numel())
    pairs = zip(first.float().split(size), second.float().split(size), strict=True)
    with torch.autocast(first.device.type, enabled=False):
        return torch.cat([_ssim(*pair) for pair in pairs])


def _ssim(x: Tensor, y: Tensor) -> Tensor:
    """Wang et al. 2004, Eq. 13, for pixels in [0, 1]."""
    planes = F.pad(torch.cat([x, y, x * x, y * y, x * y]), [_REACH] * 4, mode="reflect")
    mean_x, mean_y, xx, yy, xy = _blurred(_blurred(planes, 2), 3).chunk(5)
    spread = (xx - mean_x**2).clamp_min(0) + (yy - mean_y**2).clamp_min(0)
    brightness = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    structure = (2 * (xy - mean_x * mean_y) + 0.03**2) / (spread + 0.03**2)
    return (brightness * structure).mean((1, 2, 3))


def _blurred(planes: Tensor, axis: int) -> Tensor:
    length = planes.shape[axis] - 2 * _REACH
    total = planes.narrow(axis, 0, length) * _TAPS[0]
    for offset, tap in enumerate(_TAPS[1:], 1):
        total.add_(planes.narrow(axis, offset, length), alpha=tap)
    return total
