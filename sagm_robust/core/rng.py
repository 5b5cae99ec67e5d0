"""Random numbers that depend on the seed and the image alone, never on the batch."""

import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

_WINDOWS = 2039
_PRIME = 2**31 - 1
_MOST_AHEAD = 2**17


def fingerprints(images: Tensor) -> list[int]:
    """A 32-bit checksum of the pixels of each of `images`."""
    return [zlib.crc32(row) for row in images.detach().flatten(1).cpu().contiguous().numpy()]


class SampleRNG:
    """A per-sample random number generator for a batch.

    Each call takes one shared pool, and an image reads the window of it that its key picks. So a
    call costs one gather, and an image's numbers depend only on how many calls came before. Code
    whose calls may be skipped for some batches takes its own `fork`.

    Each draw takes the `rows` to draw for, and the `shape` of one row's numbers.

    Args:
        keys: One whole number for each image.
        seed: Selects the stream.
    """

    def __init__(self, keys: Tensor, seed: int | str) -> None:
        self._keys, self._seed = keys % _PRIME, seed
        self._generator = torch.Generator().manual_seed(zlib.crc32(str(seed).encode()))
        self._ahead: dict[Callable[..., Tensor], tuple[Tensor, int]] = {}

    @classmethod
    def for_images(cls, images: Tensor, seed: int | str) -> "SampleRNG":
        """The stream of that `seed`, keyed by the checksums of `images`."""
        return cls(torch.tensor(fingerprints(images), device=images.device), seed)

    def fork(self, name: int | str) -> "SampleRNG":
        """An independent stream that starts afresh, the same for the same `name`."""
        return SampleRNG(self._keys, f"{self._seed}/{name}")

    def uniform(self, rows: Tensor, *shape: int) -> Tensor:
        """Draws from [0, 1), of shape `(len(rows), *shape)`."""
        return self._windows(torch.rand, rows, shape)

    def normal(self, rows: Tensor, *shape: int) -> Tensor:
        """Standard normal draws, of shape `(len(rows), *shape)`."""
        return self._windows(torch.randn, rows, shape)

    def integers(self, rows: Tensor, high: int, *shape: int) -> Tensor:
        """Whole numbers from 0 to `high - 1`, of shape `(len(rows), *shape)`."""
        return (self.uniform(rows, *shape) * high).long().clamp_max_(high - 1)

    def _pool(self, draw: Callable[..., Tensor], size: int) -> Tensor:
        """The next numbers. They come from the CPU, so that all devices agree, in growing lots."""
        ahead, lot = self._ahead.get(draw, (torch.empty(0), 0))
        if len(ahead) < size:
            lot = max(size, min(8 * lot, _MOST_AHEAD))
            ahead = draw(lot, generator=self._generator).to(self._keys.device)
        self._ahead[draw] = ahead[size:], lot
        return ahead[:size]

    def _windows(self, draw: Callable[..., Tensor], rows: Tensor, shape: tuple[int, ...]) -> Tensor:
        pool = self._pool(draw, math.prod(shape) + _WINDOWS)
        multiplier = int(torch.randint(1, _PRIME, (), generator=self._generator))
        starts = self._keys[rows] * multiplier % _PRIME % _WINDOWS
        windows = pool.unfold(0, math.prod(shape), 1)
        return windows.index_select(0, starts).view(len(rows), *shape)
