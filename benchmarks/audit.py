"""The audit beside pyautoattack's standard AutoAttack, on the same images.

    python -m benchmarks.audit --model lenet5-adv --images 1000

The slow peer's per-image results are kept in results/autoattack.json, under a checksum of the
weights, and used again until the weights change. Times are CPU seconds.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from benchmarks.common import SOURCE_HELP, Counter, Subject, store, stored, subject, table
from sagm_robust import Audit, Threat
from sagm_robust.evaluation.digests import weights_digest

Contestant = Callable[[nn.Module, Tensor, Tensor, Threat], Tensor]


def audit(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    return Audit()(model, images, labels, threat).images


def autoattack(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
    peer = AutoAttack(model, norm=threat.norm.capitalize(), eps=threat.eps, seed=0)
    return peer.run_standard_evaluation(images, labels)[0]


def measure(attack: Contestant, case: Subject, threat: Threat) -> dict[str, Any]:
    """Neither side is taken at its word: the examples are measured and classified here."""
    counter, images, labels = Counter(case.model).eval(), case.data.images(), case.data.labels
    start = time.process_time()
    examples = attack(counter, images, labels, threat).detach()
    seconds = time.process_time() - start
    assert threat.distance(examples, images).max() <= threat.eps * 1.001
    with torch.no_grad():
        robust = case.model(examples).argmax(1) == labels
    return {
        "robust": "".join(str(int(flag)) for flag in robust),
        "passes": counter.forwards + counter.backwards,
        "seconds": round(seconds, 2),
    }


def report() -> str:
    rows, peers = [], stored("autoattack")
    for key, ours in stored("audit").items():
        peer = peers[key]
        pairs = list(zip(ours["robust"], peer["robust"], strict=True))
        rows.append(
            [
                key,
                f"{ours['robust'].count('1')} / {peer['robust'].count('1')}",
                f"{pairs.count(('0', '1'))} / {pairs.count(('1', '0'))}",
                f"{peer['passes'] / ours['passes']:.1f}×",
                f"{ours['seconds']:.1f} s / {peer['seconds']:.0f} s",
                f"{peer['seconds'] / ours['seconds']:.1f}×",
            ]
        )
    header = ["Model, threat, images", "Left robust, audit / AutoAttack", "Broken by it alone"]
    return table([*header, "Fewer passes", "Time", "Faster"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", default=[], help=SOURCE_HELP)
    parser.add_argument("--norm", default="linf", choices=["linf", "l2"])
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--peer-only", action="store_true", help="just fill the peer's file")
    options = parser.parse_args()
    for source in options.model:
        case = subject(source, options.images)
        threat, weights = case.threat(options.norm), weights_digest(case.model)
        key = f"{case.name}, {threat.norm} {threat.eps:.3g}, {len(case.data)}"
        if stored("autoattack").get(key, {}).get("weights") != weights:
            store("autoattack", key, measure(autoattack, case, threat) | {"weights": weights})
        if not options.peer_only:
            store("audit", key, measure(audit, case, threat))
    print(report())


if __name__ == "__main__":
    main()
