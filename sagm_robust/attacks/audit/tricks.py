"""Finds what makes a model look more robust than it is, and undoes it where that can be done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sagm_robust.core.oracle import Oracle
from sagm_robust.core.result import Symptom
from sagm_robust.core.scorer import Scorer, differ

_REPEATS = 16
_SATURATED = 100  # a lead in logits past which float32 probabilities are exactly 0 and 1
_STAIRCASES = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("round", "floor", "ceil", "trunc")
}


def average_if_random(oracle: Oracle) -> None:
    """If two passes disagree, start again with every answer averaged over many."""
    rows = oracle.active()
    logits = oracle.clean_logits[rows]
    # The first answers came from another batch, which may round otherwise: so ask up to twice.
    for _ in range(2):
        if not oracle.unfinished(rows).any() or oracle.queries.max() >= oracle.budget:
            return
        earlier, logits = logits, oracle.peek(rows)
        if not differ(earlier, logits):
            return
    oracle.note(oracle.rows, Symptom.RANDOM_ANSWERS)
    if repeats := min(_REPEATS, (oracle.budget - int(oracle.queries.max())) // 8):
        oracle.repeats = repeats
        oracle.start_from(oracle.peek(oracle.rows))


def note_saturation(oracle: Oracle) -> None:
    oracle.note(oracle.rows[oracle.margins > _SATURATED], Symptom.SATURATED)


@contextmanager
def seeing_through(oracle: Oracle) -> Iterator[None]:
    """The same answers, but rounding passes gradients on as if it were absent (BPDA)."""
    plain, oracle.scorer = oracle.scorer, _SeeThrough(oracle.scorer)
    try:
        yield
    finally:
        oracle.scorer = plain


class _SeeThrough(Scorer):
    def __init__(self, scorer: Scorer) -> None:
        super().__init__(scorer.model)
        self.probabilities = scorer.probabilities

    def __call__(self, images: Tensor) -> Tensor:
        if not images.requires_grad:
            return super().__call__(images)
        with _StraightThrough():
            return super().__call__(images)


class _StraightThrough(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **(kwargs or {}))
        if function in _STAIRCASES and args and output.requires_grad:
            return output.detach() + (args[0] - args[0].detach())
        return output
