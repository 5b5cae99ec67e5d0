"""Weights for a user's network: safetensors, a state dict or a Lightning checkpoint."""

import argparse
import pathlib
import pickle
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sagm_robust.core.errors import InputError
from sagm_robust.core.extras import reason

# Lightning checkpoints often keep these among their hyperparameters.
_HARMLESS: list = [argparse.Namespace, pathlib.PosixPath, pathlib.PurePosixPath, pathlib.Path]
_NESTS = ("state_dict", "model_state_dict", "model", "net")


def load_state(network: nn.Module, path: Path) -> None:
    """Give `network` every one of its weights from `path`, running no code from the file."""
    tensors, wanted = _tensors(path), network.state_dict().keys()
    # Lightning, DDP and torch.compile put the names under a prefix, such as "model.".
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict, {"": tensors})
    for name, tensor in tensors.items():
        for dot in (at + 1 for at, letter in enumerate(name) if letter == "."):
            groups[name[:dot]][name[dot:]] = tensor
    fitting = [prefix for prefix, group in groups.items() if group.keys() == wanted]
    if len(fitting) > 1:
        raise InputError(
            f"{path} holds several such networks ({', '.join(fitting)}): save the one to judge."
        )
    try:
        network.load_state_dict(groups[fitting[0] if fitting else ""])
    except RuntimeError as error:
        raise InputError(f"{path} does not fit this network ({reason(error)}).") from error


def _tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"No weight file {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or needs code to load, which is never run: "
            "save the weights alone, with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # each reader fails in its own way on a cut-off file
        raise InputError(f"{path} is not a whole weight file ({reason(error)}).") from error
    for nest in _NESTS:
        if isinstance(stored, Mapping) and isinstance(stored.get(nest), Mapping):
            stored = stored[nest]
    if not isinstance(stored, Mapping):
        raise InputError(f"{path} holds no state dict: save model.state_dict() in it.")
    return {str(name): value for name, value in stored.items() if isinstance(value, Tensor)}
