"""The audit against known optima, and against models that hide how fragile they are."""

import pytest
import torch
from linear import linear_problem
from torch import nn

from sagm_robust import APGD, PGD, Audit, InputError, Threat, load_model
from sagm_robust.core.result import Symptom
from sagm_robust.data.named import load_sample

THREAT = Threat("linf", 0.09)  # lenet5 keeps about half of its accuracy here


@pytest.fixture(scope="module")
def digits():
    data = load_sample("mnist", "validation").sample(30, seed=0)
    return load_model("lenet5"), data.images(), data.labels


@pytest.fixture(scope="module")
def bare(digits):
    return Audit(effort=0.3)(*digits, THREAT)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_it_finds_the_exact_verdict_of_a_linear_model(norm):
    problem = linear_problem(norm, (0.97, 1.03, 0.5, 0.99, 1.01), classes=10)
    result = Audit()(problem.model, problem.images, problem.labels, problem.threat)
    assert torch.equal(result.success, problem.breakable)
    assert not result.symptoms.any()


def test_it_breaks_what_a_long_apgd_breaks(digits, bare):
    assert 0.1 < bare.success.float().mean() < 0.9
    assert (bare.success >= APGD()(*digits, THREAT).success).all()


@pytest.mark.parametrize(
    ("wrap", "symptom"),
    [
        (lambda f: lambda x: f((x * 255).round() / 255), Symptom.ZERO_GRADIENTS),
        (lambda f: lambda x: 1000 * f(x), Symptom.SATURATED),
        (lambda f: lambda x: f(x + 0.02 * torch.randn_like(x)), Symptom.RANDOM_ANSWERS),
    ],
    ids=["rounded", "scaled", "noisy"],
)
def test_hidden_gradients_are_named_and_do_not_help(digits, bare, wrap, symptom):
    model, images, labels = digits
    result = Audit(effort=0.1)(wrap(model), images, labels, THREAT)
    assert (result.symptoms & symptom).any()
    assert (result.success != bare.success).sum() <= 2


def test_dead_gradients_near_the_image_do_not_pass_for_l2_robustness(digits):
    """AutoAttack leaves a few percent of this model's images; PGD leaves most."""
    task = load_model("lenet5-adv"), *digits[1:], Threat("l2", 2.5)
    assert PGD()(*task).success.float().mean() < 0.7
    result = Audit()(*task)
    assert result.success.float().mean() > 0.9
    assert task[-1].distance(result.images, digits[1]).max() <= 2.5001


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, images):
        return images.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient


def test_gradients_that_lie_are_overcome_by_queries(digits):
    model, images, labels = digits
    liar, threat = (lambda x: model(_Reversed.apply(x))), Threat("linf", 0.25)
    assert PGD(steps=10)(liar, images, labels, threat).success.float().mean() < 0.2
    result = Audit()(liar, images, labels, threat)
    assert result.success.all()
    assert (result.symptoms & Symptom.BLACK_BOX_WON).any()


def test_a_flat_model_is_not_vouched_for():
    problem = linear_problem(shares=(1.5,))
    flat = nn.Sequential(nn.Threshold(2, 0.0), problem.model)
    labels = flat(problem.images).argmax(1)
    result = Audit(effort=0.02)(flat, problem.images, labels, problem.threat)
    assert (result.symptoms & Symptom.NO_GRADIENTS).all()


def test_effort_goes_to_the_images_nearest_to_breaking():
    problem = linear_problem(shares=(1.05, 4))
    spent = {
        effort: Audit(effort=effort)(problem.model, problem.images, problem.labels, problem.threat)
        for effort in (0.1, 1)
    }
    assert spent[1].queries[0] > 1.5 * spent[1].queries[1]
    assert (spent[1].queries > 2.5 * spent[0.1].queries).all()


def test_an_image_that_one_step_breaks_costs_one_gradient():
    problem = linear_problem(shares=(0.9, 0.5), classes=2)
    result = Audit()(problem.model, problem.images, problem.labels, problem.threat)
    assert result.success.all()
    assert result.gradients.tolist() == [1, 1]


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("rank", [2, 5, 9])
def test_it_finds_the_one_rival_in_reach_whatever_its_rank(norm, rank):
    torch.manual_seed(rank)
    threat, leads = Threat(norm, 0.1), torch.linspace(0, 90, 10)
    slopes = torch.randn(10, 48)
    reach = torch.full((10,), 0.7).index_fill(0, torch.tensor(rank), 1.01) * leads
    slopes *= (reach / threat.eps / slopes.norm(1 if norm == "linf" else 2, dim=1))[:, None]
    task = torch.full((1, 3, 4, 4), 0.5), torch.tensor([0]), threat
    assert Audit()(lambda x: (x.flatten(1) - 0.5) @ slopes.T - leads, *task).predictions == rank


@pytest.mark.parametrize("effort", [0, -1, float("nan"), float("inf")])
def test_a_senseless_effort_is_refused(effort):
    with pytest.raises(InputError, match="effort"):
        Audit(effort=effort)
