"""The audit's stages. Each rule looks at one image alone, so batching changes no verdict.

The constants were tuned on validation images of MNIST and CIFAR-10. Lengths and counts are those at
an effort of 1, and grow with its square root.
"""

import math

import torch
from torch import Tensor

from sagm_robust.attacks.audit.approach import approach, approach_often
from sagm_robust.attacks.audit.consistency import find_jumps
from sagm_robust.attacks.audit.quick import Checked, checked_shortcuts
from sagm_robust.attacks.audit.rivals import descend_to_rivals, nearest_rivals
from sagm_robust.attacks.audit.routes import Probe, soft_margin
from sagm_robust.attacks.audit.smoothing import SOFTNESS, softly
from sagm_robust.attacks.descent import PGD
from sagm_robust.attacks.momentum import MomentumPGD
from sagm_robust.attacks.sagm.search import LATE_QUERIES, Search
from sagm_robust.attacks.sagm.settings import Settings
from sagm_robust.attacks.state import Iterate
from sagm_robust.core.norms import TINY
from sagm_robust.core.oracle import Loss, LpOracle
from sagm_robust.core.result import Symptom

_STEPS, _QUERIES, _ROUNDS = 20, 100, 6
# On smooth logits SAGM only checks the gradients, and screening would cost a small model's time
# again. On rough ones it does the work.
_ON_SMOOTH, _ON_ROUGH = Settings(population=1), Settings()
_RIVALS, _RIVALS_FOR_ALL = 9, 3
_TRIAL_STEPS, _PROMISING = 4, 0.3  # toward a rival; the share of its lead that they may leave
_NEAR = 0.5  # the share of its clean margin that an image may have left, to count as near
_VERY_NEAR = 0.15  # which earns a second round even where queries gain nothing
_NARROWING = 0.7  # how the first share falls with each round
_REACH = 3  # an image is within reach if its margin is under this many times its last decrease
_SOFT = 1.5 * SOFTNESS  # at the start of a descent
# Tuned on training images of MNIST, against networks fitted by least squares.
_PLATEAU = 0.8  # an image is on a plateau if gradients leave this share of its clean margin
_SMOOTH = 0.01  # where queries gain less than this share of a margin, gradients have done the job


