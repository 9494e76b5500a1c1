"""One rank's process: it joins the others, does its work, and ends them all on an error."""

import gc
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import click

from d3ds.console import log, show_logs, stacked
from d3ds.devices import check_gpus, cores_per_rank, usable_cores
from d3ds.errors import D3dsError
from d3ds.train.stopping import STOPPED_EXIT_CODE, Stopped, StopRequest

_LAUNCHER_REACTION_SECONDS = 5
_LOST_PEER_WORDS = ("by peer", "Broken pipe", "Connection closed", "remote process exited")

rank_options = stacked(
    click.argument("config", type=click.Path(path_type=Path)),
    click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE"),
    click.option("--local_rank", type=int, hidden=True, expose_value=False),
)


def run_rank(work: Callable[[StopRequest], None]) -> NoReturn:
    """Select this rank's device, join the others, do `work`, and exit."""
    stop = StopRequest()
    stop.listen()
    is_first = os.environ.get("RANK", "0") == "0"
    show_logs(logging.INFO if is_first else logging.ERROR)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # DeepSpeed logs to standard output
    try:
        join_ranks()
        work(stop)
    except Stopped:
        _exit(STOPPED_EXIT_CODE)
    except Exception as error:
        stop.defer()
        is_secondary = not is_first or any(words in str(error) for words in _LOST_PEER_WORDS)
        if not (is_secondary and _another_rank_has_reported(stop)):
            _report(error)
        _exit(1)
    _exit(0)


def join_ranks() -> None:
    """Set up the allocator, threads and logging for this rank, and join the process group."""
    if "RANK" not in os.environ:
        raise D3dsError("start this with `deepspeed --module`, or use `d3ds train`")
    if not any(f"PYTORCH_{kind}ALLOC_CONF" in os.environ for kind in ("", "CUDA_", "HIP_")):
        # Rows of varying length would fragment the GPU's memory.
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    gc.disable()  # collections would take a third of the imports' time, and find nothing
    import torch

    check_gpus()
    if not torch.cuda.device_count():
        # gloo's thread spins while it pre-empts the thread that it waits for. This policy stops
        # the pre-emption, which makes small collectives much faster where cores are few.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() * cores_per_rank() // usable_cores()))

    import transformers.modeling_utils

    from d3ds.backends.deepspeed.state import init_distributed

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", r"`torch\.distributed\..*deprecated", FutureWarning)
    init_distributed()
    gc.freeze()  # else each of DeepSpeed's collections walks through all that was imported
    gc.enable()


def _another_rank_has_reported(stop: StopRequest) -> bool:
    """Wait for the launcher's SIGTERM, which shows that another rank has reported and exited."""
    seen, deadline = stop.terminations, time.monotonic() + _LAUNCHER_REACTION_SECONDS
    while stop.terminations == seen and time.monotonic() < deadline:
        time.sleep(0.05)
    return stop.terminations > seen


def _report(error: Exception) -> None:
    if isinstance(error, D3dsError):
        log.error("%s", error)
    else:
        log.error("rank %s failed:\n%s", os.environ.get("RANK"), traceback.format_exc())


def _exit(code: int) -> NoReturn:
    """Exit at once. An orderly shutdown of the process group can wait for a rank that is gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
