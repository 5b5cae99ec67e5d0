"""Named data sets, bundled samples and users' own images."""

from pathlib import Path

from sagm_robust.core.errors import InputError
from sagm_robust.core.spec import Spec
from sagm_robust.data.imageset import ImageSet
from sagm_robust.data.named import NAMED, AbsentError, Split, has_sample, load_named, load_sample
from sagm_robust.data.own import load_own


def load_data(
    source: str | None, split: Split, spec: Spec, *, data_dir: Path, download: bool = False
) -> ImageSet:
    """One split of `source`, prepared for a model that expects `spec`.

    Without a `source` it is the model's own data set, or the bundled sample if that is absent.
    """
    name = source or spec.dataset
    if name is None:
        raise InputError("This model names no data set: pass --dataset.")
    if name not in NAMED and Path(name).exists():
        return load_own(Path(name), split, spec)
    if name not in NAMED:
        raise InputError(f"Unknown data set {name!r}: choose from {', '.join(NAMED)}.")
    try:
        return load_named(name, split, data_dir, download=download)
    except AbsentError:
        if source or not has_sample(name):
            raise
        return load_sample(name, split)
