"""Real ranks with a collective time-out of 5 s. Usage: waiting_rank.py FOLDER SCENE...

One process imports torch, and forks two ranks for each scene, all at once. It prints their exit
codes. Rank N's standard error goes to FOLDER/SCENE.N.
"""

import os
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import d3ds
from d3ds.backends import waiting
from d3ds.backends.ranks import on_all_ranks, on_rank_zero, rank
from d3ds.train.launcher import free_port
from d3ds.train.stopping import Stopped, StopRequest

TIMEOUT = 5
LONG = 2.5 * TIMEOUT


def slow_tokens(sample, slept=[]):  # noqa: B006
    if not slept:
        slept.append(time.sleep(LONG))
    return sample


def long_work_in_a_users_loop():
    model = torch.nn.Linear(2, 1)
    scheduler = d3ds.attach(
        model,
        torch.arange(32).view(16, 2),
        optimizer=torch.optim.SGD(model.parameters()),
        batch_size=4,
        policy="balance",
        tokens_fn=slow_tokens,
        steps=1,
    )
    assert len(list(scheduler)) == 1


def uneven_work():
    assert on_all_ranks(lambda: time.sleep(LONG * rank()) or rank()) == rank()
    assert [on_rank_zero(lambda n=n: n) for n in range(50)] == list(range(50))


def a_bare_collective():
    time.sleep(LONG * (rank() == 0))
    dist.all_reduce(torch.ones(1))


def signal_self(number):
    os.kill(os.getpid(), number)


def rank_0_is_killed():
    on_rank_zero(lambda: signal_self(signal.SIGKILL))


def rank_1_is_killed():
    on_all_ranks(lambda: rank() == 1 and signal_self(signal.SIGKILL))


def rank_0_freezes():
    """As when its node loses power: no connection is closed, and the store is silent too."""
    on_rank_zero(lambda: signal_self(signal.SIGSTOP))


def rank_1_freezes():
    on_all_ranks(lambda: rank() == 1 and signal_self(signal.SIGSTOP))


def stop_through(asked):
    stop = StopRequest()
    stop.listen()
    stop.defer()
    if rank() == asked:
        signal_self(signal.SIGUSR1)
    assert on_rank_zero(lambda: "short work is finished")
    try:
        on_rank_zero(lambda: time.sleep(1000))
    except Stopped:
        assert on_rank_zero(lambda: time.sleep(2 * waiting.GRACE_SECONDS) or "so is the clean-up")
    else:
        raise AssertionError
    with waiting.uninterrupted():
        on_all_ranks(lambda: time.sleep(2 * waiting.GRACE_SECONDS))


def rank_0_is_asked_to_stop():
    stop_through(0)


def rank_1_is_asked_to_stop():
    stop_through(1)


def ctrl_c_in_a_users_loop():
    """A terminal signals both ranks at once. With a timer each, rank 1 might miss the wait."""
    store = dist.distributed_c10d._get_default_store()

    def work():
        while not store.check(["rank 1 was interrupted"]):
            time.sleep(0.05)
        signal_self(signal.SIGALRM)
        time.sleep(1000)

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(rank())
    try:
        on_rank_zero(work)
    except KeyboardInterrupt:
        store.set(f"rank {rank()} was interrupted", "")
        assert on_rank_zero(lambda: "the ranks are still in step")
    else:
        raise AssertionError


def start(scene, number, port, folder):
    if pid := os.fork():
        return pid
    os.dup2(os.open(folder / f"{scene}.{number}", os.O_CREAT | os.O_WRONLY), 2)
    try:
        store = dist.TCPStore("127.0.0.1", port, 2, number == 0)  # patient while the ranks start
        dist.init_process_group("gloo", store=store, rank=number, world_size=2)
        dist.barrier()
        store.set_timeout(timedelta(seconds=TIMEOUT))
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT))
        globals()[scene]()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def outcome(pid):
    status = os.waitpid(pid, os.WUNTRACED)[1]
    return "frozen" if os.WIFSTOPPED(status) else os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    waiting.FIRST_REPORT_SECONDS, waiting.GRACE_SECONDS = 1, 2
    folder, *scenes = sys.argv[1:]
    torch.optim.SGD([torch.ones(1)]), d3ds.attach  # their imports are slow
    ports = set()
    while len(ports) < len(scenes):
        ports.add(free_port())
    started = {
        scene: [start(scene, number, port, Path(folder)) for number in (0, 1)]
        for scene, port in zip(scenes, ports, strict=True)
    }
    for scene, pids in started.items():
        outcomes = list(map(outcome, pids))
        print(scene, *outcomes, flush=True)
        for pid, found in zip(pids, outcomes, strict=True):
            if found == "frozen":
                os.kill(pid, signal.SIGKILL)
