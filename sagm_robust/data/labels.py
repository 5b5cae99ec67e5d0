"""Maps a data set's class names to a model's outputs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from sagm_robust.core.errors import InputError
from sagm_robust.core.imagenet import imagenet_classes
from sagm_robust.core.spec import Spec

MAX_CLASSES = 100_000
_WORDNET_ID = re.compile(r"[nN]\d{8}")


def read_text(path: Path) -> str:
    """The contents of the UTF-8 file at `path`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text: save it with that encoding (in Excel, as 'CSV UTF-8')."
        ) from None


def listed_classes(folder: Path) -> tuple[str, ...] | None:
    """The names in the classes.txt of `folder`, if it has one."""
    if not (path := folder / "classes.txt").is_file():
        return None
    return tuple(filter(None, map(str.strip, read_text(path).splitlines()))) or None


def class_list(names: Iterable[str], spec: Spec, source: str) -> Spec:
    """Infer the classes of a model that names none: numbers as they are, and names sorted.

    Args:
        names: The labels in the data set.
        spec: What the model says of itself, such as its number of outputs.
        source: The data set, for error messages.
    """
    distinct = list({plain(name): name for name in sorted(set(names), reverse=True)}.values())
    if len(distinct) > MAX_CLASSES:
        raise InputError(f"{source} has over {MAX_CLASSES:,} classes, the limit: check its labels.")
    numbers = [number for name in distinct if (number := _number(name)) is not None]
    if len(numbers) < len(distinct):
        distinct.sort()
    elif spec.trained:
        count = spec.outputs or min(max(numbers) + 1, MAX_CLASSES)
        return Spec(classes=tuple(map(str, range(max(2, count)))))
    else:
        distinct = [name for _, name in sorted(zip(numbers, distinct, strict=True))]
    if spec.outputs == 1000 and all(map(_WORDNET_ID.fullmatch, distinct)):
        classes, aliases = imagenet_classes()
        return Spec(classes=classes, aliases=aliases)
    if spec.outputs not in (None, len(distinct)):
        raise InputError(
            f"The model has {spec.outputs} unnamed classes and {source} has {len(distinct)}: "
            "list the model's classes in a classes.txt there, one a line, in its own order."
        )
    if len(distinct) < 2:
        raise InputError(f"{source} has only the class {distinct[0]!r}: give at least two.")
    return Spec(classes=tuple(distinct))


def match(names: Iterable[str], spec: Spec, source: str, *, numbers: bool = True) -> dict[str, int]:
    """Find the output for each label: by a class's name or alias in any spelling, or by number.

    Args:
        names: The labels in the data set.
        spec: The model's classes and aliases.
        source: The data set, for error messages.
        numbers: Whether a label that is a number may stand for the output of that index.
    """
    assert spec.classes
    exact, loose, synonyms = defaultdict(set), defaultdict(set), defaultdict(set)
    for index, name in (*enumerate(spec.classes), *enumerate(spec.aliases or ())):
        exact[name].add(index)
        loose[plain(name)].add(index)
        for word in name.split(","):
            synonyms[plain(word)].add(index)
    # Where classes are themselves called 1 to 10, a stray 0 must not pass for an index.
    numbers &= all(_number(name) in (None, index) for index, name in enumerate(spec.classes))
    outputs = {}
    for name in sorted(set(names)):
        candidates = exact.get(name) or loose.get(plain(name)) or synonyms.get(plain(name))
        number = _number(name)
        if not candidates and numbers and number is not None and number < len(spec.classes):
            candidates = {number}
        if not candidates:
            raise InputError(
                f"The class {name!r} in {source} is none of the model's ({_some(spec.classes)}): "
                "rename it, give data that belongs to this model, or fit the model to these "
                "classes with `sagm-robust train`."
            )
        if len(candidates) > 1:
            raise InputError(
                f"The class {name!r} in {source} fits the outputs {sorted(candidates)}: "
                "name it by its number."
            )
        (outputs[name],) = candidates
    return outputs


def index_outputs(
    indices: Collection[int], names: tuple[str, ...] | None, spec: Spec, source: str
) -> tuple[tuple[str, ...], dict[int, int]]:
    """The classes to report, and the output for each class index of a data set.

    Args:
        indices: The labels in the data set.
        names: The data set's class names, by index, if it has any.
        spec: What the model says of its classes.
        source: The data set, for error messages.
    """
    check_indices(indices, names or spec.classes, source)
    same = {index: index for index in indices}
    if not names:
        return spec.classes or tuple(map(str, range(max(indices) + 1))), same
    if not spec.classes:
        # Some of a model's classes can be placed only if their names say which outputs they are.
        placed = all(_number(name) is not None or _WORDNET_ID.fullmatch(name) for name in names)
        if spec.outputs in (None, len(names)) or not placed:
            return names, same
        spec = class_list(names, spec, source)
    assert spec.classes
    if list(map(plain, names)) == list(map(plain, spec.classes)):  # ImageNet has two cranes
        return spec.classes, same
    outputs = match((names[index] for index in indices), spec, source)
    return spec.classes, {index: outputs[names[index]] for index in indices}


def check_indices(indices: Collection[int], classes: Sequence[str] | None, source: str) -> None:
    """Refuse `source` if any of its class `indices` is negative or past the end of `classes`."""
    count = len(classes) if classes else MAX_CLASSES
    for index in min(indices), max(indices):
        if not 0 <= index < count:
            raise InputError(
                f"A label is {index} in {source}: class indices start at 0, and end at {count - 1}."
            )


def label_names(labels: np.ndarray, source: object) -> list[str]:
    """The `labels` of `source` as text. Each is a whole number, a name or a one-hot row."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    numeric = labels.dtype.kind in "biuf"
    if numeric:
        valid = (np.isfinite(labels) & (labels == labels // 1)).all()
    else:
        valid = all(isinstance(label, str | bytes) for label in labels.flat)
    if labels.ndim != 1 or not valid:
        raise InputError(f"{source} needs one label per image: a whole number, a name or one-hot.")
    return (labels.astype(int) if numeric else labels).astype(str).tolist()


def plain(name: str) -> str:
    """Normalise `name`: drop differences of case, spacing, Unicode form and leading zeros."""
    if (number := _number(name)) is not None:
        return str(number)
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"[\s_/]+|(?<=\w)-(?=\w)", " ", folded)


def _number(name: str) -> int | None:
    whole = re.fullmatch(r"\s*([0-9]{1,18})([.,]00?)?\s*", name)
    return int(whole[1]) if whole else None


def _some(classes: Sequence[str]) -> str:
    shown = (name.partition(",")[0] for name in classes[:10])  # ImageNet's list their synonyms
    return ", ".join(shown) + (", ..." if len(classes) > 10 else "")
