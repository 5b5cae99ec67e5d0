"""One batch under several threats and attacks: the path that evaluate and the callback share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor

from sagm_robust.attacks.sagm import SAGM
from sagm_robust.core.access import Access
from sagm_robust.core.attack import Attack, Strength
from sagm_robust.core.ball import Threat
from sagm_robust.core.goal import Target
from sagm_robust.core.norms import ORDERS, norm_of
from sagm_robust.core.result import Result, Symptom
from sagm_robust.core.scorer import Model, Scorer
from sagm_robust.core.threat import ThreatModel
from sagm_robust.evaluation.similarity import ssim
from sagm_robust.evaluation.tables import Attempts
from sagm_robust.everyday.sweep import Sweep, sweep
from sagm_robust.everyday.threat import Corruptions

SWEEP = "sweep"
"""The method under a threat of everyday changes. It tries them all, so no attack could add any."""
DEFAULT_ATTACKS = ("audit", "sagm")
_NEAR = 0.1  # of the clean margin; checked on validation images, with hardened networks


class AttackOptions(TypedDict, total=False):
    """The keywords of `Attack.__call__`.

    `seed`, `target`, `mask`, `batch_size` and `access` are described there.
    """

    seed: int
    target: Target
    mask: Tensor | None
    batch_size: int | None
    access: Access


@dataclass(frozen=True)
class BatchResults:
    """What the attacks found. Results are keyed by the threat's position and the attack's name.

    `results` holds them all, and `clean_predictions` the model's classes for the clean images.
    """

    results: dict[tuple[int, str], Result]
    trusted: dict[tuple[int, str], Result]
    """The results that the verdict rests on."""
    clean_predictions: Tensor
    correct: Tensor
    """Whether the model gets each clean image right."""
    robust: Tensor
    """Whether each image is right when clean, and survives every attack under every threat."""
    sweeps: list[Sweep]
    """Every answer under the threats that are everyday changes."""


def run_attacks(
    model: Model,
    images: Tensor,
    labels: Tensor,
    threats: Sequence[ThreatModel],
    attacks: Mapping[str, Attack],
    proved: Mapping[int, Tensor] | None = None,
    **options: Unpack[AttackOptions],
) -> BatchResults:
    """Run each attack under each threat, or `SWEEP` alone if it is `Corruptions`.

    If an attack found that the model answers at random, only its averaged answers count: the
    others may have been lucky. A targeted attack also breaks an image by any other wrong answer.

    Args:
        model: The classifier.
        images: The batch, in [0, 1].
        labels: Each image's true class.
        threats: The threat models.
        attacks: The attacks, by name.
        proved: By a threat's position, the images that are proved under it. Attacks skip them.
        options: Passed to every attack.
    """
    scorer = model if isinstance(model, Scorer) else Scorer(model)
    results, sweeps = {}, []
    for index, threat in enumerate(threats):
        if isinstance(threat, Corruptions):
            found = sweep(
                scorer, images, labels, threat, averaged=True, budget=budget_of(attacks),
                seed=options.get("seed", 0), mask=options.get("mask"),
                batch_size=options.get("batch_size"),
                access=options.get("access", Access.GRADIENTS),
            )  # fmt: skip
            sweeps.append(found)
            results[index, SWEEP] = found.result
        else:
            for name, attack in attacks.items():
                run = partial(attack, scorer, **options)
                skip = None if attack.minimises else (proved or {}).get(index)
                if name == DEFAULT_ATTACKS[1] and spares(attacks, threat):
                    far = _far_from_breaking(results[index, DEFAULT_ATTACKS[0]])
                    skip = far if skip is None else skip | far
                results[index, name] = _skipping(run, images, labels, threat, skip)
    random = int(Symptom.RANDOM_ANSWERS)
    trusted = {key: r for key, r in results.items() if (r.symptoms & random).any()}
    averaged = {name == SWEEP for _, name in trusted}  # a sweep cannot stand in for the attacks
    trusted |= {key: r for key, r in results.items() if (key[1] == SWEEP) not in averaged}
    clean = next(iter(trusted.values())).clean_predictions
    held = torch.stack([clean, *(result.predictions for result in trusted.values())]) == labels
    return BatchResults(results, trusted, clean, held[0], held.all(0), sweeps)


def spares(attacks: Mapping[str, Attack], threat: ThreatModel) -> bool:
    """Whether `attacks` are the usual pair and `threat` a ball, so that SAGM skips some images."""
    if tuple(attacks) != DEFAULT_ATTACKS or not isinstance(threat, Threat):
        return False
    audit, sagm = attacks.values()
    return audit.strength == Strength.ADAPTIVE and audit.queries is None and sagm == SAGM()


def _far_from_breaking(audit: Result) -> Tensor:
    """Images that the audit, with its own SAGM, left with a wide margin and with no symptom."""
    return ~audit.success & (audit.symptoms == 0) & (audit.margins > _NEAR * audit.clean_margins)


def _skipping(
    run: Callable[..., Result],
    images: Tensor,
    labels: Tensor,
    threat: ThreatModel,
    skip: Tensor | None,
) -> Result:
    """An image that is skipped gets the one query that a radius of zero takes."""
    if skip is None or not skip.any():
        return run(images, labels, threat)
    left = run(images[~skip], labels[~skip], threat)
    skipped = run(images[skip], labels[skip], threat.scaled(0))
    return Result.concatenate([left, skipped])[skip.argsort(stable=True).argsort()]


def budget_of(attacks: Mapping[str, Attack]) -> int | None:
    """The most queries that any of `attacks` may spend on an image, if all have a limit."""
    budgets = [attack.queries or 0 for attack in attacks.values()]
    return max(budgets) if budgets and all(budgets) else None


def attempts_of(
    result: Result, clean: Tensor, *, method: str = "", threat: int = 0, start: int = 0
) -> Attempts:
    """One attack's rows.

    Args:
        result: What it found.
        clean: The images that it started from.
        method: Its name.
        threat: The threat's position in the run.
        start: The row of the first image.
    """
    columns = {
        "success": result.success,
        "prediction": result.predictions,
        "target": result.targets,
        "queries": result.queries,
        "gradients": result.gradients,
        "found_at": result.found_at,
        "distance": result.distances,
        "ssim": ssim(result.images, clean),
        "symptoms": result.symptoms,
        "exhausted": result.exhausted,
    } | {norm: norm_of(result.images - clean, norm) for norm in ORDERS}
    return Attempts(
        row=start + np.arange(len(clean)),
        threat=np.full(len(clean), threat),
        method=np.full(len(clean), method),
        **{name: column.numpy(force=True) for name, column in columns.items()},
    )
