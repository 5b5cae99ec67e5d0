"""What ONNX files and servers share: declared inputs and outputs, and answers in NumPy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sagm_robust.core.errors import InputError
from sagm_robust.core.outputs import require_output
from sagm_robust.models.signature import InputSignature, Sizes

_SCORE_NAMES = ("logits", "scores", "probabilities", "probs", "output_probability")

Arrays = dict[str, np.ndarray]
"""A model's outputs by name."""


@dataclass(frozen=True)
class Output:
    """An output as it is declared: its `name`, its `sizes`, and whether it is `floating`."""

    name: str
    sizes: Sizes
    floating: bool


class External(nn.Module, ABC):
    """A model that runs outside PyTorch. It passes on scores, labels or top-k as they come.

    Several outputs come as a dict, unless one is `wanted` or its name says "scores".

    Args:
        signature: Its input.
        outputs: Its outputs, or none if it does not declare them.
        wanted: The name or position of the output to judge.
        classes: Its class names, if it has them.
    """

    def __init__(
        self,
        signature: InputSignature,
        outputs: Sequence[Output],
        wanted: str | int | None,
        classes: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__()
        names = [output.name for output in outputs]
        if wanted is None and "logits" in names:
            wanted = "logits"
        if wanted is not None and outputs:
            wanted = require_output(wanted, names)
            outputs = [output for output in outputs if output.name == wanted]
        self.signature, self.outputs, self._wanted = signature, outputs, wanted
        self.spec = replace(signature.spec(class_count(outputs, signature)), classes=classes)
        self.conversion_failure: str | None = None
        """Why a graph could not be converted for its gradients, if that was tried."""
        self._widths: dict[str, int] = {}

    def forward(self, images: Tensor) -> Any:
        answers = self._answers(images)
        return answers if len(answers) > 1 else next(iter(answers.values()))

    def float_twin(self, images: Tensor) -> Callable[[Tensor], dict[str, Tensor]]:
        """The same network in PyTorch, checked on `images`, for proofs. Else a `ValueError`."""
        raise ValueError("its weights are out of reach")

    def _answers(self, images: Tensor) -> dict[str, Tensor | list]:
        with torch._C.DisableTorchFunction():  # the audit's tracing has nothing to find here
            arrays = self._fetch(self._sent(images), images.device)
            if not self._widths:
                self._widths = self._kept({name: np.size(v[0]) for name, v in arrays.items()})
                self.outputs = [each for each in self.outputs if each.name in self._widths]
            answers: dict[str, Tensor | list] = {}
            for name, width in self._widths.items():
                if (given := np.size(arrays[name][0]) if name in arrays else 0) != width:
                    raise InputError(
                        f"The model's output {name} changed from {width} to {given} values for "
                        "each image: judge one fixed version of the model."
                    )
                if (value := arrays[name]).dtype.kind in "UO":
                    answers[name] = (value.ravel() if width == 1 else value).tolist()
                else:
                    answers[name] = _tensor(value, images.device)
        return answers

    def _sent(self, images: Tensor) -> Tensor:
        """On the CPU first, since a Mac's GPU has no float64."""
        return self.signature.typed(self.signature.arranged(images.detach().cpu()))

    @abstractmethod
    def _fetch(self, images: Tensor, device: torch.device) -> Arrays:
        """A row of outputs for each of `images`, in the model's layout and type, from `device`."""

    def _kept(self, widths: dict[str, int]) -> dict[str, int]:
        """Of the first answer's outputs, those to pass on from now on."""
        if self._wanted is not None:
            return {(name := require_output(self._wanted, list(widths))): widths[name]}
        named = {name: width for name, width in widths.items() if name.lower() in _SCORE_NAMES}
        # Top-k scores have an output of the same width beside them, which gives their classes.
        alone = len(named) == 1 and list(widths.values()).count(*named.values()) == 1
        return named if alone else widths

    def _each_call(self, run: Callable[[np.ndarray], Arrays], images: Tensor) -> Arrays:
        answers = [run(call) for call in self.signature.calls(images).numpy()]
        arrays = joined(answers, np.stack)
        return {name: self.signature.rows(value, len(images)) for name, value in arrays.items()}


def _tensor(value: np.ndarray, device: torch.device) -> Tensor:
    narrow = value.dtype == np.float64 and device.type not in ("cpu", "cuda")
    return torch.tensor(value, dtype=torch.float32 if narrow else None).to(device)


def joined(answers: Sequence[Mapping[str, np.ndarray]], join: Callable) -> Arrays:
    """Several `answers` as one, with each output's arrays put together by `join`."""
    try:
        return {name: join([each[name] for each in answers]) for name in answers[0]}
    except (KeyError, ValueError):
        raise InputError(
            "The model's outputs changed between two calls: judge one fixed version of the model."
        ) from None


def class_count(outputs: Sequence[Output], signature: InputSignature) -> int | None:
    """The width of the scores, if the declared `outputs` and `signature` leave no doubt."""
    if len(outputs) != 1 or not outputs[0].floating:
        return None
    sizes = outputs[0].sizes
    if len(sizes) < 2 and signature.batch != 1:
        return None
    count = math.prod(size or 0 for size in sizes[signature.batched and len(sizes) > 1 :])
    return count if count > 1 else None  # one value may be a score of two classes, or any label
