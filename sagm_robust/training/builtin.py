"""Builds one of the built-in networks for a training run, new or from given weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from sagm_robust.core.errors import InputError, require_choice
from sagm_robust.core.spec import Spec
from sagm_robust.data.imageset import ImageSet
from sagm_robust.data.named import NAMED
from sagm_robust.models.architectures import ARCHITECTURES, THRESHOLD
from sagm_robust.models.classifier import Classifier, build
from sagm_robust.training.certified import initialise
from sagm_robust.training.recipe import Recipe


def input_format(recipe: Recipe, source: Classifier | None) -> Spec:
    """How `recipe`'s pictures are prepared, for a network that starts from `source` or anew."""
    architecture = _architecture(recipe, source)
    # Weight files name public data sets only, never a path on the trainer's machine.
    named = recipe.dataset if recipe.dataset in NAMED else None
    usual = "mnist" if architecture in ("lenet5", "small-cnn", "threshold-cnn") else "cifar10"
    spec = Spec(dataset=named if recipe.dataset else usual)
    # One of our own weight files keeps its format, unless it is moved to another kind of data.
    own = source.spec if source and source.architecture == architecture else None
    if own and (not recipe.dataset or own.dataset == named):
        spec = replace(own, classes=None)
    if recipe.size:
        spec = replace(spec, shape=(spec.shape[0] if spec.shape else 3, recipe.size, recipe.size))
    return replace(spec, faces=spec.faces or recipe.faces)


def built_in(recipe: Recipe, spec: Spec, source: Classifier | None, train: ImageSet) -> Classifier:
    """The network to train.

    Args:
        recipe: Names it.
        spec: Its input format and classes.
        source: The model whose weights it starts from, if any.
        train: The training set.
    """
    name = _architecture(recipe, source)
    if recipe.certify and not (recipe.model or source) and black_and_white(train):
        name = "threshold-cnn"
    scaling = THRESHOLD if name == "threshold-cnn" else _normalisation(recipe, source, train)
    model = build(name, spec, *scaling)
    if source:
        _transfer(source, model, str(recipe.init))
    elif recipe.certify:
        initialise(model.network)
    return model


def _architecture(recipe: Recipe, source: Classifier | None) -> str:
    chosen = recipe.model if recipe.init or not source else None
    name = chosen or (source and source.architecture) or recipe.usual_network
    require_choice("architecture", name, ARCHITECTURES)
    return name


def _normalisation(
    recipe: Recipe, source: Classifier | None, train: ImageSet
) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and std of a built-in network: its first weights', the user's, or the data's."""
    if source and source.spec.shape and source.spec.shape[0] == train.shape[0]:
        return source.mean.flatten().tolist(), source.std.flatten().tolist()
    if recipe.mean or recipe.std:
        return recipe.mean or [0.0], recipe.std or [1.0]
    std, mean = torch.std_mean(_some(train), (0, 2, 3))
    return mean.tolist(), std.clamp_min(0.01).tolist()


def black_and_white(train: ImageSet) -> bool:
    """Whether most pixels of `train` are nearly black or white, with some of each."""
    pixels = _some(train)
    black, white = (float(part.float().mean()) for part in (pixels < 0.1, pixels > 0.9))
    return black + white > 0.85 and min(black, white) > 0.02


def _some(train: ImageSet) -> Tensor:
    count = max(16, 2**22 // train.images(slice(1)).numel())
    return train.sample(count, 0, proportional=True).images()


def _transfer(source: Classifier, model: Classifier, name: str) -> None:
    """Copy the weights whose names and shapes agree, which leaves out a head for other classes."""
    given, wanted = (_trunk(each.network) for each in (source, model))
    own = wanted.state_dict()
    fitting = {k: v for k, v in given.state_dict().items() if k in own and own[k].shape == v.shape}
    if len(fitting) < len(own) / 2:
        raise InputError(f"--init {name} does not fit {model.architecture}: name its --model.")
    wanted.load_state_dict(fitting, strict=False)


def _trunk(network: nn.Module) -> nn.Module:
    """The network without the enlarging step that small images get."""
    enlarges = isinstance(network, nn.Sequential) and isinstance(network[0], nn.Upsample)
    return network[1] if enlarges else network  # type: ignore[index]
