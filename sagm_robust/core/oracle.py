"""The oracle: every query of an attack goes through it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from sagm_robust.core.access import Access
from sagm_robust.core.ball import Ball, Threat
from sagm_robust.core.best import BestPoints, Column, improvements, possibly
from sagm_robust.core.classes import MOST_CLASSES
from sagm_robust.core.errors import NoGradientsError
from sagm_robust.core.goal import Goal, Target
from sagm_robust.core.norms import norm_of, per_image
from sagm_robust.core.passes import Loss, Pass, Passes, averaged
from sagm_robust.core.result import Result, Symptom
from sagm_robust.core.rng import SampleRNG
from sagm_robust.core.scorer import GradientSource, Scorer, predictions_of, widened, withheld
from sagm_robust.core.shortcut import Shortcut
from sagm_robust.core.threat import Region, ThreatModel

T = TypeVar("T", bound=ThreatModel)
R = TypeVar("R", bound=Region)
_UNLIMITED = torch.iinfo(torch.long).max // 2


@dataclass(frozen=True)
class Answer:
    """The deployed model's answer to one request, with a row for each row asked."""

    parameters: Tensor
    """The request, projected into the threat."""
    images: Tensor
    """What the model saw. For an Lp ball, the same tensor as `parameters`."""
    logits: Tensor
    """The model's, or inside `Oracle.steered_by` those of the source."""
    margins: Tensor
    """The lead in `logits` that is left to overcome."""
    success: Tensor
    """Whether the deployed model's own answer meets the goal, even past the radius."""


