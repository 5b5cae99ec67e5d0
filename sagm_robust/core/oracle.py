"""The only door to the model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sagm_robust.core.draws import Draws
from sagm_robust.core.errors import NoGradientsError
from sagm_robust.core.goal import Goal, Target
from sagm_robust.core.region import Region
from sagm_robust.core.result import Result, Symptom
from sagm_robust.core.scorer import Scorer, predictions_of
from sagm_robust.core.threat import norm_of

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and the rows that they belong to, one loss per row, or several as columns."""


@dataclass(frozen=True)
class Answer:
    """What the model said about `images`: the request, moved into the threat."""

    images: Tensor
    logits: Tensor
    margins: Tensor
    success: Tensor


class Oracle:
    """Counts queries per image, enforces the budget, and remembers the best point seen.

    An attack names images by `rows`, their positions in the batch. A row may repeat within one
    request. With `minimal`, requests may leave the ball, a success does not finish its row, and
    the nearest success is the best one.
    """

    def __init__(
        self,
        scorer: Scorer,
        region: Region,
        labels: Tensor,
        target: Target,
        *,
        seed: int,
        budget: int | None,
        batch_size: int,
        minimal: bool = False,
    ) -> None:
        self.scorer, self.region, self.threat = scorer, region, region.threat
        self.clean, self.batch_size, self.minimal = region.clean, batch_size, minimal
        self.budget = budget or torch.iinfo(torch.long).max // 2
        self.draws = Draws.for_images(self.clean, seed)
        self.rows = torch.arange(len(labels), device=labels.device)
        self.queries = torch.ones_like(labels)
        self.gradients, self.symptoms = torch.zeros_like(labels), torch.zeros_like(labels)
        self.repeats = 1
        """Passes averaged into each answer; raise it for a model that answers at random."""

        logits = self._logits(self.clean)
        self.goal = Goal.choose(labels, target, logits, self.draws.fork("goal"))
        self.start_from(logits)

    def start_from(self, clean_logits: Tensor) -> None:
        """Forget all points seen, and take `clean_logits` as the answer to the clean images."""
        self.clean_predictions = predictions_of(clean_logits)
        self.note(self.rows[self.clean_predictions < 0], Symptom.NAN_ANSWERS)
        self.clean_logits = clean_logits.nan_to_num(0)
        self.best, self.best_logits = self.clean.clone(), self.clean_logits.clone()
        self.nearest = self.clean.clone() if self.minimal else self.best
        """The success that `distances` measures, even if it lies outside the ball."""
        self.predictions = self.clean_predictions.clone()
        self.margins = self.goal.margin(self.clean_logits)
        self.success = self.goal.reached(self.predictions)
        self.found_at = self.queries * self.success
        self.distances = torch.full_like(self.margins, torch.inf).masked_fill(self.success, 0)

    def unfinished(self, rows: Tensor, cost: int = 1) -> Tensor:
        """Which of `rows` are still worth attacking and can afford `cost` more queries."""
        wanted = self.distances[rows] > 0 if self.minimal else ~self.success[rows]
        return wanted & (self.queries[rows] + cost * self.repeats <= self.budget)

    def active(self, cost: int = 1, among: Tensor | None = None) -> Tensor:
        """The unfinished rows."""
        rows = self.rows if among is None else among
        return rows[self.unfinished(rows, cost)]

    def ask(self, images: Tensor, rows: Tensor) -> Answer:
        """Query the model."""
        images = self._admit(images, rows)
        return self._record(images, self._repeated(images), rows)

    def peek(self, rows: Tensor) -> Tensor:
        """The logits of the clean images once more. It counts as a query, but decides nothing."""
        return self._repeated(self._admit(self.clean[rows], rows))

    def ask_gradient(
        self, images: Tensor, rows: Tensor, loss: Loss, *, beyond: bool = False
    ) -> tuple[Answer, Tensor]:
        """Query the model, and differentiate `loss` by the images.

        A loss with K columns gives gradients of shape (rows, K, *image) from one forward pass.
        Pixels that the mask keeps get a zero gradient. With `beyond`, images may leave the ball;
        those that do are answered, but never kept.
        """
        images = self._admit(images, rows, beyond)
        logits, gradient = self._differentiate(images, rows, loss)
        for _ in range(self.repeats - 1):
            more_logits, more_gradient = self._differentiate(images, rows, loss)
            logits, gradient = logits + more_logits, gradient + more_gradient
        backward = self.repeats * (1 if gradient.ndim == images.ndim else gradient.shape[1])
        self.gradients.index_add_(0, rows, torch.full_like(rows, backward))
        sizes = norm_of(gradient, "linf")
        if not (usable := sizes.isfinite() & (sizes > 0)).all():
            self.note(rows[sizes == 0], Symptom.ZERO_GRADIENTS)
            self.note(rows[~usable & (sizes != 0)], Symptom.NAN_GRADIENTS)
            gradient = gradient.nan_to_num(0, 0, 0)
        if self.region.mask is not None:
            mask = self.region.mask[rows]
            gradient = gradient * (mask if gradient.ndim == mask.ndim else mask[:, None])
        return self._record(images, self._averaged(logits), rows, beyond), self._averaged(gradient)

    def note(self, rows: Tensor, symptom: Symptom) -> None:
        self.symptoms[rows] |= int(symptom)

    def result(self) -> Result:
        targets = self.goal.targets
        return Result(
            images=self.best,
            success=self.success,
            queries=self.queries,
            gradients=self.gradients,
            found_at=self.found_at,
            predictions=self.predictions,
            clean_predictions=self.clean_predictions,
            targets=torch.full_like(self.rows, -1) if targets is None else targets.clone(),
            margins=self.margins,
            distances=self.distances,
            symptoms=self.symptoms,
        )

    def _admit(self, images: Tensor, rows: Tensor, beyond: bool = False) -> Tensor:
        queries = self.queries.index_add(0, rows, torch.full_like(rows, self.repeats))
        if queries.max() > self.budget:
            raise RuntimeError("The attack asked past its budget: filter rows with `unfinished`.")
        self.queries = queries
        images = images.detach().to(self.clean.dtype).nan_to_num(0.5)
        return (self.region.valid if self.minimal or beyond else self.region.project)(images, rows)

    def _repeated(self, images: Tensor) -> Tensor:
        logits = self._logits(images)
        for _ in range(self.repeats - 1):
            logits += self._logits(images)
        return self._averaged(logits)

    def _averaged(self, total: Tensor) -> Tensor:
        return total if self.repeats == 1 else total / self.repeats

    def _logits(self, images: Tensor) -> Tensor:
        if not len(images):
            return self.clean_logits[:0].clone()
        if len(images) <= self.batch_size:
            return self.scorer(images)
        return torch.cat([self.scorer(chunk) for chunk in images.split(self.batch_size)])

    def _differentiate(self, images: Tensor, rows: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
        all_logits, gradients = [], []
        for chunk, owners in zip(*(x.split(self.batch_size) for x in (images, rows)), strict=True):
            with torch.enable_grad():
                chunk = chunk.detach().requires_grad_()
                try:
                    logits = self.scorer(chunk)
                    losses = loss(logits, owners)
                    columns = losses.sum(0).reshape(-1)
                    parts = [
                        torch.autograd.grad(column, chunk, retain_graph=len(columns) > 1)[0]
                        for column in columns
                    ]
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:  # the same model answered without gradients
                    raise NoGradientsError(
                        f"The model gives no gradients ({str(error).splitlines()[0]}): "
                        "use the audit, or a black-box attack such as sagm."
                    ) from error
            all_logits.append(logits.detach())
            gradients.append(parts[0] if losses.ndim == 1 else torch.stack(parts, 1))
        return torch.cat(all_logits), torch.cat(gradients).contiguous()

    def _record(self, images: Tensor, logits: Tensor, rows: Tensor, beyond: bool = False) -> Answer:
        goal, predictions = self.goal[rows], predictions_of(logits)
        if (unanswered := predictions < 0).any():
            self.note(rows[unanswered], Symptom.NAN_ANSWERS)
            logits = logits.where(~unanswered[:, None], self.clean_logits[rows])
        margins, success = goal.margin(logits), goal.reached(predictions)

        failed, inside = ~(success | self.success[rows]), success
        if (self.minimal or beyond) and self.threat.eps < torch.inf:
            allowed = self.region.contains(images, rows)
            failed, inside = failed & allowed, success & allowed
        kept = _improvements(self.margins, rows, margins, failed)
        self._keep(kept, rows, images, logits, margins, predictions)
        counted = success if self.minimal else inside
        if counted.any():
            distances = self.threat.distance(images, self.clean.index_select(0, rows))
            kept = _improvements(self.distances, rows, distances, counted)
            self.distances[rows[kept]] = distances[kept]
            if self.minimal:
                self.nearest.index_copy_(0, rows[kept], images.index_select(0, kept))
                kept = kept[inside[kept]]
            self._keep(kept, rows, images, logits, margins, predictions)
            first = rows[kept]
            first = first[~self.success[first]]
            self.found_at[first], self.success[first] = self.queries[first], True
        return Answer(images, logits, margins, success)

    def _keep(self, kept: Tensor, rows: Tensor, *answer: Tensor) -> None:
        if kept.numel():
            rows, stores = rows[kept], (self.best, self.best_logits, self.margins, self.predictions)
            for store, values in zip(stores, answer, strict=True):
                store.index_copy_(0, rows, values.index_select(0, kept))


def _improvements(records: Tensor, rows: Tensor, values: Tensor, eligible: Tensor) -> Tensor:
    """Positions, at most one per row, of the eligible values that beat their row's record."""
    places = (eligible & (values < records[rows])).nonzero()[:, 0]
    if places.numel() < 2 or rows.diff().min() > 0:
        return places
    rows, values = rows[places], values[places]
    lowest = records.scatter_reduce(0, rows, values, "amin")[rows] == values
    rows, places = rows[lowest], places[lowest]
    first = torch.empty_like(records, dtype=torch.long)
    first.scatter_reduce_(0, rows, places, "amin", include_self=False)
    return places[first[rows] == places]
