"""The whole of `evaluate`, for Python."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from sagm_robust.api.origins import describe_data, describe_model
from sagm_robust.attacks import make_attack
from sagm_robust.core.attack import Attack
from sagm_robust.core.ball import Threat
from sagm_robust.core.errors import InputError
from sagm_robust.core.eval_mode import eval_mode
from sagm_robust.core.scorer import Model
from sagm_robust.core.spec import Spec
from sagm_robust.core.threat import ThreatModel
from sagm_robust.data import is_reference, load_data
from sagm_robust.data.imageset import ImageSet
from sagm_robust.evaluation import runner
from sagm_robust.evaluation.batch import DEFAULT_ATTACKS
from sagm_robust.evaluation.distributed import DistributedContext, is_leader
from sagm_robust.evaluation.manifest import DataOrigin, ModelInfo
from sagm_robust.evaluation.plan import Plan
from sagm_robust.evaluation.store import SUMMARY, Run
from sagm_robust.models.loading import load_model
from sagm_robust.models.source import ModelSource
from sagm_robust.report import terminal
from sagm_robust.report.markdown import write_summary
from sagm_robust.report.pages import write_report
from sagm_robust.report.spreadsheet import write_spreadsheet


def evaluate(
    model: Model | str | Path,
    data: object = None,
    threat: ThreatModel | list[ThreatModel] | tuple[ThreatModel, ...] | None = None,
    *,
    attacks: Mapping[str, Attack] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    classes: Sequence[str] | None = None,
    output: str | None = None,
    pixel_max: float | None = None,
    data_dir: str | Path | None = None,
    out: str | Path | None = None,
    name: str | None = None,
    dataset: str | None = None,
    accelerator: str = "auto",
    devices: int | str = 1,
    nodes: int = 1,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Judge a model, and write report.html, report.json, summary.md and samples.csv.

    Args:
        model: A callable, or what `load_model` takes.
        data: `(images, labels)`, a `Dataset`, `DataLoader`, `LightningDataModule` or Hugging Face
            data set, or what `--dataset` takes. By default the model's own data set.
        threat: One threat model or a list of them. By default the data's usual L∞ ball, or
            its L2 ball under `smooth`.
        attacks: The attacks, by name. By default the audit and SAGM.
        mean: The mean that the model's input is normalised with, by `data` or for it.
        std: The standard deviation, likewise.
        classes: The class names, in the order of the model's outputs.
        output: The name or position of the scores, for a model with several outputs.
        pixel_max: The stored value that means white, such as 4095 for 12-bit scans.
        data_dir: Where named data sets live; by default `SAGM_ROBUST_DATA`, or else data/.
        out: The run's folder; by default a new one under runs/.
        name: What the report calls the model.
        dataset: What its next step calls the data.
        accelerator: Lightning's accelerator.
        devices: How many devices share the work, or which.
        nodes: How many machines do.
        quiet: Print nothing.
        settings: Any of these keywords.
            limit: How many images to draw; by default 100 to 500, by their size.
            seed: The seed of that draw, and of the attacks.
            target: A class name or index, "random" or "least-likely".
            mask: 1 where pixels may change, the same for every image.
            batch_size: The most images in one call of the model.
            chunk_size: How many images are attacked and stored together.
            save_images: Save the examples as PNG files.
            skip_everyday: Leave out the quick pass over everyday changes.
            allow_chance: Go on even if the model does not seem to fit the data.
            access: Hold the attacks to "labels", "top-scores" or "scores".
            proportional: Draw every class in its true share, however rare.
            threshold: The probability at which a two-class model says `positive`.
            positive: That class's name or index; by default the second.
            certify: Also prove what bounds can, under the L∞ and L2 threats.
            smooth: Also certify a copy that is smoothed with noise of this standard deviation.
    """
    mean, std = (None if x is None else np.ravel(x).tolist() for x in (mean, std))
    source, named = None, isinstance(data, str | Path | None)
    if isinstance(model, str | Path):
        source = ModelSource(str(model), mean=mean, std=std, output=output)
    name = name or (source.model if source else getattr(model, "__name__", type(model).__name__))
    python_data = not named or is_reference(data)
    ready, spec = _prepared(source or cast(Model, model), mean, std, output, python_data)
    if classes is not None:
        names = classes.split(",") if isinstance(classes, str) else classes
        spec = replace(spec, classes=tuple(str(name).strip() for name in names))
    images = load_data(
        data, "test", spec, data_dir=data_dir, mean=mean, std=std, pixel_max=pixel_max
    )
    norm = "linf" if settings.get("smooth") is None else "l2"
    threat = Threat(norm, images.radius(norm)) if threat is None else threat
    plan = Plan(
        threats=threat if isinstance(threat, list | tuple) else [threat],
        attacks={key: make_attack(key) for key in DEFAULT_ATTACKS} if attacks is None else attacks,
        **settings,
    )
    dataset = dataset or (str(data) if named and data else None)
    return evaluate_and_write(
        ready,
        images,
        plan,
        about=describe_model(ready, name, spec, source),
        origin=describe_data(images, spec, dataset, data_dir, pixel_max)
        if named or dataset
        else DataOrigin(),
        out=Path(out) if out else None,
        context=DistributedContext.launch(accelerator, devices, nodes, ready, data),
        quiet=quiet,
    )


def evaluate_and_write(
    model: Model,
    data: ImageSet,
    plan: Plan,
    *,
    about: ModelInfo,
    origin: DataOrigin,
    out: Path | None,
    context: DistributedContext,
    quiet: bool = False,
    command: str | None = None,
) -> Run:
    """`runner.run`, with the report's files and, unless `quiet`, the terminal's output.

    `model`, `data`, `plan`, `about`, `origin`, `out`, `context` and `command` are as there.
    """
    speaks = is_leader() and not quiet
    if speaks:
        terminal.say(data.notice, "yellow")
    with terminal.progress_display(visible=speaks) as progress:
        start = partial(
            runner.run, model, data, plan, about=about, origin=origin, command=command, out=out,
            publish=_publish, progress=progress,
            notify=lambda text: terminal.say(text if speaks else None, "yellow", stderr=True),
        )  # fmt: skip
        try:
            run = start(context=context)
        except InputError as error:  # at the first look, before anything is written
            if not (other := context.elsewhere(error)):
                raise
            run = start(context=other)
    if speaks:
        terminal.show_run(run)
    return run


def _prepared(
    model: Model | ModelSource,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    output: str | None,
    python_data: bool,
) -> tuple[Model, Spec]:
    """The model as a function of [0, 1] pixels, and what it says of itself."""
    if isinstance(model, ModelSource):
        return (loaded := model.load(python_data)), loaded.spec
    # Loading puts a module in evaluation mode, and the caller's must be left as it is.
    with eval_mode(model, torch.device("cpu"), 0):
        loaded = load_model(model, output=output)
        if (mean is None and std is None) or (python_data and loaded.normalises):
            return model if output is None else loaded, loaded.spec
        bare = loaded if loaded.normalises else loaded.network
        return load_model(bare, mean=mean, std=std, output=output), loaded.spec


def _publish(run: Run) -> None:
    write_spreadsheet(run)
    write_summary(run.report, run.folder / SUMMARY)
    write_report(run)
