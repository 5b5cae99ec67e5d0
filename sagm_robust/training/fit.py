"""From a recipe to a weight file."""

from functools import partial
from pathlib import Path
from typing import TypedDict, Unpack

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins import MixedPrecision

from sagm_robust.attacks import make_attack
from sagm_robust.core.errors import InputError, require_choice
from sagm_robust.data.imageset import ImageSet
from sagm_robust.models.saving import WEIGHTS, save_model
from sagm_robust.training.arithmetic import MIXED, without_denormals
from sagm_robust.training.callback import AdversarialCallback
from sagm_robust.training.certified import require_rules
from sagm_robust.training.checkpoints import CheckpointFile, interruptible
from sagm_robust.training.damping import damp_if_fragile
from sagm_robust.training.datamodule import ImageData
from sagm_robust.training.defaults import completed, threats_of
from sagm_robust.training.estimate import Estimate
from sagm_robust.training.folder import CHECKPOINT, Inputs, claimed
from sagm_robust.training.loggers import LOGGERS, make_loggers
from sagm_robust.training.module import Learner
from sagm_robust.training.next_steps import next_commands
from sagm_robust.training.objectives import OBJECTIVES
from sagm_robust.training.progress import Progress, introduce
from sagm_robust.training.recipe import Recipe
from sagm_robust.training.start import starting_point
from sagm_robust.training.thresholds import fix_thresholds

_SAMPLES_PER_VALIDATION = 20_000
_TRAINING_QUERIES = 20
_GREY_STARTS = 0.5  # on drawings; it gained a point on MNIST's validation images
_JUDGED = 256  # validation images that are attacked


class Hardware(TypedDict, total=False):
    """The settings that go to Lightning's `Trainer` as they are."""

    accelerator: str
    devices: str
    num_nodes: int
    strategy: str


def fit(
    recipe: Recipe,
    *,
    data_dir: Path,
    download: bool = False,
    out: Path | None = None,
    loggers: tuple[str, ...] = (),
    **hardware: Unpack[Hardware],
) -> Path | None:
    """Train, or resume the same run. The leading process gets the model's path, and others None.

    Args:
        recipe: What to train, and how.
        data_dir: Where named data sets live.
        download: Whether data and hub models may be downloaded.
        out: The run's folder. By default a free one under runs/.
        loggers: The names of Lightning's loggers.
        hardware: Where to train.
    """
    require_choice("objective", recipe.objective or "cross-entropy", OBJECTIVES)
    for name in loggers:
        require_choice("logger", name, LOGGERS)
    torch.manual_seed(recipe.seed)
    start = starting_point(recipe, data_dir, download)
    model, train, validation = start.model, start.train, start.validation
    limit = _callback(recipe, train).limit  # bad settings are refused before a folder is made
    for threat in threats_of(recipe, train):
        threat.bind(train.images(slice(1)))
        if recipe.certify:
            require_rules(model, threat, train.sample(2, 0))
    try:
        trainer = Trainer(
            max_epochs=1,  # `_follow` sets what an unfinished run has a say in
            precision=recipe.precision,  # type: ignore[arg-type]
            callbacks=[Progress(), Estimate(limit)],
            plugins=[CheckpointFile()],
            enable_checkpointing=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **hardware,
        )
    except (ValueError, MisconfigurationException) as error:
        raise InputError(" ".join(str(error).split())) from error

    inputs = Inputs.of(train, validation, model if start.trained else None)
    name = f"{start.name}{'-adv' * recipe.adv}{'-certified' * recipe.certify}"
    complete = partial(completed, start=start, device=trainer.strategy.root_device)
    with claimed(trainer, out, name, recipe, complete, inputs) as (folder, recipe):
        _follow(trainer, recipe, train)
        fix_thresholds(start, recipe)
        damp_if_fragile(start, recipe)
        trainer.loggers, checkpoint = make_loggers(loggers, folder), folder / CHECKPOINT
        resumed = checkpoint if checkpoint.exists() else None
        if trainer.is_global_zero:
            introduce(start.name, train, folder, resuming=bool(resumed))
        images = ImageData(train, validation, recipe.batch_size or 1, recipe.seed)
        learner = Learner(start, recipe, checkpoint)
        with interruptible(checkpoint, speak=trainer.is_global_zero), without_denormals():
            trainer.fit(learner, images, ckpt_path=resumed)
        if not trainer.is_global_zero:
            return None
        save_model(model, folder, half=recipe.half)
        checkpoint.unlink(missing_ok=True)
        saved = folder if model.hub_folder else folder / WEIGHTS
        print(f"Saved {saved}. Next:", flush=True)
        print(*(f"  {line}" for line in next_commands(recipe, start, folder, data_dir)), sep="\n")
    return saved


def _callback(recipe: Recipe, train: ImageSet) -> AdversarialCallback:
    queries = recipe.queries or _TRAINING_QUERIES
    return AdversarialCallback(
        threats_of(recipe, train), harden=recipe.adv, certify=recipe.certify,
        attacks=[make_attack(name, queries=queries, steps=10) for name in recipe.attacks],
        seed=recipe.seed, share=recipe.share, steps=recipe.steps or 2,
        overshoot=recipe.overshoot or 1, restart_noise=recipe.restart_noise or 0,
        grey_starts=_GREY_STARTS if recipe.restart_noise and recipe.edition >= 4 else 0,
        attack_loss="kl" if recipe.objective == "trades" else "labels",
        limit=_JUDGED if recipe.hardens else _JUDGED // 2,
    )  # fmt: skip


def _follow(trainer: Trainer, recipe: Recipe, train: ImageSet) -> None:
    """Give `trainer` what it needs of `recipe`, which is complete once its folder is claimed."""
    trainer.callbacks.insert(0, _callback(recipe, train))  # type: ignore[attr-defined]
    trainer.fit_loop.max_epochs = recipe.epochs
    trainer.check_val_every_n_epoch = _validation_period(recipe.epochs or 1, len(train))
    if recipe.precision == MIXED and trainer.precision != MIXED:
        device = trainer.strategy.root_device.type
        trainer.strategy.precision_plugin = MixedPrecision(MIXED, device)


def _validation_period(epochs: int, images: int) -> int:
    """On small sets an audit outlasts an epoch, so not all are judged. The last one always is."""
    longest = max(1, min(_SAMPLES_PER_VALIDATION // images, epochs // 4))
    return max(period for period in range(1, longest + 1) if epochs % period == 0)
