"""The audit's stages. Each rule looks at one image alone, so batching changes no verdict.

The constants were tuned on validation images of MNIST and CIFAR-10. Lengths and counts are those at
an effort of 1, and grow with its square root.
"""

import math

import torch
from torch import Tensor

from sagm_robust.attacks.audit.approach import approach
from sagm_robust.attacks.audit.consistency import find_jumps
from sagm_robust.attacks.audit.quick import Checked, checked_shortcuts
from sagm_robust.attacks.audit.rivals import nearest_rivals
from sagm_robust.attacks.audit.routes import soft_margin
from sagm_robust.attacks.audit.smoothing import descend_softly, softly
from sagm_robust.attacks.descent import PGD
from sagm_robust.attacks.momentum import MomentumPGD
from sagm_robust.attacks.sagm.search import Search
from sagm_robust.attacks.sagm.settings import Settings
from sagm_robust.attacks.state import Iterate
from sagm_robust.core.oracle import Loss, LpOracle
from sagm_robust.core.result import Symptom

_STEPS, _QUERIES, _ROUNDS = 20, 100, 6
_EVOLUTION = Settings(population=2)  # screening more would cost a small model's time again
_RIVALS, _RIVALS_FOR_ALL = 9, 3
_NEAR = 0.5  # the share of its clean margin that an image may have left, to count as near
_NARROWING = 0.7  # how that share falls with each round
_REACH = 3  # an image is within reach if its margin is under this many times its last decrease
_CLOSE = 1.4  # in radii
# Tuned on training images of MNIST, against networks fitted by least squares.
_PLATEAU = 0.8  # an image is on a plateau if gradients leave this share of its clean margin
_SMOOTH = 0.01  # where queries gain less than this share of a margin, gradients have done the job


