"""Each image's best point so far, kept without making a GPU wait for the host."""

import torch
from torch import Tensor

from sagm_robust.core.result import Symptom


def possibly(flags: Tensor) -> bool:
    """Whether any of `flags` may be set. On a GPU, finding out costs more than it could save."""
    return not flags.is_cpu or bool(flags.any())


class Column:
    """`values`, with one entry for each image, of which some can be written.

    Selecting the entries to write would wait for their count. So all are written, and the unwanted
    ones land in a spare entry at the end.
    """

    def __init__(self, values: Tensor) -> None:
        self._padded = torch.cat([values, values[:1]])
        self.values = self._padded[:-1]

    def write(self, places: Tensor, values: Tensor) -> None:
        """Put `values` at the `places` that `places_of` gave."""
        self._padded.index_copy_(0, places, values)

    def places_of(self, rows: Tensor, wanted: Tensor) -> Tensor:
        """Where to write the entries for `rows`, so that only the `wanted` ones count."""
        return rows.where(wanted, len(self.values))


class BestPoints:
    """What the oracle remembers of each image. The tensors are described in `Result`."""

    queries: Tensor
    symptoms: Tensor

    @property
    def best(self) -> Tensor:
        """The parameters of the nearest success inside the threat, or else of the lowest margin."""
        return self._best.values

    @property
    def best_logits(self) -> Tensor:
        """The answer to `best`."""
        return self._logits.values

    @property
    def nearest(self) -> Tensor:
        """The parameters of the success that `distances` measures, even past the radius."""
        return self._nearest.values

    def note(self, rows: Tensor, symptom: Symptom, where: Tensor | None = None) -> None:
        """Record `symptom` for `rows`, or only for those `where` it holds."""
        counts = torch.ones_like(rows) if where is None else where.long()
        shown = torch.zeros_like(self.symptoms).index_add_(0, rows, counts).clamp_max_(1)
        self.symptoms |= shown * int(symptom)

    def _forget(
        self, origin: Tensor, logits: Tensor, margins: Tensor, predictions: Tensor,
        success: Tensor, minimal: bool,
    ) -> None:  # fmt: skip
        """Start again from the answers to the clean images, whose parameters are `origin`."""
        distances = torch.full_like(margins, torch.inf).masked_fill(success, 0)
        self._best, self._logits, self._margins, self._predictions, self._distances = map(
            Column, (origin, logits, margins, predictions, distances)
        )
        self._nearest = Column(origin) if minimal else self._best
        self.margins, self.predictions = self._margins.values, self._predictions.values
        self.distances, self.success = self._distances.values, success
        self.found_at = self.queries * success

    def _keep(self, rows: Tensor, kept: Tensor, *answer: Tensor) -> None:
        """Store the `kept` ones of the points, logits, margins and predictions in `answer`."""
        if possibly(kept):
            places = self._best.places_of(rows, kept)
            columns = self._best, self._logits, self._margins, self._predictions
            for column, values in zip(columns, answer, strict=True):
                column.write(places, values)

    def _nearer(self, rows: Tensor, points: Tensor, distances: Tensor, wrong: Tensor) -> Tensor:
        """Record the nearest of the `wrong` answers, and say which they are."""
        nearer = improvements(self.distances, rows, distances, wrong)
        self._distances.write(places := self._best.places_of(rows, nearer), distances)
        if self._nearest is not self._best:
            self._nearest.write(places, points)
        return nearer

    def _succeed(self, rows: Tensor, kept: Tensor) -> None:
        won = torch.zeros_like(self.queries).index_add_(0, rows, kept.long()) > 0
        self.found_at += self.queries * (won & ~self.success)
        self.success |= won


def improvements(records: Tensor, rows: Tensor, values: Tensor, eligible: Tensor) -> Tensor:
    """Which `eligible` ones of `values` beat the `records` of their `rows`: at most one a row."""
    better = eligible & (values < records[rows])
    if not possibly(rows[1:] <= rows[:-1]):
        return better
    values, order = values.where(better, torch.inf), torch.arange(len(rows), device=rows.device)
    better &= records.scatter_reduce(0, rows, values, "amin")[rows] == values
    # Floats, since a Mac cannot reduce 64-bit integers.
    order = order.float().where(better, torch.inf)
    first = torch.full_like(records, torch.inf, dtype=order.dtype)
    return better & (first.scatter_reduce_(0, rows, order, "amin")[rows] == order)
