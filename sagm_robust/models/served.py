"""A model on a server that speaks the Open Inference Protocol: KServe, Triton or MLServer."""

import json
import re
import struct
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from sagm_robust.core.errors import InputError
from sagm_robust.models.connection import Connection, RefusedError, hidden
from sagm_robust.models.external import Arrays, External, Output, joined
from sagm_robust.models.protocol import FLOATS, HEADER_LENGTH, decode, encode
from sagm_robust.models.signature import InputSignature, declared_sizes

_INPUTS = {"FP16": torch.half, "FP32": torch.float, "FP64": torch.double, "UINT8": torch.uint8}
_UNDECLARED = {"name": "input-0", "datatype": "FP32", "shape": [-1] * 4}
_MOST_IMAGES, _MOST_VALUES = 256, 2**20  # in one request
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError)
_PROBABILITIES = "predict_proba"  # MLServer's scikit-learn runtime gives labels unless asked


class Served(External):
    """Answers without gradients. Loading reads metadata only, so it costs no query.

    Args:
        url: The model's address, as in `https://host/v2/models/NAME`.
        rate: The most requests per second.
        output: The name or position of the output to judge.
    """

    def __init__(self, url: str, rate: float | None, output: str | int | None = None) -> None:
        server = Connection(url, rate)
        place = re.fullmatch(
            r"((.*/v2)/models/[^/]+(?:/versions/[^/]+)?)(?:/infer)?/?", server.path
        )
        if not place:
            raise InputError(f"Give the model's URL, as in {server.origin}/v2/models/NAME.")
        try:
            metadata = json.loads(server.request(place[1]).content)
            inputs = metadata.get("inputs") or [_UNDECLARED]
            if len(inputs) != 1:
                raise InputError(f"{url} has {len(inputs)} inputs: serve it with the images alone.")
            name, datatype, sizes = (inputs[0][key] for key in ("name", "datatype", "shape"))
            outputs = [
                Output(str(each["name"]), declared_sizes(each["shape"]), each["datatype"] in FLOATS)
                for each in metadata.get("outputs") or ()
            ]
            signature = InputSignature.declared(
                declared_sizes(sizes), _INPUTS.get(datatype), [each.sizes for each in outputs]
            )
            is_mlserver, binary = _described(server, place[2])
        except InputError:
            raise
        except _MALFORMED:
            raise InputError(f"{url} gave no Open Inference metadata: check the URL.") from None
        unsaid = [each.name for each in outputs] == ["predict"] or (is_mlserver and not outputs)
        unsaid &= output in (None, _PROBABILITIES)
        super().__init__(signature, [] if unsaid else outputs, output)
        self._asked = [each.name for each in self.outputs]
        if not self._asked and (unsaid or (output and not str(output).lstrip("-").isdecimal())):
            self._asked = [str(output or _PROBABILITIES)]
        self._server, self._path, self._name = server, f"{place[1]}/infer", name
        # KServe reads binary tensors without saying so, and takes FP16 in no other form.
        self._binary = binary or (datatype == "FP16" and not is_mlserver)
        self._flat = None if inputs[0] is _UNDECLARED else False
        self._batch = _BatchLimit()

    def _fetch(self, images: Tensor, device: torch.device) -> Arrays:
        if self.signature.batch:
            return self._each_call(self._insisting, images)
        left, answers = images.cpu().numpy(), []
        while len(left):
            batch = left[: min(self._batch.most, max(1, _MOST_VALUES // left[0].size))]
            try:
                arrays = self._insisting(batch) if len(batch) == 1 else self._infer(batch)
            except RefusedError as error:
                if error.status not in (400, 413) or len(batch) == 1:
                    raise
                self._batch.refused(len(batch))
                continue
            self._batch.accepted(len(batch))
            rows = {name: self.signature.rows(v[None], len(batch)) for name, v in arrays.items()}
            if all(len(value) != len(batch) for value in rows.values()):
                raise InputError(f"{self._server.origin} gave no answer for each image of a batch.")
            answers.append(rows)
            left = left[len(batch) :]
        return joined(answers, np.concatenate)

    def _insisting(self, images: np.ndarray) -> Arrays:
        """For a request that cannot be made smaller: a 400 may pass, as while a model reloads."""
        try:
            return self._infer(images)
        except RefusedError as error:
            if error.status != 400:
                raise
        return self._infer(images, pause=True)

    def _infer(self, images: np.ndarray, pause: bool = False) -> Arrays:
        """Until it has answered, a server that declares no input may want images or flat rows."""
        if self._flat is None:
            for flat in False, True:
                with suppress(RefusedError):
                    arrays, self._flat = self._send(images, flat, retry_500=False), flat
                    return arrays
        arrays = self._send(images, bool(self._flat), pause=pause)
        self._flat = bool(self._flat)
        return arrays

    def _send(self, images: np.ndarray, flat: bool, **manner: bool) -> Arrays:
        sent = images.reshape(len(images), -1) if flat else images
        try:
            body, headers = encode(sent, self._name, self._asked, self._binary)
            reply = self._server.request(self._path, body, headers, **manner)
        except RefusedError as error:
            guessed = self._asked == [_PROBABILITIES] and not (self._wanted or self._widths)
            if not guessed or error.status != 400 or _PROBABILITIES not in str(error):
                raise
            self._asked = []  # the model has no probabilities
            return self._send(images, flat, **manner)
        try:
            return decode(reply.content, reply.headers.get(HEADER_LENGTH))
        except (*_MALFORMED, struct.error) as error:
            raise InputError(
                f"{self._server.origin} gave no Open Inference reply ({hidden(str(error))})."
            ) from None


class _BatchLimit:
    """Servers do not declare their largest batch. A refused size is halved, and later tried again.

    Each refusal doubles the wait before that, so a true limit costs few requests.
    """

    def __init__(self) -> None:
        self.most, self._wait, self._patience = _MOST_IMAGES, 0, 1

    def refused(self, count: int) -> None:
        self.most, self._wait = count // 2, self._patience
        self._patience = min(2 * self._patience, 64)

    def accepted(self, count: int) -> None:
        self._wait -= 1
        if count == self.most and self._wait <= 0:
            self.most = min(2 * count, _MOST_IMAGES)


def _described(server: Connection, path: str) -> tuple[bool, bool]:
    """Whether the server is MLServer, and whether it says that it takes binary tensors."""
    try:
        about = json.loads(server.request(path).content)
    except ValueError:  # a gateway may expose the model's routes only
        return False, False
    return about.get("name") == "mlserver", "binary_tensor_data" in (about.get("extensions") or ())
