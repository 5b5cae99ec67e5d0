"""Lightning's loggers by name."""

from pathlib import Path

from lightning.pytorch import loggers

from sagm_robust.core.errors import InputError, require_choice

_KINDS = {
    "csv": loggers.CSVLogger,
    "tensorboard": loggers.TensorBoardLogger,
    "mlflow": loggers.MLFlowLogger,
    "wandb": loggers.WandbLogger,
}


def make_loggers(names: tuple[str, ...], folder: Path) -> list[loggers.Logger]:
    """The named loggers, writing under `folder`; a CSV logger if none is named."""
    for name in names:
        require_choice("logger", name, _KINDS)
    try:
        return [_KINDS[name](save_dir=str(folder)) for name in names or ("csv",)]
    except ModuleNotFoundError as error:
        raise InputError(" ".join(str(error).split())) from error
