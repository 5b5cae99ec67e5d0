"""Without gradients, the audit still comes close to a linear model's known optimum."""

from dataclasses import replace

import pytest
import torch
from linear import linear_problem
from test_audit_inside import reversed_slopes

from sagm_robust import SAGM, Audit, Threat
from sagm_robust.core.result import Symptom


def task(problem):
    return problem.images, problem.labels, problem.threat


@pytest.mark.parametrize(
    ("norm", "access"), [("linf", "scores"), ("l2", "scores"), ("linf", "labels")]
)
def test_it_comes_within_one_percent_of_the_optimum(norm, access):
    problem = linear_problem(norm, (0.99, 0.985, 1.02), (3, 10, 10), classes=2)
    result = Audit(effort=0.3)(problem.model, *task(problem), access=access)
    assert torch.equal(result.success, problem.breakable)


def test_a_rival_that_starts_behind_is_tried():
    """Class 1 is close behind but cannot win. Class 2 is far behind, and does not stir at first."""
    weight = torch.randn(2, 48, generator=torch.Generator().manual_seed(0)).sign() / 4.8

    def model(images):
        first, second = ((images.flatten(1) - 0.5) @ weight.T).unbind(1)
        return torch.stack([0 * first, 0.8 * first - 1, 2.2 * second - 2], 1)

    images, labels = torch.full((1, 3, 4, 4), 0.5), torch.tensor([0])
    result = Audit(effort=0.2)(model, images, labels, Threat("linf", 0.1), access="scores")
    assert result.predictions.tolist() == [2]


def test_it_goes_on_with_labels_where_scores_mislead():
    problem = linear_problem(shares=(0.5, 0.6, 0.7, 1.2))

    def model(images):
        return reversed_slopes(problem.model(images), period=0.2)

    assert not all(
        SAGM(queries=300)(model, *task(problem), seed=s).success[:3].all() for s in (1, 2)
    )
    result = Audit(effort=0.2)(model, *task(problem), access="scores")
    assert torch.equal(result.success, problem.breakable)
    assert (result.symptoms & Symptom.MISLEADING_SCORES).any()


def test_it_goes_on_with_labels_where_scores_are_flat():
    problem = linear_problem(shares=(0.8, 0.85, 1.2, 0.001))

    def model(images):
        return (30 * problem.model(images)).softmax(1).round(decimals=2)

    result = Audit(effort=0.2)(model, *task(problem), access="scores")
    assert torch.equal(result.success, problem.breakable)
    assert not (result.symptoms & Symptom.MISLEADING_SCORES).any()


@pytest.mark.parametrize("access", ["labels", "scores"])
def test_queries_go_where_they_can_change_the_verdict(access):
    problem = linear_problem(shares=(1.01, 3), shape=(3, 10, 10), classes=2)
    near, far = Audit(effort=0.3)(problem.model, *task(problem), access=access).queries
    assert near > 1.3 * far


@pytest.mark.parametrize("access", ["labels", "scores"])
@pytest.mark.parametrize("budget", [30, 130, 260, 420])
def test_every_stage_keeps_to_the_budget_the_mask_and_the_grid(access, budget):
    problem, seen = linear_problem(shares=(0.9, 1.01)), []
    images, mask = (problem.images * 255).round() / 255, torch.arange(4) > 0

    def model(batch):
        seen.append(batch)
        return problem.model(batch)

    threat = replace(problem.threat, grid=True)
    audit = Audit(effort=0.1, queries=budget)
    result = audit(model, images, problem.labels, threat, access=access, mask=mask)
    sent = torch.cat(seen)
    assert result.queries.max() <= budget
    assert result.queries.sum() == len(sent)
    assert (sent[:, None, ..., 0] == images[..., 0]).flatten(2).all(2).any(1).all()
    assert threat.distance(result.images, images).max() <= threat.eps + 1e-6


def test_jumps_in_the_scores_are_named():
    problem = linear_problem(shares=(3, 4))

    def model(images):
        return problem.model(images + (997 * images.detach()).sin().sign() / 50)

    assert (Audit(effort=0.05)(model, *task(problem)).symptoms & Symptom.ROUGH_GRADIENTS).any()


def test_a_cliff_behind_inactive_units_is_found():
    """Near the image only class 1 stirs. Class 2 is last, but wins once its unit turns on."""
    weight = torch.randn(2, 64, generator=torch.Generator().manual_seed(0)).sign() / 6.4

    def model(images):
        slight, hidden = ((images.flatten(1) - 0.5) @ weight.T).unbind(1)
        cliff = 30 * (hidden - 0.9).relu() - 1.1
        return torch.stack([0 * slight, slight / 100 - 1, cliff], 1)

    images, labels = torch.full((1, 64), 0.5), torch.tensor([0])
    assert Audit()(model, images, labels, Threat("linf", 0.1)).predictions.tolist() == [2]
