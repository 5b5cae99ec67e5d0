"""Forward and backward passes for the oracle, a batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sagm_robust.core.access import Access
from sagm_robust.core.errors import NoGradientsError, out_of_memory
from sagm_robust.core.scorer import GradientSource, Scorer, joined, widened, withheld
from sagm_robust.core.shortcut import Shortcut
from sagm_robust.core.threat import Region

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and the rows that they belong to, one loss per row, or several as columns."""


class Pass(NamedTuple):
    """`logits` to steer by, the `deployed` model's own, and the `gradient` if there is one."""

    logits: Tensor
    deployed: Tensor
    gradient: Tensor = torch.zeros(())


@dataclass(frozen=True)
class Passes:
    """Runs the deployed model, and the source of gradients.

    Args:
        scorer: The deployed model.
        limit: The most that is shown of it.
        batch_size: The most images in one call.
        source: Where gradients come from, if not from the model's own scores.
        steering: Whether attacks see the logits of `source` in place of the model's.
        shortcut: A quicker way to run the model, whose answers the oracle must confirm.
    """

    scorer: Scorer
    limit: Access
    batch_size: int
    source: GradientSource | None = None
    steering: bool = False
    shortcut: Shortcut | None = None

    @cached_property
    def _runner(self) -> Scorer:
        if not self.shortcut:
            return self.scorer
        return self.scorer.with_model(self.shortcut.applied_to(self.scorer.model))

    def forward(self, images: Tensor) -> Pass:
        """The answers to `images`."""
        if not (self.source and self.steering):
            logits = withheld(self._runner(images, None, self.batch_size), self.limit)
            return Pass(logits, logits)
        source = self.source

        def batch(part: slice) -> Pass:
            with torch.enable_grad():  # a converted copy runs only where gradients are wanted
                logits, answer = source(images[part].detach().requires_grad_())
            return Pass(logits.detach(), self._deployed(images[part], answer))

        steered, deployed, _ = zip(
            *self.scorer.in_batches(batch, len(images), self.batch_size), strict=True
        )
        return Pass(joined(steered), joined(deployed))

    def backward(
        self,
        region: Region,
        points: Tensor,
        rows: Tensor,
        loss: Callable[[Tensor, slice], Tensor],
        by_pixels: bool = False,
    ) -> Pass:
        """The answers to the `points` of those `rows` of `region`, and the gradient of `loss`.

        `loss` is given the places of its logits in the request.
        With `by_pixels` it is taken by the rendered images, and otherwise by the points.
        """
        source = self.source or self._runner.differentiable

        def batch(part: slice) -> Pass:
            chunk, owners = points[part], rows[part]
            with torch.enable_grad():
                chunk = region.render(chunk, owners) if by_pixels else chunk
                chunk = chunk.detach().requires_grad_()
                try:
                    images = chunk if by_pixels else region.render(chunk, owners)
                    logits, answer = source(images)
                    losses = loss(logits, part)
                    columns = losses.sum(0).reshape(-1)
                    parts = [
                        torch.autograd.grad(column, chunk, retain_graph=len(columns) > 1)[0]
                        for column in columns
                    ]
                except RuntimeError as error:  # the same model answered without gradients
                    if out_of_memory(error):
                        raise
                    labels = self.scorer.access == Access.LABELS
                    cause = "it returned labels" if labels else str(error).splitlines()[0]
                    raise NoGradientsError(
                        f"The model gives no gradients ({cause}): "
                        "use the audit, or a black-box attack such as sagm."
                    ) from error
            own = self._deployed(images, answer)
            gradient = parts[0] if losses.ndim == 1 else torch.stack(parts, 1)
            return Pass(logits.detach() if self.steering else own, own, gradient)

        steered, deployed, gradients = zip(
            *self.scorer.in_batches(batch, len(points), self.batch_size), strict=True
        )
        gradient = gradients[0] if len(gradients) == 1 else torch.cat(gradients)
        return Pass(joined(steered), joined(deployed), gradient.contiguous())

    def _deployed(self, images: Tensor, answer: Tensor | None) -> Tensor:
        return withheld(self.scorer(images.detach()) if answer is None else answer, self.limit)


def averaged(one_pass: Callable[[], Pass], samples: int) -> Pass:
    """The mean of so many `samples` of `one_pass`."""
    total = one_pass()
    for _ in range(samples - 1):
        more = one_pass()
        total = Pass(
            _sum(total.logits, more.logits),
            _sum(total.deployed, more.deployed),
            total.gradient + more.gradient,
        )
    return total if samples == 1 else Pass(*(part / samples for part in total))


def _sum(first: Tensor, second: Tensor) -> Tensor:
    return widened(first, second.shape[1]) + widened(second, first.shape[1])
