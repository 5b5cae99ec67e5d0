"""Detail that is lost to compression or low resolution, or hidden behind something."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sagm_robust.core.threat import LEVELS
from sagm_robust.everyday.rng import RowRNG

_COVER, _DIRT = 0.5, 0.2  # grey levels
_DIRT_CELLS = 12


def jpeg(images: Tensor, rng: RowRNG, quality: float) -> Tensor:
    """`images` saved as JPEG at that `quality`, and read again. `rng` is unused.

    Pillow does it, as torchvision's codecs are deprecated. Unless there are three channels, each
    is a grey picture.
    """
    pixels = (images * LEVELS).round().byte().cpu()
    colour = images.shape[1] == 3
    pictures = (pixels.permute(0, 2, 3, 1) if colour else pixels.flatten(0, 1)).numpy()
    read = torch.from_numpy(np.stack([_through_jpeg(one, round(quality)) for one in pictures]))
    return (read.permute(0, 3, 1, 2) if colour else read.view(images.shape)).to(images) / LEVELS


def pixelate(images: Tensor, rng: RowRNG, scale: float) -> Tensor:
    """`images` averaged down to `scale` of each side, and enlarged as blocks. `rng` is unused."""
    for axis in 2, 3:
        length = images.shape[axis]
        count = max(1, int(length * scale + 1e-6))
        blocks = (2 * torch.arange(length, device=images.device) + 1) * count // (2 * length)
        lines = images.movedim(axis, 0)
        sums = lines.new_zeros(count, *lines.shape[1:]).index_add_(0, blocks, lines)
        images = (sums / blocks.bincount().view(-1, 1, 1, 1))[blocks].movedim(0, axis)
    return images


def cover(images: Tensor, rng: RowRNG, share: float) -> Tensor:
    """`images` behind a grey square whose side is that `share` of theirs, placed by `rng`."""
    side = max(1, round(share * min(images.shape[2:])))
    inside = []
    for length in images.shape[2:]:
        start = (rng.uniform(1) * (length - side + 1)).floor()
        offsets = torch.arange(length, device=images.device) - start
        inside.append((offsets >= 0) & (offsets < side))
    return images.masked_fill(inside[0][:, None, :, None] & inside[1][:, None, None], _COVER)


def dirt(images: Tensor, rng: RowRNG, share: float) -> Tensor:
    """`images` with dark blots from `rng` over that `share` of their area."""
    field = rng.smooth(_DIRT_CELLS, (images.shape[2], images.shape[3]))
    level = field.flatten(1).kthvalue(max(1, round(share * field[0].numel()))).values
    return images.masked_fill(field <= level.view(-1, 1, 1, 1), _DIRT)


def _through_jpeg(picture: np.ndarray, quality: int) -> np.ndarray:
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))
