"""Ranks the wrong classes of a model, and descends toward several of them at once.

A class with a low score may still be near, if its score moves fast. So classes are ranked by
margin over gradient size, as in MALT (Melamed et al. 2024, arXiv:2407.02240).
"""

from itertools import count

import torch
from torch import Tensor

from sagm_robust.attacks.audit.smoothing import softly
from sagm_robust.attacks.momentum import MomentumPGD
from sagm_robust.attacks.state import Iterate
from sagm_robust.core.norms import DUALS, TINY, norm_of
from sagm_robust.core.oracle import Answer, LpOracle

_FEW = 10  # classes, whose scores rank them well enough
_POOL = 4  # the classes that are measured, for each that is wanted


def nearest_rivals(oracle: LpOracle, rows: Tensor, wanted: int) -> Tensor | None:
    """The `wanted` rivals for each image of `oracle`, measured for `rows`; None if there are few.

    The first is the one that has come nearest so far.
    """
    goal, rows = oracle.goal, oracle.active(among=rows)
    pool = goal.rivals(oracle.best_logits, _POOL * wanted)
    if oracle.best_logits.shape[1] <= _FEW or pool.shape[1] <= wanted or not len(rows):
        return None
    distances = torch.zeros_like(pool, dtype=oracle.margins.dtype)
    for first in range(1, pool.shape[1], wanted):  # a few gradients at a time, to bound memory
        some = slice(first, first + wanted)

        def leads(logits: Tensor, own: Tensor, some: slice = some) -> Tensor:
            return logits.gather(1, goal.labels[own, None]) - logits.gather(1, pool[own, some])

        if len(rows := oracle.active(among=rows)):
            answer, gradients = oracle.ask_gradient(oracle.clean[rows], rows, leads)
            sizes = norm_of(gradients.flatten(0, 1), DUALS[oracle.threat.norm])
            distances[rows, some] = leads(answer.logits, rows) / (sizes.view(len(rows), -1) + TINY)
    return pool.gather(1, distances.argsort(dim=1, stable=True)[:, :wanted])


def descend_to_rivals(
    oracle: LpOracle, pgd: MomentumPGD, start: Iterate, rivals: Tensor, softness: float
) -> Tensor:
    """Descend toward several classes in the same calls, and give the lowest lead over each.

    Args:
        oracle: The model and the threat. Under a budget, give one class at a time.
        pgd: The steps.
        start: The first points, with each row repeated for each of its rivals.
        rivals: (images, rivals) The classes, for every image of the batch.
        softness: That of the ReLUs at first. They harden over two thirds of the steps.
    """
    steps, width = count(), rivals.shape[1]
    lowest = oracle.margins.new_full((rivals.numel(),), torch.inf)

    def loss(logits: Tensor, keys: Tensor) -> Tensor:
        leads = oracle.goal[keys // width].margin_to(logits, rivals.flatten()[keys])
        lowest[keys] = lowest[keys].fmin(leads.detach().to(lowest))
        return leads

    def ask(points: Tensor, rows: Tensor) -> tuple[Answer, Tensor]:
        keys = rows * width + torch.arange(len(rows), device=rows.device) % width
        with softly(oracle, softness * (1 - 1.5 * next(steps) / pgd.steps)):
            return oracle.ask_gradient(points, rows, loss, keys=keys)

    pgd.attack(oracle, start, ask)
    return lowest.view(rivals.shape)
