"""A CUDA device and NCCL, simulated on the CPU, for finding without a GPU what would fail on one.

Values are real. It refuses host and device tensors in one operation, `.numpy()`, a host tensor in
a collective, another rank's device, and a collective that reads what d3ds wrote on another stream
without waiting for it. It has a random generator of its own, and it records each host read.
Collectives run over gloo, and Triton kernels in Triton's interpreter.

Run as a module, this is a rank of `tests.support.ranks` with DeepSpeed's own CUDA accelerator.
"""

import os
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import d3ds
from tests.support.simulated_tensors import HOST, Placement, Refused, caller, storage_of

_TENSOR_COLLECTIVES = (
    *("all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "all_gather", "gather"),
    *("all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor", "scatter"),
    *("all_to_all", "all_to_all_single", "send", "recv", "isend", "irecv"),
)
_OBJECT_COLLECTIVES = ("all_gather_object", "broadcast_object_list", "gather_object")
D3DS_FOLDERS = (d3ds.__path__[0] + os.sep, os.sep + "d3ds_kernels" + os.sep)


def is_in_d3ds(place):
    return any(folder in place for folder in D3DS_FOLDERS)


class Stream:
    """`seen` has, for each stream, how many of its writes this one is ordered after."""

    gpu = None
    """The one that is installed."""

    def __init__(self, *_, **__):
        self.seen = Counter()

    def wait_stream(self, other):
        self.seen |= other.seen

    wait_event = wait_stream

    def synchronize(self):
        self.gpu.finished |= self.seen

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event(Stream):
    def record(self, stream=None):
        self.seen = (stream or self.gpu.stream).seen.copy()

    def wait(self, stream=None):
        (stream or self.gpu.stream).wait_event(self)

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1.0


class _Selected(threading.local):
    """As in CUDA, each thread begins on device 0 and its default stream."""

    index, stream = 0, None


class SimulatedGpu:
    def __init__(self, own=0, count=1):
        self.device, self.count = torch.device("cuda", own), count
        self.generator = torch.Generator()
        self.reads = []
        """The file and line of each operation that made the host wait for the device."""
        self.has_compiler = False
        """Without one, launching a Triton kernel fails."""
        self.launches = 0
        self.default_stream, self.finished, self._written = Stream(), Counter(), Counter()
        self._selected, self._placement, self._on_nccl = _Selected(), Placement(self), set()

    @property
    def stream(self):
        return self._selected.stream or self.default_stream

    def named(self, device):
        return f"cuda:{device}" if isinstance(device, int) else device

    def resolve(self, device):
        device = torch.device(self.named(device))
        if device.type == "cpu":
            return HOST
        index = self._selected.index if device.index is None else device.index
        if index != self.device.index:
            raise Refused(f"the rank of {self.device} uses cuda:{index}, another rank's device")
        return self.device

    def read(self):
        self.reads.append(caller())
        self.stream.synchronize()

    def note_write(self, tensor):
        if isinstance(tensor, torch.Tensor) and is_in_d3ds(caller()):
            self.stream.seen[self.stream] += 1
            self._written |= self.stream.seen
            storage_of(tensor).write = Counter({self.stream: self.stream.seen[self.stream]})

    @contextmanager
    def installed(self):
        replacements = [(torch.cuda, self._cuda()), (torch.accelerator, self._accelerator())]
        replacements += [(dist, self._distributed()), (Stream, {"gpu": self})]
        replacements += [(torch.Tensor, {"record_stream": lambda *_: None})]
        start, backward = threading.Thread.start, torch.autograd._engine_run_backward
        with ExitStack() as stack:
            for owner, attributes in replacements:
                stack.enter_context(patch.multiple(owner, **attributes))

            def start_thread(thread):
                thread.run = self._placing(thread.run)
                start(thread)

            stack.enter_context(patch.object(threading.Thread, "start", start_thread))
            stack.enter_context(
                patch.object(torch.autograd, "_engine_run_backward", self._placing(backward))
            )
            stack.enter_context(patch("triton.runtime.KernelInterface.__getitem__", self._kernel()))
            with self._placement:
                yield self

    def _placing(self, function):
        """Neither a new thread nor a backward pass inherits a torch function mode."""

        def placed(*args, **kwargs):
            with self._placement:
                return function(*args, **kwargs)

        return placed

    def _kernel(self):
        def launch(kernel, grid, *args, **kwargs):
            if not self.has_compiler:
                raise RuntimeError("Failed to find C compiler. Please specify via CC.")
            self._check_tensors("a kernel", args)
            self.resolve("cuda")
            self.launches += 1
            with torch._C.DisableTorchFunction():
                kernel.run(*args, grid=grid, warmup=False, **kwargs)

        return lambda kernel, grid: partial(launch, kernel, grid)

    def _check_tensors(self, reader, arguments):
        for tensor in tree_leaves(arguments):
            if not isinstance(tensor, torch.Tensor):
                continue
            if self._placement.place_of(tensor) == HOST:
                raise Refused(f"{reader} got a tensor in host memory")
            if getattr(storage_of(tensor), "write", Counter()) - (self.stream.seen | self.finished):
                raise Refused(f"{reader} does not wait for a write on another stream")

    @contextmanager
    def _selecting(self, name, value):
        before = getattr(self._selected, name)
        setattr(self._selected, name, before if value is None else value)
        try:
            yield
        finally:
            setattr(self._selected, name, before)

    def _index(self, device):
        return getattr(torch.device(self.named(device)), "index", None)

    def _accelerator(self):
        cuda = self._cuda()
        return {
            **{name: cuda[name] for name in ("is_available", "device_count", "synchronize")},
            "current_accelerator": lambda *_, **__: torch.device("cuda"),
            "current_device_index": cuda["current_device"],
            "set_device_index": cuda["set_device"],
            "current_stream": lambda *_: SimpleNamespace(is_capturing=lambda: False),
        }

    def _cuda(self):
        def synchronize(*_):
            self.reads.append(caller())
            self.finished |= self._written

        def get_rng_state(device="cuda"):
            self.resolve(device)
            return self.generator.get_state()

        def set_rng_state(state, device="cuda"):
            self.resolve(device)
            self.generator.set_state(state)

        constants = {
            "is_available": True,
            "is_initialized": True,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "device_count": self.count,
            "get_device_name": "simulated",
            "get_device_capability": (9, 0),
            "get_device_properties": SimpleNamespace(major=9, minor=0, total_memory=80 << 30),
            "default_stream": self.default_stream,
            "memory_stats": {},
            **dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "init"]),
            **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved"], 0),
        }
        return {name: lambda *_, value=value, **__: value for name, value in constants.items()} | {
            "current_device": lambda: self._selected.index,
            "set_device": lambda device: setattr(self._selected, "index", self._index(device)),
            "device": lambda device: self._selecting("index", self._index(device)),
            "device_of": lambda tensor: self._selecting("index", tensor.device.index),
            "stream": partial(self._selecting, "stream"),
            "current_stream": lambda *_: self.stream,
            "Stream": Stream,
            "Event": Event,
            "synchronize": synchronize,
            "get_rng_state": get_rng_state,
            "set_rng_state": set_rng_state,
            "manual_seed": self.generator.manual_seed,
            "manual_seed_all": self.generator.manual_seed,
            "nvtx": SimpleNamespace(range_push=lambda *_: None, range_pop=lambda: None),
        }

    def _distributed(self):
        """A group that asks for NCCL runs on gloo, under the rules of NCCL."""
        init, new_group, get_backend = dist.init_process_group, dist.new_group, dist.get_backend

        def is_nccl(group):
            return (group or dist.group.WORLD) in self._on_nccl

        def init_on_gloo(backend, device_id=None, **kwargs):
            init("gloo", **kwargs)
            self._on_nccl |= {dist.group.WORLD} if backend == "nccl" else set()

        def new_group_on_gloo(*args, backend=None, **kwargs):
            group = new_group(*args, backend="gloo", **kwargs)
            self._on_nccl |= {group} if backend != "gloo" and is_nccl(None) else set()
            return group

        def checked(collective):
            @wraps(collective)
            def run(*args, **kwargs):
                groups = [a for a in (*args, *kwargs.values()) if isinstance(a, dist.ProcessGroup)]
                if is_nccl(groups[0] if groups else None):
                    if collective.__name__ in _OBJECT_COLLECTIVES:  # on the current device
                        self.resolve("cuda")
                        self.read()
                    else:
                        self._check_tensors("NCCL", (args, kwargs))
                with torch._C.DisableTorchFunction():
                    return collective(*args, **kwargs)

            return run

        return {n: checked(getattr(dist, n)) for n in _TENSOR_COLLECTIVES + _OBJECT_COLLECTIVES} | {
            "init_process_group": init_on_gloo,
            "new_group": new_group_on_gloo,
            "get_backend": lambda group=None: "nccl" if is_nccl(group) else get_backend(group),
            "get_backend_config": lambda group=None: "cuda:nccl" if is_nccl(group) else "cpu:gloo",
        }


def gpu_of_this_rank():
    return sys.modules["__main__"].gpu


if __name__ == "__main__":
    import transformers.modeling_utils  # noqa: F401  (it would look for CUDA's libraries)
    from deepspeed.accelerator import set_accelerator
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    from tests.support.ranks import serve

    del os.environ["DS_ACCELERATOR"]
    gpu = SimulatedGpu(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_SIZE"]))
    with gpu.installed():
        set_accelerator(CUDA_Accelerator())
        serve(sys.argv[-1])
