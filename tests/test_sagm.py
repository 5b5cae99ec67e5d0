"""What SAGM adds to the contract: few queries, priors, minimal mode and large images."""

import math

import pytest
import torch
from linear import Linear, linear_problem

from sagm_robust import SAGM, InputError, SignHunter, Square, Threat, load_model
from sagm_robust.attacks.sagm.spectrum import Spectrum
from sagm_robust.core.goal import Goal
from sagm_robust.data.named import load_sample


def attack(settings, problem, **options):
    return settings(problem.model, problem.images, problem.labels, problem.threat, **options)


def test_it_needs_fewer_queries_than_its_peers():
    data = load_sample("mnist", "validation").sample(60, seed=0)
    task = load_model("lenet5"), data.images(), data.labels, Threat("linf", 0.3)
    ours = SAGM(queries=200)(*task)
    assert ours.success.float().mean() > 0.95
    for peer in Square, SignHunter:
        assert ours.queries.sum() < peer(queries=200)(*task).queries.sum() / 1.3


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_long_search_spends_its_exact_budget_in_few_calls(norm):
    problem, calls = linear_problem(norm, (1.5, 2.0), shape=(3, 8, 8), classes=2), []
    problem.model.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    result = attack(SAGM(queries=700), problem)
    assert result.queries.tolist() == [700, 700]
    assert sum(calls) == 1400
    assert len(calls) < 175
    # On a linear model the best point in the ball is known: it closes 1 / share of the margin.
    clean = Goal(problem.labels).margin(problem.model(problem.images))
    assert ((1 - result.margins / clean) * torch.tensor([1.5, 2.0]) > 0.75).all()


def test_mixed_precision_round_the_model_leaves_the_search_alone():
    problem = linear_problem("linf", (1.5, 2.0), classes=2)

    def model(images):  # autocast lowers none of these operations
        return (images.flatten(1)[:, None] * problem.model.weight.flatten(1)).sum(2)

    task = model, problem.images, model(problem.images).argmax(1), Threat("linf", 1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = SAGM(queries=100)(*task)
    assert mixed.queries.tolist() == [100, 100]
    assert torch.equal(mixed.images, SAGM(queries=100)(*task).images)


def test_generations_of_several_queries_do_not_depend_on_the_batch():
    problem = linear_problem("linf", (0.6, 0.7, 0.75, 0.8), shape=(3, 8, 8), classes=2)
    model, images, labels = problem.model.double(), problem.images.double(), problem.labels
    together = SAGM()(model, images, labels, problem.threat).queries
    alone = [SAGM()(model, images[[i]], labels[[i]], problem.threat).queries for i in range(4)]
    assert together.max() > 100
    assert together.tolist() == torch.cat(alone).tolist()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_perfect_prior_needs_almost_no_queries(norm):
    problem = linear_problem(norm, (0.7,) * 4, shape=(3, 8, 8), classes=2)
    result = attack(SAGM(prior=problem.model), problem)
    assert result.success.all()
    assert (result.queries == 2).all()


def test_a_wrong_prior_is_soon_ignored():
    problem = linear_problem("linf", (0.3,) * 24, shape=(3, 8, 8), classes=2)
    plain, misled = (
        attack(SAGM(prior=prior), problem) for prior in (None, Linear(-problem.model.weight.data))
    )
    assert misled.success.all()
    assert misled.queries.sum() < 2 * plain.queries.sum()


@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        (Linear(torch.ones(5, 48)), "same classes"),
        (Linear(torch.ones(3, 7)), "same images"),
        (lambda images: images.flatten(1)[:, :3].detach(), "no gradients"),
    ],
)
def test_an_unfit_prior_is_refused(prior, cause):
    with pytest.raises(InputError, match=cause):
        attack(SAGM(prior=prior), linear_problem())


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("bounded", [True, False])
def test_minimal_mode_nears_the_true_distance(norm, bounded):
    problem = linear_problem(norm, (0.1, 0.3, 0.5), classes=2)
    threat = problem.threat if bounded else Threat(norm, math.inf)
    result = SAGM(minimal=True, queries=400)(problem.model, problem.images, problem.labels, threat)
    assert result.success.all()
    assert result.queries.max() <= 400
    torch.testing.assert_close(result.distances, threat.distance(result.images, problem.images))
    assert (result.distances >= problem.distances * 0.999).all()
    assert (result.distances < problem.distances * 1.5).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_large_images_are_bred_on_coarser_cells(norm):
    problem = linear_problem(norm, (0.01, 0.02), shape=(3, 300, 41), classes=2)
    result = attack(SAGM(queries=300), problem)
    assert result.success.all()
    assert (
        problem.threat.distance(result.images, problem.images) <= problem.threat.eps + 1e-5
    ).all()


def test_blocks_give_nearly_the_variances_of_the_whole_transform():
    torch.manual_seed(0)
    shape, clean = (3, 67, 80), torch.rand(2, 3, 67, 80)
    spectrum = Spectrum.start(shape, clean, adaptive=True)
    basis, powers = spectrum.basis, spectrum.powers()
    coarse = [torch.randn(2, 3, side, side).sign() for side in (4, 16, 40, 80)]
    steps = torch.stack([torch.nn.functional.interpolate(x, shape[1:]) for x in coarse], 1).flatten(
        2
    )
    exact = basis.variances(basis.transform(steps), powers)
    torch.testing.assert_close(basis.rough_variances(steps, powers), exact, rtol=0.25, atol=0)
