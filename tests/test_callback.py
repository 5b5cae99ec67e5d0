"""The callback in a stranger's Trainer."""

import json
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import lightning
import pytest
import torch
from stranger import MEAN, STD, Digits, loader, trainer
from torch.utils.data import default_collate

from sagm_robust import FGSM, PGD, SAGM, AdversarialCallback, Attack, BoxThreat, InputError, Threat

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*does not have many workers")
THREAT = Threat("linf", 0.15)
Pair = namedtuple("Pair", "image label")


def callback(**options):
    return AdversarialCallback(THREAT, **{"limit": 16, "queries": 5} | options)


def test_hardening_gives_robustness_that_a_fresh_attack_confirms():
    images, labels = loader("test", 200).dataset.tensors
    robust = {}
    for harden in False, True:
        module = Digits()
        trainer(callback(harden=harden, mean=MEAN, std=STD), max_epochs=3).fit(
            module, loader(count=1500, normalise=True, shuffle=True)
        )
        module.eval()
        result = PGD(steps=20)(lambda x, f=module: f((x - MEAN) / STD), images, labels, THREAT)
        robust[harden] = 1 - result.success.float().mean()
    assert robust[True] > max(0.5, robust[False] + 0.25)


def test_watching_changes_nothing_in_training():
    states = []
    for callbacks in [], [callback()]:
        module = Digits()
        trainer(*callbacks, max_epochs=2, accumulate_grad_batches=3, val_check_interval=1).fit(
            module, loader(shuffle=True), loader("validation", 16)
        )
        states.append(module.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_hardening_keeps_the_order_accumulated_gradients_and_frozen_layers():
    runs = []
    for callbacks in [], [AdversarialCallback(Threat("linf", 0), harden=True)]:
        module = Digits()
        module.net[1].eval()
        trainer(*callbacks, max_epochs=2, accumulate_grad_batches=2).fit(
            module, loader(shuffle=True)
        )
        assert not module.net[1].training
        runs.append(module.state_dict())
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pack", "keys"),
    [
        (tuple, (0, 1)),
        (list, (0, 1)),
        (Pair._make, (0, 1)),
        (lambda batch: {"label": batch[1], "image": batch[0], "note": "x"}, ("image", "label")),
    ],
    ids=["tuple", "list", "namedtuple", "dict"],
)
def test_training_step_gets_the_perturbed_batch(pack, keys):
    batches = [pack(batch) for batch in loader()]
    clean = [batch[keys[0]].clone() for batch in batches]
    module = Digits(keys)
    own = torch.utils.data.DataLoader(batches, None, collate_fn=lambda batch: batch)
    trainer(callback(harden=True)).fit(module, own)
    for seen, batch, images in zip(module.seen, batches, clean, strict=True):
        assert type(seen) is type(batch)
        assert 0 < (seen[keys[0]] - images).abs().max() <= THREAT.eps + 1e-6
        assert torch.equal(batch[keys[0]], images)


def test_a_share_of_each_batch_and_a_mixture_of_attacks():
    module, data = Digits(), loader(count=128)
    mixture = callback(harden=True, share=0.5, attacks=[FGSM(), SAGM(queries=4)])
    trainer(mixture).fit(module, data)
    changed = (module.seen[-1][0] != data.dataset.tensors[0][-32:]).flatten(1).any(1)
    assert changed[:16:2].any()
    assert changed[1:16:2].any()
    assert not changed[16:].any()


def test_normalised_images_are_refused_with_the_cure():
    with pytest.raises(InputError, match="mean= and std="):
        trainer(callback()).validate(Digits(), loader(normalise=True))


def test_an_unreadable_batch_is_refused_with_the_cure():
    odd = loader(collate_fn=lambda rows: dict(zip("abc", default_collate(rows) * 2, strict=False)))
    with pytest.raises(InputError, match="keys="):
        trainer(callback()).validate(Digits(), odd)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_fit_validate_and_test_all_work(precision):
    module, run = Digits(), trainer(callback(harden=True), precision=precision)
    before = [weight.detach().clone() for weight in module.parameters()]
    run.fit(module, loader(count=256), loader("validation", 16))
    for old, new in zip(before, module.parameters(), strict=True):
        assert not torch.equal(old.to(new), new) or new.ndim == 1
    for stage, call in ("val", run.validate), ("test", run.test):
        (figures,) = call(module, loader("validation", 16), verbose=False)
        assert figures[f"{stage}/robust_accuracy"] < figures[f"{stage}/clean_accuracy"]
        assert 1 < figures[f"{stage}/sagm_queries"] <= 5


def test_a_collapse_is_undone_and_told(caplog):
    class Saboteur(lightning.Callback):
        def on_validation_start(self, run, module):
            if run.current_epoch == 2:
                self.good = module.net[4].weight.detach().clone()
                module.net[4].weight.data.neg_()

    module, guard = Digits(), callback(harden=True, limit=64)
    trainer(Saboteur(), guard, max_epochs=3).fit(module, loader(count=640), loader("validation"))
    assert "collapsed" in caplog.text
    assert guard.hardeners[0].steps > 2
    images, labels = loader("test").dataset.tensors
    assert (module.eval()(images).argmax(1) == labels).float().mean() > 0.6


def test_a_checkpoint_with_state_version_1_resumes():
    path = Path(__file__).with_name("stored") / "callback-1.ckpt"
    stored = torch.load(path)["callbacks"]["AdversarialCallback"]
    resumed = callback(harden=True)
    trainer(resumed, max_epochs=2).fit(Digits(), loader(count=32), ckpt_path=path)
    assert (resumed.hardeners[0].batches, resumed.hardeners[0].steps) == (2, 3)
    assert resumed.hardeners[0].cache.hits == 32
    torch.testing.assert_close(resumed.best.weights, stored["keeper"]["weights"])


@dataclass(frozen=True)
class Brightness(BoxThreat):
    def limits(self):
        return [0.4]

    def render(self, images, parameters):
        return images + parameters.view(-1, 1, 1, 1)

    def meaning(self):
        return "brighten the image"


class Brightest(Attack):
    access, any_threat = "labels", True

    def search(self, oracle):
        rows = oracle.active()
        oracle.ask(oracle.region.origin[rows] + 1, rows)


def test_the_callback_takes_any_threat_that_its_attacks_support():
    module, data = Digits(), loader(count=256)
    run = trainer(AdversarialCallback(Brightness(), harden=True, attacks=[Brightest()], limit=16))
    run.fit(module, data, loader("validation", 16))
    darkest = [batch[0].flatten(1).amin(1).max() for batch in module.seen]
    assert darkest[0] <= 0.2 + 1e-6
    assert max(darkest) == pytest.approx(0.4)
    assert run.callback_metrics["val/images"] == 16
    with pytest.raises(InputError, match="FGSM"):
        AdversarialCallback(Brightness(), harden=True, attacks=[FGSM()])


def test_two_processes_count_each_sample_once():
    script = Path(__file__).with_name("two_processes.py")
    subprocess.run([sys.executable, script], check=True, capture_output=True, timeout=200)
    ranks = [json.loads(Path(f"{rank}.json").read_text()) for rank in range(2)]
    assert ranks[0] == ranks[1]
    assert ranks[0]["val/images"] == 33
    assert ranks[0]["val/clean_accuracy"] == pytest.approx(ranks[0]["accuracy"])


def test_hardening_that_leaves_nothing_robust_says_so(caplog):
    callback = AdversarialCallback(Threat("linf", 0.5), harden=True, limit=8, queries=2)
    trainer(callback).fit(Digits(), loader(), loader("test", 8))
    assert "No validation image was robust" in caplog.text
