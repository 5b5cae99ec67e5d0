"""Our attacks beside other libraries', on a few real images: benchmarks/parity.py in small."""

from dataclasses import replace

import pytest
import torch

from sagm_robust import load_model
from sagm_robust.data.named import load_sample

for library in "foolbox", "pyautoattack", "torchattacks":
    pytest.importorskip(library)

from benchmarks.parity import compare, pairs  # noqa: E402

IMAGES = 12


@pytest.fixture(scope="module")
def setting():
    model, data = load_model("lenet5"), load_sample("mnist", "validation").sample(IMAGES, seed=0)
    chosen = list(pairs(model, {"linf": 0.1, "l2": 1.3}, steps=20))
    return model, data.images(), data.labels, chosen


@pytest.mark.parametrize(
    "name", ["fgsm", "fgm", "bim", "mi-fgsm", "pgd", "apgd", "square", "cw", "deepfool", "fmn"]
)
def test_it_is_as_strong_as_its_peer(name, setting):
    model, images, labels, chosen = setting
    rows = [compare(pair, model, images, labels) for pair in chosen if pair.name == name]
    assert rows
    for row in rows:
        ours, peer = row["ours"], row["peer"]
        noise = 3 if name == "square" else 1
        assert ours["success"] > max(0, peer["success"] - (noise + 0.5) / IMAGES), row
        assert not peer["distance"] or ours["distance"] <= 1.15 * peer["distance"], row


@pytest.mark.parametrize("name", ["fgsm", "fgm", "bim", "mi-fgsm"])
def test_deterministic_attacks_give_the_peers_images(name, setting):
    model, images, labels, chosen = setting
    pair = next(pair for pair in chosen if pair.name == name)
    seen = []

    def watched(batch):
        seen.append(batch.detach())
        return model(batch)

    result = replace(pair.ours, loss="cross-entropy")(watched, images, labels, pair.threat)
    to_the_end = result.queries == pair.ours.steps + 2  # ours drop an image at its first success
    assert to_the_end.any()
    same = torch.isclose(seen[-1], pair.peer(images, labels)[to_the_end], atol=1e-4)
    assert same.float().mean() > 0.98
