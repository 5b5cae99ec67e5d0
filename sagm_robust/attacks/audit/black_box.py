"""The audit without gradients: SAGM on scores, and on labels where scores do not help.

Each search runs in stages that double its queries, and keeps only the images that it may still
break. The constants were tuned on training images of CIFAR-10, with `alexnet-adv`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sagm_robust.attacks.audit.consistency import find_false_slopes
from sagm_robust.attacks.audit.differences import descend_by_differences, linear_gain
from sagm_robust.attacks.audit.signs import Rays, descend_by_signs
from sagm_robust.attacks.sagm.labels import LabelSearch
from sagm_robust.attacks.sagm.search import LATE_QUERIES, Search
from sagm_robust.attacks.sagm.settings import Settings
from sagm_robust.core.access import Access
from sagm_robust.core.goal import Goal
from sagm_robust.core.oracle import LpOracle
from sagm_robust.core.result import Symptom

_FIRST = 125  # queries in the first stage, at an effort of 1
# After each later stage, an image goes on if what is left is under so many times that stage's gain.
_SCORE_REACH = (5, 4, 4, 3, 3, 2, 1)
_LABEL_REACH = (math.inf, math.inf, 6, 5, 4, 3, 2, 1)
_FOR_ALL = 3  # the stages after which the search for any class first drops an image
_RIVALS, _RIVAL_REACH = 3, 8  # a rival is tried if its lead is under so many times the first gain
_MOST_PIXELS = 40  # for finite differences, in first stages
_LITTLE_GAIN = 0.8  # the share of a loss that they may leave, and still replace SAGM
_BEFORE_SIGNS, _STARTS, _OPENING = 2, 5, 60  # stages on labels; starts, and the queries of each


@dataclass(frozen=True)
class _Aimed(Goal):
    """Any wrong class meets this goal, but a search for it favours each image's `rival`."""

    rival: Tensor = field(kw_only=True)

    def __getitem__(self, rows: Tensor | slice) -> "_Aimed":
        return _Aimed(self.labels[rows], rival=self.rival[rows])

    def contenders(self, logits: Tensor, count: int) -> Tensor:
        return torch.stack([self.labels, self.rival], 1)

    def search_loss(self, logits: Tensor) -> Tensor:
        rows = torch.arange(len(logits), device=logits.device)
        return logits[rows, self.labels] - logits[rows, self.rival]


