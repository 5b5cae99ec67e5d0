"""The command line. Commands import torch only when they run, so `--help` is instant."""

import atexit
import gc
import sys

import typer

from sagm_robust.cli import compare, evaluate, models, reproduce, train
from sagm_robust.core.errors import InputError

app = typer.Typer(
    help="Learn how easily an image classifier is fooled, harden it, and prove the gain.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in evaluate.evaluate, train.train, compare.compare, models.models, reproduce.reproduce:
    app.command()(command)


def main() -> None:
    # Importing torch makes a great many lasting objects, and scanning them again costs seconds.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        app()
    except (InputError, OSError) as error:
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error))
        print(f"Error: {text}", file=sys.stderr)
        sys.exit(2)
