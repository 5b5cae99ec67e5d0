"""SAGM's main loop: breed a generation, send its most promising trial, learn from the answer."""

import torch
from torch import Tensor

from sagm_robust.attacks.sagm.belief import Belief
from sagm_robust.attacks.sagm.breeding import Breeder
from sagm_robust.attacks.sagm.canvas import Canvas
from sagm_robust.attacks.sagm.guide import Guide
from sagm_robust.attacks.sagm.spectrum import Spectrum
from sagm_robust.attacks.walkers import Walkers
from sagm_robust.core.draws import Draws
from sagm_robust.core.oracle import Answer, Oracle
from sagm_robust.core.scorer import Model
from sagm_robust.core.threat import per_image

_SHRINK, _PATIENCE = 0.9, 25  # minimal mode: the next radius, and the queries that it is given


class Search:
    """SAGM on `rows`, from their clean images or, if `warm`, from the oracle's best points."""

    def __init__(
        self,
        oracle: Oracle,
        rows: Tensor,
        draws: Draws,
        *,
        population: int = 8,
        momentum: float = 1.0,
        adapt_rates: bool = True,
        adapt_prior: bool = True,
        prior: Model | None = None,
        warm: bool = False,
    ) -> None:
        self.oracle, self.draws = oracle, draws
        self.population, self.adapt_rates = population, adapt_rates
        self.canvas = canvas = Canvas(oracle.region)
        self.spectrum = Spectrum(canvas.shape, oracle.clean, adapt_prior)
        self.belief = Belief(self.spectrum, oracle.goal, momentum)
        self.breeder = Breeder(self.spectrum, canvas.norm)
        self.guide = None if prior is None else Guide(prior, oracle, canvas)

        self.state = state = Walkers(rows=rows.clone(), clean=oracle.clean[rows])
        state.images = (oracle.best if warm else oracle.clean)[rows]
        state.logits = (oracle.best_logits if warm else oracle.clean_logits)[rows]
        state.losses = oracle.goal[rows].search_loss(state.logits)
        if not warm:  # the first trial is kept, whatever it does
            state.losses.fill_(torch.inf)
        state.delta = canvas.pooled(state.images - state.clean)
        first = {"linf": 0.1, "l2": 0.05 * state.clean[0].numel() ** 0.5}[canvas.norm]
        eps = oracle.threat.eps
        state.radii = torch.full_like(state.losses, eps if eps < torch.inf else first)
        state.waited = torch.zeros_like(rows)
        canvas.bound(state)
        self.belief.start(state)
        self.breeder.start(state)

    def going(self, wanted: Tensor | None = None) -> bool:
        """Drop the rows that are finished, or not `wanted`; are any left?"""
        unfinished = self.oracle.unfinished(self.state.rows)
        return self.state.compact(unfinished if wanted is None else unfinished & wanted)

    def advance(self, queries: int) -> None:
        """Up to `queries` more for each row."""
        for _ in range(queries):
            if not self.going():
                return
            self.step()

    def step(self) -> None:
        """One query for each row."""
        state, oracle = self.state, self.oracle
        if self.guide and not self.belief.turn:
            images = self.guide.opening(state)
            trial = self._screened(self.canvas.pooled(images - state.images))
        else:
            if self.guide:
                self.guide.refresh(state)
            trial = self._screened()
            images = self.canvas.moved(state, trial.step)
        answer = oracle.ask(images, state.rows)
        goal = oracle.goal[state.rows]
        losses = goal.search_loss(answer.logits)
        gained = losses < state.losses
        travel = trial.step.square().sum(1) / (4 * state.length**2).clamp_min(1e-20)
        self.belief.learn(state, trial, answer.logits, gained * travel)
        if self.guide:
            self.guide.weigh(state, trial, goal.search_loss(state.logits) - losses)
        if self.adapt_rates:
            self.breeder.adapt(state, gained)
        state.adopt(gained, images=answer.images, logits=answer.logits, losses=losses)
        if oracle.minimal:
            self._resize(answer)
        state.delta = self.canvas.pooled(state.images - state.clean)
        self.belief.follow(state)

    @torch.inference_mode()  # hundreds of small operations, each a little quicker so
    def _screened(self, given: Tensor | None = None) -> Walkers:
        """Each row's best trial, or the forecast for a `given` step, a cacheful at a time."""
        state, trials = self.state, []
        # Screening pays once something has been learnt, so the first generations are small.
        population = min(self.population, 4 + self.belief.turn // 8)
        genes = self.draws.uniform(state.rows, population, self.breeder.genes)
        genes = genes.to(state.delta).mul_(2).sub_(1)
        values = 2**20 if genes.device.type == "cpu" else 2**26
        size = max(1, values // (population * self.canvas.size))
        for start in range(0, len(genes), size):
            places = slice(start, start + size)
            part = state.part(places) if size < len(genes) else state
            powers = self.spectrum.powers(part)
            if given is None:
                steps = self.breeder.breed(part, genes[places], powers, self.belief.downhill(part))
            else:
                steps = given[places, None]
            trials.append(self.belief.screen(part, steps, powers))
        return Walkers.concatenate(trials)

    def _resize(self, answer: Answer) -> None:
        """Eq. 2: after a success, try a smaller ball. After a long wait, a larger one."""
        state, oracle = self.state, self.oracle
        nearest = oracle.distances[state.rows]
        state.waited += 1
        stuck = state.waited >= _PATIENCE * (1 + oracle.queries[state.rows] // 200)
        changed = answer.success | stuck
        if not changed.any():
            return
        start = oracle.goal[state.rows].margin(oracle.clean_logits[state.rows])
        crossing = (start / (start - answer.margins).clamp_min(1e-20)).clamp(0.5, 1)
        wider = (1.5 * state.radii).clamp_max(min(oracle.threat.eps, state.clean[0].numel() ** 0.5))
        wider = wider.where(nearest.isinf(), (state.radii + nearest) / 2)
        radii = (_SHRINK * crossing * nearest).where(
            answer.success, wider.where(stuck, state.radii)
        )
        radii = radii.clamp_min(1e-7)
        state.adopt(answer.success, images=answer.images, logits=answer.logits)
        delta = (state.images - state.clean) * per_image(radii / state.radii, state.images)
        state.radii, state.images = radii, delta.add_(state.clean).clamp_(0, 1)
        state.waited[changed] = 0
        self.canvas.bound(state)
        # The moved parents need an answer of their own.
        places = (changed & oracle.unfinished(state.rows)).nonzero()[:, 0]
        if len(places):
            moved = oracle.ask(state.images[places], state.rows[places])
            state.images[places], state.logits[places] = moved.images, moved.logits
            losses = oracle.goal[state.rows[places]].search_loss(moved.logits)
            state.losses[places] = losses
