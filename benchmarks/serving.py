"""Puts a network behind a real model server, for benchmarks and tests."""

import socket
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import urllib3
from torch import Tensor, nn

SERVER_PYTHON = Path(__file__).parents[1] / ".venv/server/bin/python"


def export_onnx(network: nn.Module, example: Tensor, path: Path, *, fixed: bool = False) -> Path:
    axes = None if fixed else {"images": {0: "batch"}, "logits": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):  # the tracing exporter is old, but far quicker
        torch.onnx.export(
            network, (example,), path, dynamo=False,
            input_names=["images"], output_names=["logits"], dynamic_axes=axes,
        )  # fmt: skip
    return path


@contextmanager
def serving(*files: Path) -> Iterator[str]:
    """KServe's address on loopback, with each ONNX file as a model named after it."""
    app = Path(__file__).with_name("kserve_app.py")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        process = subprocess.Popen(
            [SERVER_PYTHON, "-I", app, str(descriptor), *files], pass_fds=[descriptor]
        )
    try:
        seen(origin)  # the socket holds this request until the server is up
        yield origin
    finally:
        process.kill()
        process.wait()


def seen(origin: str) -> dict[str, int]:
    """How many images each model has scored, by the server's own count."""
    return urllib3.request("GET", f"{origin}/seen", timeout=120, retries=False).json()
