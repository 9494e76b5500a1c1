"""`d3ds.train`, with a rank that dies at the point named in the variable DOOM."""

import os
import runpy
import signal
import time

import torch

from d3ds.backends.deepspeed import writing
from d3ds.run import manifest
from d3ds.store import log


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_the_write(*arguments):
    writing.let_write_end()
    die()


def on_call(owner, name, number, action):
    original, calls = getattr(owner, name), []

    def doomed(*arguments, **keywords):
        calls.append(None)
        if len(calls) == number:
            action(*arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, doomed)


def tear_the_line(commits, commit):
    with commits.path.open("ab") as file:
        file.write(b'{"window":')
    die_after_the_write()


def in_the_write_of_step_6(owner, name):
    """Die there, once training has gone on to step 8 and waits for this write."""
    original = getattr(owner, name)

    def doomed(path, content):
        for draft in (each for each in (path, path.parent) if each.name == "step-00000006.partial"):
            while (draft.parents[1] / "metrics.jsonl").read_text().count("\n") < 8:
                time.sleep(0.01)
            if path != draft:
                path.write_bytes(b"PK")
            die()
        return original(path, content)

    setattr(owner, name, doomed)


def fail(*arguments):
    raise ZeroDivisionError("a fault on one rank")


def arm(doom):
    rank = os.environ["RANK"]
    if (doom, rank) == ("store write", "0"):
        on_call(log.CommitLog, "append", 2, tear_the_line)
    elif doom == f"file of rank {rank}":
        in_the_write_of_step_6(writing, "write_file")
    elif doom == "manifest":
        in_the_write_of_step_6(manifest, "write_manifest")
    elif (doom, rank) == ("probe", "1"):
        on_call(torch.Tensor, "backward", 7, die_after_the_write)
    elif doom == "update":
        on_call(torch.optim.AdamW, "step", 8, die_after_the_write)
    elif (doom, rank) == ("exception", "1"):
        on_call(torch.Tensor, "backward", 3, fail)


if __name__ == "__main__":
    arm(os.environ["DOOM"])
    runpy.run_module("d3ds.train", run_name="__main__")
