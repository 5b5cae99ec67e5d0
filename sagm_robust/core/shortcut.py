"""A quicker way to run a network on a CPU: copies of its layers, swapped in for one call.

Convolutions go channels-last and take in their BatchNorm. The network's own `forward` still runs,
so hooks and counters in it see every image. Whoever uses a shortcut checks its answers.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from sagm_robust.core.scorer import Model

_LAYERS = nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d
_FLOAT32, _BFLOAT16 = 1e-3, 0.03  # of the largest logit: how far each may move one
_LEAST_FOR_BFLOAT16 = 5e6  # multiplications for an image. Below it the casts cost more; not tuned.


def has_bfloat16() -> bool:
    """Whether this CPU has bfloat16 instructions. Without them it is emulated, and slow."""
    return torch.cpu._is_avx512_bf16_supported()


def suits_bfloat16(model: nn.Module) -> bool:
    """Whether `model` may gain from bfloat16. Depthwise convolutions are slower in it."""
    grouped = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in model.modules())
    return has_bfloat16() and not grouped


@dataclass(frozen=True)
class Shortcut:
    """Stand-ins for some layers of a network.

    Args:
        swaps: Each parent module, the name of its layer, and the stand-in.
        heavy: Whether the network does enough arithmetic to gain from bfloat16.
        bfloat16: Whether it runs in bfloat16.
    """

    swaps: tuple[tuple[nn.Module, str, nn.Module], ...] = ()
    heavy: bool = False
    bfloat16: bool = False

    @property
    def tolerance(self) -> float:
        """The share of the largest logit by which its answers may differ from the network's."""
        return _BFLOAT16 if self.bfloat16 else _FLOAT32

    def coarser(self) -> "Shortcut | None":
        """The same in bfloat16, if that is quicker."""
        return replace(self, bfloat16=True) if self.heavy else None

    def applied_to(self, model: Model) -> Model:
        """`model`, which holds the network, as a function that takes the shortcut."""

        def quick(images: Tensor) -> Any:
            with self._swapped(), torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
                return model(images)

        return quick

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        own = [parent._modules[name] for parent, name, _ in self.swaps]
        try:
            for parent, name, layer in self.swaps:
                parent._modules[name] = layer
            yield
        finally:
            for (parent, name, _), original in zip(self.swaps, own, strict=True):
                parent._modules[name] = original


def may_gain(model: nn.Module) -> bool:
    """Whether `shortcuts` could find anything in `model`. It calls nothing."""
    compiled = (hasattr(m, "_orig_mod") or m._compiled_call_impl for m in model.modules())
    kinds = {type(layer) for layer in _plain_layers(model) if not _is_quick(layer)}
    convolves = any(type(layer) is nn.Conv2d for layer in _plain_layers(model))
    return convolves and not any(compiled) and bool(kinds or suits_bfloat16(model))


@torch.no_grad()
def shortcuts(model: nn.Module, call: Callable[[], object]) -> Iterator[Shortcut]:
    """Candidates for `model`, the quickest first. `call` runs it, once, to show its layers."""
    trace = _Trace()
    with ExitStack() as hooks:
        for layer in list(_plain_layers(model)):
            hooks.callback(layer.register_forward_hook(trace.see, with_kwargs=True).remove)
        call()
    heavy = trace.products >= _LEAST_FOR_BFLOAT16 and suits_bfloat16(model)
    # Folding is wrong where a convolution's output also goes elsewhere, which no hook shows.
    for folds in (trace.folds(), {}) if trace.folds() else ({},):
        stand_ins = _stand_ins(list(trace.sources), folds, trace.last)
        swaps = tuple(
            (parent, name, stand_ins[layer])
            for parent in model.modules()
            for name, layer in parent._modules.items()
            if layer in stand_ins
        )
        if swaps or heavy:
            yield Shortcut(swaps, heavy)


class HalvingPool(nn.MaxPool2d):
    """torch's kernel also finds where each maximum lies, which only gradients need."""

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad:
            return super().forward(input)
        rows = torch.maximum(input[..., :-1:2, :], input[..., 1::2, :])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class _Trace:
    """The layers that ran, each with those whose output it took just as they gave it."""

    def __init__(self) -> None:
        self.sources: dict[nn.Module, list[nn.Module | None]] = defaultdict(list)
        self.last: nn.Module | None = None
        self._output: Tensor | None = None
        self._products: dict[nn.Module, int] = {}

    @property
    def products(self) -> int:
        return sum(self._products.values())

    def see(self, layer: nn.Module, given: tuple, named: dict, output: Tensor) -> None:
        direct = bool(given) and given[0] is self._output
        self.sources[layer].append(self.last if direct else None)
        self.last, self._output = layer, output
        if isinstance(layer, nn.Conv2d):
            self._products[layer] = layer.weight.numel() * output.shape[-2:].numel()

    def folds(self) -> dict[nn.Module, nn.Module]:
        """For each convolution that always feeds one BatchNorm, that BatchNorm."""
        return {
            first: layer
            for layer, sources in self.sources.items()
            if isinstance(layer, nn.BatchNorm2d) and layer.running_var is not None
            if isinstance(first := sources[0], nn.Conv2d) and not layer.training
            if sources == [first] * len(self.sources[first])
        }


def _stand_ins(
    layers: list[nn.Module], folds: Mapping[Any, Any], last: nn.Module | None
) -> dict[nn.Module, nn.Module]:
    found: dict[nn.Module, nn.Module] = {layer: nn.Identity() for layer in folds.values()}
    for layer in layers:
        if isinstance(layer, nn.Conv2d) and layer in folds:
            found[layer] = fuse_conv_bn_eval(layer, folds[layer])
        elif isinstance(layer, nn.Conv2d) and not _is_quick(layer):
            found[layer] = copy.deepcopy(layer)
        elif isinstance(layer, nn.MaxPool2d) and not _is_quick(layer):
            found[layer] = HalvingPool(2)
    for layer in found.values():
        layer.requires_grad_(False).to(memory_format=torch.channels_last)
    if last and found:  # `view`, with which many networks flatten, needs the usual layout
        found[last] = final = found.get(last) or copy.deepcopy(last)
        final.register_forward_hook(_usual_layout)
    return found


def _usual_layout(layer: nn.Module, given: tuple, output: Tensor) -> Tensor:
    return output.contiguous()


def _plain_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Hooks and subclasses may do anything, so layers with either are left alone."""
    for layer in model.modules():
        hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
        altered = hooked or "forward" in vars(layer) or vars(layer).get("return_indices")
        if type(layer) in _LAYERS and not altered:
            yield layer


def _is_quick(layer: nn.Module) -> bool:
    """Whether a stand-in for `layer` would gain nothing by itself."""
    if isinstance(layer, nn.Conv2d):
        return layer.weight.stride(1) == 1 or layer.weight.shape[2:] == (1, 1)
    if isinstance(layer, nn.MaxPool2d):
        settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
        return settings != (2, 2, 0, 1, False)
    return False
