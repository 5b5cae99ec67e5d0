"""Names what differs between two runs, for comparing them and for resuming one."""

from collections.abc import Iterator

import numpy as np

from sagm_robust.evaluation.store import Record

# Settings whose defaults differ between releases. They change an attack's speed, not its strength.
_RETUNED = {"sagm": {"population": None}}


def incomparable(first: Record, second: Record) -> list[str]:
    """Differences in images, threat or attacks."""
    found = [*_images(first, second), *_settings("threat's", first["threat"], second["threat"])]
    names = [sorted(run["attacks"]) for run in (first, second)]
    if names[0] != names[1]:
        return [*found, f"the attacks ({' + '.join(names[0])} against {' + '.join(names[1])})"]
    for name in names[0]:
        settings = (
            run["attacks"][name]["settings"] | _RETUNED.get(name, {}) for run in (first, second)
        )
        found += _settings(f"{name} attack's", *settings)
    if not found and first["threat"]["target"] == "random" and first["seed"] != second["seed"]:
        found.append(f"the random targets (seed {first['seed']} against {second['seed']})")
    return found


def unresumable(first: Record, second: Record) -> list[str]:
    """All differences that would change a row."""
    own = [run["settings"] | {"seed": run["seed"]} for run in (first, second)]
    found = [*incomparable(first, second), *_settings("run's", *own)]
    if first["model"]["weights"] != second["model"]["weights"]:
        return ["the model's weights", *found]
    if not found and not _same_answers(first["model"], second["model"]):
        return ["the model's answers"]
    return found


def _images(first: Record, second: Record) -> Iterator[str]:
    if first["data"]["digest"] == second["data"]["digest"]:
        return
    clues = [
        {"count": run["images"], "seed": run["seed"]}
        | {key: run["data"][key] for key in ("name", "shape")}
        for run in (first, second)
    ]
    yield from list(_settings("images'", *clues)) or ["the images' pixels or labels"]


def _settings(owner: str, first: Record, second: Record) -> Iterator[str]:
    for key in first | second:
        if first.get(key) != second.get(key):
            yield f"the {owner} {key} ({_shown(first.get(key))} against {_shown(second.get(key))})"


def _shown(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) else "none" if value is None else str(value)


def _same_answers(first: Record, second: Record) -> bool:
    """Equal up to float rounding, and up to the noise of a model that answers at random."""
    old, new = np.array(first["answers"]), np.array(second["answers"])
    slack = 1e-3 * np.abs(old).max() + 4 * max(first["noise"], second["noise"])
    return old.shape == new.shape and bool(np.abs(old - new).max() <= slack)
