"""SAGM and RayS on labels alone, against known optima. The contract test covers the rest."""

import math
from dataclasses import replace

import pytest
import torch
from linear import Linear, linear_problem

from sagm_robust import SAGM, RayS, Threat, load_model
from sagm_robust.attacks.sagm.boundary import BoundaryPosterior
from sagm_robust.attacks.sagm.labels import LabelSearch
from sagm_robust.attacks.sagm.posterior import Trials
from sagm_robust.attacks.sagm.settings import Settings
from sagm_robust.attacks.sagm.spectrum import Spectrum
from sagm_robust.core.oracle import Oracle
from sagm_robust.core.scorer import Scorer
from sagm_robust.data.named import load_sample

each_norm = pytest.mark.parametrize("norm", ["linf", "l2"])
THREAT = Threat("linf", 0.3)


def attack(settings, problem, **options):
    task = problem.images, problem.labels, problem.threat
    return settings(lambda images: problem.model(images).argmax(1), *task, **options)


@pytest.fixture(scope="module")
def digits():
    data = load_sample("mnist", "validation").sample(60, seed=0)
    return load_model("lenet5"), data.images(), data.labels, THREAT


@pytest.fixture(scope="module")
def on_labels(digits):
    model, *task = digits
    return SAGM(queries=300)(lambda images: model(images).argmax(1), *task)


def test_it_needs_far_fewer_queries_than_rays(digits, on_labels):
    assert on_labels.success.all()
    assert on_labels.queries.sum() < RayS(queries=300)(*digits).queries.sum() / 2.5


def test_labels_one_hot_answers_and_withheld_scores_are_alike(digits, on_labels):
    model, *task = digits
    one_hot = SAGM(queries=300)(lambda x: torch.eye(10)[model(x).argmax(1)], *task)
    withheld = SAGM(queries=300)(*digits, access="labels")
    assert torch.equal(one_hot.images, on_labels.images)
    assert torch.equal(withheld.images, on_labels.images)


@pytest.mark.parametrize(
    "show",
    [lambda p: p.round(decimals=2), lambda p: p * (p == p.amax(1, keepdim=True))],
    ids=["rounded", "top-1"],
)
def test_partial_scores_do_as_well_as_labels(digits, on_labels, show):
    model, *task = digits
    result = SAGM(queries=300)(lambda images: show(model(images).softmax(1)), *task)
    assert result.success.all()
    assert result.queries.sum() <= on_labels.queries.sum()


@each_norm
def test_flat_scores_give_way_to_labels(norm):
    problem = linear_problem(norm, (0.6,) * 4, classes=2)
    task = problem.images, problem.labels, problem.threat
    assert SAGM()(lambda images: 3 * problem.model(images).sign(), *task).success.all()


@pytest.mark.parametrize(
    ("kind", "norm", "factor"), [(SAGM, "linf", 1.15), (SAGM, "l2", 1.5), (RayS, "linf", 1.1)]
)
def test_minimal_mode_nears_the_true_distance(kind, norm, factor):
    problem = linear_problem(norm, (0.3, 1.0, 2.0), classes=2)
    unbounded = replace(problem, threat=Threat(norm, math.inf))
    ratios = attack(kind(minimal=True, queries=800), unbounded).distances / problem.distances
    assert ((ratios > 0.999) & (ratios < factor)).all(), ratios


def test_rays_follows_its_paper():
    seen, images = [], torch.full((1, 4), 0.5)

    def model(batch):  # fooled where the first two pixels have gained 0.3 on the last two
        seen.append(batch - 0.5)
        return (batch @ torch.tensor([1.0, 1, -1, -1]) > 0.3).long()

    RayS()(model, images, torch.tensor([0]), Threat("linf", 0.1))
    # The clean image; all flipped; each half flipped; then a bisection of the one that fools it.
    best = torch.tensor([1.0, 1, -1, -1])
    steps = [0 * best, -best.abs() / 2, -best / 2, best / 2]
    steps += [radius * best for radius in (0.5, 0.25, 0.125, 0.0625, 0.09375)]
    torch.testing.assert_close(torch.cat(seen)[-8:], torch.stack(steps)[1:])