class Cascade:
    """Runs the stages through `oracle`, with work in proportion to `effort`."""

    def __init__(self, oracle: LpOracle, effort: float) -> None:
        self.oracle, self.effort = oracle, effort
        self.clean_margins = oracle.margins.clone()
        self._quick = Checked()
        self._ranked: Tensor | None = None

    def descend(self, rows: Tensor) -> None:
        """Attack `rows` by gradients alone: toward any class, and then toward each rival."""
        oracle = self.oracle
        self._descend(rows, "any")  # few images of a fragile model last until the shortcuts
        self._quick = checked_shortcuts(oracle, rows)
        with oracle.by_shortcut(self._quick.coarse, rows):
            self._toward_rivals(rows)

    def run(self, rows: Tensor) -> Tensor:
        """Attack `rows`, and give those that are rough, or where queries gained most."""
        self.descend(rows)
        with self.oracle.by_shortcut(self._quick.fine, rows):
            return self._refine(rows)

    def _toward_rivals(self, rows: Tensor) -> None:
        oracle = self.oracle
        self._ranked = nearest_rivals(oracle, rows, self._scaled(_RIVALS))
        if oracle.threat.norm == "l2":
            self._approach_often(rows)
        else:
            flat = ~self._near(rows, _PLATEAU)
            self._leave_plateau(rows[flat])
            rows = rows[~flat]
        for rank, rival in enumerate(self._rivals()):
            if rank < self._scaled(_RIVALS_FOR_ALL):
                self._descend(rows, f"rival {rank}", rival)
            else:
                self._descend(rows[self._near(rows, _NEAR)], f"rival {rank}", rival, _STEPS // 2)

    def _refine(self, rows: Tensor) -> Tensor:
        """Rounds of queries and gradients from the best points, while they gain."""
        oracle = self.oracle
        rough = torch.zeros_like(oracle.success).index_fill_(0, find_jumps(oracle, rows), True)
        by_gradients, by_queries = self.clean_margins - oracle.margins, 0 * oracle.margins
        left, rounds = rows, self._scaled(_ROUNDS)
        for turn in range(2 * rounds):
            if not len(left := oracle.active(among=left)):
                break
            before, flat = oracle.margins.clone(), ~self._near(oracle.rows, _PLATEAU)
            far = left[~self._near(left, _NEAR / 2)]
            self._evolve(left, f"round {turn}")
            oracle.note(far[oracle.success[far]], Symptom.BLACK_BOX_WON)
            by_queries += before - oracle.margins
            if oracle.threat.norm == "linf" and turn == 1:
                with softly(self.oracle):
                    self._approach(left, "restart 1", _STEPS)
            self._descend(left, None, self._leader())
            self._try_all_rivals(left[flat[left] & self._near(left, _NEAR)], "cliff")
            if oracle.threat.norm == "l2":
                self._approach(left, f"restart {turn}")
            elif turn > 1:
                self._descend(left, f"restart {turn}", self._leader(), corner=True)
            share = _NEAR * _NARROWING ** (turn * _ROUNDS / rounds) if turn + 1 < rounds else 0
            rugged = (by_queries > _SMOOTH * oracle.margins)[left] | (turn == 0)
            left = left[self._near(left, share) & rugged | self._within_reach(left, before)]
        else:
            oracle.note(left[~oracle.success[left]], Symptom.STILL_IMPROVING)
        return rows[(by_queries > by_gradients)[rows] | rough[rows]]

    def _descend(
        self, rows: Tensor, start: str | None, rival: Tensor | None = None,
        steps: int = _STEPS, corner: bool = False,
    ) -> None:  # fmt: skip
        """Large steps from the random `start` of that name, or small ones from the best point."""
        oracle = self.oracle
        if not len(rows := oracle.active(among=rows)):
            return
        images = self._start(rows, start, corner) if start else oracle.best[rows]
        size = 1.0 if start else 0.3
        pgd = PGD(steps=max(5, self._scaled(steps)), step_size=size, momentum=0.5, anneal=True)
        pgd.descend(oracle, images, rows, self._loss(rival))

    def _try_all_rivals(self, rows: Tensor, start: str, steps: int = _STEPS) -> None:
        """Scores on a plateau do not rank the rivals, so each is tried."""
        oracle, pgd = self.oracle, MomentumPGD(max(3, self._scaled(steps)), 1, 0.5, anneal=True)
        every = torch.stack(self._rivals(), 1)
        # Few images get here, so trying rivals together saves most of the calls.
        for group, rivals in enumerate(every.split(_RIVALS if oracle.unlimited else 1, 1)):
            if len(rows := oracle.active(among=rows)):
                names = (f"{start} {group}.{rank}" for rank in range(rivals.shape[1]))
                images = torch.stack([self._start(rows, name) for name in names], 1).flatten(0, 1)
                first = Iterate(rows.repeat_interleave(rivals.shape[1]), images)
                descend_softly(oracle, pgd, first, rivals)

    def _approach_often(self, rows: Tensor) -> None:
        """Come from outside; where that ends close to the ball, again from other sides."""
        rows = rows[self._approach(rows, "approach")[rows] < _CLOSE]
        for turn in range(self._scaled(_ROUNDS)):
            self._approach(rows, f"approach {turn}")

    def _leave_plateau(self, rows: Tensor) -> None:
        """Come from outside, take a few steps to each rival, and more where that gains."""
        with softly(self.oracle):
            self._approach(rows, "plateau 0", _STEPS)
        self._try_all_rivals(rows, "plateau rival", _STEPS // 4)
        self._try_all_rivals(rows[self._near(rows, _NEAR)], "cliff")

    def _rivals(self) -> tuple[Tensor, ...]:
        if self._ranked is not None:
            return self._ranked.unbind(1)
        return self.oracle.goal.rivals(self.oracle.best_logits, self._scaled(_RIVALS)).unbind(1)

    def _approach(self, rows: Tensor, name: str, steps: int = 2 * _STEPS) -> Tensor:
        oracle, rows = self.oracle, self.oracle.active(among=rows)
        noise = oracle.draws.fork(name).normal(rows, *oracle.clean.shape[1:]).to(oracle.clean)
        fewest = 15 if oracle.threat.norm == "l2" else 5
        return approach(oracle, rows, noise, max(fewest, self._scaled(steps)), self._loss())

    def _loss(self, rival: Tensor | None = None) -> Loss:
        goal = self.oracle.goal
        if rival is None:
            return soft_margin(self.oracle)
        return lambda logits, own: goal[own].margin_to(logits, rival[own])

    def _evolve(self, rows: Tensor, name: str) -> None:
        search = Search(self.oracle, rows, self.oracle.draws.fork(name), _EVOLUTION, warm=True)
        search.advance(self._scaled(_QUERIES))

    def _start(self, rows: Tensor, name: str, corner: bool = False) -> Tensor:
        oracle = self.oracle
        noise = oracle.draws.fork(name).uniform(rows, *oracle.clean.shape[1:])
        return oracle.clean[rows] + oracle.threat.random_start(noise.round() if corner else noise)

    def _leader(self) -> Tensor:
        return self.oracle.goal.rivals(self.oracle.best_logits, 1)[:, 0]

    def _near(self, rows: Tensor, share: float) -> Tensor:
        return self.oracle.margins[rows] < share * self.clean_margins[rows]

    def _within_reach(self, rows: Tensor, before: Tensor) -> Tensor:
        margins = self.oracle.margins[rows]
        return margins < _REACH * (before[rows] - margins)

    def _scaled(self, amount: int) -> int:
        return max(1, round(amount * math.sqrt(self.effort)))
