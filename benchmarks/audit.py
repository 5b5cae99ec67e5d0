"""The audit beside pyautoattack's standard AutoAttack, on the same images.

    python -m benchmarks.audit --model lenet5-adv --images 1000

The slow peer's per-image results are kept in results/autoattack.json, under a checksum of the
weights, and used again until the weights change. Times are CPU seconds, and are compared
only within one machine: `--peer-again` measures the peer on this one.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from benchmarks.common import SOURCE_HELP, Counter, Subject, subject
from benchmarks.records import store, stored
from benchmarks.views.audit import table
from sagm_robust import Audit, Threat
from sagm_robust.core.text import parse_radius
from sagm_robust.evaluation.digests import weights_digest

Contestant = Callable[[nn.Module, Tensor, Tensor, Threat], Tensor]


def audit(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    return Audit()(model, images, labels, threat).images


def autoattack(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    peer = AutoAttack(
        model, norm=threat.norm.capitalize(), eps=threat.eps, seed=0, device=images.device
    )
    return peer.run_standard_evaluation(images, labels)[0]


def measure(attack: Contestant, case: Subject, threat: Threat) -> dict[str, Any]:
    """Neither side is taken at its word: the examples are measured and classified here."""
    counter, images, labels = Counter(case.model).eval(), case.images, case.labels
    start = time.process_time()
    examples = attack(counter, images, labels, threat).detach()
    seconds = time.process_time() - start
    assert threat.distance(examples, images).max() <= threat.eps * 1.001
    with torch.no_grad():
        robust = case.model(examples).argmax(1) == labels
    return {
        "robust": robust.int().tolist(),
        "passes": counter.forwards + counter.backwards,
        "seconds": seconds,
    }


def race(case: Subject, threat: Threat, peer_again: bool = False, ours: bool = True) -> None:
    """Store the results of both sides."""
    weights = weights_digest(case.model)
    key = f"{case.name}, {threat.norm} {threat.eps:.3g}, {len(case.data)}"
    if peer_again or stored("autoattack").get(key, {}).get("weights") != weights:
        store("autoattack", key, **measure(autoattack, case, threat), weights=weights)
    if ours:
        store("audit", key, **measure(audit, case, threat), own=not case.model.architecture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", default=[], help=SOURCE_HELP)
    parser.add_argument("--norm", default="linf", choices=["linf", "l2"])
    parser.add_argument("--eps", type=parse_radius, help="by default the data set's usual radius")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--peer-only", action="store_true", help="just fill the peer's file")
    parser.add_argument("--peer-again", action="store_true", help="ignore the peer's file")
    options = parser.parse_args()
    for source in options.model:
        case = subject(source, options.images)
        race(
            case, case.threat(options.norm, options.eps), options.peer_again, not options.peer_only
        )
    print(table())


if __name__ == "__main__":
    main()
