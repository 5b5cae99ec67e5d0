"""The one entry point of all attacks, which provides their common contract."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from sagm_robust.core.borrow import borrowed
from sagm_robust.core.errors import InputError, require_positive
from sagm_robust.core.goal import Target
from sagm_robust.core.inputs import checked_images, checked_labels, checked_mask
from sagm_robust.core.oracle import Oracle
from sagm_robust.core.region import Region
from sagm_robust.core.result import Result
from sagm_robust.core.scorer import Model, Scorer
from sagm_robust.core.threat import Threat

_WORKING_VALUES = 2**27  # half a gigabyte of attack state at a time


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    """Settings for an attack. Subclasses declare what they need, and write `search`."""

    access: ClassVar[Literal["scores", "gradients"]]
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    footprint: ClassVar[int] = 16
    """About how many copies of an image `search` holds at once."""

    queries: int | None = None
    """The most images that the model may see for one sample, the clean one included."""

    def __post_init__(self) -> None:
        require_positive(queries=self.queries)

    @property
    def minimises(self) -> bool:
        """Whether the attack goes on after a success, to find a nearer one."""
        return False

    @abstractmethod
    def search(self, oracle: Oracle) -> None:
        """Ask the oracle about the rows in `oracle.active()`. It keeps the best answers."""

    def check(self, threat: Threat) -> None:
        """Refuse a threat that this attack cannot work in."""
        name = type(self).__name__
        if threat.norm not in self.norms:
            raise InputError(f"{name} works in {' or '.join(self.norms)}, not {threat.norm}.")
        if math.isinf(threat.eps) and not self.minimises:
            raise InputError(f"{name} needs a finite radius.")

    def __call__(
        self,
        model: Model,
        images: Tensor,
        labels: Tensor,
        threat: Threat,
        *,
        seed: int = 0,
        target: Target = None,
        mask: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Result:
        """Attack `images`, a batch in [0, 1].

        `target` is a class, one class per image, "random" or "least-likely". `mask` is 1 where
        pixels may change. `batch_size` caps the images in one call of the model.
        """
        self.check(threat)
        require_positive(batch_size=batch_size)
        images = torch.as_tensor(images)
        with borrowed(model, images.device, seed):
            images = checked_images(images)
            labels = checked_labels(labels, images)
            if not len(images):
                return Result.empty(images)
            mask = None if mask is None else checked_mask(mask, images)
            scorer = model if isinstance(model, Scorer) else Scorer(model)
            size = max(1, _WORKING_VALUES // (self.footprint * images[0].numel()))
            if not isinstance(target, str | None) and torch.as_tensor(target).ndim:
                target = checked_labels(torch.as_tensor(target), images)
            parts = []
            for start in range(0, len(images), size):
                group = slice(start, start + size)
                oracle = Oracle(
                    scorer,
                    Region(threat, images[group], None if mask is None else mask[group]),
                    labels[group],
                    target[group] if isinstance(target, Tensor) and target.ndim else target,
                    seed=seed,
                    budget=self.queries,
                    batch_size=batch_size or default_batch_size(images),
                    minimal=self.minimises,
                )
                if threat.eps > 0 and len(oracle.active()):
                    self.search(oracle)
                parts.append(oracle.result())
            return Result.concatenate(parts)


def default_batch_size(images: Tensor) -> int:
    """Images per model call: few enough to stay in a CPU's cache, many enough to fill a GPU."""
    values = 2**18 if images.device.type == "cpu" else 2**23
    return max(4, values // math.prod(images.shape[1:]))
