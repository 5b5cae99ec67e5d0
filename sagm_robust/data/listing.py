"""What users' sources have in common: labelled entries, and how they fall into splits."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from torch import Tensor

from sagm_robust.core.errors import InputError
from sagm_robust.data.labels import plain
from sagm_robust.data.named import Split

MAX_IMAGES = 2_000_000
SPLITS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_HELD_OUT = {"test": 0.15, "validation": 0.1}


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    """A picture's path from the source's folder, or an array's name and row."""
    label: str
    split: Split | None = None

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.name.encode(errors="replace"))


@dataclass(frozen=True, kw_only=True)
class Listing:
    path: Path
    entries: list[Entry]
    picture: Callable[[int], Image.Image]
    """From an entry's position to its picture, in 8-bit grey or RGB."""
    array: Callable[[int], Tensor] | None = None
    """Its exact pixels, where the source holds arrays."""
    classes: tuple[str, ...] | None = None
    """The class names in order, where the source lists them."""
    empty_classes: tuple[str, ...] = ()

    def marks(self, chosen: list[int]) -> str:
        """Checksums by which a few of the entries are known again, even in a moved folder."""
        return "".join(f"{self._mark(at)} " for at in chosen[:: max(1, len(chosen) // 8)])

    def is_marked(self, marks: str) -> bool:
        names = {int(mark.partition("-")[0], 16) for mark in marks.split()}
        suspects = (at for at, entry in enumerate(self.entries) if entry.checksum in names)
        return bool(names) and any(self._mark(at) in marks for at in suspects)

    def _mark(self, at: int) -> str:
        return f"{self.entries[at].checksum:08x}-{zlib.crc32(self.picture(at).tobytes()):08x}"


def check_count(count: int, source: Path) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{source} has over {MAX_IMAGES:,} images, the limit: give a part of it.")


def positions(listing: Listing, split: Split, *, learnt: bool) -> list[int]:
    """Which entries make up `split`. What the source lacks is held out of its training images.

    An unsplit source is all test images, unless the model has `learnt` from it or is about to.
    """
    entries, source = listing.entries, listing.path
    parts: dict[str, list[int]] = defaultdict(list)
    for position, entry in enumerate(entries):
        parts[entry.split or "train"].append(position)
    if split == "test" and not learnt and set(parts) == {"train"}:
        return parts["train"]
    if "test" not in parts and "validation" in parts:  # ImageNet's layout
        parts["test"] = parts.pop("validation")
    lacking = [name for name in _HELD_OUT if name not in parts]
    by_class = defaultdict(list)
    for position in parts.pop("train", []):
        by_class[plain(entries[position].label)].append(position)
    for members in by_class.values():
        members.sort(key=lambda at: entries[at].checksum)
        start = 0
        for name in lacking:
            end = min(start + max(1, round(_HELD_OUT[name] * len(members))), len(members) - 1)
            parts[name] += members[start:end]
            start = end
        parts["train"] += members[start:]
    if not parts[split]:
        raise InputError(f"{source} has too few images for a {split} split: add training images.")
    return sorted(parts[split])