class BlackBox:
    """Attacks through `oracle` by queries alone.

    Args:
        oracle: The model and the threat.
        effort: The queries grow in proportion.
        settings: SAGM's settings, with the prior if there is one.
    """

    def __init__(self, oracle: LpOracle, effort: float, settings: Settings) -> None:
        self.oracle, self.settings = oracle, settings
        self.first = math.ceil(_FIRST * effort / oracle.eot_samples**0.5)
        self.starts = math.ceil(_STARTS * effort**0.5)

    def run(self, rows: Tensor) -> None:
        """Attack `rows` by their scores, and then by labels those whose scores were of no use."""
        oracle = self.oracle
        if oracle.access == Access.LABELS:
            self.by_labels(rows)
            return
        self.by_scores(rows)
        rows = find_false_slopes(oracle, rows)
        self.by_labels(rows)
        if not oracle.scorer.symptoms:  # else they were flat for a reason that is named already
            oracle.note(rows[oracle.success[rows]], Symptom.MISLEADING_SCORES)

    def beside_gradients(self, rows: Tensor) -> None:
        """One search for any class, on `rows` whose rivals gradients have tried already."""
        oracle = self.oracle
        if not len(rows := oracle.active(among=rows)):
            return
        rng = oracle.draws.fork("persist")
        search = Search(oracle, rows, rng, self.settings, fewest=LATE_QUERIES)
        search.advance(self.first * 2 ** (_FOR_ALL - 1))
        for reach in _SCORE_REACH[_FOR_ALL:]:
            search.state.compact(self._double(search, reach))
        oracle.note(oracle.active(among=search.state.rows), Symptom.STILL_IMPROVING)

    def by_scores(self, rows: Tensor) -> None:
        """Search `rows` for any class. That follows the first to gain, so others try the rivals."""
        oracle = self.oracle
        if not len(rows := oracle.active(among=rows)):
            return
        main = Search(oracle, rows, oracle.draws.fork("persist"), self.settings)
        main.advance(self.first)
        for _ in range(_FOR_ALL):
            hopeful = self._double(main, _SCORE_REACH[_FOR_ALL - 1])
        state = main.state
        for place in (self._smooth(state.rows) & ~hopeful).nonzero()[:, 0]:
            point = state.rows[place], state.images[place], state.losses[place]
            hopeful[place] = state.losses[place] < linear_gain(oracle, *point)
        state.compact(hopeful)
        searches = [(oracle.goal, main)]
        for rank, (goal, aimed) in enumerate(self._rivals(rows)):
            with self._aiming(goal):
                search = Search(oracle, aimed, oracle.draws.fork(f"aim {rank}"), self.settings)
                search.advance(self.first)
                for reach in _SCORE_REACH[:_FOR_ALL]:
                    search.state.compact(self._double(search, reach))
            searches.append((goal, search))
        for goal, search in searches:
            with self._aiming(goal):
                self._refine(search)
        for reach in _SCORE_REACH[_FOR_ALL:]:
            for goal, search in searches:
                with self._aiming(goal):
                    search.state.compact(self._double(search, reach))
        for _, search in searches:
            oracle.note(oracle.active(among=search.state.rows), Symptom.STILL_IMPROVING)

    def by_labels(self, rows: Tensor) -> None:
        """For each of `rows`, shrink a perturbation that fools the model until it fits the ball."""
        oracle = self.oracle
        if not len(rows := oracle.active(among=rows)):
            return
        search = LabelSearch(oracle, rows, oracle.draws.fork("labels"), self.settings)
        search.advance(spent := self.first)
        for stage, reach in enumerate(_LABEL_REACH, 1):
            before = search.radii.clone()
            search.advance(spent)
            spent *= 2
            if stage == _BEFORE_SIGNS:
                self._follow_signs(search)
            excess, gain = search.radii - oracle.threat.eps, before - search.radii
            if reach < math.inf:
                search.state.compact((excess < reach * gain)[search.state.rows])
        oracle.note(oracle.active(among=search.state.rows), Symptom.STILL_IMPROVING)

    def _follow_signs(self, main: LabelSearch) -> None:
        """Sign steps from several starts, which meet different classes. They may replace `main`."""
        oracle = self.oracle
        if oracle.threat.norm != "linf" or oracle.eot_samples > 1:
            return
        starts = [_rays_of(main)]
        for start in range(self.starts - 1):
            if len(rows := oracle.active(among=main.state.rows)):
                search = LabelSearch(oracle, rows, oracle.draws.fork(f"start {start}"), Settings())
                search.advance(_OPENING)
                starts.append(_rays_of(search))
        least = descend_by_signs(oracle, Rays.concatenate(starts), _MOST_PIXELS * self.first)
        main.state.compact((least >= _LITTLE_GAIN * main.radii)[main.state.rows])

    def _refine(self, search: Search) -> None:
        """Finite differences, where they serve. If they gain well, they replace `search`."""
        state = search.state
        if (smooth := self._smooth(state.rows)).any():
            start = (column[smooth] for column in (state.rows, state.images, state.losses))
            lowest = descend_by_differences(self.oracle, *start)
            state.compact(lowest[state.rows] > _LITTLE_GAIN * state.losses)

    def _smooth(self, rows: Tensor) -> Tensor:
        """Whether finite differences are both affordable and meaningful, for each of `rows`."""
        oracle, size = self.oracle, self.oracle.clean[0].numel()
        exact = oracle.eot_samples == 1 and Symptom.ROUNDED_SCORES not in oracle.scorer.symptoms
        even = oracle.symptoms[rows] & int(Symptom.ROUGH_GRADIENTS) == 0
        return even & oracle.unfinished(rows, size) & (exact and size <= _MOST_PIXELS * self.first)

    def _double(self, search: Search, reach: float) -> Tensor:
        """As many queries again. Say for each row that is left whether it is within `reach`."""
        state, before = search.state, torch.zeros_like(self.oracle.margins)
        before[state.rows] = state.losses
        search.advance(search.spent)
        return state.losses < reach * (before[state.rows] - state.losses)

    def _rivals(self, rows: Tensor) -> Iterator[tuple[Goal, Tensor]]:
        """The likeliest classes but the one in front, each with the rows that it may break."""
        oracle, goal, logits = self.oracle, self.oracle.goal, self.oracle.clean_logits
        if goal.targets is not None or logits.shape[1] < 3:
            return
        front = goal.rivals(oracle.best_logits, 1)
        gain = goal.margin_to(logits, front[:, 0]) - oracle.margins
        others = goal.rivals(
            logits.scatter(1, front, -torch.inf), min(_RIVALS, logits.shape[1] - 2)
        )
        for rival in others.unbind(1):
            hopeful = goal.margin_to(logits, rival) < _RIVAL_REACH * gain
            if len(aimed := oracle.active(among=rows[hopeful[rows]])):
                yield _Aimed(goal.labels, rival=rival), aimed

    @contextmanager
    def _aiming(self, goal: Goal) -> Iterator[None]:
        earlier, self.oracle.goal = self.oracle.goal, goal
        try:
            yield
        finally:
            self.oracle.goal = earlier


def _rays_of(search: LabelSearch) -> Rays:
    state = search.state
    directions = search.grid.unpooled(state.direction)
    return Rays(state.rows, directions, search.radii[state.rows], state.rival)[state.found]
