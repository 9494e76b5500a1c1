"""Two ranks that are forked from a process which has done the imports, for tests that kill them.

Each line of standard input is a doom and a command line. As the launcher does, this waits for the
first rank to end, terminates the other, and gives the exit code of the first. It sends no SIGKILL:
the other must end by itself.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import transformers.models.gpt2.modeling_gpt2  # noqa: F401

import d3ds.train.loop  # noqa: F401
from d3ds.train.launcher import free_port
from tests.support.doomed import arm


def fork(rank, port, doom, command):
    if pid := os.fork():
        return pid
    os.dup2(2, 1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    arm(doom)
    program, *_ = sys.argv = command
    if program.endswith(".py"):
        sys.path.append(str(Path(program).parent))
        runpy.run_path(program, run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__")
    os._exit(0)


while line := sys.stdin.readline():
    port = free_port()
    pids = {fork(rank, port, *json.loads(line)) for rank in range(2)}
    first, status = os.wait()
    [other] = pids - {first}
    os.kill(other, signal.SIGTERM)
    os.wait()
    print(os.waitstatus_to_exitcode(status), flush=True)
