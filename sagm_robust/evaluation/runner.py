"""Runs a plan over a data set, a chunk at a time, on one device or many."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from sagm_robust.core.errors import InputError
from sagm_robust.core.inputs import checked_images
from sagm_robust.core.result import Symptom
from sagm_robust.core.scorer import Model
from sagm_robust.data.imageset import ImageSet
from sagm_robust.evaluation.certified import NO_BOUNDS
from sagm_robust.evaluation.chunk import ChunkEvaluator
from sagm_robust.evaluation.digests import images_digest
from sagm_robust.evaluation.distributed import DistributedContext
from sagm_robust.evaluation.everyday import everyday_setting, mildest_failures
from sagm_robust.evaluation.manifest import (
    DataInfo,
    DataOrigin,
    Manifest,
    ModelInfo,
    Probe,
    Provenance,
)
from sagm_robust.evaluation.meter import Meter
from sagm_robust.evaluation.plan import Plan
from sagm_robust.evaluation.probe import probe, scorer_for
from sagm_robust.evaluation.prover import ContradictionError, Prover
from sagm_robust.evaluation.smoothing import smoothed_threats
from sagm_robust.evaluation.store import Run
from sagm_robust.evaluation.summary import summarise
from sagm_robust.evaluation.workspace import Workspace, format_1_digests, run_folder
from sagm_robust.models.fast import fast
from sagm_robust.proofs.precision import full_precision
from sagm_robust.proofs.smoothing import Smoothed

Progress = Callable[[int, int, int], None]
"""Is told the images done, the images in all, and the queries sent since the last call."""


def run(
    model: Model,
    data: ImageSet,
    plan: Plan,
    *,
    about: ModelInfo,
    origin: DataOrigin,
    command: str | None = None,
    out: Path | None,
    context: DistributedContext,
    publish: Callable[[Run], None],
    progress: Progress,
    notify: Callable[[str], None] = lambda _: None,
) -> Run:
    """Start or resume a run.

    Args:
        model: The classifier.
        data: The images to draw from.
        plan: What to run.
        about: What the caller knows of the model. Its access is added.
        origin: How the command line names the data.
        command: The command line, for the record.
        out: The run's folder; by default a new one under runs/.
        context: The processes that share the work.
        publish: Writes the run's views, before it is marked as finished.
        progress: Follows this process's work.
        notify: Is told, before the attacks, why a threat has no proofs.
    """
    layout, ready = run_folder(about.name, save_images=plan.save_images), fast(model)
    chosen = plan.choose(data)
    if (chosen.weights != 1).any() and (older := set(format_1_digests(out, layout))):
        # Format 1 drew every class in its true share.
        proportional = replace(plan, proportional=True)
        drawn = proportional.choose(data)
        if images_digest(drawn, 16) in older:
            plan, chosen = proportional, drawn
    if plan.certify and isinstance(model, Smoothed):
        raise InputError("To certify a smoothed model, give the bare one and smooth=SIGMA.")
    scorer = scorer_for(ready, data, plan)
    prover = Prover(scorer.with_model(model), plan)

    def begin() -> tuple[Workspace, list[range]]:
        """Bad input is refused here, before a file is written."""
        layout.check(out)
        threats, size = plan.threat_settings(chosen), plan.chunk(chosen, context.device)
        settings, digest = plan.run_settings(data), images_digest(chosen, size)
        everyday = everyday_setting(plan, data.shape)
        smoothed_threats(scorer, plan)
        doubtful = None if about.architecture else about.preprocessing
        seen = probe(scorer, data, len(chosen), plan, doubtful, context.device)
        seen = _with_proofs(seen, prover, plan, chosen, context.device)
        for check in seen.checks:
            if check.key == NO_BOUNDS:
                notify(f"{check.title}. {check.text} The attacks still run.")
        weights = np.ones(len(data.classes))
        weights[chosen.labels.numpy()] = chosen.weights.numpy()
        manifest = Manifest(
            provenance=Provenance.now(command),
            images=len(chosen),
            seed=plan.seed,
            model=about.model_copy(update={"access": seen.access}),
            data=DataInfo(
                **dict(origin),
                name=data.name,
                notice=data.notice,
                available=len(data),
                shape=data.shape,
                digest=digest,
                classes=[*data.classes, *map(str, range(len(data.classes), seen.outputs))],
                class_weights=weights.tolist() if (weights != 1).any() else [],
            ),
            settings=settings,
            threats=threats,
            attacks=plan.attack_settings(seen),
            everyday=everyday,
            chunk_size=size,
            probe=seen,
        )
        workspace = stack.enter_context(Workspace.open(out, manifest))
        return workspace, workspace.pending()

    def work() -> None:
        workspace.require_visible()
        first, done = workspace.manifest.probe, workspace.done()
        # A resumed run gets no more of the model than its stored rows did.
        held = replace(plan, access=min(plan.access, first.access))
        evaluate = ChunkEvaluator(
            held,
            chosen,
            context.device,
            workspace.folder,
            first.shrinks,
            workspace.manifest.everyday,
            prover,
            first.bounded,
        )

        def tick(queries: int) -> None:
            progress(done, len(chosen), queries)

        tick(0)
        import_module("torchmetrics")  # its seconds are start-up, and no chunk's cost
        for chunk in pending[context.rank :: context.size]:
            workspace.write(chunk, evaluate(scorer, Meter(ready, tick), chunk))
            done += len(chunk)
            tick(0)

    def finish() -> None:
        rows = workspace.read()
        if everyday := workspace.manifest.everyday:
            rows = replace(rows, mildest=mildest_failures(rows, everyday, chosen, plan))
        finished = Run(workspace.folder, summarise(workspace.manifest, plan, rows), rows)
        publish(finished)
        finished.save()

    with ExitStack() as stack:
        priors = (getattr(attack, "prior", None) for attack in plan.attacks.values())
        for module in ready, *[model] * plan.certify, *priors:
            stack.enter_context(context.placed(module))
        if plan.certify:  # the attacks and the proofs must be about the same arithmetic
            stack.enter_context(full_precision(context.device))
        workspace, pending = context.lead(begin)
        try:
            context.together(work)
            context.lead(finish)
        except BaseException as error:
            if (done := workspace.done()) and not isinstance(error, ContradictionError):
                error.add_note(
                    f"{done} of {len(chosen)} images are stored in {workspace.folder}: "
                    "run the same command again to resume."
                )
            raise
    return Run.load(workspace.folder)


def _with_proofs(
    seen: Probe, prover: Prover, plan: Plan, data: ImageSet, device: torch.device
) -> Probe:
    """What was `seen` of the model, with the threats that it can be bounded under."""
    if plan.smooth and seen.symptoms & Symptom.BATCH_DEPENDENT:
        raise InputError(
            "The model's answers depend on the batch, so its noisy copies are not independent "
            "and smoothing certifies nothing: give it fixed statistics, or drop --smooth."
        )
    if not plan.certify:
        return seen
    first = checked_images(data.images(slice(1))), data.labels[:1]
    bounded, notes = prover.survey(*(each.to(device) for each in first))
    return seen.model_copy(update={"bounded": bounded, "checks": [*seen.checks, *notes]})
