"""Built-in networks, weight files, and adapters for users' own models."""

from pathlib import Path

from sagm_robust.core.errors import InputError
from sagm_robust.models.classifier import Classifier
from sagm_robust.models.shipped import shipped
from sagm_robust.models.weights import load_weights


def load_model(source: str | Path) -> Classifier:
    """A shipped model by name, a weight file, or the folder that `train` wrote."""
    path = shipped().get(str(source), Path(source))
    if path.is_dir():
        path /= "model.safetensors"
    if not path.is_file():
        raise InputError(f"No model {source}: give a weight file or one of {', '.join(shipped())}.")
    return load_weights(path)
