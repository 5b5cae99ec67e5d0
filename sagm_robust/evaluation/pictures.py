"""Images that leave the run: thumbnails for the pages, and examples as PNG files."""

import math
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from sagm_robust.core.files import atomic
from sagm_robust.core.norms import unit
from sagm_robust.core.threat import LEVELS
from sagm_robust.evaluation.tables import Pictures

_SIDE = 160
_KEPT_VALUES = 2**22  # per kind of thumbnail and threat, however long the run


def thumbnails(
    clean: Tensor, attacked: Tensor, chunk: range, total: int, threat: int = 0
) -> Pictures:
    """Pictures of a chunk's share of rows, which are spread evenly over the run.

    Args:
        clean: The chunk's images.
        attacked: Their examples.
        chunk: Their rows.
        total: The images in the run.
        threat: The position of the examples' threat.
    """
    channels, size = _small_shape(clean)
    stride = math.ceil(total * channels * math.prod(size) / _KEPT_VALUES)
    kept = slice(-chunk.start % stride, None, stride)
    clean, attacked = clean[kept, :channels], attacked[kept, :channels]
    change = 0.5 + unit(attacked - clean, "linf") / 2
    return Pictures(
        row=np.array(chunk[kept], dtype=np.int64),
        threat=np.full(len(clean), threat),
        original=small_copies(clean),
        change=small_copies(change, "nearest"),  # averaging would hide it
        result=small_copies(attacked),
    )


def small_copies(images: Tensor, mode: str = "area") -> np.ndarray:
    """`images` as 8-bit thumbnails, made smaller by that `mode` of interpolation."""
    channels, size = _small_shape(images)
    return _bytes(F.interpolate(images[:, :channels].cpu(), size, mode=mode))  # a Mac's GPU cannot


def save_png(image: Tensor, path: Path) -> None:
    """Write one grey or colour `image` to `path`."""
    path.parent.mkdir(exist_ok=True)
    with atomic(path) as scratch:
        Image.fromarray(_bytes(image[None])[0]).save(scratch, "PNG")


def _small_shape(images: Tensor) -> tuple[int, list[int]]:
    scale = min(1, _SIDE / max(images.shape[2:]))
    size = [max(1, round(side * scale)) for side in images.shape[2:]]
    return 3 if images.shape[1] >= 3 else 1, size


def _bytes(images: Tensor) -> np.ndarray:
    """(N, H, W, 3), or (N, H, W) for grey images."""
    return (images * LEVELS).round().byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
