"""What users' sources have in common: labelled entries, and how they fall into splits."""

import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from sagm_robust.core.errors import InputError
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


def check_count(count: int, source: Path) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{source} has over {MAX_IMAGES:,} images, the limit: give a part of it.")


def positions(entries: list[Entry], split: Split, source: Path, *, learnt: bool) -> list[int]:
    """Which entries make up `split`. What the source lacks is held out of its training images.

    An unsplit source is all test images, unless the model has `learnt` from it or is about to.
    """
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
        by_class[entries[position].label.casefold()].append(position)
    for members in by_class.values():
        members.sort(key=lambda at: zlib.crc32(entries[at].name.encode(errors="replace")))
        start = 0
        for name in lacking:
            end = min(start + max(1, round(_HELD_OUT[name] * len(members))), len(members) - 1)
            parts[name] += members[start:end]
            start = end
        parts["train"] += members[start:]
    if not parts[split]:
        raise InputError(f"{source} has too few images for a {split} split: add training images.")
    return sorted(parts[split])
