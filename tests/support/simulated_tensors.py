"""Tensors that behave as if they were on a GPU. `simulated_gpu.py` puts them to use.

They are CPU tensors whose storage carries a label, so values, views, `.data` and autograd are real.
A torch function mode reads the labels, refuses what CUDA refuses, and labels each result.
"""

import os
import sys
from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from d3ds.loading.logits import LazyLogits

HOST = torch.device("cpu")
_TORCH_FOLDER = os.path.dirname(torch.__file__)  # noqa: PTH120

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__"}
_READS |= {"__repr__", "equal", "allclose", "nonzero", "masked_select", "unique", "bincount"}
_DRAWS = {"dropout", "scaled_dot_product_attention", "rand", "randn", "randint", "randperm"}
_DRAWS |= {"rand_like", "randn_like", "normal_", "uniform_", "bernoulli", "bernoulli_"}
_FOLLOW_FIRST = {"copy_", "_foreach_copy_", "view_as", "expand_as", "reshape_as"}
_NO_KERNEL = {"__set__", "backward", "_parse_to", "_has_compatible_shallow_copy_type"}


class Refused(RuntimeError):
    """What CUDA or NCCL would refuse, or get wrong."""


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        is_dense = tensor.layout == torch.strided and not tensor.is_meta
        return tensor.untyped_storage() if is_dense else None


def caller():
    """The file and line that called into torch."""
    frame = sys._getframe(1)
    while _TORCH_FOLDER in (file := frame.f_code.co_filename) or "/simulated_" in file:
        frame = frame.f_back
    return f"{file}:{frame.f_lineno}"


def _written_by(name, args, kwargs):
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__"):
        return args[0] if args else kwargs.get("tensor")
    return kwargs.get("out")


class Placement(TorchFunctionMode):
    """Checks and labels the tensors of each call into torch."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        self._place_of_loss = HOST

    def place_of(self, tensor):
        """What the autograd engine makes has no label yet, and is where the loss is."""
        storage = storage_of(tensor)
        if storage is None:
            return HOST
        if not hasattr(storage, "place") and torch._C._current_graph_task_id() >= 0:
            storage.place = self._place_of_loss
        return getattr(storage, "place", HOST)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if LazyLogits in types and torch._C._is_torch_function_enabled():
            return NotImplemented  # it goes first, so that the calls that it makes are checked
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("backward", "grad"):
            self._place_of_loss = self.place_of(tree_leaves(args)[0])
        if name == "grad":
            return self._label(func(*args, **kwargs), self._place_of_loss)
        if name in _NO_KERNEL or func.__class__.__name__ in ("OpOverload", "OpOverloadPacket"):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "type" and len(args) == 1 and not kwargs and self.place_of(args[0]) != HOST:
            return func(*args).replace("torch.", "torch.cuda.")
        if name == "pin_memory":
            return args[0]
        kwargs.pop("pin_memory", None)
        place = self._check(name, args, kwargs)
        if kwargs.get("device") is not None:
            if torch.device(self.gpu.named(kwargs["device"])).type == "meta":
                return func(*args, **kwargs)
            source, place, kwargs["device"] = place, self.gpu.resolve(kwargs["device"]), HOST
            if name in ("as_tensor", "asarray") and source != place:
                return self._move("to", func(*args, **kwargs), place)
        with self._device_generator() if place != HOST and name in _DRAWS else nullcontext():
            result = func(*args, **kwargs)
        if place != HOST:
            self.gpu.note_write(_written_by(name, args, kwargs))
        if name == "cross_entropy" and hasattr(result.grad_fn, "_raw_saved_self"):
            self._label(
                result.grad_fn._saved_self, place
            )  # the log-probabilities, which d3ds reads
        return self._label(result, place)

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if name == "grad" and value is not None:
            return self._label(value, self.place_of(tensor))
        if name not in ("device", "is_cuda", "is_cpu") or self.place_of(tensor) == HOST:
            return value
        return self.place_of(tensor) if name == "device" else name == "is_cuda"

    def _check(self, name, args, kwargs):
        """Where the operation runs, if CUDA would allow it."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        places = [self.place_of(tensor) for tensor in tensors]
        device = next((place for place in places if place != HOST), None)
        if device is None:
            return HOST
        if name in ("numpy", "__array__"):
            raise Refused("can't convert a device tensor to numpy; use .cpu() first")
        is_index = name in ("__getitem__", "__setitem__")
        is_copy = name in ("copy_", "_foreach_copy_")
        if name == "__setitem__":  # into a slice, it is a copy
            is_copy = not any(isinstance(i, torch.Tensor | list) for i in tree_leaves(args[1]))
        if is_copy or name in _FOLLOW_FIRST:
            if is_copy and places[0] == HOST:
                self.gpu.read()
            return places[0]
        if is_index and places[0] != HOST:  # the indices may be on the host
            has_mask = any(t.dtype == torch.bool for t in tensors[1:])
            if name == "__getitem__" and has_mask:
                self.gpu.read()
            tensors = [t for t in args[2:] if isinstance(t, torch.Tensor)]
        elif name in _READS:
            self.gpu.read()
        written = _written_by(name, args, kwargs)
        for tensor in tensors:  # a number in host memory may be an operand
            is_number = tensor.ndim == 0 and name != "stack" and tensor is not written
            if self.place_of(tensor) == HOST and not is_number:
                raise Refused(f"{name}: expected all tensors on one device, found {device} and cpu")
        return device

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        source = self.place_of(tensor)
        if args and isinstance(args[0], torch.Tensor):
            device, dtype = self.place_of(args[0]), args[0].dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(
                *map(self.gpu.named, args[:1]), *args[1:], **kwargs
            )
        else:
            device, dtype = args[0] if args else name, None
        if tensor.is_meta or getattr(device, "type", None) == "meta":
            return tensor.to(device, dtype)
        place = source if device is None else self.gpu.resolve(device)
        if source != HOST and place == HOST:
            self.gpu.read()
        return self._label(tensor.to(HOST, dtype, copy=copy or place != source), place)

    def _label(self, result, place):
        for leaf in tree_leaves(result):
            storage = storage_of(leaf) if isinstance(leaf, torch.Tensor) else None
            if storage is not None and not hasattr(storage, "place"):
                storage.place = place
        return result

    @contextmanager
    def _device_generator(self):
        on_host = torch.get_rng_state()
        torch.set_rng_state(self.gpu.generator.get_state())
        try:
            yield
        finally:
            self.gpu.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(on_host)
