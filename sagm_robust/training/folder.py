"""A training run's folder: new, resumed, or refused."""

import json
from pathlib import Path
from typing import Any

from sagm_robust.core.errors import InputError
from sagm_robust.core.files import atomic, numbered

FORMAT_VERSION = 1
WEIGHTS, CHECKPOINT, SETTINGS = "model.safetensors", "last.ckpt", "training.json"


def choose(out: Path | None, default: Path, settings: dict[str, Any]) -> Path:
    """`out`, or the first folder named like `default`: free, or with this run unfinished."""
    if out and (problem := _obstacle(out, settings)):
        raise InputError(f"{out} {problem}: choose another --out.")
    return out or next(f for f in numbered(default) if not _obstacle(f, settings))


def begin(folder: Path, settings: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with atomic(folder / SETTINGS) as scratch:
        scratch.write_text(_text(settings))


def _text(settings: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION} | settings, indent=1)


def _obstacle(folder: Path, settings: dict[str, Any]) -> str | None:
    if folder.is_file():
        return "is a file"
    if (folder / WEIGHTS).exists():
        return "already holds a trained model"
    if not (folder / CHECKPOINT).exists():
        return None
    try:
        earlier = json.loads((folder / SETTINGS).read_bytes())
    except (OSError, ValueError):
        return f"holds a {CHECKPOINT} that this command did not write"
    changed = [
        name for name, value in json.loads(_text(settings)).items() if earlier.get(name) != value
    ]
    return (
        f"holds an unfinished run with other settings ({', '.join(changed)})" if changed else None
    )
