"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sagm_robust.core import text as texts
from sagm_robust.core.errors import InputError

DATA_DIR = Path("data")


def panel(title: str) -> Callable[..., Any]:
    """Makes options, from their help and `Option`'s other arguments, under that `title`."""
    return lambda text, *names, **more: Option(*names, help=text, rich_help_panel=title, **more)


Dataset = Annotated[
    str | None,
    Option(
        help="A name such as cifar10, class folders, a CSV, .npz, Parquet, or file.py:function.",
        metavar="NAME|PATH",
        show_default="the model's own",
    ),
]
DataDir = Annotated[Path, Option(envvar="SAGM_ROBUST_DATA", help="Where named data sets live.")]
Download = Annotated[bool, Option("--download", help="Allow downloads of data and hub models.")]
PixelMax = Annotated[
    float | None,
    panel("Your own data")("The stored value that means white, such as 4095 for 12-bit scans."),
]
Norm = Annotated[str, Option(help="How a change is measured: linf or l2.")]
Eps = Annotated[
    str | None,
    Option(help="The radius in 0-1 pixels, such as 8/255.", show_default="the data set's usual"),
]
Radii = Annotated[
    list[str] | None,
    Option(help="The radius in 0-1 pixels, such as 8/255; repeatable.", show_default="the usual"),
]
Threats = Annotated[
    list[str] | None,
    Option(
        help="Such as linf:8/255, everyday, spatial:30,3, patch:5 or file.py:Class:0.2; "
        "repeatable.",
        metavar="SPEC",
    ),
]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]

_hardware = panel("Hardware")
Accelerator = Annotated[str, _hardware("Lightning's accelerator: auto, cpu, gpu, ...")]
Devices = Annotated[str, _hardware("How many devices, or which: 2, 0,1 or auto.")]
Nodes = Annotated[int, _hardware("How many machines take part.")]

_own, _data = panel("Your own model"), panel("Your own data")
Weights = Annotated[Path | None, _own("Weights for a file.py:function model.")]
Mean = Annotated[str | None, _own("Its input's mean, such as 0.485,0.456,0.406.")]
Std = Annotated[str | None, _own("Its input's standard deviation.")]
Size = Annotated[int | None, _data("Resize pictures to this many pixels a side.")]
Faces = Annotated[bool, _data("Crop pictures to the detected face.", "--faces")]
Output = Annotated[str | None, _own("Of several outputs, the scores' name or index.")]
Classes = Annotated[str | None, _own("Its outputs' names in order, such as dog,cat.")]


def parse_radius(text: str | None) -> float | None:
    """The radius in `text`, if given: a decimal or a fraction."""
    return None if text is None else texts.parse_radius(text)


def parse_numbers(flag: str, text: str | None) -> list[float] | None:
    """The numbers, with commas between, in the `text` of the option `flag`."""
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} {text} is not a list of numbers: write 0.5,0.5,0.5.") from None
