"""Stopping, resuming and sharding change no row, and lose no finished work."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import QUICK, assert_same_rows, command, toy

from sagm_robust import InputError, Square, Threat
from sagm_robust.evaluation.plan import Plan
from sagm_robust.evaluation.store import Run

TOY = toy()
SETTINGS = {"attacks": {"square": QUICK["square"]}, "chunk_size": 10, "save_images": True}


class Server:
    """Shows no weights, and fails after `calls` requests."""

    def __init__(self, calls=10**9, error=ConnectionError, scale=1.0):
        self.calls, self.error, self.scale = calls, error, scale

    def __call__(self, images):
        self.calls -= 1
        if self.calls < 0:
            raise self.error
        return self.scale * TOY.model(images).detach()


def stop_midway(out, error=ConnectionError):
    with pytest.raises(error) as stopped:
        TOY.run(out, Server(35, error), **SETTINGS)
    return stopped.value


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_a_stopped_run_resumes_to_the_same_rows(tmp_path, error):
    whole = TOY.run(tmp_path / "whole", Server(), **SETTINGS)
    assert "20 of 40 images are stored" in stop_midway(tmp_path / "cut", error).__notes__[0]
    resumed = TOY.run(tmp_path / "cut", Server(35), **SETTINGS)  # too few calls to start afresh
    assert_same_rows(whole, resumed)
    assert not (tmp_path / "cut" / "unfinished").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": Server(scale=1.1)}, "the model's answers"),
        ({"model": TOY.model}, "the model's weights"),
        ({"threat": Threat("linf", 0.1)}, r"eps \(0.031372549 against 0.1\)"),
        ({"attacks": {"square": Square(queries=13)}}, r"queries \(12 against 13\)"),
        ({"seed": 1}, r"seed \(0 against 1\)"),
        ({"limit": 30}, r"count \(40 against 30\)"),
        ({"mask": torch.eye(8)}, "mask"),
        ({"save_images": False}, "save_images"),
    ],
)
def test_resuming_refuses_and_names_a_difference(tmp_path, change, named):
    stop_midway(tmp_path)
    stored = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=named):
        TOY.run(tmp_path, **({"model": Server()} | SETTINGS | change))
    assert sorted(tmp_path.rglob("*")) == stored


def test_resuming_refuses_other_pixels(tmp_path):
    stop_midway(tmp_path)
    with pytest.raises(InputError, match="pixels or labels"):
        toy(seed=1).run(tmp_path, Server(), **SETTINGS)


def test_a_run_that_stored_nothing_leaves_nothing(tmp_path):
    with pytest.raises(ConnectionError):
        TOY.run(tmp_path / "out", Server(8), **SETTINGS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["report.json", "samples.csv", "examples", "unfinished/notes"])
def test_nothing_is_overwritten(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="choose another --out"):
        TOY.run(tmp_path, **SETTINGS)
    assert (tmp_path / name).read_text() == "mine"


def test_without_a_folder_it_resumes_its_own_run_and_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stop_midway(None)
    models = Server(scale=2), Server(35), Server()
    folders = [TOY.run(None, model, **SETTINGS).folder for model in models]
    assert folders == [Path("runs", f"evaluate-toy{end}") for end in ("-2", "", "-3")]


KILLER = """
import os, pathlib, signal, toys

def build():
    def check(*_):
        if os.environ.get("DIE_IN") and list(pathlib.Path(os.environ["DIE_IN"]).glob("*/0*.npz")):
            os.kill(os.getpid(), signal.SIGKILL)
    model = toys.network()
    model.register_forward_hook(check)
    return model
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_one_process_equals_a_killed_run_resumed_on_two(tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "chunk", Plan.chunk)  # the model's file changes it, in each process
    small = "from sagm_robust.evaluation.plan import Plan\nPlan.chunk = lambda *_: 100\n"
    (tmp_path / "killer.py").write_text(small + KILLER)
    flags = ["evaluate", *toy(400).flags(tmp_path, f"{tmp_path}/killer.py:build")]
    flags += ["--queries", 12, "--save-images", "--certify", "--accelerator", "cpu", "--out"]
    assert command(*flags, tmp_path / "one") == 0

    def spawn(*more, **variables):
        words = map(str, [sys.executable, "-m", "sagm_robust", *flags, tmp_path / "two", *more])
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2]))}
        return subprocess.run(
            list(words), env=os.environ | variables, capture_output=True, text=True, timeout=300
        )

    assert spawn(DIE_IN=str(tmp_path / "two")).returncode == -signal.SIGKILL
    shared = spawn("--devices", 2)
    assert shared.returncode == 0, shared.stderr
    assert "100 of 400 images done" in shared.stderr
    assert shared.stdout.count("Clean accuracy") == 1
    one, two = Run.load(tmp_path / "one"), Run.load(tmp_path / "two")
    assert_same_rows(one, two)
    assert one.report.total_queries == two.report.total_queries
