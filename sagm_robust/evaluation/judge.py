"""One batch under several attacks: the path that the command line and the callback share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sagm_robust.core.attack import Attack
from sagm_robust.core.result import Result
from sagm_robust.core.scorer import Model, Scorer
from sagm_robust.core.threat import Threat


@dataclass(frozen=True)
class Judgement:
    results: dict[str, Result]
    correct: Tensor
    """Whether the model gets each clean image right."""
    robust: Tensor
    """Whether each image is right when clean and survives every attack."""


def judge(
    model: Model,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    attacks: Mapping[str, Attack],
    **options: Any,
) -> Judgement:
    """Run each attack on the batch. `options` are those of `Attack.__call__`."""
    scorer = model if isinstance(model, Scorer) else Scorer(model)
    results = {
        name: attack(scorer, images, labels, threat, **options) for name, attack in attacks.items()
    }
    correct = next(iter(results.values())).clean_predictions == labels
    broken = torch.stack([result.success for result in results.values()]).any(0)
    return Judgement(results, correct, correct & ~broken)
