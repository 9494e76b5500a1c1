"""Running other people's frameworks on ranks that many tests share."""

import copy
import gc
import io
import os
import runpy
import sys
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import wraps
from unittest import mock

import numpy as np
import torch
import zarr
from torch.distributed.distributed_c10d import _world
from torch.overrides import TorchFunctionMode

from d3ds_kernels import reference
from d3ds_kernels.hashing import key_of
from tests.support.ranks import ROOT


@contextmanager
def own_globals():
    """DeepSpeed, Accelerate and Megatron keep their process groups in globals."""
    from deepspeed.module_inject.layers import set_autotp_mode
    from deepspeed.runtime.tensor_parallel import init_utils
    from deepspeed.utils import groups

    tables = {name: copy.copy(v) for name, v in vars(groups).items() if isinstance(v, dict)}
    earlier = set(_world.pg_map)
    try:
        with mock.patch.dict(vars(groups), tables), mock.patch.dict(os.environ):
            yield
    finally:
        set_autotp_mode(training=False)
        init_utils._TP_MODEL_INIT_ARGS = None
        if "accelerate.state" in sys.modules:
            from transformers.integrations.deepspeed import unset_hf_deepspeed_config

            unset_hf_deepspeed_config()
            sys.modules["accelerate.state"].AcceleratorState._reset_state(True)
            sys.modules["accelerate.state"].GradientState._reset_state()
        if "megatron.core.parallel_state" in sys.modules:
            sys.modules["megatron.core.parallel_state"].destroy_model_parallel()
        # Each group has a thread that polls. Hundreds of them would take both cores.
        for group in [group for group in _world.pg_map if group not in earlier]:
            torch.distributed.destroy_process_group(group)
        if "torch.distributed.tensor" in sys.modules:
            from torch.distributed.tensor.debug import _clear_sharding_prop_cache

            _clear_sharding_prop_cache()  # it would hand those groups to the next equal mesh
        gc.collect()


def isolated(function):
    @wraps(function)
    def wrapper(*arguments, **keywords):
        with own_globals():
            return function(*arguments, **keywords)

    return wrapper


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function is torch.Tensor.cuda:
            return arguments[0]
        if function is torch.Tensor.type and len(arguments) == 1:
            return function(*arguments).replace("torch.", "torch.cuda.")
        if "cuda" in str(keywords.get("device")):
            keywords["device"] = "cpu"
        return function(*arguments, **keywords)


@contextmanager
def megatron_without_cuda():
    """Only calls that name CUDA are replaced: its device, types, generators and waiting."""
    from megatron.core import tensor_parallel
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    with ExitStack() as stack:
        for owner, name, stub in [
            (torch.cuda, "current_device", lambda: "cpu"),
            (torch.cuda, "synchronize", lambda *_: None),
            (torch.cuda, "current_stream", lambda *_: mock.Mock()),
            (CudaRNGStatesTracker, "fork", lambda *_: ExitStack()),
            (tensor_parallel, "model_parallel_cuda_manual_seed", lambda _: None),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stub))
        with _OnCpu():
            yield


@isolated
def run_example(name, *arguments):
    """As a script, on this rank. Returns what it printed."""
    script, printed = ROOT / "examples" / f"{name}.py", io.StringIO()
    with (
        mock.patch.object(sys, "argv", [str(script), *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
        megatron_without_cuda() if "megatron" in name else ExitStack(),
        redirect_stdout(printed),
    ):
        runpy.run_path(str(script), run_name="__main__")
    return printed.getvalue()


def true_sketch(model, loss, dim, seed=0):
    """Plain autograd on a whole model, and the plain-Python sketch."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(loss, [*named.values()], materialize_grads=True)
    return sum(
        reference.sketch(gradient.flatten().tolist(), key_of("sketch", seed, name), 0, dim)
        for name, gradient in zip(named, gradients, strict=True)
    )


def stored(store, name):
    return zarr.open_group(store, mode="r")[name][:]


def relative_error(found, wanted):
    return np.linalg.norm(found - np.array(wanted)) / np.linalg.norm(wanted)


def assert_same_measurements(store, other, *names, tolerance=5e-3):
    """Window by window, so that a later one counts as much as the first."""
    for name in names:
        for window, pair in enumerate(zip(stored(store, name), stored(other, name), strict=True)):
            found, wanted = map(np.nan_to_num, pair)
            error = np.linalg.norm(found - wanted)
            assert error <= tolerance * np.linalg.norm(wanted), (name, window, error)
        assert np.nan_to_num(stored(other, name)).any(), name
