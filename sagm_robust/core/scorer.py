"""Calls a classifier, and reads whatever it returns as logits."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from sagm_robust.core.access import TOP_COUNT, Access
from sagm_robust.core.classes import Classes
from sagm_robust.core.errors import InputError, out_of_memory
from sagm_robust.core.evidence import OFFERS, Evidence
from sagm_robust.core.outputs import Reply, replies
from sagm_robust.core.reading import Reading
from sagm_robust.core.result import Symptom
from sagm_robust.core.selection import choose

T = TypeVar("T")
_TIE = 1e-6  # in logits, so that rounding cannot put a score that is at the threshold below it

Model = Callable[[Tensor], Any]
"""A module or function from a batch of [0, 1] images to class scores or labels."""

GradientSource = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""From images to logits that can be differentiated, and the deployed model's own logits.

A source that does not run the deployed model gives None for the second, and the oracle asks.
"""


@dataclass
class _Settled:
    """Which output is the answer, and how it is read; and how many images fit in memory."""

    output: str = ""
    reading: Reading | None = None
    fitting: int | None = None


class Scorer:
    """Calls a model and gives logits with two or more classes, on the images' device.

    The model may give logits, probabilities, the top few scores, or labels; see docs/audit.md.
    Its first answers settle how it is read. Wrap a model once and pass the `Scorer` to several
    attacks, and they all read it the same way.

    Args:
        model: The deployed model.
        classes: Its class names in order, or their count. By default, what the model says.
        output: The name or position of its answer, if it has several outputs.
        threshold: For two classes, the probability at or above which class 1 wins.

    >>> scorer = Scorer(lambda images: ["dog", "cat"], classes=["cat", "dog"])
    >>> scorer(torch.zeros(2, 4)).argmax(1), scorer.access
    (tensor([1, 0]), <Access.LABELS: 'labels'>)
    """

    def __init__(
        self,
        model: Model,
        *,
        classes: Sequence[str] | int | None = None,
        output: str | int | None = None,
        threshold: float | None = None,
    ) -> None:
        if threshold is not None and not 0 < threshold < 1:
            raise InputError(f"threshold must lie between 0 and 1, not {threshold}.")
        self.model, self._only, self._threshold = model, output, threshold
        self.classes = Classes.of(model) if classes is None else Classes(classes)
        self.gradients = True
        """False once the model has been asked for gradients, and gave none."""
        self._settled = _Settled()
        layers = model.modules() if isinstance(model, nn.Module) else ()
        # Not the weight itself, which a move to another device may replace.
        self._first = next((layer for layer in layers if _weight_of(layer) is not None), None)

    @property
    def output(self) -> str:
        """The name of the output that is read, or "" before the first answer."""
        return self._settled.output

    @property
    def symptoms(self) -> Symptom:
        """What the answers so far have been, if they were not plain scores."""
        return self._settled.reading.kind if self._settled.reading else Symptom(0)

    @property
    def access(self) -> Access:
        """What the model offers, going by its answers so far."""
        offered = OFFERS[self.symptoms]
        return offered if self.gradients else min(offered, Access.SCORES)

    @property
    def dense(self) -> bool:
        """Whether answers have a column for each class. If not, more classes may turn up."""
        return self._settled.reading is None or self._settled.reading.dense

    def __call__(
        self, images: Tensor, labels: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        """The logits of `images`.

        Args:
            images: A batch in [0, 1].
            labels: Their true classes. At the first call, they help to tell the outputs apart.
            batch_size: The most images in one call of the model.
        """
        if batch_size:
            outputs = self.in_batches(lambda at: self._replies(images[at]), len(images), batch_size)
        else:
            outputs = [self._replies(images)]
        if self._settled.reading is None:
            self._settled.reading = self._settle(outputs, images, labels)
        if labels is not None and not self.dense:
            self.classes.include(labels)
        parts = [self._settled.reading.logits(self._chosen(found)).to(images) for found in outputs]
        return self.thresholded(joined(parts).clamp(-1e30, 1e30))

    def in_batches(self, work: Callable[[slice], T], count: int, size: int) -> list[T]:
        """The results of `work` on slices of `count` images, of up to that `size` each.

        When memory runs out the size is halved, for this and all later calls.
        """
        results: list[T] = []
        start = 0
        while start < count or not results:
            size = min(size, self._settled.fitting or size)
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except RuntimeError as error:
                if not out_of_memory(error) or (tried := min(size, count - start)) < 2:
                    raise
                self._settled.fitting = tried // 2
        return results

    def thresholded(self, logits: Tensor) -> Tensor:
        """`logits`, shifted so that the winner is the class that the threshold picks."""
        if self._threshold is None:
            return logits
        if logits.shape[1] != 2 or not self.dense:
            given = f"has {logits.shape[1]} classes" if self.dense else "gives no score for each"
            raise InputError(f"A threshold needs the scores of two classes, but the model {given}.")
        odds = math.log(self._threshold / (1 - self._threshold))
        return logits + logits.new_tensor([0, _TIE - odds])

    def differentiable(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """The default `GradientSource`: the model's own logits for `images`."""
        logits = self(images)
        return logits, logits.detach()

    def with_model(self, model: Model) -> Self:
        """A scorer that reads `model`, a wrapper round this one's, in the same way.

        What either settles or learns holds for both.
        """
        other = copy.copy(self)
        other.model = model
        return other

    def differ(self, first: Tensor, second: Tensor) -> bool:
        """Whether `first` and `second`, answers to the same images, differ beyond rounding."""
        evidence = self._settled.reading.evidence if self._settled.reading else Evidence()
        return differ(first, second, evidence.tolerance)

    def _replies(self, images: Tensor) -> dict[str, Reply]:
        # Always a copy: a model may normalise its input in place.
        weight = None if self._first is None else _weight_of(self._first)
        sent = images.to(images if weight is None else weight, copy=True)
        try:
            output = self.model(sent)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError(
                "The model's answers depend on the batch, and it cannot answer for one image: "
                "give its BatchNorm layers running statistics, and keep them in eval mode."
            ) from error
        return replies(output, len(images), self._only)

    def _chosen(self, found: dict[str, Reply]) -> Reply:
        if self._settled.output not in found:
            raise InputError(
                f"The model's output {self._settled.output!r} is gone: it must not change."
            )
        return found[self._settled.output]

    def _settle(
        self, outputs: list[dict[str, Reply]], images: Tensor, labels: Tensor | None
    ) -> Reading:
        first = {
            name: Reply.concatenate([found[name] for found in outputs])
            for name in outputs[0]
            if all(name in found for found in outputs)
        } or outputs[0]
        self._settled.output = choose(first, self.classes, labels)
        if labels is not None:
            self.classes.include(labels)
        like = images[:1].detach().clone()
        return Reading(
            self.classes, first[self._settled.output], labels, lambda: self._bounded(like)
        )

    def _bounded(self, like: Tensor) -> bool:
        """A lone score in [0, 1] may be a small logit. A probability stays there on wild images."""
        ripple = torch.arange(like.numel(), device=like.device).square().remainder(7) - 3
        wild = 100 * ripple.to(like).view(like.shape)
        with torch.no_grad():
            scores = self._chosen(self._replies(torch.cat([wild, -wild]))).scores
        return scores is not None and not ((scores < 0) | (scores > 1)).any()


def _weight_of(layer: nn.Module) -> Tensor | None:
    own = layer.parameters(recurse=False)
    return next((each for each in own if each.is_floating_point()), None)


def widened(logits: Tensor, width: int) -> Tensor:
    """`logits` with at least `width` classes. The new ones stand level with the last."""
    if logits.shape[1] >= width:
        return logits
    return torch.cat([logits, logits.amin(1, True).expand(-1, width - logits.shape[1])], 1)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """The rows of all `parts`: logits from a model whose classes may turn up one by one."""
    width = max(part.shape[1] for part in parts)
    return parts[0] if len(parts) == 1 else torch.cat([widened(part, width) for part in parts])


def withheld(logits: Tensor, access: Access) -> Tensor:
    """`logits` without what an attacker at that level of `access` cannot see."""
    if access >= Access.SCORES:
        return logits
    best, classes = logits.max(1, keepdim=True)
    if access == Access.LABELS:
        return torch.zeros_like(logits).scatter_(1, classes, 1).where(~best.isnan(), best)
    shown = logits.topk(min(TOP_COUNT, logits.shape[1]), dim=1).values[:, -1:]
    return logits.maximum(shown)


def predictions_of(logits: Tensor) -> Tensor:
    """The winning class of each row of `logits`, or -1 where the model returned NaN."""
    best, classes = logits.max(1)
    return classes.masked_fill_(best.isnan(), -1)


def differ(first: Tensor, second: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether logits `first` and `second` differ by over `tolerance`, a share of the largest."""
    first, second = joined([first, second]).nan_to_num(0).chunk(2)
    return bool((first - second).abs().max() > tolerance * first.abs().max())
