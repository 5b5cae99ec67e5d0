"""`sagm-robust train`."""

import logging
import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from sagm_robust.cli import options
from sagm_robust.core.errors import InputError
from sagm_robust.training.recipe import Recipe

HARDENING, LIGHTNING = "Hardening (with --adv)", "Lightning"
_hardening = options.panel(HARDENING)


def train(
    model: Annotated[
        str | None,
        Option(
            help="A new lenet5, alexnet, resnet18, googlenet, five-stage, small-cnn or "
            "threshold-cnn; or, to fine-tune, a weight file, file.py:function, "
            "or a timm or transformers name or folder.",
            metavar="NAME|PATH",
            show_default="lenet5; with --certify, one that suits bounds",
        ),
    ] = None,
    adv: Annotated[bool, Option("--adv", help="Harden: train on adversarial samples.")] = False,
    certify: Annotated[
        bool, Option("--certify", help="Harden so that evaluate --certify can prove it.")
    ] = False,
    noise: Annotated[
        float | None,
        Option(help="Train on Gaussian noise, for evaluate --smooth.", metavar="SIGMA"),
    ] = None,
    dataset: options.Dataset = None,
    data_dir: options.DataDir = options.DATA_DIR,
    download: options.Download = False,
    size: options.Size = None,
    faces: options.Faces = False,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    output: options.Output = None,
    classes: options.Classes = None,
    pixel_max: options.PixelMax = None,
    init: Annotated[str | None, Option(help="Start a built-in network from these weights.")] = None,
    epochs: Annotated[int | None, Option(show_default="4 to 40, by the data's size")] = None,
    batch_size: Annotated[int | None, Option(show_default="up to 128, over all devices")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    seed: options.Seed = 0,
    half: Annotated[bool, Option("--half", help="Store 16-bit weights: half the file.")] = False,
    out: Annotated[Path | None, Option(help="The run's folder.", show_default="runs/...")] = None,
    norm: Annotated[str | None, Option(help="linf or l2.", show_default="linf")] = None,
    eps: options.Eps = None,
    threat: options.Threats = None,
    attack: Annotated[
        list[str] | None, _hardening("Train on this attack instead; repeat to mix.")
    ] = None,
    queries: Annotated[int | None, _hardening("Each --attack's budget per sample.")] = None,
    steps: Annotated[
        int | None,
        _hardening("Gradient steps per sample and epoch.", show_default="1 to 4, by the data"),
    ] = None,
    overshoot: Annotated[
        float | None,
        _hardening("Train at this many times the radius.", show_default="1 to 1.15, by the data"),
    ] = None,
    share: Annotated[float, _hardening("The part of each batch to perturb.")] = 1.0,
    objective: Annotated[
        str | None,
        _hardening("cross-entropy, gce, gce-0.6, trades or mart.", show_default="by the data"),
    ] = None,
    accelerator: options.Accelerator = "auto",
    devices: options.Devices = "1",
    nodes: options.Nodes = 1,
    strategy: Annotated[str, Option(help="Such as ddp.", rich_help_panel=LIGHTNING)] = "auto",
    precision: Annotated[
        str | None,
        Option(
            help="Such as 32-true or bf16-mixed.",
            show_default="32-true; bf16-mixed to harden on a CPU that has it",
            rich_help_panel=LIGHTNING,
        ),
    ] = None,
    logger: Annotated[
        list[str] | None,
        Option(help="csv, tensorboard, mlflow or wandb; repeatable.", rich_help_panel=LIGHTNING),
    ] = None,
) -> None:
    """Train a model; with --adv, harden it. Repeat the command to resume an interrupted run."""
    chosen = steps not in (None, 2) or objective not in (None, "cross-entropy")
    if adv and certify:
        raise InputError("--adv trains on attacks, and --certify on bounds: give one of them.")
    if not (adv or certify) and (threat or overshoot):
        raise InputError("--threat and --overshoot need --adv or --certify.")
    if not adv and (attack or queries or chosen or share != 1):
        raise InputError("--attack, --queries, --steps, --share and --objective need --adv.")
    recipe = Recipe(
        model=model, dataset=dataset, size=size, faces=faces, init=init, epochs=epochs,
        batch_size=batch_size, lr=lr, seed=seed, half=half, adv=adv, certify=certify,
        norm=norm or ("l2" if noise else "linf"), threats=tuple(threat or ()), noise=noise,
        eps=options.parse_radius(eps), attacks=tuple(attack or ()), queries=queries, steps=steps,
        share=share, objective=objective, mean=options.parse_numbers("--mean", mean),
        std=options.parse_numbers("--std", std), pixel_max=pixel_max,
        weights=str(weights) if weights else None, output=output, classes=classes,
        precision=precision, overshoot=overshoot,
    )  # fmt: skip
    from sagm_robust.training.fit import fit

    # Lightning's hardware banner and tuning tips are not this command's output.
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    fit(
        recipe, data_dir=data_dir, download=download, out=out, loggers=tuple(logger or ()),
        accelerator=accelerator, devices=devices, num_nodes=nodes, strategy=strategy,
    )  # fmt: skip
