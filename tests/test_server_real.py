"""Against KServe itself, which .ci/server installs."""

import pytest
import torch
from torch import nn

from benchmarks.serving import SERVER_PYTHON, export_onnx, seen, serving
from sagm_robust import SAGM, InputError, Threat, load_model

pytestmark = pytest.mark.skipif(not SERVER_PYTHON.exists(), reason="run .ci/server first")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 5)).eval()
    images = torch.rand(12, 3, 6, 8)
    file = export_onnx(network, images, tmp_path_factory.mktemp("served") / "tiny.onnx")
    with serving(file) as origin:
        yield network, images, origin


@pytest.mark.parametrize("route", ["/v2/models/tiny", "/binary/v2/models/tiny/infer"])
def test_json_and_binary_tensors_give_the_networks_logits(served, route):
    network, images, origin = served
    model = load_model(origin + route)
    assert (model.spec.shape, model.spec.outputs) == ((3, 6, 8), 5)
    assert model.network._binary == route.startswith("/binary")
    torch.testing.assert_close(model(images), network(images).detach(), check_dtype=False)


def test_the_server_counts_the_queries_that_the_attack_reports(served):
    network, images, origin = served
    labels, attack, threat = network(images).argmax(1), SAGM(queries=40), Threat("linf", 0.05)
    before = seen(origin)["tiny"]
    remote = attack(load_model(f"{origin}/v2/models/tiny"), images, labels, threat)
    assert seen(origin)["tiny"] - before == remote.queries.sum() > len(images)
    assert torch.equal(remote.success, attack(network, images, labels, threat).success)
    assert remote.success.any()


def test_an_unknown_model_is_named(served):
    with pytest.raises(InputError, match="models/absent said 404"):
        load_model(f"{served[2]}/v2/models/absent")
