"""Devices other than the CPU, without one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from sagm_robust.evaluation.distributed import DistributedContext


def test_everything_runs_on_a_pretend_device():
    file = Path(__file__).with_name("on_pretend_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("accelerator", ["gpu", "mps"])
def test_a_mac_gets_its_gpu_without_ddp(monkeypatch, accelerator):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert DistributedContext.launch(accelerator).device.type == "mps"


def test_on_a_cuda_machine_only_a_module_is_moved(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert DistributedContext.launch(model=nn.Linear(1, 1)).device.type == "cuda"
    context = DistributedContext.launch(model=lambda images: images)
    assert (context.device.type, context.spare.type) == ("cpu", "cuda")
