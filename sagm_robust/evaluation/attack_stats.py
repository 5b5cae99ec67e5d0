"""The statistics of one attack, for reports, the paper's tables and the callback."""

from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from sagm_robust.evaluation.statistics import mean, median
from sagm_robust.evaluation.tables import Attempts


class AttackStats(BaseModel, frozen=True):
    """One attack's figures. A figure is None where there is nothing to average.

    Args:
        attacked: How many images were right when clean.
        successes, success_rate: The count and the share of those that fell.
        total_queries: Over all images.
        mean_queries, median_queries, mean_gradients: Over the attacked images.
        l0, l1, l2, linf, ssim: The mean size and likeness of a successful change.
    """

    attacked: int
    successes: int
    success_rate: float | None
    paper_success_rate: float | None
    """The SAGM paper's Eq. 21, which counts images that were wrong from the start."""
    total_queries: int
    mean_queries: float | None
    median_queries: float | None
    mean_gradients: float | None
    queries_to_break_half: int | None = None
    """The budget at which half of the images had fallen, if that many did."""
    l0: float | None
    l1: float | None
    l2: float | None
    linf: float | None
    ssim: float | None

    @classmethod
    def of(
        cls, attempts: Attempts, correct: np.ndarray, unspent: np.ndarray | int = 0, **more: Any
    ) -> Self:
        """Sum up one attack.

        Args:
            attempts: Its rows.
            correct: For each, whether the model gets the clean image right.
            unspent: For each, the queries that it was spared. They count in the mean and median.
            more: The further fields of a subclass.
        """
        tried, won = attempts[correct], attempts[correct & attempts.success]
        charged = (attempts.queries + unspent)[correct]
        half, firsts = (len(tried) + 1) // 2, np.sort(won.found_at)
        return cls(
            attacked=len(tried),
            successes=len(won),
            success_rate=mean(tried.success),
            paper_success_rate=mean(attempts.success),
            total_queries=int(attempts.queries.sum()),
            mean_queries=mean(charged),
            median_queries=median(charged),
            queries_to_break_half=firsts[half - 1] if 0 < half <= len(won) else None,
            mean_gradients=mean(tried.gradients),
            **{key: mean(getattr(won, key)) for key in ("l0", "l1", "l2", "linf", "ssim")},
            **more,
        )
