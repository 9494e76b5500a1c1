"""Starting ranks through the `deepspeed` launcher, and passing signals on to them."""

import base64
import json
import os
import random
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from d3ds.console import warnings_given
from d3ds.devices import check_gpus, gpu_count
from d3ds.errors import D3dsError
from d3ds.train.stopping import PARENT_VARIABLE, STOP_SIGNALS, STOPPED_EXIT_CODE

_PORTS = range(10_000, 29_000)  # below those that Linux gives to any socket that names none


def choose_ranks(asked: int | None) -> int:
    gpus = gpu_count()
    if asked and 0 < gpus < asked:
        raise D3dsError(f"--ranks {asked}: this machine has {gpus} GPUs")
    return asked or gpus or 1


def launch(module: str, arguments: list[str], ranks: int) -> int:
    """Do what `deepspeed --module MODULE ARGUMENTS` does on one machine. Returns the exit code."""
    return _supervise(*launch_command(module, arguments, ranks))


def launch_command(
    module: str, arguments: list[str], ranks: int
) -> tuple[list[str], dict[str, str]]:
    """Return the command that starts `ranks` ranks of `module`, and its environment.

    It runs the launcher's per-node part. The `deepspeed` command in front of that would import
    torch once more, drop signals, and take GPUs outside CUDA_VISIBLE_DEVICES.
    """
    check_gpus()
    environment = {**os.environ, **warnings_given(), PARENT_VARIABLE: str(os.getpid())}
    # With the environment not activated, DeepSpeed would not find its own ninja.
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    devices = [str(index) for index in range(ranks)]
    if not gpu_count():
        environment["DS_ACCELERATOR"] = "cpu"
    elif visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        devices = visible.split(",")[:ranks]
    world = base64.urlsafe_b64encode(json.dumps({"localhost": devices}).encode()).decode()
    command = [sys.executable, "-m", "deepspeed.launcher.launch", "--log_level=critical"]
    command += [f"--world_info={world}", f"--master_port={free_port()}"]
    return [*command, "--module", module, *arguments], environment


def _supervise(command: list[str], environment: dict[str, str]) -> int:
    """Run the launcher, turn stop signals into requests to its ranks, and return its exit code."""
    # The launcher inherits "ignore", so a signal to the whole process group spares it.
    previous = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    child = subprocess.Popen(command, env=environment, stdout=sys.__stderr__)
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
                child.wait(0.1 if received else 0.5)  # each scan reads all of /proc
        psutil.wait_procs(list(descendants), timeout=60)  # ranks outlive a killed launcher
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    # Ctrl-C reaches the launcher too, which then exits with 1 whatever its ranks do.
    return STOPPED_EXIT_CODE if signal.SIGINT in received else child.returncode


def _ask_ranks_to_stop(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            if any(word.startswith("--local_rank=") for word in process.cmdline()):
                process.send_signal(signal.SIGUSR1)


def free_port() -> int:
    """Pick a port that is likely to be still free when rank 0 has done its imports and binds it."""
    for port in random.SystemRandom().sample(_PORTS, 100):  # not seeded, or two jobs would agree
        with suppress(OSError), socket.create_server(("", port)):
            return port
    raise D3dsError(
        f"found no free port from {_PORTS[0]} to {_PORTS[-1]}. "
        "Start the job with `deepspeed --master_port PORT`."
    )


def exit_unless_done(code: int, is_done: bool) -> None:
    """Exit as the launcher did, unless the work is done. Report a killed rank as an error."""
    if is_done:
        return
    if code in (1, STOPPED_EXIT_CODE):  # the ranks have said why
        sys.exit(code)
    raise D3dsError(
        f"a process of the run was killed (exit code {code}), perhaps for lack of memory. "
        "The same command resumes."
    )
