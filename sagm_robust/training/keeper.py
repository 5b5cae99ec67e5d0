"""Keeps the weights of the best epoch."""

import math
from typing import Any

from torch import nn


class Keeper:
    """Holds the latest epoch that is within a standard error of the best validation score.

    Later epochs have had more training, so noise alone should not make an early one win.
    """

    def __init__(self) -> None:
        self.best, self.epoch = 0.0, -1
        self._weights: dict[str, Any] = {}

    def offer(self, module: nn.Module, epoch: int, score: float, count: int) -> None:
        if score >= self.best - math.sqrt(self.best * (1 - self.best) / count):
            self.best, self.epoch = max(score, self.best), epoch
            state = module.state_dict()
            self._weights = {name: value.to("cpu", copy=True) for name, value in state.items()}

    def collapsed(self, score: float) -> bool:
        """Whether `score` has lost half of a best that was worth having."""
        return self.best >= 0.15 and score < self.best / 2

    def restore(self, module: nn.Module) -> None:
        if self._weights:
            module.load_state_dict(self._weights)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "epoch": self.epoch, "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.epoch, self._weights = state["best"], state["epoch"], state["weights"]
