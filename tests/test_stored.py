"""Runs that earlier releases stored still open. Add a folder for each format; never edit one."""

import json
from pathlib import Path

import pytest
from toys import command

from sagm_robust.evaluation.store import FORMAT_VERSION, Run

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_opens_whole(version):
    folder = STORED / f"run-{version}"
    run = Run.load(folder)
    assert run.rows["correct"].mean() == run.clean_accuracy
    assert run.rows["robust"].mean() == run.robust_accuracy
    assert len(run.pictures["original"]) == run.summary["images"]
    assert command("compare", folder, folder, "--out", "again") == 0
    assert json.loads(Path("again/compare.json").read_text())["robust"]["change"] == 0


def test_a_stored_run_compares_with_a_new_one():
    options = "--model", "lenet5", "--eps", 0.1, "--limit", 4, "--queries", 50
    assert command("evaluate", *options, "--out", "new") == 0
    assert command("compare", STORED / "run-1", "new", "--out", "both") == 0
    assert json.loads(Path("both/compare.json").read_text())["clean"]["change"] == 0
