"""Every attack, threat and command on a pretend GPU. test_devices.py runs these in a process."""

import json
from pathlib import Path

import lightning
import numpy as np
import pretend
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from pretend import DEVICE
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

from sagm_robust import (
    PGD,
    SAGM,
    AdversarialCallback,
    Audit,
    Corruptions,
    Patch,
    Spatial,
    Threat,
    certify,
    evaluate,
)
from sagm_robust.attacks import ATTACKS, make_attack
from sagm_robust.cli import app
from sagm_robust.evaluation.distributed import DistributedContext
from sagm_robust.proofs import tracing
from sagm_robust.training import fit

SHAPE = 3, 12, 12


@pytest.fixture(autouse=True)
def _present(monkeypatch):
    # Proofs know a tensor by its memory, and distrust subclasses, which this device's are.
    memory, refuse = tracing._memory, tracing.Trace.refuse
    monkeypatch.setattr(tracing, "_memory", lambda x: memory(getattr(x, "local", x)))
    monkeypatch.setattr(tracing.Trace, "refuse", lambda t, why: "Remote" in why or refuse(t, why))
    with pretend.Present():
        yield


class Elsewhere(CPUAccelerator):
    def setup_device(self, device):
        pass


def hardware():
    return {"strategy": SingleDeviceStrategy(DEVICE, accelerator=Elsewhere())}


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(100, 10)
    return nn.Sequential(*layers).eval()


def task(count=4):
    model, images = network(), torch.rand(count, *SHAPE)
    return model, images, model(images).argmax(1)


def moved(*parts):
    return [part.to(DEVICE) for part in parts]


def agree(attack, threat, wrap=lambda model: model, **options):
    """The device changes no arithmetic, so it must change no result."""
    model, images, labels = task()
    here = attack(wrap(model), images, labels, threat, **options)
    model, images, labels = moved(model, images, labels)
    there = attack(wrap(model), images, labels, threat, **options)
    assert there.images.device == DEVICE
    assert there.success.tolist() == here.success.tolist()
    assert there.queries.tolist() == here.queries.tolist()
    torch.testing.assert_close(there.images.cpu(), here.images, atol=1e-4, rtol=0)


def test_the_device_refuses_what_a_real_one_does():
    there = torch.ones(2, device=DEVICE)
    for mistake in lambda: there + torch.ones(2), there.numpy, there.double:
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    pretend.waits.clear()
    bool(there.any()), there[there > 0], there.cpu(), there + 1
    assert pretend.waits.total() == 3


@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack(name):
    budget = 45 if name in ("sagm-paper", "bmi-fgsm") else 12
    for norm in {"linf", "l2"} & set(ATTACKS[name].norms):
        attack = make_attack(name, queries=budget, population=4)
        agree(attack, Threat(norm, 0.03 if norm == "linf" else 0.3))


@pytest.mark.parametrize("threat", [Spatial(10, 1), Patch(2), Corruptions()], ids=str)
@pytest.mark.parametrize("access", ["labels", "scores", "gradients"])
def test_every_threat_at_every_access(threat, access):
    agree(Audit(effort=0.01, queries=20), threat, access=access)


@pytest.mark.parametrize("access", ["labels", "top-scores", "scores"])
def test_the_audit_without_gradients(access):
    agree(Audit(effort=0.01, queries=25), Threat("linf", 0.01), access=access)


def test_the_audit_inside_a_model_that_rounds():
    def rounding(model):
        return lambda images: model((images * 255).round() / 255).softmax(1).round(decimals=2)

    agree(Audit(effort=0.01, queries=25), Threat("linf", 0.01), rounding)


def test_sagm_with_a_target_a_mask_or_a_minimum():
    mask = torch.ones(SHAPE).tril()
    agree(SAGM(queries=8), Threat("linf", 0.1), target="random", mask=mask)
    agree(SAGM(queries=8, minimal=True), Threat("l2", 1))


def test_sagm_on_an_image_that_its_cells_do_not_divide():
    images = torch.rand(1, 1, 259, 9).to(DEVICE)
    labels = images.new_zeros(1).long()
    result = SAGM(queries=3)(lambda x: -x.mean((2, 3)), images, labels, Threat("linf", 0.01))
    assert result.queries.tolist() == [3]


