"""Lightning's loggers by name."""

from pathlib import Path

from lightning.pytorch import loggers

from sagm_robust.core.errors import InputError

_KINDS = {
    "csv": loggers.CSVLogger,
    "tensorboard": loggers.TensorBoardLogger,
    "mlflow": loggers.MLFlowLogger,
    "wandb": loggers.WandbLogger,
}


def make_loggers(names: tuple[str, ...], folder: Path) -> list[loggers.Logger]:
    """The named loggers, writing under `folder`; a CSV logger if none is named."""
    if unknown := set(names) - set(_KINDS):
        raise InputError(f"Unknown logger {unknown.pop()!r}: choose from {', '.join(_KINDS)}.")
    try:
        return [_KINDS[name](save_dir=str(folder)) for name in names or ("csv",)]
    except ModuleNotFoundError as error:
        raise InputError(" ".join(str(error).split())) from error
