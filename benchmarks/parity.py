"""Each named attack beside a peer's, at equal settings, on the same model and images.

    python -m benchmarks.parity --model lenet5 --model alexnet

Bounded attacks run at the median minimal distance of some validation images, where about half
succeed and a difference shows most. Both sides are timed to the same outputs: examples, clean
predictions and predictions on the examples. Times are CPU seconds, the least of `--repeats`.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import foolbox
import torch
import torchattacks
from pyautoattack.square import SquareAttack
from torch import Tensor, nn

from benchmarks.common import table
from sagm_robust import Attack, Threat, attacks, load_model
from sagm_robust.data import load_data

RESULTS = Path(__file__).with_name("results") / "parity.json"
HEADER = ["Attack", "Threat", "Peer", "Success, ours / peer", "Median distance", "Speed-up"]


@dataclass(frozen=True)
class Pair:
    name: str
    threat: Threat
    ours: Attack
    library: str
    peer: Callable[[Tensor, Tensor], Tensor]


def pairs(model: nn.Module, radii: dict[str, float], steps: int = 50) -> Iterator[Pair]:
    """`steps` sets the length of the longer attacks."""
    linf, l2 = Threat("linf", radii["linf"]), Threat("l2", radii["l2"])
    wrapped, share = foolbox.PyTorchModel(model, (0, 1), device="cpu"), 0.25

    def torch_pair(name: str, threat: Threat, ours: Attack, kind: str, **settings: object) -> Pair:
        if not ours.minimises:
            settings["eps"] = threat.eps
        return Pair(
            name, threat, ours, "torchattacks", getattr(torchattacks, kind)(model, **settings)
        )

    def foolbox_pair(name: str, threat: Threat, ours: Attack, peer: foolbox.Attack) -> Pair:
        eps = None if ours.minimises else threat.eps
        return Pair(
            name, threat, ours, "Foolbox", lambda x, y: peer(wrapped, x, y, epsilons=eps)[1]
        )

    yield torch_pair("fgsm", linf, attacks.FGSM(), "FGSM")
    yield foolbox_pair("fgm", l2, attacks.FGM(), foolbox.attacks.L2FastGradientAttack())
    for name, threat, kind in (
        ("bim", linf, "BIM"),
        ("mi-fgsm", linf, "MIFGSM"),
        ("pgd", linf, "PGD"),
        ("pgd", l2, "PGDL2"),
    ):
        ours = attacks.make_attack(name, steps=10, step_size=share)
        yield torch_pair(name, threat, ours, kind, steps=10, alpha=share * threat.eps)
    for threat, norm in (linf, "Linf"), (l2, "L2"):
        yield torch_pair("apgd", threat, attacks.APGD(steps=steps), "APGD", norm=norm, steps=steps)
        peer = SquareAttack(model, norm=norm, eps=3 * threat.eps, n_queries=4 * steps)
        square = attacks.Square(queries=4 * steps + 2)  # the peer does not count its first two
        yield Pair("square", Threat(threat.norm, peer.eps), square, "pyautoattack", peer.perturb)

    free = {norm: Threat(norm, math.inf) for norm in ("l0", "l1", "l2", "linf")}
    ours = attacks.CarliniWagner(steps=steps, searches=1)
    yield torch_pair("cw", free["l2"], ours, "CW", c=1, steps=steps, lr=ours.learning_rate)
    yield torch_pair("deepfool", free["l2"], attacks.DeepFool(), "DeepFool")
    deepfool = foolbox.attacks.LinfDeepFoolAttack()
    yield foolbox_pair("deepfool", free["linf"], attacks.DeepFool(), deepfool)
    for norm, kind in ("l0", "L0"), ("l1", "L1"), ("l2", "L2"), ("linf", "LInf"):
        size = attacks.fmn.STEP_SIZES[norm]
        fmn = getattr(foolbox.attacks, f"{kind}FMNAttack")(steps=steps, max_stepsize=size)
        yield foolbox_pair("fmn", free[norm], attacks.FMN(steps=steps, step_size=size), fmn)


def compare(pair: Pair, model: nn.Module, x: Tensor, y: Tensor, repeats: int = 1) -> dict:
    """Success rate, time, and median distance on the images that both sides break."""

    def ours() -> tuple[Tensor, Tensor]:
        result = pair.ours(model, x, y, pair.threat)
        return result.images, result.success

    def peer() -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        examples = pair.peer(x, y).detach()
        with torch.no_grad():
            return examples, (model(x).argmax(1) != y) | (model(examples).argmax(1) != y)

    row: dict = {"attack": pair.name, "norm": pair.threat.norm, "library": pair.library}
    row["radius"] = None if pair.ours.minimises else pair.threat.eps
    times: dict[str, list[float]] = {"ours": [], "peer": []}
    while len(times["ours"]) < repeats and sum(times["ours"] + times["peer"]) < 3:
        found = {}
        for side in ours, peer:  # in turn, so that a busy machine slows both alike
            start = time.process_time()
            found[side.__name__] = side()
            times[side.__name__].append(time.process_time() - start)
    both = found["ours"][1] & found["peer"][1]
    for name, (examples, success) in found.items():
        distances = pair.threat.distance(examples, x)[both]
        row[name] = {
            "success": float(success.float().mean()),
            "distance": float(distances.median()) if pair.ours.minimises and both.any() else None,
            "seconds": min(times[name]),
        }
    return row


def median_radii(model: nn.Module, images: Tensor, labels: Tensor) -> dict[str, float]:
    found = {
        norm: attacks.FMN(steps=30)(model, images, labels, Threat(norm, math.inf)).distances
        for norm in ("linf", "l2")
    }
    return {norm: float(f"{sizes[sizes > 0].median():.2g}") for norm, sizes in found.items()}


def cells(row: dict) -> list[str]:
    ours, peer = row["ours"], row["peer"]
    distances = " / ".join(f"{s['distance']:.3g}" if s["distance"] else "–" for s in (ours, peer))
    return [
        f"`{row['attack']}`",
        f"{row['norm']} {row['radius']:.2g}" if row["radius"] else row["norm"],
        row["library"],
        f"{ours['success']:.1%} / {peer['success']:.1%}",
        "" if row["radius"] else distances,
        f"{peer['seconds'] / ours['seconds']:.1f}×",
    ]


def report(model: str) -> str:
    rows = json.loads(RESULTS.read_text())["models"][model]["rows"]
    return table(HEADER, [cells(row) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--dataset", help="needed for a model that names none")
    parser.add_argument("--attack", action="append", help="only these attacks")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5, help="fewer once a pair has taken 3 s")
    parser.add_argument("--split", default="test", choices=["test", "validation"])
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    root, results = Path(os.environ.get("SAGM_ROBUST_DATA", "data")), {}
    for name in options.model:
        model = load_model(name)
        tuning, data = (
            load_data(options.dataset, split, model.spec, data_dir=root).sample(count, seed=0)
            for split, count in (("validation", 32), (options.split, options.images))
        )
        radii, images = median_radii(model, tuning.images(), tuning.labels), data.images()
        right = model(images).argmax(1) == data.labels
        print(f"\n{name}: the {int(right.sum())} of {len(data)} images that it gets right\n")
        rows = []
        for pair in pairs(model, radii):
            if not options.attack or pair.name in options.attack:
                rows.append(
                    compare(pair, model, images[right], data.labels[right], options.repeats)
                )
        print(table(HEADER, [cells(row) for row in rows]))
        results[Path(name).name] = {"images": int(right.sum()), "rows": rows}
    options.out.parent.mkdir(exist_ok=True)
    options.out.write_text(json.dumps({"format_version": 1, "models": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
