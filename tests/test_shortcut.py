"""The audit's quick way through a user's network, its rivals among many classes, and its SAGM."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from linear import linear_problem
from torch import nn
from torch.nn import functional as F

from sagm_robust import SAGM, Audit, Threat, evaluate
from sagm_robust.attacks.audit import cascade
from sagm_robust.attacks.state import ActiveRows
from sagm_robust.core import shortcut
from sagm_robust.core.best import improvements

THREAT, AUDIT = Threat("linf", 0.02), Audit(effort=0.1)


class Network(nn.Module):
    """Flattens with `view`. With `reuse`, a convolution's output also bypasses its BatchNorm."""

    def __init__(self, reuse=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.pool = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)
        self.second, self.head, self.reuse = nn.Conv2d(4, 4, 3), nn.Linear(36, 3), reuse
        self.norm.running_mean.normal_(0, 0.2)
        self.norm.running_var.uniform_(0.01, 0.05)
        self.calls = []
        self.eval()

    def forward(self, images):
        features = self.first(2 * images - 1)
        features = self.norm(features) + features if self.reuse else self.norm(features)
        layout = features.is_contiguous(memory_format=torch.channels_last)
        self.calls.append((len(images), type(self.norm), layout, features.dtype))
        return self.head(self.second(self.pool(features.relu())).view(len(images), -1))


def audit(model):
    images = torch.rand(24, 3, 12, 12)
    labels = copy.deepcopy(model)(images).argmax(1)
    return AUDIT(model, images, labels, THREAT), labels


@pytest.mark.parametrize("reuse", [False, True])
def test_it_gives_the_verdict_of_the_plain_network_and_counts_every_image(reuse, monkeypatch):
    model = Network(reuse)
    layers, weights = list(model.modules()), copy.deepcopy(model.state_dict())
    quick, _ = audit(model)
    assert sum(call[0] for call in model.calls) == quick.queries.sum()
    assert model.calls[-1][1:3] == (nn.BatchNorm2d if reuse else nn.Identity, True)
    assert list(model.modules()) == layers
    assert not any(layer._forward_hooks for layer in layers)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)

    monkeypatch.setattr(cascade, "checked_shortcuts", lambda *_: cascade.Checked())
    plain, _ = audit(Network(reuse))
    assert 0 < plain.success.sum() < 24
    assert quick.success.tolist() == plain.success.tolist()


def test_in_bfloat16_the_network_as_given_still_decides(monkeypatch):
    plain, _ = audit(Network())
    monkeypatch.setattr(shortcut, "has_bfloat16", lambda: True)
    monkeypatch.setattr(shortcut, "_LEAST_FOR_BFLOAT16", 0)
    result, _ = audit(model := Network())
    assert sum(call[3] == torch.bfloat16 for call in model.calls) > 5
    assert result.success.tolist() == plain.success.tolist()
    assert result.predictions.tolist() == model(result.images).argmax(1).tolist()


def test_a_shortcut_that_is_easier_to_fool_breaks_nothing(monkeypatch):
    def lying(oracle, rows):
        head = copy.deepcopy(model.head)
        head.bias += 100 * F.one_hot(oracle.goal.labels.bincount(minlength=3).argmin(), 3)
        return cascade.Checked(*[shortcut.Shortcut(((model, "head", head),))] * 2)

    monkeypatch.setattr(cascade, "checked_shortcuts", lying)
    result, labels = audit(model := Network())
    assert not result.success.all()
    assert result.success.tolist() == (model(result.images).argmax(1) != labels).tolist()


def test_of_a_thousand_classes_it_finds_the_one_in_reach(monkeypatch):
    """Class 20 is 20th by score, and alone has a lead that the radius can overcome."""
    torch.manual_seed(0)
    leads = torch.linspace(100, 4000, 1000)
    reach = torch.full((1000,), 0.3).index_fill(0, torch.tensor(20), 1.02) * leads
    slopes = torch.randn(1000, 768).sign() * reach[:, None] / (768 * THREAT.eps)
    slopes[0], leads[0] = 0, 0
    images, labels = torch.full((1, 3, 16, 16), 0.5), torch.tensor([0])
    task = lambda x: (x.flatten(1) - 0.5) @ slopes.T - leads, images, labels, THREAT
    assert Audit()(*task).predictions.tolist() == [20]
    monkeypatch.setattr(cascade, "nearest_rivals", lambda *_: None)
    assert Audit()(*task).predictions.tolist() == [0]


def test_default_evaluate_spares_sagm_only_the_images_far_from_breaking(tmp_path):
    problem = linear_problem(shares=(0.02, 1.05, 3.0, 4.0))
    task = problem.model, (problem.images, problem.labels), problem.threat
    run = evaluate(*task, out=tmp_path / "default", quiet=True, skip_everyday=True)
    whole = evaluate(*task, attacks={"sagm": SAGM()}, quiet=True, skip_everyday=True)
    order = run.rows.images.id.argsort()
    assert run.rows.attempts.of(0, "sagm").queries[order][1:].tolist() == [1000, 1, 1]
    for figure in "success_rate", "mean_queries", "median_queries":
        ours, theirs = (getattr(each.report.attacks["sagm"], figure) for each in (run, whole))
        assert ours == theirs
    assert {check.key: check.images for check in run.report.checks}["spared"] == 2


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4), st.booleans()), max_size=8))
def test_each_row_keeps_the_first_of_its_lowest_values(answers):
    records, expected = [3.0] * 4, {}
    for place, (row, value, eligible) in enumerate(answers):
        if eligible and value < records[row]:
            records[row], expected[row] = value, place
    rows, values, eligible = torch.tensor(answers).long().view(-1, 3).T
    found = improvements(torch.full((4,), 3.0), rows, values.float(), eligible.bool())
    assert found.nonzero()[:, 0].tolist() == sorted(expected.values())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.booleans(), min_size=1, max_size=9))
def test_compacting_keeps_just_the_wanted_rows(wanted):
    state = ActiveRows(torch.arange(len(wanted)))
    assert state.compact(torch.tensor(wanted)) == any(wanted)
    assert sorted(state.rows.tolist()) == [row for row, kept in enumerate(wanted) if kept]