@pytest.mark.parametrize("success", [True, False])
def test_the_probit_update_matches_sampling(success):
    spectrum = Spectrum.start((1, 1, 1), torch.zeros(1, 1), adaptive=False)
    belief = BoundaryPosterior(spectrum, torch.zeros(1, 1), torch.zeros(1), torch.tensor([0.3]))
    one = torch.ones(1, 1, 1)
    trials = Trials(one, 0.2 * one, 0.5 * one, 0.5 * one, torch.zeros(1, 1, 50))
    belief.update(trials, torch.tensor([-0.4]), torch.tensor([success]), torch.zeros(1), 1.0)

    noise = torch.randn(2, 200_000, generator=torch.Generator().manual_seed(0))
    parent, slope = 0.3**0.5 * noise[0], 0.5**0.5 * noise[1]
    trial = parent - 0.2 - slope
    kept = (trial < -0.4) == success
    survivor = (trial if success else parent)[kept]
    found = belief.log_radius.item(), belief.variance.item(), belief.slopes.item()
    sampled = survivor.mean().item(), survivor.var().item(), slope[kept].mean().item()
    assert found == pytest.approx(sampled, abs=0.01)


def test_a_targeted_search_finds_its_own_start(digits):
    model, images, labels, _ = digits
    targets = torch.arange(10)
    result = SAGM(queries=400)(
        model, images[:10], labels[:10], Threat("linf", 0.45), target=targets, access="labels"
    )
    assert (model(result.images).argmax(1) == targets).sum() >= 9


@each_norm
def test_a_perfect_prior_needs_almost_no_queries(norm):
    problem = linear_problem(norm, (0.7,) * 4, shape=(3, 8, 8), classes=2)
    assert attack(SAGM(prior=problem.model), problem).queries.tolist() == [2] * 4


def test_a_rough_prior_helps_and_a_wrong_one_is_overcome():
    problem = linear_problem("linf", (0.7,) * 8, classes=2)
    weight = problem.model.weight.data
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    plain, rough, wrong = (
        attack(SAGM(prior=prior, queries=300), problem)
        for prior in (None, Linear(weight + 1.5 * noise), Linear(-weight))
    )
    assert wrong.success.all()
    assert rough.queries.sum() < 0.7 * plain.queries.sum()
    assert wrong.queries.sum() < 1.5 * plain.queries.sum()


@pytest.mark.parametrize("grid", [False, True])
def test_8_bit_inputs_do_not_stall_it(grid):
    problem = linear_problem("linf", (0.75,) * 4, classes=2)
    images, model = (problem.images * 255).round() / 255, problem.model
    coarse = replace(
        problem,
        model=lambda x: model((x * 255).round() / 255),
        images=images,
        threat=replace(problem.threat, grid=grid),
    )
    assert attack(SAGM(), coarse).success.all()


@each_norm
def test_large_images_use_coarser_cells(norm):
    problem = linear_problem(norm, (0.01, 0.02), shape=(1, 300, 11), classes=2)
    assert attack(SAGM(queries=300), problem).success.all()


@each_norm
def test_stages_and_batches_change_nothing(norm):
    problem = linear_problem(norm, (1.5, 3.0, 2.0), classes=2)
    model, threat = problem.model.double(), problem.threat

    def radii(rows, *stages):
        region, labels = threat.bind(problem.images[rows].double()), problem.labels[rows]
        oracle = Oracle(
            Scorer(model), threat, region, labels, None, seed=0, budget=99, batch_size=9
        )
        search = LabelSearch(oracle, oracle.rows, oracle.draws, Settings())
        for queries in stages:
            search.advance(queries)
        return search.radii

    whole = radii([0, 1, 2], 80)
    assert ((whole >= problem.distances) & (whole < 3 * problem.distances)).all()
    torch.testing.assert_close(radii([2, 1], 30, 50), whole[[2, 1]])
