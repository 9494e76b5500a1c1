"""Starting ranks through the `deepspeed` launcher, and passing signals on to them."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil

from d3ds.errors import D3dsError
from d3ds.train.stopping import PARENT_VARIABLE, STOP_SIGNALS


def gpu_count() -> int:
    import torch

    return 0 if os.environ.get("DS_ACCELERATOR") == "cpu" else torch.cuda.device_count()


def choose_ranks(asked: int | None) -> int:
    gpus = gpu_count()
    if asked and 0 < gpus < asked:
        raise D3dsError(f"--ranks {asked}: this machine has {gpus} GPUs")
    return asked or gpus or 1


def launch(module: str, arguments: list[str], ranks: int) -> int:
    """Run `deepspeed --module MODULE ARGUMENTS` on this machine. Returns its exit code."""
    command = [sys.executable, "-m", "deepspeed.launcher.runner", "--log_level", "critical"]
    command += ["--hostfile", os.devnull, "--master_port", str(_free_port())]
    environment = {**os.environ, PARENT_VARIABLE: str(os.getpid())}
    # With the environment not activated, DeepSpeed would not find its own ninja.
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])  # noqa: PTH120
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not gpu_count():
        environment["DS_ACCELERATOR"] = "cpu"
        command += ["--num_gpus", str(ranks)]
    elif visible:  # --num_gpus would ignore the variable, and take GPUs of other jobs
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:ranks])
    else:
        command += ["--num_gpus", str(ranks)]
    return _supervise([*command, "--module", module, *arguments], environment)


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    # The launcher inherits "ignore", so a signal to the whole process group spares it.
    previous = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    child = subprocess.Popen(command, env=environment, stdout=sys.stderr)
    received: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: received.append(number))
    descendants: set[psutil.Process] = set()
    try:
        while child.poll() is None:
            with suppress(psutil.Error):
                descendants.update(psutil.Process(child.pid).children(recursive=True))
            if received:  # again and again, since a rank that is still starting ignores it
                _ask_ranks_to_stop(descendants)
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
        psutil.wait_procs(list(descendants), timeout=60)  # ranks outlive a killed launcher
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return child.returncode


def _ask_ranks_to_stop(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            if any(word.startswith("--local_rank=") for word in process.cmdline()):
                process.send_signal(signal.SIGUSR1)


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
