"""Fills in what a recipe leaves open, to suit the network, the data and the threats."""

from dataclasses import dataclass, replace
from statistics import median

import torch
from torch import nn

from sagm_robust.core.ball import Threat
from sagm_robust.core.shortcut import suits_bfloat16
from sagm_robust.core.threat import ThreatModel
from sagm_robust.data.imageset import ImageSet
from sagm_robust.evaluation.threats import parse_threats
from sagm_robust.everyday.threat import Corruptions
from sagm_robust.training.arithmetic import FULL, MIXED, tolerates
from sagm_robust.training.recipe import Recipe
from sagm_robust.training.start import Start

_ADAMW_RATE = 1e-3  # its own default. Transformers, known by their LayerNorm, get a tenth.
# A trained network's rate is a share of the size of its weights, which differs tenfold between
# networks, by how they were trained.
_MUON_SHARE = 0.07
_MANY_IMAGES = 10_000
_PROBE_IMAGES = 4
_BRIEF = 1, 2  # epochs. In so few, more updates help more than a stronger attack.


@dataclass(frozen=True)
class _Choice:
    """A row of the table in docs/training.md. `samples` is the length of the run, in images.

    `epochs` and `batches` are the limits of the epoch count and the batch size. The rows were
    chosen by short runs, judged on validation images of MNIST, CIFAR-10 and ten people's faces.
    """

    optimiser: str = "muon"
    lr: float = 6e-3
    samples: int = 600_000
    epochs: tuple[int, int] = (10, 40)
    batches: tuple[int, int] = (16, 128)
    steps: int = 2
    overshoot: float = 1.0
    restart_noise: float = 0.0
    objective: str = "cross-entropy"


def threats_of(recipe: Recipe, train: ImageSet) -> list[ThreatModel]:
    """The threats that `recipe` asks for, or else the usual ball for the images of `train`."""
    radii = [] if recipe.eps is None else [repr(recipe.eps)]
    return parse_threats(list(recipe.threats), recipe.norm, radii, False, train)


def only_everyday(recipe: Recipe, train: ImageSet) -> bool:
    """Whether all of `recipe`'s threats, for the images of `train`, are everyday changes."""
    return all(isinstance(threat, Corruptions) for threat in threats_of(recipe, train))


def is_brief_tuning(recipe: Recipe, start: Start) -> bool:
    """Whether `recipe` hardens the trained network of `start` briefly, on many photographs."""
    usual = recipe.edition >= 5 and recipe.adv and not (recipe.attacks or recipe.certify)
    balls = all(isinstance(threat, Threat) for threat in threats_of(recipe, start.train))
    many = start.train.natural and len(start.train) >= _MANY_IMAGES
    return usual and balls and many and start.trained and recipe.epochs in _BRIEF


