"""ONNX files, on ONNX Runtime."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from sagm_robust.core.errors import InputError
from sagm_robust.core.extras import reason
from sagm_robust.models.external import Arrays, External, Output
from sagm_robust.models.header import Header
from sagm_robust.models.onnx.convert import TorchCopy
from sagm_robust.models.onnx.exact import exact_copy
from sagm_robust.models.onnx.graph import all_nodes, class_names
from sagm_robust.models.signature import InputSignature, declared_sizes

_FLOATS = {f"tensor({name})": getattr(torch, name) for name in ("float", "float16", "double")}
_CHECKED_IMAGES = 8
_CUDA = "CUDAExecutionProvider"


class Onnx(External):
    """Answers from ONNX Runtime, with the gradients of a copy that is made when first needed.

    Args:
        path: The file. Its metadata key `classes` may hold the class names, as a JSON list.
        output: The name or position of the output to judge.
    """

    def __init__(self, path: Path, output: str | int | None = None) -> None:
        try:
            session = _session(path, None)
            graph = onnx.load(path, load_external_data=False).graph
            metadata = session.get_modelmeta().custom_metadata_map
            classes = tuple(map(str, json.loads(metadata.get("classes", "[]"))))
            tables = {each.name: class_names(graph, each.name) for each in graph.output}
        except Exception as error:  # the runtime's errors share no base class
            raise InputError(f"{path} is not a whole ONNX model ({reason(error)}).") from error
        if len(inputs := session.get_inputs()) != 1:
            raise InputError(f"{path} has {len(inputs)} inputs: export it with the images alone.")
        outputs = [
            Output(
                each.name, declared_sizes(each.shape), each.type in _FLOATS or "map" in each.type
            )
            for each in session.get_outputs()
        ]
        dtype = (_FLOATS | {"tensor(uint8)": torch.uint8}).get(inputs[0].type)
        sizes = declared_sizes(inputs[0].shape)
        declared = InputSignature.declared(sizes, dtype, [each.sizes for each in outputs])
        # Dynamic int8 takes its scale from the whole batch, so neighbours would sway an answer.
        alone = any(node.op_type.startswith("DynamicQuantize") for node in all_nodes(graph))
        signature = replace(declared, batch=declared.batch or 1) if alone else declared
        table = next(filter(None, tables.values()), None)
        super().__init__(signature, outputs, output, classes or table)
        self._path, self._input, self._declared = path.resolve(), inputs[0].name, declared
        self._sessions: dict[int | None, onnxruntime.InferenceSession] = {None: session}
        self._tables, self.header = tables, Header.read(metadata, path)
        self._copy: TorchCopy | None = None

    def float_twin(self, images: Tensor) -> Callable[[Tensor], dict[str, Tensor]]:
        return exact_copy(self._path, self.outputs, self._declared, images)

    def _answers(self, images: Tensor) -> dict[str, Tensor | list]:
        answers = super()._answers(images)
        if not (images.requires_grad and torch.is_grad_enabled()):
            return answers
        if self._copy is None and self.conversion_failure is None:
            self._convert(images)
        # The copy runs even if the file gives only labels, as the audit looks inside for logits.
        copied = self._copy(images) if self._copy else {}
        for name, answer in answers.items():
            if not isinstance(answer, Tensor) or not answer.is_floating_point():
                continue
            if self._copy is None:
                answers[name] = _Unconverted.apply(images, answer, self.conversion_failure)
            elif not self._copy.heads[name].decides and copied[name].numel() == answer.numel():
                answers[name] = _WithGradient.apply(copied[name].view_as(answer).to(answer), answer)
        return answers

    def _convert(self, images: Tensor) -> None:
        with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            few = images.detach()[:_CHECKED_IMAGES].cpu()
            answers, classes = super()._answers(few), self.spec.classes or ()
            try:
                copy = TorchCopy(self._path, self.outputs, self._declared, few)
                if not any(_agree(z, answers[name], classes) for name, z in copy(few).items()):
                    raise ValueError("the float copy does not give the file's answers")
                self._copy = copy
            except Exception as error:  # a converter may fail in any way
                self.conversion_failure = reason(error)

    def _fetch(self, images: Tensor, device: torch.device) -> Arrays:
        if (gpu := _gpu(device)) not in self._sessions:
            self._sessions[gpu] = _session(self._path, gpu)
        session, names = self._sessions[gpu], [output.name for output in self.outputs]

        def run(call: np.ndarray) -> Arrays:
            try:
                values = session.run(names, {self._input: call})
            except Exception as error:
                raise InputError(
                    f"{self._path} failed on a batch of shape {call.shape} ({reason(error)})."
                ) from error
            return {
                name: self._array(name, value) for name, value in zip(names, values, strict=True)
            }

        return self._each_call(run, images)

    def _array(self, name: str, value: Any) -> np.ndarray:
        table = self._tables[name]
        if isinstance(value, np.ndarray):
            return value.astype(str) if table and value.dtype.kind in "iu" else value
        if value and isinstance(value[0], dict):  # ZipMap gives a dict an image, sorted by key
            keys = {str(key): key for key in value[0]}
            order = [keys[each] for each in table or keys]
            return np.array([[row[key] for key in order] for row in value], np.float32)
        return np.asarray(value)


class _WithGradient(torch.autograd.Function):
    """The deployed answer exactly, with the gradient of the copy's."""

    @staticmethod
    def forward(ctx: Any, copied: Tensor, deployed: Tensor) -> Tensor:
        return deployed.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Unconverted(torch.autograd.Function):
    """The deployed answer, which says why it has no gradient when asked for one."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, deployed: Tensor, failure: str) -> Tensor:
        ctx.failure = failure
        return deployed.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise RuntimeError(f"its graph could not be converted: {ctx.failure}")


def _agree(scores: Tensor, answer: Tensor | list, classes: tuple[str, ...]) -> bool:
    """Whether the copy's `scores` are near the `answer`, or mostly give its label: int8 rounds."""
    given = np.array(answer if isinstance(answer, list) else answer.numpy())
    given = given.reshape(len(scores), -1)
    ours = scores.numpy()
    if given.dtype.kind == "U":
        given = np.array([[classes.index(name) if name in classes else -1] for name in given[:, 0]])
    if given.shape == ours.shape and np.linalg.norm(ours - given) < 0.1 * np.linalg.norm(ours):
        return True
    if ours.shape[1] == 1:  # the threshold on a lone score is not known here
        return True
    readings = [given[:, 0], given.argmax(1)] if given.shape == ours.shape else [given[:, 0]]
    return any((ours.argmax(1) == labels).mean() >= 0.5 for labels in readings)


def _gpu(device: torch.device) -> int | None:
    """The GPU that ONNX Runtime should use for images on `device`, or None for the CPU."""
    usable = device.type == "cuda" and _CUDA in onnxruntime.get_available_providers()
    return (device.index or 0) if usable else None


def _session(path: Path, gpu: int | None) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Spinning threads would fight torch's for the cores between two calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    on_gpu = _CUDA, {"device_id": gpu, "use_tf32": 0}  # proofs are about float32
    provider = "CPUExecutionProvider" if gpu is None else on_gpu
    return onnxruntime.InferenceSession(str(path), options, [provider])