class Cascade:
    """Runs the stages through `oracle`, with work in proportion to `effort`."""

    def __init__(self, oracle: LpOracle, effort: float) -> None:
        self.oracle, self.effort = oracle, effort
        self.clean_margins = oracle.goal.margin(oracle.clean_logits)
        self._deceptive = torch.zeros_like(oracle.success)
        self._quick = Checked()
        self._ranked: Tensor | None = None

    def descend(self, rows: Tensor, probe: Probe | None = None) -> None:
        """Attack `rows` by gradients alone: toward any class, and then toward each rival.

        The first step is along the gradient of the `probe`, if there is one.
        """
        oracle = self.oracle
        if probe and probe.drop_finished(oracle):
            step = 2 * oracle.threat.eps * oracle.threat.steepest(probe.gradient)
            oracle.ask(probe.images - step, probe.rows)
        # Few images of a fragile model last until the shortcuts.
        self._descend(rows, "any", steps=_STEPS // 2)
        self._quick = checked_shortcuts(oracle, rows)
        with oracle.by_shortcut(self._quick.coarse, rows):
            self._toward_rivals(rows)

    def run(self, rows: Tensor, probe: Probe | None = None) -> Tensor:
        """`descend` and refine. It gives the rows that are rough, or where queries gained most."""
        self.descend(rows, probe)
        with self.oracle.by_shortcut(self._quick.fine, rows):
            return self._refine(rows)

    def _toward_rivals(self, rows: Tensor) -> None:
        oracle = self.oracle
        self._ranked = nearest_rivals(oracle, rows, self._scaled(_RIVALS))
        if oracle.threat.norm == "l2":
            share = oracle.margins / self.clean_margins
            self._deceptive = approach_often(self._approach, rows, share)
        else:
            flat = ~self._near(rows, _PLATEAU)
            self._leave_plateau(rows[flat])
            rows = rows[~flat]
        self._screen_rivals(rows)

    def _screen_rivals(self, rows: Tensor) -> None:
        """A few steps toward each rival, and a full descent to the nearest and the promising."""
        oracle, rivals, first = self.oracle, self._rivals(), self._scaled(_RIVALS_FOR_ALL)
        likely = self._try(rows, rivals[:, :first], "trial", _TRIAL_STEPS)
        rest = self._try(rows[self._near(rows, _NEAR)], rivals[:, first:], "late", _TRIAL_STEPS)
        clean = [oracle.goal.margin_to(oracle.clean_logits, rival) for rival in rivals.unbind(1)]
        shares = torch.cat([likely, rest], 1) / torch.stack(clean, 1).clamp_min(TINY)
        shares, order = shares.sort(dim=1, stable=True)
        for rank, rival in enumerate(rivals.gather(1, order).unbind(1)):
            hopeful = rows[shares[rows, rank] < _PROMISING] if rank else rows
            self._descend(hopeful, f"rival {rank}", rival)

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
            self._evolve(left[~rough[left]], f"round {turn}", _ON_SMOOTH)
            self._evolve(left[rough[left]], f"round {turn}", _ON_ROUGH)
            oracle.note(far[oracle.success[far]], Symptom.BLACK_BOX_WON)
            by_queries += before - oracle.margins
            if oracle.threat.norm == "linf" and turn == 1:
                with softly(self.oracle):
                    self._approach(left, "restart 1", _STEPS)
            self._descend(left, None, self._leader())
            self._try_cliffs(left[flat[left]])
            rugged = by_queries > _SMOOTH * oracle.margins
            if oracle.threat.norm == "l2":
                self._approach(left[(rugged | flat | self._deceptive)[left]], f"restart {turn}")
            elif turn > 1:
                self._descend(left, f"restart {turn}", self._leader(), corner=True)
            share = _NEAR * _NARROWING ** (turn * _ROUNDS / rounds) if turn + 1 < rounds else 0
            hopeful = self._near(left, share) & rugged[left] | self._within_reach(left, before)
            left = left[hopeful | self._near(left, _VERY_NEAR if turn == 0 else 0)]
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

    def _try(
        self, rows: Tensor, rivals: Tensor, start: str, steps: int, softness: float = 0
    ) -> Tensor:
        """Descend toward each of `rivals`, and give the lowest leads; infinite ones if untried."""
        oracle, pgd = self.oracle, MomentumPGD(max(3, self._scaled(steps)), 1, 0.5, anneal=True)
        leads = oracle.margins.new_full(rivals.shape, torch.inf)
        width = _RIVALS if oracle.unlimited else 1  # together, they take far fewer calls
        for first in range(0, rivals.shape[1], width):
            if len(rows := oracle.active(among=rows)):
                some = rivals[:, first : first + width]
                names = (f"{start} {first + rank}" for rank in range(some.shape[1]))
                images = torch.stack([self._start(rows, name) for name in names], 1).flatten(0, 1)
                points = Iterate(rows.repeat_interleave(some.shape[1]), images)
                found = descend_to_rivals(oracle, pgd, points, some, softness)
                leads[:, first : first + width] = found
        return leads

    def _try_cliffs(self, rows: Tensor) -> None:
        """Scores on a plateau do not rank the rivals, so each is tried once an image is near."""
        self._try(rows[self._near(rows, _NEAR)], self._rivals(), "cliff", _STEPS, _SOFT)

    def _leave_plateau(self, rows: Tensor) -> None:
        """Come from outside, take a few steps to each rival, and more where that gains."""
        with softly(self.oracle):
            self._approach(rows, "plateau 0", _STEPS)
        self._try(rows, self._rivals(), "plateau rival", _STEPS // 4, _SOFT)
        self._try_cliffs(rows)

    def _rivals(self) -> Tensor:
        if self._ranked is not None:
            return self._ranked
        return self.oracle.goal.rivals(self.oracle.best_logits, self._scaled(_RIVALS))

    def _approach(
        self, rows: Tensor, name: str, steps: int = 2 * _STEPS, starts: int | None = None
    ) -> Tensor:
        """`approach` from one start at any effort, or from `starts` that grow with it."""
        oracle, rows = self.oracle, self.oracle.active(among=rows)
        count = self._scaled(starts) if starts else 1
        noise = oracle.draws.fork(name).normal(rows, count, *oracle.clean.shape[1:])
        steps = max(15 if oracle.threat.norm == "l2" else 5, self._scaled(steps))
        return approach(oracle, rows, noise.to(oracle.clean), steps, self._loss())

    def _loss(self, rival: Tensor | None = None) -> Loss:
        goal = self.oracle.goal
        if rival is None:
            return soft_margin(self.oracle)
        return lambda logits, own: goal[own].margin_to(logits, rival[own])

    def _evolve(self, rows: Tensor, name: str, settings: Settings) -> None:
        if len(rows):
            rng = self.oracle.draws.fork(name)
            search = Search(self.oracle, rows, rng, settings, warm=True, fewest=LATE_QUERIES)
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
