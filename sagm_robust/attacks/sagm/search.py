"""SAGM's main loop: breed a generation, send its most promising trials, learn from the answers.

A generation has a fixed cost, so it sends one more query for each `_GROWTH` that are spent. Large
images dwarf that cost, and several trials of each would fill memory, so they get fewer.
The constants were tuned on validation images of MNIST and CIFAR-10.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sagm_robust.attacks.sagm.breeding import Adaptation, Breeder
from sagm_robust.attacks.sagm.grid import Bounds, SearchGrid
from sagm_robust.attacks.sagm.posterior import GradientPosterior, Trials
from sagm_robust.attacks.sagm.settings import Settings
from sagm_robust.attacks.sagm.spectrum import Spectrum
from sagm_robust.attacks.sagm.transfer import TransferPrior
from sagm_robust.attacks.state import Iterate
from sagm_robust.core.best import possibly
from sagm_robust.core.norms import per_image
from sagm_robust.core.oracle import Answer, LpOracle
from sagm_robust.core.rng import SampleRNG

LATE_QUERIES = 9
"""The first generation for images that have outlasted gradients, where no quick win is likely."""

_GROWTH, _MOST_QUERIES, _MOST_VALUES = 32, 8, 2**16
_SHRINK, _PATIENCE = 0.9, 25  # minimal mode: the next radius, and the queries that it is given


@dataclass
class SearchState(Iterate):
    """Each image's parent, which is `images`, and what the search has learnt about it.

    Args:
        clean: (images, ...) The clean image.
        logits: (images, classes) The answer to the parent.
        losses: (images,) The parent's loss.
        delta: (images, cells) The parent's perturbation, on the grid.
        waited: (images,) Generations since the radius last changed, in minimal mode.
        ties: (images,) How many trials differed from their parent, and still had its loss.
        bounds: The ball that is searched.
        posterior: The simulated gradient.
        breeder: The rates F and CR.
        prior: The transfer prior, if there is one.
    """

    clean: Tensor
    logits: Tensor
    losses: Tensor
    delta: Tensor
    waited: Tensor
    ties: Tensor
    bounds: Bounds
    posterior: GradientPosterior
    breeder: Breeder
    prior: TransferPrior | None


class Search:
    """SAGM on scores, in an Lp ball. It runs in stages: see `advance`.

    Args:
        oracle: The model and the threat.
        rows: The images to attack.
        rng: The source of random numbers.
        settings: SAGM's settings.
        warm: Start from the oracle's best points, not from the clean images.
        fewest: The queries of the first generation. More save time if success is far off.
    """

    def __init__(
        self, oracle: LpOracle, rows: Tensor, rng: SampleRNG, settings: Settings,
        warm: bool = False, fewest: int = 1,
    ) -> None:  # fmt: skip
        self.oracle, self.draws, self.settings, self.spent = oracle, rng, settings, 0
        self._fewest = fewest
        self.grid = grid = SearchGrid(oracle.region)
        clean, goal = oracle.clean[rows], oracle.goal[rows]
        images = (oracle.best if warm else oracle.clean)[rows]
        logits = (oracle.best_logits if warm else oracle.clean_logits)[rows]
        # From the clean image, the first trial is kept whatever it does.
        losses = goal.search_loss(logits) + (0 if warm else torch.inf)
        spectrum = Spectrum.start(grid.shape, clean, settings.adapt_prior, goal.targets is not None)
        prior = settings.prior
        self.state = SearchState(
            rows.clone(), images, clean, logits, losses, grid.pooled(images - clean),
            waited=torch.zeros_like(rows), ties=torch.zeros_like(rows),
            bounds=grid.bounds(rows, torch.full_like(losses, grid.first_radius)),
            posterior=GradientPosterior.start(spectrum, goal, logits),
            breeder=Breeder.start(grid, spectrum.line_art, Adaptation()),
            prior=None if prior is None else TransferPrior.start(prior, oracle, rows, grid),
        )  # fmt: skip
        if not warm and possibly(spectrum.line_art > 0):
            self.state.posterior.assume_blank(grid.pooled(clean), logits)

    def advance(self, queries: int, pause: float = math.inf) -> None:
        """Spend up to `queries` more on each row of `state`, and drop the rows that finish.

        It returns early, after the generation that takes `spent` to `pause`.
        """
        state, oracle, end = self.state, self.oracle, self.spent + queries
        fitting = math.ceil(_MOST_VALUES / oracle.clean[0].numel())
        largest = 1 if oracle.minimal else min(self._fewest - 1 + _MOST_QUERIES, fitting)
        while self.spent < min(end, pause):
            count = min(self._fewest + self.spent // _GROWTH, largest, end - self.spent)
            if not state.compact(oracle.unfinished(state.rows, count)):
                return
            self._generation(count)
            self.spent += count

    def _generation(self, count: int) -> None:
        """One generation, with `count` queries for each row."""
        state, oracle, radii, images = self.state, self.oracle, self.state.bounds.radii, None
        if state.prior and not self.spent:
            images = state.prior.transfer(oracle.goal, radii)
        elif state.prior:
            pressure = oracle.goal.pressure(state.posterior.leads(state.logits))
            state.prior.refresh(state.images, radii, state.posterior.classes, pressure)
        # The model may run in mixed precision, but the filters cannot.
        exact = torch.autocast(state.rows.device.type, enabled=False)
        with exact:
            given = None if images is None else self.grid.pooled(images - state.images)
            trials = self._screened(count, given)
        if images is None:
            shrink = oracle.minimal or self.grid.norm != "linf"
            images = self.grid.moved(state.clean, state.images, trials.steps, radii, shrink)
        answer = oracle.ask(images, state.rows.repeat_interleave(count))
        with exact:
            self._select(trials, answer, count)
        if oracle.minimal:
            self._resize(answer)
        state.delta = self.grid.pooled(state.images - state.clean)
        state.posterior.track_leader(oracle.goal[state.rows], state.logits)

    def _select(self, trials: Trials, answer: Answer, count: int) -> None:
        """Learn from every answer, and make each row's best trial its parent if it gains."""
        state, goal = self.state, self.oracle.goal[self.state.rows]
        logits = answer.logits.unflatten(0, (-1, count))
        losses = goal.search_loss(logits.mT)
        gains = losses < state.losses[:, None]
        lowest, best = losses.min(1)
        gained = gains.any(1)
        best += torch.arange(0, gains.numel(), count, device=best.device)

        lengths = torch.linalg.vector_norm(trials.steps, dim=2)
        tied = losses == goal.search_loss(state.logits)[:, None]
        state.ties += (tied & (lengths > 1e-6)).sum(1)
        travel = lengths.flatten()[best] / (2 * state.bounds.length).clamp_min(1e-10)
        state.posterior.update(trials, logits, gained * travel.square_(), self.settings.momentum)
        if state.prior:
            noise = state.posterior.spectrum.scale
            state.prior.fit(trials, goal.search_loss(state.logits)[:, None] - losses, noise)
        if self.settings.adapt_rates:
            state.breeder.adapt(gains)
        if count > 1:
            runners_up = gains.flatten().index_fill(0, best, False).view(-1, 1, count)
            state.breeder.runner_up = (runners_up.to(logits) @ trials.steps)[:, 0]
        images = answer.images.index_select(0, best) if count > 1 else answer.images
        state.update_where(gained, images=images, logits=answer.logits[best], losses=lowest)

    @torch.inference_mode()  # it makes each of hundreds of small operations a little quicker
    def _screened(self, count: int, given: Tensor | None) -> Trials:
        """Each row's `count` best trials, or its `given` step, in chunks that fit the cache."""
        state, goal, trials = self.state, self.oracle.goal, []
        population = count * self.settings.population
        genes = state.breeder.draw(self.draws, state.rows, population)
        for places, part in state.chunks(len(genes), self.grid.chunk_size(population)):
            powers = part.posterior.spectrum.powers()
            if given is None:
                downhill = part.posterior.downhill(goal, part.logits)
                if part.prior:
                    downhill += part.prior.weight[:, None] * part.prior.direction
                steps = part.breeder.breed(part.delta, part.bounds, genes[places], powers, downhill)
            else:
                steps = given[places, None]
            bonus = part.prior.gains(steps) if part.prior else steps.new_zeros(())
            trials.append(part.posterior.screen(goal, part.logits, steps, powers, count, bonus))
        return Trials.concatenate(trials)

    def _resize(self, answer: Answer) -> None:
        """Minimal mode (Eq. 2): shrink the ball after a success, and grow it after a long wait."""
        state, oracle = self.state, self.oracle
        nearest, before = oracle.distances[state.rows], state.bounds.radii
        state.waited += 1
        stuck = state.waited >= _PATIENCE * (1 + oracle.queries[state.rows] // 200)
        changed = answer.success | stuck
        if not changed.any():
            return
        start = oracle.goal[state.rows].margin(oracle.clean_logits[state.rows])
        crossing = (start / (start - answer.margins).clamp_min(1e-20)).clamp(0.5, 1)
        wider = (1.5 * before).clamp_max(min(oracle.threat.eps, state.clean[0].numel() ** 0.5))
        wider = wider.where(nearest.isinf(), (before + nearest) / 2)
        radii = (_SHRINK * crossing * nearest).where(answer.success, wider.where(stuck, before))
        radii = radii.clamp_min(1e-7)
        state.update_where(answer.success, images=answer.images, logits=answer.logits)
        delta = (state.images - state.clean) * per_image(radii / before, state.images)
        state.images = delta.add_(state.clean).clamp_(0, 1)
        state.waited[changed] = 0
        state.bounds = self.grid.bounds(state.rows, radii)
        # The moved parents need an answer of their own.
        places = (changed & oracle.unfinished(state.rows)).nonzero()[:, 0]
        if len(places):
            moved = oracle.ask(state.images[places], state.rows[places])
            state.images[places], state.logits[places] = moved.images, moved.logits
            state.losses[places] = oracle.goal[state.rows[places]].search_loss(moved.logits)