class Oracle(BestPoints, Generic[T, R]):
    """Projects and counts queries, enforces the budget, and remembers the best point seen.

    An attack names images by `rows`, their positions in the batch. A row may repeat within one
    request. Only the deployed model decides success, wherever the gradients come from.

    Args:
        scorer: The deployed model.
        threat: The threat model.
        region: `threat`, bound to the batch.
        labels: Each image's true class.
        target: None, a class, one class per image, "random" or "least-likely".
        seed: The seed of `draws`.
        budget: The most queries for one image, the clean one included.
        batch_size: The most images in one call of the model.
        minimal: Seek the nearest success. Requests may then go past the radius, and a success
            does not finish its row.
        access: The most that the attack is shown.
    """

    def __init__(
        self,
        scorer: Scorer,
        threat: T,
        region: R,
        labels: Tensor,
        target: Target,
        *,
        seed: int,
        budget: int | None,
        batch_size: int,
        minimal: bool = False,
        access: Access = Access.GRADIENTS,
    ) -> None:
        self.scorer, self.threat, self.region, self.limit = scorer, threat, region, access
        self.clean, self.batch_size, self.minimal = region.clean, batch_size, minimal
        self.budget = budget or _UNLIMITED
        self.draws = SampleRNG.for_images(self.clean, seed)
        self.rows = torch.arange(len(labels), device=labels.device)
        self.queries = torch.ones_like(labels)
        self.gradients, self.symptoms = torch.zeros_like(labels), torch.zeros_like(labels)
        self.eot_samples = 1
        """Passes averaged into each answer and gradient, for a model that answers at random.

        This is expectation over transformation (EOT; Athalye et al. 2018).
        """
        self._passes, self._largest_cost = Passes(scorer, access, batch_size), 1

        logits = withheld(scorer(self.clean, labels, batch_size), access)
        if not scorer.dense and not isinstance(target, str | None):
            logits = widened(logits, min(int(torch.as_tensor(target).max()), MOST_CLASSES) + 1)
        self.access = min(access, scorer.access)
        """The lower of what the model offers and `limit`, the most that the caller allows."""
        self.goal = Goal.choose(labels, target, logits, self.draws.fork("goal"))
        self.start_from(logits)

    def start_from(self, clean_logits: Tensor) -> None:
        """Forget all points seen, and take `clean_logits` as the answer to the clean images."""
        self.clean_predictions = predictions_of(clean_logits)
        self.note(self.rows, Symptom.NAN_ANSWERS, self.clean_predictions < 0)
        self.clean_logits = clean_logits.nan_to_num(0)
        self._forget(
            self.region.origin, self.clean_logits, self.goal.margin(self.clean_logits),
            self.clean_predictions, self.goal.reached(self.clean_predictions), self.minimal,
        )  # fmt: skip

    def accepts(self, count: int) -> bool:
        """Whether the model may have `count` classes. If it does not say, logits get that many."""
        if not self.scorer.dense:
            self.clean_logits = widened(self.clean_logits, count)
            self._logits = Column(widened(self.best_logits, count))
        return self.clean_logits.shape[1] == count

    def unfinished(self, rows: Tensor, cost: int = 1) -> Tensor:
        """Which of `rows` are still worth attacking and can afford `cost` more queries."""
        self._largest_cost = max(self._largest_cost, cost)
        wanted = self.distances[rows] > 0 if self.minimal else ~self.success[rows]
        return wanted & (self.queries[rows] + cost * self.eot_samples <= self.budget)

    def active(self, cost: int = 1, among: Tensor | None = None) -> Tensor:
        """The rows, of all or those `among`, that are `unfinished` at that `cost`."""
        rows = self.rows if among is None else among
        return rows[self.unfinished(rows, cost)]

    def ask(self, parameters: Tensor, rows: Tensor, *, beyond: bool = False) -> Answer:
        """Query the model with `parameters` for those `rows`: for an Lp ball, with images.

        With `beyond`, requests may go past the radius. Those that do are answered, but never kept.
        """
        parameters = self._admit(parameters, rows, beyond)
        images = self.region.render(parameters, rows)
        return self._record(parameters, images, self._repeated(images), rows, beyond)

    def query_again(self, rows: Tensor, shortcut: Shortcut | None = None) -> Tensor:
        """The logits of the clean images of `rows`, by the model as given or by a `shortcut`.

        It counts as a query, but decides nothing.
        """
        self._count(rows)
        with self._using(replace(self._passes, shortcut=shortcut)):
            return self._fitted(self._repeated(self.clean[rows]).deployed, rows)

    def ask_gradient(
        self,
        parameters: Tensor,
        rows: Tensor,
        loss: Loss,
        *,
        beyond: bool = False,
        by_pixels: bool = False,
        keys: Tensor | None = None,
    ) -> tuple[Answer, Tensor]:
        """Query the model, and differentiate a loss by the parameters.

        Args:
            parameters: As for `ask`. Those that the mask holds still get a zero gradient.
            rows: The images that they belong to.
            loss: With K columns, it gives gradients of shape (rows, K, ...) from one forward pass.
            beyond: Let requests go past the radius. Those that do are answered, but never kept.
            by_pixels: Differentiate by every pixel of the rendered images instead, masked or not.
            keys: What `loss` is given in place of `rows`, where a row repeats with another loss.

        Raises:
            NoGradientsError: The gradients are withheld, or their source has none.
        """
        own = self._passes.source is None
        if own and self.limit < Access.GRADIENTS:
            raise NoGradientsError(f"Gradients are withheld: access is held to {self.limit}.")
        before, parameters = self.queries, self._admit(parameters, rows, beyond)

        def fitted_loss(logits: Tensor, part: slice) -> Tensor:
            return loss(self._fitted(logits, rows[part]), (rows if keys is None else keys)[part])

        def one_pass() -> Pass:
            return self._passes.backward(self.region, parameters, rows, fitted_loss, by_pixels)

        try:
            gradient = (seen := averaged(one_pass, self.eot_samples)).gradient
        except NoGradientsError:
            sent = rows[: self.batch_size]  # it shows at the first call of the model
            self.queries = before.index_add(0, sent, torch.ones_like(sent))
            if own:
                self.scorer.gradients, self.access = False, min(self.access, Access.SCORES)
            raise
        single = gradient.ndim == (self.clean if by_pixels else parameters).ndim
        columns = 1 if single else gradient.shape[1]
        self.gradients.index_add_(0, rows, torch.full_like(rows, self.eot_samples * columns))
        sizes = norm_of(gradient, "linf")
        if possibly(~(sizes.isfinite() & (sizes > 0))):
            self.note(rows, Symptom.ZERO_GRADIENTS, sizes == 0)
            self.note(rows, Symptom.NAN_GRADIENTS, ~sizes.isfinite())
            gradient = gradient.nan_to_num(0, 0, 0)
        images = self.region.render(parameters, rows)
        answer = self._record(parameters, images, seen, rows, beyond)
        return answer, gradient if by_pixels else self.region.masked(gradient, rows)

    def gradients_from(self, source: GradientSource | None) -> AbstractContextManager[None]:
        """Take gradients from `source` inside the block. Any is safe, as it judges nothing."""
        return self._using(replace(self._passes, source=source, steering=False))

    @contextmanager
    def steered_by(self, source: GradientSource) -> Iterator[None]:
        """Like `gradients_from`, but the logits and margins of answers are those of `source` too.

        They are not on the model's scale, so each active row starts again from its clean image.
        That costs a query, and so does the model's own margin at the end.
        """
        own_logits = self.clean_logits
        with self.gradients_from(source):
            self._passes = replace(self._passes, steering=True)
            self.clean_logits = own_logits.index_copy(0, *self._rescore(self.region.origin))
            yield
        self.clean_logits = widened(own_logits, self.clean_logits.shape[1])
        self._rescore(self.best)

    @property
    def unlimited(self) -> bool:
        """Whether there is no budget."""
        return self.budget == _UNLIMITED

    @property
    def takes_shortcuts(self) -> bool:
        """Whether the model gives plain, steady scores on a CPU, and no budget limits checks."""
        plain = self._passes.source is None and not self.scorer.symptoms and self.eot_samples == 1
        free = self.unlimited and self.limit == Access.GRADIENTS
        return plain and free and self.clean.is_cpu and not torch.is_autocast_enabled("cpu")

    @contextmanager
    def by_shortcut(self, shortcut: Shortcut | None, rows: Tensor) -> Iterator[None]:
        """Attack `rows` through a `shortcut`, if there is one, inside the block.

        An answer that is wrong, or nearly, is asked again of the model as given, which decides.
        """
        with self._using(replace(self._passes, shortcut=shortcut)):
            yield
        if shortcut and shortcut.bfloat16:  # a margin that was rounded down would bar better ones
            self._rescore(self.best, rows)

    def result(self) -> Result:
        """What has been found so far."""
        self._check_budget(self.queries)
        targets, images = self.goal.targets, self.region.render(self.best, self.rows)
        if images is not self.best:  # rendering the origin may round, but the clean image was asked
            moved = (self.best != self.region.origin).flatten(1).any(1)
            images = images.where(per_image(moved, images), self.clean)
        # A minimal attack keeps one query back, for its last projection.
        spare = (self.budget - self.queries) // self.eot_samples
        return Result(
            images=images,
            parameters=self.best,
            success=self.success,
            queries=self.queries,
            gradients=self.gradients,
            found_at=self.found_at,
            predictions=self.predictions,
            clean_predictions=self.clean_predictions,
            targets=torch.full_like(self.rows, -1) if targets is None else targets.clone(),
            margins=self.margins,
            clean_margins=self.goal.margin(self.clean_logits),
            distances=self.distances,
            symptoms=self.symptoms | int(self.scorer.symptoms),
            exhausted=~self.success & (spare < self._largest_cost + self.minimal),
        )

    @contextmanager
    def _using(self, passes: Passes) -> Iterator[None]:
        earlier, self._passes = self._passes, passes
        try:
            yield
        finally:
            self._passes = earlier

    def _count(self, rows: Tensor) -> None:
        queries = self.queries.index_add(0, rows, torch.full_like(rows, self.eot_samples))
        if queries.is_cpu:  # a GPU would have to wait, so there only `result` checks
            self._check_budget(queries)
        self.queries = queries

    def _check_budget(self, queries: Tensor) -> None:
        if not self.unlimited and queries.max() > self.budget:
            raise RuntimeError("The attack asked past its budget: filter rows with `unfinished`.")

    def _admit(self, parameters: Tensor, rows: Tensor, beyond: bool = False) -> Tensor:
        self._count(rows)
        allow = self.region.valid if self.minimal or beyond else self.region.project
        return allow(parameters.detach().to(self.clean.dtype).nan_to_num(0.5), rows)

    def _repeated(self, images: Tensor) -> Pass:
        if not len(images):
            return Pass(self.clean_logits[:0].clone(), self.clean_logits[:0].clone())
        return averaged(lambda: self._passes.forward(images), self.eot_samples)

    def _rescore(self, points: Tensor, among: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Make `points` the best of the active rows, whatever their margins are."""
        if not len(rows := self.active(among=among)):
            return rows, self.clean_logits[:0]
        self.margins[rows] = torch.inf
        return rows, self.ask(points[rows], rows).logits

    def _fitted(self, logits: Tensor, rows: Tensor) -> Tensor:
        """`logits` in the columns of `clean_logits`. A class first seen since shares a rival's."""
        width = self.clean_logits.shape[1]
        if logits.shape[1] <= width:
            return widened(logits, width)
        goal, newcomer = self.goal[rows], logits[:, width:].amax(1, keepdim=True)
        shared = (goal.labels if goal.targets is None else goal.targets).add(1).remainder(width)
        return logits[:, :width].scatter_reduce(1, shared[:, None], newcomer, "amax")

    def _record(
        self, points: Tensor, images: Tensor, seen: Pass, rows: Tensor, beyond: bool
    ) -> Answer:
        goal, allowed = self.goal[rows], None
        if (self.minimal or beyond) and self.threat.radius < torch.inf:
            allowed = self.region.contains(points, rows)
        if shortcut := self._passes.shortcut:
            doubt = shortcut.tolerance * seen.deployed.abs().amax(1)
            close = ~(goal.margin(seen.deployed) > doubt)
            seen = self._confirmed(
                images, seen, rows, close if allowed is None else close & allowed
            )
        logits, predictions = self._fitted(seen.logits, rows), predictions_of(seen.deployed)
        if possibly(unanswered := predictions < 0):
            self.note(rows, Symptom.NAN_ANSWERS, unanswered)
            logits = logits.where(~unanswered[:, None], self.clean_logits[rows])
        margins, success = goal.margin(logits), goal.reached(predictions)

        failed, inside = ~(success | self.success[rows]), success
        if allowed is not None:
            failed, inside = failed & allowed, success & allowed
        answer = points, logits, margins, predictions
        self._keep(rows, improvements(self.margins, rows, margins, failed), *answer)
        if possibly(counted := success if self.minimal else inside):
            kept = self._nearer(rows, points, self.region.distance(points, rows), counted) & inside
            self._keep(rows, kept, *answer)
            self._succeed(rows, kept)
        return Answer(points, images, logits, margins, success)

    def _confirmed(self, images: Tensor, seen: Pass, rows: Tensor, close: Tensor) -> Pass:
        """What a shortcut has `seen`, with the model's own answers where it was `close`."""
        if not len(places := close.nonzero()[:, 0]):
            return seen
        self._count(rows[places])
        own = replace(self._passes, shortcut=None).forward(images[places]).deployed
        return Pass(logits := seen.deployed.index_copy(0, places, own), logits)


LpOracle = Oracle[Threat, Ball]
"""The oracle of an attack that works in Lp balls only."""
