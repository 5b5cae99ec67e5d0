"""A user's own images, from class folders, a CSV or arrays, as an `ImageSet`."""

from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from sagm_robust.core.errors import InputError
from sagm_robust.core.spec import Spec
from sagm_robust.data.folders import list_folders
from sagm_robust.data.imageset import ImageSet
from sagm_robust.data.labels import class_list, match
from sagm_robust.data.listing import positions
from sagm_robust.data.named import NAMED, Split
from sagm_robust.data.pictures import fit, read_picture
from sagm_robust.data.reader import Reader, choose_shape

_CACHE_BYTES = {"train": 2**29, "validation": 2**27, "test": 2**25}


def load_own(path: Path, split: Split, spec: Spec) -> ImageSet:
    entries, names = list_folders(path)

    def picture(index: int) -> Image.Image:
        return read_picture(path / entries[index].name)

    def load(index: int) -> Tensor:
        return fit(picture(index), spec)

    chosen = positions(entries, split, path, learnt=not (spec.classes or spec.trained))
    known = spec if spec.classes else class_list(names, spec, path)
    outputs = match((entries[index].label for index in chosen), known, path)
    shape = choose_shape(picture, len(entries), spec, path)
    spec = replace(spec, shape=shape)
    return ImageSet(
        name=path.resolve().name,
        classes=known.classes,
        shape=shape,
        labels=torch.tensor([outputs[entries[index].label] for index in chosen]),
        ids=torch.tensor(chosen),
        read=Reader(load, shape, _CACHE_BYTES[split]),
        name_of=lambda index: entries[index].name,
    )
