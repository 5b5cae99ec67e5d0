"""The geometry of threats, the goal's losses, the random draws and the oracle's bookkeeping."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import sagm_robust
from sagm_robust import PGD
from sagm_robust.core.ball import Ball, Threat
from sagm_robust.core.errors import InputError
from sagm_robust.core.goal import Goal
from sagm_robust.core.norms import ORDERS, unit
from sagm_robust.core.oracle import Oracle
from sagm_robust.core.rng import SampleRNG
from sagm_robust.core.scorer import Scorer

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
seeds, norms = st.integers(0, 2**31), st.sampled_from(list(ORDERS))
ROWS = torch.arange(4)


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def threat_of(norm, size, **options):
    return Threat(norm, {"linf": 1, "l2": 3, "l1": 8, "l0": 20}[norm] * size, **options)


@pytest.mark.parametrize(
    ("norm", "eps", "expected"),
    [
        ("linf", 1, [1, -1, 0.5]),
        ("l2", 2.5, [3 / 2.00997512, -4 / 2.00997512, 0.5 / 2.00997512]),
        ("l1", 3, [1, -2, 0]),
        ("l0", 2, [3, -4, 0]),
    ],
)
def test_projection_on_worked_values(norm, eps, expected):
    shrunk = Threat(norm, eps).shrink(torch.tensor([[3, -4, 0.5]]))
    assert shrunk[0].tolist() == pytest.approx(expected)


@quick
@given(seeds, norms, st.floats(0, 1))
def test_shrink_is_the_nearest_point_of_the_ball(seed, norm, size):
    threat, delta = threat_of(norm, size), noise(seed, 1, 18)
    shrunk = threat.shrink(delta)
    assert shrunk.norm(ORDERS[norm]) <= threat.eps + 1e-5
    rivals = threat.shrink(shrunk + 0.1 * noise(seed + 1, 200, 18))
    assert ((rivals - delta).norm(dim=1) >= (shrunk - delta).norm() - 1e-5).all()


@quick
@given(seeds, norms, st.floats(0, 1), st.booleans(), st.booleans())
def test_a_region_holds_every_constraint_at_once(seed, norm, size, grid, masked):
    threat = threat_of(norm, size, grid=grid)
    clean = ((0.5 + noise(seed, 4, 2, 3, 3) / 2).clamp(0, 1) * 255).round() / 255
    mask = noise(seed + 1, 4, 2, 3, 3) > 0 if masked else None
    region = Ball(threat, clean, mask)
    images = region.project(clean + noise(seed + 2, 4, 2, 3, 3), ROWS)
    assert ((images >= 0) & (images <= 1)).all()
    assert ((images - clean).flatten(1).norm(ORDERS[norm], dim=1) <= threat.eps + 1e-5).all()
    assert mask is None or torch.equal(images[~mask], clean[~mask])
    assert not grid or torch.equal((images * 255).round() / 255, images)
    torch.testing.assert_close(region.project(images, ROWS), images)


@quick
@given(seeds, st.sampled_from([("linf", 1), ("l2", 2)]), st.integers(-30, 30))
def test_the_steepest_step_gains_the_dual_norm_at_any_scale(seed, pair, exponent):
    gradient = noise(seed, 4, 9)
    step = Threat(pair[0], 1).steepest(gradient * 10.0**exponent)
    torch.testing.assert_close((step * gradient).sum(1), gradient.norm(pair[1], dim=1))


def test_zero_has_no_direction():
    assert all(not unit(torch.zeros(1, 3), norm).any() for norm in ("linf", "l2", "l1"))


def test_pixels_at_the_end_of_their_range_cannot_be_pushed_further():
    images = torch.tensor([[0, 0, 1, 1, 0.5]])
    movable = Ball(Threat("l2", 1), images).movable(torch.tensor([[2.0, -2, 3, -3, 4]]), images)
    assert movable.tolist() == [[0, -2, 3, 0, 4]]


@pytest.mark.parametrize(
    ("norm", "eps", "cure"),
    [("linf", 8, "8/255"), ("l2", -1, "0 or more"), ("l2", math.nan, "0 or more"), ("l3", 1, "l2")],
)
def test_a_bad_threat_is_refused(norm, eps, cure):
    with pytest.raises(InputError, match=cure):
        Threat(norm, eps)


def test_losses_on_worked_values():
    logits, labels = torch.tensor([[4.0, 3, 0, -1]]), torch.tensor([0])
    anything, third = Goal(labels), Goal(labels, torch.tensor([2]))
    assert (anything.margin(logits), third.margin(logits)) == (1, 4)
    assert anything.dlr(logits) == 1 / 4
    assert anything.rivals(logits, 2).tolist() == [[1, 2]]
    assert anything.margin_to(logits, torch.tensor([3])) == 5


@quick
@given(seeds, st.integers(2, 6), st.booleans())
def test_a_margin_is_negative_exactly_when_the_goal_is_met(seed, classes, targeted):
    logits, labels = noise(seed, 4, classes), ROWS % classes
    goal = Goal(labels, (labels + 1) % classes if targeted else None)
    assert torch.equal(goal.margin(logits) < 0, goal.reached(logits.argmax(1)))


@quick
@given(seeds)
def test_the_soft_margin_points_where_cross_entropy_does(seed):
    logits = noise(seed, 4, 5).requires_grad_()
    losses = Goal(ROWS).soft_margin(logits), -F.cross_entropy(logits, ROWS)
    ours, textbook = (torch.autograd.grad(loss.sum(), logits)[0] for loss in losses)
    torch.testing.assert_close(F.normalize(ours), F.normalize(textbook))


def test_draws_follow_the_image_and_the_seed():
    images = noise(0, 4, 6)
    whole = SampleRNG.for_images(images, 1).uniform(ROWS, 500)
    assert torch.equal(
        SampleRNG.for_images(images[[3, 1]], 1).uniform(ROWS[:2], 500), whole[[3, 1]]
    )
    others = SampleRNG.for_images(images, 2), SampleRNG.for_images(images, 1).fork("other")
    streams = torch.cat([whole, *(draws.uniform(ROWS, 500) for draws in others)])
    assert (streams.corrcoef() - torch.eye(12)).abs().max() < 0.2
    assert streams.mean() == pytest.approx(0.5, abs=0.02)


def test_whole_draws_cover_their_range_evenly():
    counts = (
        SampleRNG.for_images(noise(0, 4, 6), 0).integers(ROWS[:1], 3, 3000).flatten().bincount()
    )
    assert counts.tolist() == pytest.approx([1000] * 3, rel=0.1)


def line_oracle(eps, **options):
    """Two one-pixel images at 0.2, which class 1 wins above 0.5."""
    scorer = Scorer(lambda x: torch.cat([0.5 - x, 0 * x], 1))
    region = Ball(Threat("linf", eps), torch.full((2, 1), 0.2))
    options = {"seed": 0, "budget": None, "batch_size": 2} | options
    return Oracle(scorer, region.threat, region, torch.zeros(2, dtype=torch.long), None, **options)


def ask(oracle, pixels, rows):
    return oracle.ask(torch.tensor(pixels)[:, None], torch.tensor(rows))


def test_the_oracle_keeps_the_lowest_margin_or_the_nearest_success():
    oracle = line_oracle(0.6)
    ask(oracle, [0.3, 0.9, 0.4, 0.6, 0.1, 0.45], [0, 1, 0, 1, 0, 1])
    ask(oracle, [0.35], [0])
    result = oracle.result()
    assert result.images.flatten().tolist() == pytest.approx([0.4, 0.6])
    assert result.distances.tolist() == pytest.approx([math.inf, 0.4])
    assert (result.queries.tolist(), result.found_at.tolist()) == ([5, 4], [0, 4])
    assert oracle.active().tolist() == [0]


def test_a_success_outside_the_ball_gives_a_distance_but_no_verdict():
    oracle = line_oracle(0.1, minimal=True)
    ask(oracle, [0.25, 0.45, 0.9, 0.7], [0, 0, 0, 0])
    assert not oracle.success.any()
    assert (oracle.best[0], oracle.nearest[0], oracle.distances[0]) == pytest.approx(
        (0.25, 0.7, 0.5)
    )


def test_the_budget_cannot_be_overdrawn():
    oracle = line_oracle(0.1, budget=3)
    ask(oracle, [0.2, 0.2], [0, 0])
    assert (oracle.active().tolist(), oracle.active(3).tolist()) == ([1], [])
    with pytest.raises(RuntimeError, match="budget"):
        ask(oracle, [0.2], [0])
    assert oracle.queries.tolist() == [3, 1]


def test_several_gradients_cost_one_query():
    oracle = line_oracle(0.1)
    _, gradients = oracle.ask_gradient(oracle.clean, oracle.rows, lambda z, _: 3 * z)
    assert gradients.tolist() == [[[-3], [0]]] * 2
    assert (oracle.queries.tolist(), oracle.gradients.tolist()) == ([2, 2], [2, 2])


def test_a_model_may_change_its_input_in_place():
    images = torch.full((1, 2), 0.4)
    assert Scorer(lambda x: x.sub_(1))(images).flatten().tolist() == pytest.approx([-0.6, -0.6])
    assert (images == 0.4).all()


@pytest.mark.parametrize(
    ("change", "cure"),
    [
        ({"images": torch.full((2, 3), torch.nan)}, "NaN"),
        ({"images": torch.zeros(2)}, "batch"),
        ({"labels": torch.tensor([0])}, "one whole class index"),
        ({"labels": torch.tensor([0, 3])}, "classes 0 to 2"),
        ({"target": 7}, "classes 0 to 2"),
        ({"target": "worst"}, "least-likely"),
        ({"mask": torch.ones(5)}, "broadcast"),
        ({"mask": torch.full((3,), 0.5)}, "only 0"),
        ({"batch_size": 0}, "above 0"),
        ({"model": lambda x: x.argmax(1)}, "returned labels"),
        ({"model": lambda x: x[:1]}, "one row"),
        ({"threat": Threat("l1", 1)}, "linf or l2"),
        ({"images": torch.eye(3)[None], "labels": 0}, "pass a batch"),
    ],
)
def test_bad_input_names_its_cure(change, cure):
    good = {"model": lambda x: x, "images": torch.eye(3)[:2], "labels": ROWS[:2]}
    with pytest.raises(InputError, match=cure):
        PGD()(**good | {"threat": Threat("linf", 0.1)} | change)


def test_rounding_noise_at_the_edges_of_the_range_is_accepted():
    images = torch.tensor([[1 + 1e-6, -1e-6]])
    assert PGD()(lambda x: x, images, ROWS[:1], Threat("linf", 0)).images.tolist() == [[1, 0]]


def test_the_lazy_names_are_there_for_a_star_import_and_for_completion():
    names = {}
    exec("from sagm_robust import *", names)
    assert names["Threat"] is Threat
    assert {"SAGM", "evaluate", "AdversarialCallback"} <= set(names) & set(dir(sagm_robust))
