"""The processes that share a run. Lightning is imported only when there are several."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from sagm_robust.core.errors import InputError, require_positive
from sagm_robust.core.extras import reason
from sagm_robust.models.factory import Function

T = TypeVar("T")
_MISPLACED = re.compile(r"\bdevices?\b|should be the same|on (cpu|CPU)")


def is_leader() -> bool:
    """Whether this process speaks for the run."""
    return not (distributed.is_available() and distributed.is_initialized()) or (
        distributed.get_rank() == 0
    )


@dataclass(frozen=True)
class DistributedContext:
    """This process's `device` and `rank`, among `size` processes.

    `spare` is a GPU that a function gets its images on, if it refuses them on the CPU.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    spare: torch.device | None = None

    @classmethod
    def launch(
        cls, accelerator: str = "auto", devices: int | str = 1, nodes: int = 1,
        model: object = None, data: object = None,
    ) -> "DistributedContext":  # fmt: skip
        """Start the script again on each device, as Lightning's Trainer does.

        `accelerator`, `devices` and `nodes` are the Trainer's. Left to choose, it stays on the GPU
        that `model` is on. A function cannot be moved, so it gets the CPU, or else the GPU that
        the tensors in `data` are on.
        """
        require_positive(nodes=nodes)
        gpus = torch.cuda.device_count()
        mac = not gpus and torch.backends.mps.is_available()
        gpu = torch.device("cuda", 0) if gpus else torch.device("mps") if mac else None
        alone = nodes == 1 and str(devices) == "1"
        if accelerator == "auto" and _is_function(model):
            accelerator, gpu = "cpu", _gpu_of(data if isinstance(data, tuple) else ()) or gpu
            if alone:
                return cls(torch.device("cpu"), spare=gpu)
        elif accelerator == "auto":
            if alone and (home := _gpu_of(_tensors(model))):
                return cls(home)
            accelerator = "cuda" if gpus else "cpu"
        elif accelerator == "gpu" and gpu:
            accelerator = gpu.type
        if nodes == 1 and accelerator == "cpu" and str(devices) in ("1", "auto"):
            return cls(torch.device("cpu"))
        if alone and gpu and accelerator == gpu.type:
            return cls(gpu)

        from lightning.fabric import Fabric
        from lightning.fabric.strategies import DDPStrategy
        from lightning.fabric.utilities.exceptions import MisconfigurationException

        # Processes meet only at the end, and one may have far more work than another.
        strategy: Any = "auto" if accelerator == "mps" else DDPStrategy(timeout=timedelta(days=7))
        try:
            fabric = Fabric(
                accelerator=accelerator, strategy=strategy, devices=devices, num_nodes=nodes
            )
        except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
            raise InputError(f"Check --accelerator and --devices: {reason(error)}") from error
        fabric.launch()
        return cls(fabric.device, fabric.global_rank, fabric.world_size)

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` everywhere. All get the leader's result, or all fail."""
        if self.size == 1:
            return work()
        value, failure = None, None
        try:
            value = work()
        except Exception as error:  # a process that left now would leave the others waiting
            failure = error
        outcomes: list[Any] = [None] * self.size
        problem = None if failure is None else str(failure) or type(failure).__name__
        distributed.all_gather_object(outcomes, (value, problem))
        if failure is not None:
            raise failure
        for _, problem in outcomes:
            if problem:
                raise InputError(problem)
        return outcomes[0][0]

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` on the leader, and give everyone its result."""
        idle: Any = lambda: None  # noqa: E731
        return self.together(work if self.rank == 0 else idle)

    @contextmanager
    def placed(self, model: object) -> Iterator[None]:
        """Move `model`, if it is a module, to this process's device, and back afterwards."""
        home = next((tensor.device for tensor in _tensors(model)), self.device)
        if not isinstance(model, nn.Module) or home == self.device:
            yield
            return
        model.to(self.device)
        try:
            yield
        finally:
            model.to(home)

    def elsewhere(self, error: InputError) -> "DistributedContext | None":
        """The context on the `spare` GPU, if `error` says that the model's weights are there."""
        cause = error.__cause__
        misplaced = isinstance(cause, RuntimeError) and _MISPLACED.search(str(cause))
        return DistributedContext(self.spare) if self.spare and misplaced else None


def _is_function(model: object) -> bool:
    if isinstance(model, nn.Module):
        return any(isinstance(part, Function) for part in model.modules())
    return model is not None


def _tensors(model: object) -> Iterable[Tensor]:
    return chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()


def _gpu_of(values: Iterable[object]) -> torch.device | None:
    return next((x.device for x in values if isinstance(x, Tensor) and not x.is_cpu), None)
