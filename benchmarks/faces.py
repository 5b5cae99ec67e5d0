"""The face example of docs/faces.md: train, harden, evaluate both, and compare.

python -m benchmarks.faces FOLDER --out runs/faces
"""

import argparse
from pathlib import Path

from benchmarks.commands import command, evaluated
from benchmarks.common import store, stored, table
from sagm_robust import Threat, load_model
from sagm_robust.attacks import make_attack
from sagm_robust.data import load_data

ATTACKS, THREAT = ("fgsm", "deepfool", "pgd"), Threat("linf", 4 / 255)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="photos in train/ and test/ class folders")
    parser.add_argument("--out", type=Path, default=Path("runs/faces"))
    options = parser.parse_args()
    out, shared = options.out, ("--dataset", options.folder, "--eps", "4/255")
    mixture = [word for name in ATTACKS for word in ("--attack", name)]
    recipes = {
        "plain": ["--model", "five-stage", "--faces", "--epochs", 12],
        "hardened": ["--init", out / "plain", "--adv", *mixture, "--queries", 6, "--share", 0.75,
                     "--epochs", 8],
    }  # fmt: skip
    copies = {}
    for name, flags in recipes.items():
        if not (out / name / "model.safetensors").exists():
            command("train", *shared, *flags, "--out", out / name)
        model = load_model(out / name)
        data = load_data(options.folder, "test", model.spec, data_dir=Path())
        task = model, data.images(), data.labels, THREAT
        fresh = {attack: make_attack(attack, steps=10)(*task).images for attack in ATTACKS}
        copies = copies or fresh  # those made on the plain model
        store("faces", f"{name}, clean", _accuracies(model, {"": data.images()}, data.labels) * 3)
        store("faces", f"{name}, copies made in advance", _accuracies(model, copies, data.labels))
        store("faces", f"{name}, fresh attacks", _accuracies(model, fresh, data.labels))
        summary, _ = evaluated(
            "--model", out / name, *shared, "--attack", "audit", "--limit", 1000,
            out=out / f"{name}-report",
        )  # fmt: skip
        store("faces", f"{name}, audit", [f"{summary['robust_accuracy']:.1%}"] * 3)
    command("compare", out / "plain-report", out / "hardened-report", "--out", out)
    print(table(["Accuracy", *ATTACKS], [[key, *row] for key, row in stored("faces").items()]))


def _accuracies(model, examples, labels) -> list[str]:
    return [f"{(model(x).argmax(1) == labels).float().mean():.1%}" for x in examples.values()]


if __name__ == "__main__":
    main()