def test_proofs():
    threat = Threat("linf", 0.002)
    assert (
        certify(*moved(*task()), threat).certified.tolist()
        == certify(*task(), threat).certified.tolist()
    )


@pytest.mark.parametrize("attack", [SAGM(queries=100), PGD()], ids=["sagm", "pgd"])
def test_attacks_wait_at_most_twice_for_each_call(attack):
    model, images, labels = moved(*task(8))
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    pretend.waits.clear()
    attack(model, images, labels, Threat("linf", 0.01))
    assert len(calls) > 30
    assert pretend.waits.total() <= 2 * len(calls), pretend.waits


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.calls = network().train(), 0

    def forward(self, images):
        self.calls += 1
        return self.net(images)

    def on_train_epoch_start(self):
        self.calls = 0
        pretend.waits.clear()

    def on_train_epoch_end(self):
        self.waits = {place: n for place, n in pretend.waits.items() if place != "elsewhere"}

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@pytest.mark.parametrize("options", [{"steps": 1}, {}, {"restart_noise": 0.5}], ids=str)
def test_the_hardener_waits_at_most_twice_for_each_call(options):
    module, callback = Learner(), AdversarialCallback(Threat("linf", 0.03), harden=True, **options)
    trainer = lightning.Trainer(max_epochs=2, callbacks=[callback], barebones=True, **hardware())
    trainer.fit(module, DataLoader(TensorDataset(*task(12)[1:]), 4))
    assert module.calls == 3 * (1 + options.get("steps", 2))
    assert 0 < sum(module.waits.values()) <= 2 * module.calls, module.waits


@pytest.mark.parametrize("kind", ["module", "function on the device", "function on the CPU"])
def test_evaluate_sends_images_where_the_model_is(kind):
    model, images, labels = task()
    model = model if kind == "function on the CPU" else model.to(DEVICE)
    seen = set()
    model.register_forward_hook(lambda _, given, __: seen.add(given[0].device))
    given = model if kind == "module" else lambda images: model(images)
    attacks = {"pgd": PGD(steps=3)}
    data, threat = tuple(moved(images, labels)), Threat("linf", 0.5)
    run = evaluate(given, data, threat, attacks=attacks, quiet=True, skip_everyday=True)
    assert (run.report.clean_accuracy, run.report.robust_accuracy) == (1, 0)
    assert seen == {next(model.parameters()).device}


def test_every_command(monkeypatch, brief_validation):
    launch = classmethod(lambda cls, *_: cls(DEVICE))
    monkeypatch.setattr(DistributedContext, "launch", launch)
    trainer = fit.Trainer
    chosen = "accelerator", "devices", "strategy"
    monkeypatch.setattr(
        fit, "Trainer", lambda **o: trainer(**{k: o[k] for k in o if k not in chosen}, **hardware())
    )
    labels = np.arange(20) % 2
    images = np.random.default_rng(0).integers(0, 99, (20, 13, 13, 3)) + 150 * labels.reshape(
        -1, 1, 1, 1
    )
    np.savez("data.npz", images=images.astype(np.uint8), labels=labels)

    def run(line):
        pretend.waits.clear()
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return pretend.waits.total()

    threats = "--threat linf:0.03 --threat everyday --threat spatial:10,1 --threat patch:2"
    train = "train --dataset data.npz --epochs 1 --batch-size 8"
    assert run(f"{train} --adv {threats} --out hard")
    assert run(f"{train} --certify --eps 0.01 --out proved")
    judge = "evaluate --dataset data.npz --limit 2 --queries 6 --allow-chance --model"
    assert run(f"{judge} hard --out before --save-images")
    run("export --model hard --out hard.onnx")
    assert run(f"{judge} hard.onnx --out after --skip-everyday")
    assert run(f"{judge} proved --out bounded --certify --eps 0.01 --skip-everyday")
    run("compare before after --out both")
    reports = [json.loads(Path(name, "report.json").read_text()) for name in ("before", "after")]
    assert reports[0]["clean_accuracy"] == reports[1]["clean_accuracy"]