def completed(recipe: Recipe, start: Start, device: torch.device) -> Recipe:
    """`recipe` with the defaults of its edition, for a run from `start` on `device`."""
    if recipe.eps is None and not recipe.threats:
        recipe = replace(recipe, eps=start.train.radius(recipe.norm))
    count, choice = len(start.train), _choice(recipe, start)
    new_on_photographs = start.train.natural and recipe.edition >= 3
    quick = (start.trained and recipe.edition >= 2) or new_on_photographs
    if recipe.adv and quick and device.type == "cpu":
        recipe = _quickened(recipe, start)
    (fewest, most), (smallest, largest) = choice.epochs, choice.batches
    return replace(
        recipe,
        epochs=recipe.epochs or min(most, max(fewest, round(choice.samples / count))),
        batch_size=recipe.batch_size or min(largest, max(smallest, count // 40)),
        lr=recipe.lr or float(f"{choice.lr:.2g}"),
        optimiser=recipe.optimiser or choice.optimiser,
        steps=recipe.steps or choice.steps,
        overshoot=recipe.overshoot or choice.overshoot,
        restart_noise=recipe.restart_noise or choice.restart_noise,
        objective=recipe.objective or choice.objective,
        precision=recipe.precision or FULL,
        channels_last=bool(recipe.channels_last),
    )


def _choice(recipe: Recipe, start: Start) -> _Choice:
    """The optimiser that suits the network, and then the attack that suits the data."""
    choice, many = _optimisation(recipe, start), len(start.train) >= _MANY_IMAGES
    if recipe.certify:
        return replace(choice, samples=1_000_000)
    if recipe.edition < 3 or not recipe.adv or recipe.attacks:
        return choice
    if not all(isinstance(threat, Threat) for threat in threats_of(recipe, start.train)):
        if not start.trained:
            return choice
        # The features that it has mostly serve. This row was not tuned.
        lr = choice.lr / 2 if choice.optimiser == "muon" else choice.lr
        samples = 500_000 if recipe.edition >= 4 else 200_000
        return replace(choice, lr=lr, samples=samples, epochs=(4, 40), batches=(16, 128))
    brief = recipe.epochs in _BRIEF
    if not start.train.natural:
        choice = replace(choice, overshoot=1.15, restart_noise=0.5)
        if start.trained:
            return choice
        if recipe.edition < 4:
            return replace(choice, samples=1_500_000)
        return replace(choice, samples=800_000, steps=2 if brief else 4)
    if many and not (brief or start.trained) and recipe.edition >= 5:
        return replace(choice, samples=1_150_000, steps=1, overshoot=1.15, objective="gce-0.6")
    if is_brief_tuning(recipe, start):
        return replace(choice, steps=1, overshoot=1.2, objective="gce")
    if many and (brief or not start.trained):
        return replace(choice, samples=480_000, steps=1, objective="gce")
    return replace(choice, steps=1) if start.trained and not many else choice


def _optimisation(recipe: Recipe, start: Start) -> _Choice:
    if not start.trained:
        # Hardening gains several points from a higher rate on MNIST, but not on CIFAR-10.
        return _Choice(lr=1.5e-2) if recipe.adv and not start.train.natural else _Choice()
    if any(isinstance(layer, nn.LayerNorm) for layer in start.model.modules()):
        return _Choice("adamw", _ADAMW_RATE / 10)
    many = len(start.train) >= _MANY_IMAGES
    first_edition_with_muon = 2 if many and start.train.natural else 3
    if not recipe.hardens or recipe.edition < first_edition_with_muon:
        return _Choice("adamw", _ADAMW_RATE)
    # Robust features are far from ordinary ones, and Muon learns them much sooner.
    size = _weight_size(start.model)
    if many:
        return _Choice(lr=_MUON_SHARE * size, samples=480_000, batches=(16, 64))
    return _Choice(lr=_MUON_SHARE / 2 * size, batches=(32, 64))


def _quickened(recipe: Recipe, start: Start) -> Recipe:
    """`recipe` with the quickest layout and precision on a CPU that the network works with."""
    images, layout = start.train.images(slice(_PROBE_IMAGES)), recipe.channels_last
    if layout is None:
        layout = tolerates(start.model, images, layout=True, bfloat16=False)
    balls = [threat for threat in threats_of(recipe, start.train) if isinstance(threat, Threat)]
    coarse = all(ball.outlasts_bfloat16(start.train.shape) for ball in balls)
    wanted = not recipe.precision and coarse and suits_bfloat16(start.model)
    mixed = wanted and tolerates(start.model, images, layout=layout, bfloat16=True)
    precision = MIXED if mixed else recipe.precision
    return replace(recipe, channels_last=layout, precision=precision)


def _weight_size(model: nn.Module) -> float:
    """The root mean square of a typical one of the matrices and kernels that `model` trains."""
    weights = [weight.detach() for weight in model.parameters() if weight.requires_grad]
    sizes = [float(weight.square().mean().sqrt()) for weight in weights if weight.ndim > 1]
    return median([size for size in sizes if size > 0] or [_ADAMW_RATE / _MUON_SHARE])
