"""Time and peak memory of `evaluate` as a folder of pictures grows from 1,000 to 10,000.

python -m benchmarks.scale
"""

import tempfile
from pathlib import Path

from torchvision.transforms.functional import to_pil_image

from benchmarks.commands import evaluated
from benchmarks.common import DATA, listed, store
from sagm_robust.data.named import load_named


def report() -> str:
    return listed("scale", ["Images", "Whole command", "Attacking", "Peak memory"])


def main() -> None:
    data = load_named("mnist", "test", DATA)
    with tempfile.TemporaryDirectory() as folder:
        for index, (image, label) in enumerate(zip(data.images(), data.labels, strict=True)):
            path = Path(folder, str(int(label)), f"{index}.png")
            path.parent.mkdir(exist_ok=True)
            to_pil_image(image).save(path)
        for count in 1000, 10_000:
            summary, usage = evaluated("--model", "lenet5", "--dataset", folder, "--limit", count)
            times = f"{usage.seconds:.0f} s", f"{summary['seconds']:.1f} s"
            store("scale", f"{count:,}", [*times, f"{usage.megabytes} MB"])
    print(report())


if __name__ == "__main__":
    main()
