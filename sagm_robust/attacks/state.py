"""The base of every attack's per-image state, which shrinks as images finish."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor

from sagm_robust.core.norms import per_image
from sagm_robust.core.oracle import Oracle


@dataclass
class BatchState:
    """A dataclass in which every tensor has one entry per image, along its first axis.

    A field that is itself a `BatchState` follows the same images. Other fields are shared.
    """

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The images of all `parts`, in order. Every field must be a tensor."""
        columns = (torch.cat([getattr(part, f.name) for part in parts]) for f in fields(cls))
        return cls(*columns) if len(parts) > 1 else parts[0]

    def __getitem__(self, places: slice | Tensor) -> Self:
        """The state of some images: a view for a slice, else a copy."""
        return replace(self, **{name: value[places] for name, value in self.columns()})

    def chunks(self, count: int, size: int) -> Iterator[tuple[slice, Self]]:
        """The state of all `count` images in views of at most `size`, each with its places."""
        for start in range(0, count, size):
            places = slice(start, start + size)
            yield places, self[places] if size < count else self

    def keep(self, wanted: Tensor) -> bool:
        """Drop all but the `wanted` images, and say whether any are left."""
        if len(places := wanted.nonzero()[:, 0]) < len(wanted):
            for owner, name, values in self._tensors():
                setattr(owner, name, values.index_select(0, places))
        return len(places) > 0

    def compact(self, wanted: Tensor) -> bool:
        """`keep` the `wanted` images in place, by moving the last ones into the gaps.

        It is quicker for a large state, but no two of its tensors may share memory.
        """
        left = int(wanted.sum())
        if left < len(wanted):
            order = wanted.int().argsort(stable=True)  # the unwanted first; no wait for a count
            most = min(left, len(wanted) - left)
            gaps, movers = order[:most], order.flip(0)[:most]
            for owner, name, x in self._tensors():
                setattr(owner, name, x.index_copy_(0, gaps, x.index_select(0, movers))[:left])
        return left > 0

    def update_where(self, chosen: Tensor, **values: Tensor) -> None:
        """For the `chosen` images, replace the entries of the fields that `values` names."""
        for name, value in values.items():
            setattr(self, name, torch.where(per_image(chosen, value), value, getattr(self, name)))

    def columns(self) -> Iterator[tuple[str, Any]]:
        """The name and value of each field that has an entry for each image."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return ((name, value) for name, value in values if isinstance(value, Tensor | BatchState))

    def _tensors(self) -> Iterator[tuple["BatchState", str, Tensor]]:
        for name, value in self.columns():
            yield from [(self, name, value)] if isinstance(value, Tensor) else value._tensors()


@dataclass
class ActiveRows(BatchState):
    """The state of the images that an attack is still working on.

    Args:
        rows: (images,) Their positions in the oracle's batch.
    """

    rows: Tensor

    def drop_finished(self, oracle: Oracle, cost: int = 1) -> bool:
        """Drop rows that `oracle` has finished or that cannot afford `cost`; are any left?"""
        return self.keep(oracle.unfinished(self.rows, cost))

    def while_active(self, oracle: Oracle, steps: Iterable[Any], cost: int = 1) -> Iterator[Any]:
        """Each of `steps`, after `drop_finished` with `oracle` and `cost`, while rows are left."""
        return takewhile(lambda _: self.drop_finished(oracle, cost), steps)


@dataclass
class Iterate(ActiveRows):
    """The current point of an iterative attack.

    Args:
        images: (images, ...) The point.
    """

    images: Tensor


@dataclass
class MomentumIterate(Iterate):
    """A point that moves with momentum.

    Args:
        velocity: (images, ...) The decayed sum of past gradients.
    """

    velocity: Tensor
