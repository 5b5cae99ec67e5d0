"""The defaults for hardening a trained network, and how unfinished runs keep theirs."""

import json
import shutil
import signal
from itertools import count
from pathlib import Path

import own_networks
import pytest
import torch
from safetensors.torch import load_file, save_file
from torchvision.models import resnet18
from toys import command

from sagm_robust import load_model
from sagm_robust.core import shortcut
from sagm_robust.training import damping, defaults, estimate
from sagm_robust.training.module import Learner
from sagm_robust.training.recipe import Recipe
from sagm_robust.training.start import starting_point

STORED = Path(__file__).with_name("stored") / "training-2"
DATA = "--dataset", "photos.npz"
OWN = "--model", "net.py:colour", "--weights", "own.safetensors"
RUN = "train", "--adv", *OWN, *DATA, "--epochs", 2, "--out"


@pytest.fixture(autouse=True)
def _many_photos_and_bfloat16(_in_an_empty_folder, monkeypatch):
    shutil.copy(own_networks.__file__, "net.py")
    for name in "photos.npz", "own.safetensors":
        shutil.copy(STORED / name, ".")
    monkeypatch.setattr(defaults, "_MANY_IMAGES", 10)
    monkeypatch.setattr(shortcut, "has_bfloat16", lambda: True)


def settings(folder, *keys):
    stored = json.loads(Path(folder, "training.json").read_text())
    return [stored[key] for key in keys]


def interrupt(*words, epoch=1):
    start = Learner.on_train_epoch_start

    def hook(self):
        if self.current_epoch == epoch:
            signal.raise_signal(signal.SIGINT)
        start(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "on_train_epoch_start", hook)
        assert command(*words) == 130


def test_attack_and_training_both_run_channels_last_in_bfloat16():
    seen = set()

    def note(layer, _, features):
        if isinstance(layer, torch.nn.Conv2d) and features.requires_grad and len(features) == 14:
            seen.add((layer.training, features.dtype, features.stride(1)))

    with torch.nn.modules.module.register_module_forward_hook(note):
        assert command(*RUN, "run") == 0
    assert seen == {(False, torch.bfloat16, 1), (True, torch.bfloat16, 1)}
    assert load_file("run/model.safetensors")["0.weight"].dtype == torch.float32


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--adv --model net.py:Viewing", ["muon", "bf16-mixed", False]),
        ("--adv --model net.py:Logging", ["muon", "32-true", True]),
        ("--adv --model net.py:colour_probabilities", ["muon", "32-true", True]),
        ("--adv --model net.py:depthwise", ["muon", "32-true", True]),
        ("--adv --model net.py:colour --eps 1/255", ["muon", "32-true", True]),
        ("--adv --model net.py:colour --norm l2 --eps 0.1", ["muon", "32-true", True]),
        ("--adv --model net.py:colour --precision 32-true", ["muon", "32-true", True]),
        ("--model net.py:colour", ["adamw", "32-true", False]),
        ("--adv --model lenet5 --size 28", ["muon", "bf16-mixed", True]),
        ("--model lenet5 --size 28", ["muon", "32-true", False]),
    ],
)
def test_the_quick_arithmetic_is_used_only_where_it_is_safe(flags, expected):
    assert command("train", *flags.split(), *DATA, "--epochs", 1, "--out", "run") == 0
    assert settings("run", "optimiser", "precision", "channels_last") == expected


def test_the_rate_follows_the_size_of_the_weights():
    assert command(*RUN, "large") == 0
    weights = load_file("own.safetensors")
    save_file({k: w / 10 if w.ndim > 1 else w for k, w in weights.items()}, "own.safetensors")
    assert command(*RUN, "small") == 0
    assert settings("large", "lr")[0] == pytest.approx(10 * settings("small", "lr")[0])


def test_a_run_keeps_its_arithmetic_on_other_hardware(monkeypatch, capsys):
    assert command(*RUN, "whole") == 0
    interrupt(*RUN, "run")
    monkeypatch.setattr(shortcut, "has_bfloat16", lambda: False)
    assert command(*RUN, "run", "--precision", "32-true") == 2
    assert "differs in precision" in capsys.readouterr().err
    assert command(*RUN, "run") == 0
    weights = (load_file(f"{name}/model.safetensors") for name in ("run", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_an_unfinished_run_of_format_2_keeps_its_defaults_however_often_it_stops():
    shutil.copytree(STORED, "run")
    interrupt(*RUN, "run")
    assert command(*RUN, "run") == 0
    assert settings("run", "optimiser", "precision", "lr") == ["adamw", "32-true", 1e-3]
    weights = [load_file(f"run/{name}.safetensors") for name in ("model", "unbroken")]
    for each in weights:  # BatchNorm cancels this bias, so Adam follows each CPU's own rounding
        del each["0.bias"], each["1.running_mean"]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-4)


def test_the_time_is_foretold_from_the_first_batches(monkeypatch, capsys):
    monkeypatch.setattr(estimate, "monotonic", count(0, 60).__next__)  # a minute for each batch
    monkeypatch.setattr(estimate, "_AUDIT_COST", 0)
    assert command(*RUN[:-2], 5, "--batch-size", 2, "--out", "run") == 0
    said = capsys.readouterr().out
    assert "on 14 images" in said  # 35 batches, of which six are past, and five short validations
    assert said.index("This will take about 30 minutes.") < said.index("Epoch 1/5")


def test_lenet5_is_hardened_on_digits_behind_fixed_thresholds(brief_validation):
    assert command("train", "--adv", "--epochs", 1, "--out", "run") == 0
    model = load_model("run")
    first, seen = model.network[0], []
    first.register_forward_hook(lambda _, __, output: seen.append(output.relu()))
    digit = torch.rand(1, 1, 28, 28).round()
    for images in digit, (digit + 0.3 * torch.randn_like(digit).sign()).clamp(0, 1):
        model(images)
    clean, attacked = (output[:, ::2] - output[:, 1::2] for output in seen)
    assert clean.std() > 0.1
    torch.testing.assert_close(attacked, clean)


def changed_by(change, network):
    before = {name: weight.clone() for name, weight in network.named_parameters()}
    change()
    return {name for name, weight in network.named_parameters() if not weight.equal(before[name])}


def test_damping_finds_the_layers_that_torchvision_starts_at_zero():
    """The shortcuts that change the width have a BatchNorm too, and it must be left alone."""
    network, zeroed = resnet18(), resnet18(zero_init_residual=True)
    ends = {name for name, weight in zeroed.named_parameters() if not weight.any()}
    changed = changed_by(lambda: damping.damp_branches(network, torch.rand(2, 3, 8, 8)), network)
    assert changed == {name for name in ends if name.endswith("weight")} != set()


@pytest.mark.parametrize(
    ("options", "damped"),
    [({}, True), ({"eps": 1e-6}, False), ({"epochs": 3}, False), ({"edition": 4}, False)],
    ids=["fragile", "robust", "long", "resumed"],
)
def test_only_a_fragile_network_is_damped_and_only_for_a_brief_run(options, damped, monkeypatch):
    calls = []
    monkeypatch.setattr(damping, "damp_branches", lambda *given: calls.append(given))
    usual = {"model": OWN[1], "weights": OWN[3], "dataset": DATA[1], "epochs": 1, "eps": 0.9}
    start = starting_point(recipe := Recipe(adv=True, **usual | options), Path(), download=False)
    damping.damp_if_fragile(start, defaults.completed(recipe, start, torch.device("cpu")))
    assert bool(calls) == damped
