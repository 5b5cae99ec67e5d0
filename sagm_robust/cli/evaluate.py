"""`sagm-robust evaluate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Exit, Option

from sagm_robust.cli import options
from sagm_robust.cli.command import command_line
from sagm_robust.core.errors import InputError, require_choice, require_positive
from sagm_robust.models.source import ModelSource

if TYPE_CHECKING:
    from sagm_robust.core.attack import Attack


_own, _data, _attack, _proof = map(
    options.panel, ["Your own model", "Your own data", "Attacks", "Proofs"]
)


def evaluate(
    context: Context,
    model: Annotated[
        str,
        Option(
            help="A shipped name, a weight or ONNX file, file.py:function, a hub name or a URL.",
            metavar="NAME|PATH",
        ),
    ],
    dataset: options.Dataset = None,
    eps: options.Radii = None,
    threat: options.Threats = None,
    limit: Annotated[
        int | None, Option(help="How many images.", show_default="100 to 500, by their size")
    ] = None,
    fail_under: Annotated[
        str | None,
        Option(
            help="Exit with 1 if robust accuracy is below this (0.8 or 80%), and 3 if in doubt.",
            metavar="SHARE",
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="The run's folder.", show_default="runs/...")] = None,
    save_images: Annotated[
        bool, Option("--save-images", help="Save adversarial examples as PNG.")
    ] = False,
    download: options.Download = False,
    data_dir: options.DataDir = options.DATA_DIR,
    seed: options.Seed = 0,
    norm: Annotated[
        str | None,
        _attack("How a change is measured: linf or l2.", show_default="linf; l2 with --smooth"),
    ] = None,
    access: Annotated[
        str, _attack("What the attacker sees: labels, top-scores, scores or gradients.")
    ] = "gradients",
    skip_everyday: Annotated[
        bool, _attack("Leave out the quick pass over blur, JPEG and so on.", "--skip-everyday")
    ] = False,
    attack: Annotated[
        list[str] | None, _attack("Such as pgd; repeatable.", show_default="audit and sagm")
    ] = None,
    queries: Annotated[int | None, _attack("Each attack's budget per image.")] = None,
    effort: Annotated[float | None, _attack("Scales the audit's work.", show_default="1")] = None,
    target: Annotated[str | None, _attack("Aim at a class, random or least-likely.")] = None,
    prior: Annotated[str | None, _attack("A look-alike to guide attacks.", metavar="MODEL")] = None,
    prior_weights: Annotated[Path | None, _attack("As --weights, for the prior.")] = None,
    prior_mean: Annotated[str | None, _attack("As --mean, for the prior.")] = None,
    prior_std: Annotated[str | None, _attack("As --std, for the prior.")] = None,
    minimal: Annotated[bool, _attack("SAGM goes on to shrink the change.", "--minimal")] = False,
    adaptive: Annotated[bool, _attack("PGD and kin take the paper's step.", "--adaptive")] = False,
    mask: Annotated[Path | None, _attack("A picture, white where pixels may change.")] = None,
    grid: Annotated[bool, _attack("Keep to whole 8-bit pixel values.", "--grid")] = False,
    certify: Annotated[bool, _proof("Also prove a lower bound.", "--certify")] = False,
    smooth: Annotated[
        float | None, _proof("Also certify a copy smoothed with this much noise.", metavar="SIGMA")
    ] = None,
    fail_under_certified: Annotated[
        str | None, _proof("As --fail-under, for the share that is proved.", metavar="SHARE")
    ] = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    classes: options.Classes = None,
    output: options.Output = None,
    threshold: Annotated[
        float | None,
        _own("Of two classes, the probability that counts as positive.", show_default="0.5"),
    ] = None,
    positive: Annotated[str | None, _own("That class.", show_default="the second")] = None,
    batch_size: Annotated[int | None, _own("The most images in one call of the model.")] = None,
    rate: Annotated[float | None, _own("The most requests per second to a server.")] = None,
    allow_chance: Annotated[
        bool, _own("Go on even if it does not seem to fit the data.", "--allow-chance")
    ] = False,
    size: options.Size = None,
    faces: options.Faces = False,
    pixel_max: options.PixelMax = None,
    proportional: Annotated[
        bool, _data("Draw rare classes in their true share, not more often.", "--proportional")
    ] = False,
    accelerator: options.Accelerator = "auto",
    devices: options.Devices = "1",
    nodes: options.Nodes = 1,
) -> None:
    """Measure how easily a model is fooled. Repeat the command to resume an interrupted run."""
    floor = _share("--fail-under", fail_under)
    proved_floor = _share("--fail-under-certified", fail_under_certified)
    if proved_floor is not None and not certify and smooth is None:
        raise InputError("--fail-under-certified needs --certify or --smooth.")
    norm = norm or ("linf" if smooth is None or (threat and not eps) else "l2")
    require_positive(limit=limit)
    if not prior and (prior_weights or prior_mean or prior_std):
        raise InputError("--prior-weights, --prior-mean and --prior-std need --prior.")
    numbers = options.parse_numbers
    source = ModelSource(
        model, weights=weights, mean=numbers("--mean", mean), std=numbers("--std", std),
        size=size, faces=faces, rate=rate, download=download, output=output, classes=classes,
    )  # fmt: skip
    guide = prior and ModelSource(
        prior, weights=prior_weights, mean=numbers("--prior-mean", prior_mean),
        std=numbers("--prior-std", prior_std), download=download,
    )  # fmt: skip

    from sagm_robust.api.evaluation import evaluate_and_write
    from sagm_robust.api.origins import describe_data, describe_model
    from sagm_robust.core.access import Access
    from sagm_robust.data import is_reference, load_data
    from sagm_robust.evaluation.distributed import DistributedContext, is_leader
    from sagm_robust.evaluation.mask import read_mask
    from sagm_robust.evaluation.plan import Plan
    from sagm_robust.evaluation.threats import parse_threats
    from sagm_robust.models.fast import fast

    attacks = _attacks(
        attack,
        queries=queries,
        effort=effort,
        minimal=minimal or None,
        adaptive=adaptive or None,
        prior=fast(guide.load()) if guide else None,
    )
    network = source.load(is_reference(dataset))
    data = load_data(
        dataset, "test", network.spec, data_dir=data_dir, download=download, mean=source.mean,
        std=source.std, pixel_max=pixel_max,
    )  # fmt: skip
    if size and data.shape[1:] != (size, size):
        raise InputError(f"{data.name} has a fixed size: --size is for your own pictures.")
    plan = Plan(
        threats=parse_threats(threat or [], norm, eps or [], grid, data), attacks=attacks,
        limit=limit, seed=seed, target=target, mask=read_mask(mask, data.shape) if mask else None,
        batch_size=batch_size, save_images=save_images, allow_chance=allow_chance,
        access=Access.named(access), proportional=proportional, threshold=threshold,
        positive=positive, skip_everyday=skip_everyday, certify=certify, smooth=smooth,
    )  # fmt: skip
    name = f"{model} ({weights})" if weights else model
    with _stopping():
        run = evaluate_and_write(
            network,
            data,
            plan,
            about=describe_model(network, name, network.spec, source),
            origin=describe_data(data, network.spec, dataset, data_dir, pixel_max),
            out=out,
            context=DistributedContext.launch(accelerator, devices, nodes, network),
            command=command_line(context),
        )
    if floor is not None and is_leader():
        run.require(floor)
    if proved_floor is not None and is_leader():
        run.require_certified(proved_floor)


def _attacks(names: list[str] | None, **settings: Any) -> dict[str, "Attack"]:
    from sagm_robust.attacks import ATTACKS, make_attack
    from sagm_robust.evaluation.batch import DEFAULT_ATTACKS

    chosen = names or DEFAULT_ATTACKS
    for name in chosen:
        require_choice("attack", name, ATTACKS)
    for key, value in settings.items():
        takers = [name for name, kind in ATTACKS.items() if key in {f.name for f in fields(kind)}]
        if value is not None and not set(takers) & set(chosen):
            raise InputError(f"No chosen attack takes --{key}: it is for {', '.join(takers)}.")
    return {name: make_attack(name, **settings) for name in chosen}


@contextmanager
def _stopping() -> Iterator[None]:
    """Say what a stopped run has kept. Of several processes, only the leader says it."""
    from sagm_robust.evaluation.distributed import is_leader
    from sagm_robust.report.terminal import say

    try:
        yield
    except (KeyboardInterrupt, InputError, OSError) as error:
        kept = getattr(error, "__notes__", [])
        if not is_leader():
            raise Exit(0) from None  # Lightning answers any other code by killing the leader
        if isinstance(error, KeyboardInterrupt):
            say(" ".join(["Stopped.", *kept]), stderr=True)
            raise Exit(130) from None
        raise InputError(" ".join([str(error), *kept])) from error


def _share(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        share = float(f"{text[:-1]}e-2" if text.endswith("%") else text)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise InputError(f"{flag} {text} is not a share from 0 to 1: write 0.8 or 80%.")
    return share
