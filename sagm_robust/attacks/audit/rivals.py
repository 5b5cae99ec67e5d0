"""Ranks the wrong classes of a model that has too many to attack them all.

A class with a low score may still be near, if its score moves fast. So classes are ranked by
margin over gradient size, as in MALT (Melamed et al. 2024, arXiv:2407.02240).
"""

import torch
from torch import Tensor

from sagm_robust.core.norms import DUALS, TINY, norm_of
from sagm_robust.core.oracle import LpOracle

_POOL = 4  # the classes that are measured, for each that is wanted


def nearest_rivals(oracle: LpOracle, rows: Tensor, count: int) -> Tensor | None:
    """`count` rivals for each image of `oracle`, measured for `rows`; None if there are few.

    The first is the one that has come nearest so far.
    """
    goal, rows = oracle.goal, oracle.active(among=rows)
    pool = goal.rivals(oracle.best_logits, _POOL * count)
    if pool.shape[1] <= count or not len(rows):
        return None
    distances = torch.zeros_like(pool, dtype=oracle.margins.dtype)
    for first in range(1, pool.shape[1], count):  # a few gradients at a time, to bound memory
        some = slice(first, first + count)

        def leads(logits: Tensor, own: Tensor, some: slice = some) -> Tensor:
            return logits.gather(1, goal.labels[own, None]) - logits.gather(1, pool[own, some])

        if len(rows := oracle.active(among=rows)):
            answer, gradients = oracle.ask_gradient(oracle.clean[rows], rows, leads)
            sizes = norm_of(gradients.flatten(0, 1), DUALS[oracle.threat.norm])
            distances[rows, some] = leads(answer.logits, rows) / (sizes.view(len(rows), -1) + TINY)
    return pool.gather(1, distances.argsort(dim=1, stable=True)[:, :count])
