"""The SAGM paper's equations, on values worked by hand."""

import math
from itertools import permutations

import pytest
import torch
from linear import linear_problem

from sagm_robust import SAGMPaper, Threat
from sagm_robust.attacks import evolution
from sagm_robust.attacks.evolution import confidence_gaps, cross, mutate
from sagm_robust.attacks.momentum import quantised
from sagm_robust.attacks.sagm import paper
from sagm_robust.core.ball import Ball
from sagm_robust.core.oracle import Oracle
from sagm_robust.core.rng import SampleRNG
from sagm_robust.core.scorer import Scorer

ROW = torch.arange(1)


def draws():
    return SampleRNG(torch.tensor([7]), 0)


def one(*values):
    """A batch of one image."""
    return torch.tensor([values], dtype=torch.float32)


def test_eq_3_is_the_gap_between_probabilities():
    region = Ball(Threat("linf", 1), one(0.7, 0.2, 0.1))
    oracle = Oracle(
        Scorer(lambda x: x), region.threat, region, ROW, None, seed=0, budget=None, batch_size=4
    )
    _, gaps = confidence_gaps(oracle, one([0.6, 0.1, 0.3], [0.2, 0.7, 0.1]), ROW)
    assert gaps[0].tolist() == pytest.approx([0.3, -0.5])


def test_eq_6_and_7_penalise_only_a_positive_gap():
    assert paper.objective(one(2, 3), one(0.5, -0.5), 10).tolist() == [[7, 3]]


def test_eq_8_to_10_blend_trials_with_the_sum_of_best_directions():
    momentum, blend = paper.with_momentum(one([1, -1], [0, 0]), one([3, 4]), one([0.4, 0.2]), 0.25)
    torch.testing.assert_close(momentum, one([1, 1]))
    torch.testing.assert_close(blend, one([1, -0.5], [0.25, 0.25]))


def test_eq_11_keeps_magnitude_in_whole_steps():
    assert quantised(one(0.1, -0.05, 0.9, -2, 1.3, 0), levels=4).tolist() == [[1, -1, 2, -4, 3, 0]]
    torch.testing.assert_close(quantised(one(3, -4), Threat("l2", 1), 4), one(0.6, -0.8))


def test_eq_12_steps_from_the_best_by_beta():
    images, vectors = one([0.5, 0.5], [0.7, 0.4]), one([0.5, -1], [1.5, -3])
    beta = (0.2 * 1 + -0.1 * -2) / (1 + 4)
    torch.testing.assert_close(paper.boundary_step(images, vectors), one([0.5 + beta, 0.5 - beta]))
    assert paper.boundary_step(images, one([1, 1], [1, 1])).tolist() == [[[0.5, 0.5]]]


def test_eq_16_mixes_three_distinct_others():
    mutants = mutate(torch.eye(5)[None], 0.5, draws(), ROW)[0]
    assert not mutants.diagonal().any()
    assert all(tuple(row.tolist()) in permutations((1, 0.5, -0.5, 0, 0)) for row in mutants)


def test_eq_17_scales_f_by_fitness():
    torch.testing.assert_close(evolution.adaptive_f(one(1, 2, 4), 0.8), one(0.2, 0.4, 0.8))
    assert evolution.adaptive_f(one(0, 0), 0.8).tolist() == [[0, 0]]


def test_eq_18_takes_at_least_one_value_from_the_mutant():
    parents = torch.zeros(1, 3, 2000)
    taken = cross(parents, parents + 1, one([0], [0.3], [1]), draws(), ROW).sum(2)[0]
    assert taken.tolist() == [1, pytest.approx(600, rel=0.1), 2000]


def test_eq_19_scales_cr_between_best_and_worst():
    torch.testing.assert_close(evolution.adaptive_cr(one(1, 2, 5), 0.8), one(0, 0.2, 0.8))
    torch.testing.assert_close(evolution.adaptive_cr(one(3, 3), 0.8), one(0.8, 0.8))


def test_a_stage_is_a_start_then_its_generations_then_one_beta_step():
    problem, seen = linear_problem(shares=(1.5,)), []

    def model(images):
        seen.append(images - problem.images)
        return problem.model(images)

    attack = SAGMPaper(queries=38, population=6, generations=2, step_size=0.1, levels=3)
    attack(model, problem.images, problem.labels, problem.threat)
    assert [len(batch) for batch in seen] == [1, 6, 6, 6, 1, 6, 6, 6]
    base = 0.1 * problem.threat.eps
    assert ((seen[1].abs() - base).abs() < 1e-6).all()  # line 1 of Algorithm 1
    steps = ((seen[2] - seen[1]).abs() / base).round(decimals=3)  # lines 13 and 15
    assert steps.unique().tolist() == [1, 2, 3]
    inside = seen[5].abs() < problem.threat.eps - 1e-6  # at the edge, a step is cut short
    assert inside.sum() > 50
    assert (((seen[5] - seen[4]).abs() - base).abs() < 1e-6)[inside].all()  # the next stage's start


def test_a_small_penalty_holds_the_perturbation_near_zero():
    problem = linear_problem("l2", (0.4,) * 3)
    weak, usual = (
        SAGMPaper(queries=300, step_size=0.1, **settings)(
            problem.model, problem.images, problem.labels, problem.threat
        )
        for settings in ({"penalty": 1e-6, "penalty_growth": 1}, {})
    )
    assert (weak.distances == math.inf).all()
    assert usual.success.all()
