"""Everyday changes as a threat model: a finite set of changes and severities."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sagm_robust.core.description import ThreatInfo
from sagm_robust.core.errors import InputError, require_choice
from sagm_robust.core.rng import SampleRNG
from sagm_robust.core.threat import Region, ThreatModel
from sagm_robust.everyday.changes import CHANGES, KINDS, SEVERITIES
from sagm_robust.everyday.rng import RowRNG

_NAMES = list(CHANGES)


class Cell(NamedTuple):
    """One `change`, by its name, at one `severity`."""

    change: str
    severity: int


@dataclass(frozen=True, init=False)
class Corruptions(ThreatModel):
    """Noise, blur, bad light, compression and occlusion. See docs/everyday.md.

    An image's random draws are fixed by its pixels, so every model meets the same pictures.

    Args:
        changes: Names of changes, such as "jpeg", or of kinds, such as "blur". By default all.
        severities: Whole numbers from 1 to 5; by default all. 0 stands for no change.

    >>> Corruptions("compression", [1, 2])
    Corruptions(changes=('jpeg', 'pixelate'), severities=(1, 2))
    """

    changes: tuple[str, ...]
    severities: tuple[int, ...]

    def __init__(
        self,
        changes: str | Iterable[str] = tuple(CHANGES),
        severities: int | Iterable[int] = SEVERITIES,
    ) -> None:
        names = [changes] if isinstance(changes, str) else list(changes)
        levels = list(severities) if isinstance(severities, Iterable) else [severities]
        for name in names:
            require_choice("everyday change", name, [*KINDS, *CHANGES])
        if not names or not levels or any(level not in (0, *SEVERITIES) for level in levels):
            raise InputError(
                f"Give at least one change, and severities from 1 to 5, not {names} at {levels}."
            )
        chosen = (name for name, change in CHANGES.items() if {name, change.kind} & set(names))
        vars(self).update(changes=tuple(chosen), severities=tuple(sorted(set(map(int, levels)))))

    @classmethod
    def parse(cls, text: str) -> Self:
        """The threat that `text` spells after `everyday:`, such as "blur,jpeg,1-3"."""
        names, levels = [], list[int]()
        for word in filter(None, re.split(r"[\s,:]", text)):
            if not (span := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", word)):
                names.append(word)
            elif re.fullmatch("[1-5](-[1-5])?", word) and span[1] <= (last := span[2] or span[1]):
                levels += range(int(span[1]), int(last) + 1)
            else:
                raise InputError(f"Severities run from 1 to 5, as in everyday:1-3, not {word}.")
        return cls(names or CHANGES, levels or SEVERITIES)

    @property
    def radius(self) -> float:
        return float(self.severities[-1])

    def cells(self, shape: Sequence[int]) -> list[Cell]:
        """The changes and severities, mildest first, that apply to images of that `shape`."""
        names = [name for name in self.changes if shape[0] == 3 or not CHANGES[name].needs_colour]
        return [Cell(name, level) for level in self.severities if level for name in names]

    def bind(self, clean: Tensor, mask: Tensor | None = None) -> "Corrupted":
        if clean.ndim != 4:
            raise InputError(
                f"Everyday changes need pictures, not shape {tuple(clean.shape)}: "
                "pass a batch of shape (N, C, H, W)."
            )
        if not (cells := self.cells(clean.shape[1:])) and self.radius:
            raise InputError(f"{self.changes[0]} needs RGB images: choose another change.")
        return Corrupted(cells, clean, mask)

    def scaled(self, share: float) -> Self:
        levels = (min(round(level * share), SEVERITIES[-1]) for level in self.severities)
        return type(self)(self.changes, levels)

    def describe(self, shape: Sequence[int]) -> ThreatInfo:
        names, levels = self._words()
        spelled = ",".join([*names, *[levels] * (self.severities != SEVERITIES)])
        count = len({cell.change for cell in self.cells(shape)})
        what = ", ".join(names) or f"noise, blur, JPEG, bad light or another of {count} changes"
        return ThreatInfo(
            name=f"Everyday {spelled or 'changes'}",
            title="Worst of the everyday changes",
            spec=f"everyday:{spelled}".removesuffix(":"),
            meaning=f"pick the worst everyday change ({what}), at severity {levels} of 5",
            eps=self.radius,
            settings={
                "type": "Corruptions",
                "changes": ",".join(self.changes),
                "severities": levels,
            },
            empty=not count,
        )

    def _words(self) -> tuple[list[str], str]:
        """The changes, by their kind where it is whole, or none for all; and the severities."""
        partial = {change.kind for name, change in CHANGES.items() if name not in self.changes}
        names = (
            name if CHANGES[name].kind in partial else CHANGES[name].kind for name in self.changes
        )
        first, last = self.severities[0], self.severities[-1]
        unbroken = 0 < last - first < len(self.severities)
        levels = f"{first}-{last}" if unbroken else ",".join(map(str, self.severities))
        return list(dict.fromkeys(names)) if partial else [], levels


class Corrupted(Region):
    """`Corruptions` bound to a batch. Distances are severities.

    Parameters have shape (rows, 2): the change's position in `CHANGES`, and the severity.

    Args:
        cells: What is allowed, mildest first.
        clean: The batch.
        mask: True where pixels may change, in the shape of `clean`.
    """

    def __init__(self, cells: Sequence[Cell], clean: Tensor, mask: Tensor | None = None) -> None:
        super().__init__(clean, mask, origin=clean.new_zeros(len(clean), 2))
        points = [(_NAMES.index(name), severity) for name, severity in cells]
        self._points = clean.new_tensor([(0, 0), *points])
        self._rng = SampleRNG.for_images(clean, "everyday")

    def choices(self) -> Tensor:
        return self._points[1:]

    def sample(self, uniform: Tensor, rows: Tensor) -> Tensor:
        columns = [column.unique() for column in self._points[-max(1, len(self.choices())) :].T]
        places = (uniform * uniform.new_tensor([*map(len, columns)])).long().T
        picks = [c[p.clamp(0, len(c) - 1)] for c, p in zip(columns, places, strict=True)]
        return torch.stack(picks, 1)

    def project(self, parameters: Tensor, rows: Tensor) -> Tensor:
        return self._points[(parameters[:, None] - self._points).abs().sum(2).argmin(1)]

    def render(self, parameters: Tensor, rows: Tensor) -> Tensor:
        images, groups = self.clean[rows], dict[tuple[int, int], list[int]]()
        for place, (index, severity) in enumerate(self.project(parameters, rows).long().tolist()):
            if severity:
                groups.setdefault((index, severity), []).append(place)
        for (index, severity), group in groups.items():
            places = rows.new_tensor(group)
            # The severities of one change share their draws: the same fog grows thicker.
            rng = RowRNG(self._rng.fork(name := _NAMES[index]), rows[places], images.dtype)
            images[places] = CHANGES[name](images[places], rng, severity)
        return images if self.mask is None else images.where(self.mask[rows], self.clean[rows])

    def distance(self, parameters: Tensor, rows: Tensor) -> Tensor:
        return parameters[:, 1].abs()

    def contains(self, parameters: Tensor, rows: Tensor) -> Tensor:
        return (parameters == self.project(parameters, rows)).all(1)
