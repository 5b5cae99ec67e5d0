"""A pretend GPU, whose tensors keep their data on the CPU. Importing it patches torch for good.

Like a real one, it refuses to mix with CPU tensors or to give NumPy arrays. Like a Mac's, it has no
float64 and no uneven adaptive pooling. `waits` counts the operations at which a real one's host
would wait for it, or copy to it.
"""

from collections import Counter
from traceback import walk_stack

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE, CPU = torch.device("pretend", 0), torch.device("cpu")
waits = Counter()

_COPIES = {"to", "_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "_unique2"}
_READS |= {"masked_select", "bincount", "unique_dim", "unique_consecutive"}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        if local.dtype == torch.float64:
            raise TypeError("The pretend device has no float64.")
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, local.shape, dtype=local.dtype, device=DEVICE, **layout
        )
        tensor.local = local
        return tensor

    def __repr__(self):
        return f"Remote({self.local})"

    def __format__(self, form):
        return format(self.cpu(), form)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on the pretend device is no NumPy array.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, operator, kinds, args=(), kwargs=None):
        return _execute(operator, args, kwargs or {})


class Present(TorchDispatchMode):
    """A context in which tensors can be made on the device, or moved to it."""

    def __torch_dispatch__(self, operator, kinds, args=(), kwargs=None):
        return _execute(operator, args, kwargs or {})


def _execute(operator, args, kwargs):
    leaves = []

    def local(x):
        leaves.append(x)
        return x.local if type(x) is Remote else CPU if type(x) is torch.device else x

    def placed(x):
        if not isinstance(x, torch.Tensor):
            return x
        changed = (y for y in remote if y.local is x and operator._schema.is_mutable)
        same = next(changed, None)
        return Remote(x) if same is None else same

    plain, named = _mapped(local, args), {key: _mapped(local, x) for key, x in kwargs.items()}
    remote = [x for x in leaves if type(x) is Remote]
    asked = [x.type == DEVICE.type for x in leaves if type(x) is torch.device]
    if not remote and not any(asked):
        return operator(*args, **kwargs)
    name = operator.overloadpacket.__name__
    stays = type(args[0]) is Remote if name == "copy_" else all(asked)
    _inspect(name, args, [x for x in leaves if type(x) is not Remote], stays)
    result = operator(*plain, **named)
    return _mapped(placed, result) if stays else result


def _mapped(function, value):
    """Quicker than torch's pytree, which took most of these tests' time."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, each) for each in value)
    return function(value)


def _inspect(name, args, others, stays):
    """Refuse what a GPU would, and count a wait where it would."""
    hosted = [x for x in others if isinstance(x, torch.Tensor)]
    indices = [x for x in args[1] if x is not None] if name in _INDEXING else []
    strays = [x for x in hosted if x.ndim and not any(x is index for index in indices)]
    if strays and name not in _COPIES:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")
    if name == "_adaptive_avg_pool2d" and any(map(int.__mod__, args[0].shape[-2:], args[1])):
        raise NotImplementedError("The pretend device pools only to sizes that divide.")
    masked = any(index.dtype == torch.bool or index.is_cpu for index in indices)
    if name in _READS or masked or (name in _COPIES and (hosted or not stays)):
        places = (f"{frame.f_code.co_filename}:{line}" for frame, line in walk_stack(None))
        waits[next((place for place in places if "sagm_robust/" in place), "elsewhere")] += 1


def _through_the_cpu(make):
    """These build their tensor below the dispatcher."""

    def made(data, *args, device=None, **kwargs):
        tensor = make(data, *args, **kwargs)
        return tensor if device is None else tensor.to(device)

    return made


torch.tensor, torch.as_tensor = map(_through_the_cpu, (torch.tensor, torch.as_tensor))
Remote.new_tensor = lambda self, data, dtype=None: torch.tensor(
    data, dtype=dtype or self.dtype, device=DEVICE
)
torch.pretend.get_amp_supported_dtype = lambda: [torch.bfloat16]
# In inference mode, composite operators would reach the device whole, and hide their waits.
torch.inference_mode.__enter__ = torch.inference_mode.__exit__ = lambda *_: None
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_overwrite_module_params_on_conversion(True)
