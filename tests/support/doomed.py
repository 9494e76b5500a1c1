"""`d3ds.train`, with a rank that dies at the point named in the variable DOOM."""

import os
import runpy
import signal
from pathlib import Path

import torch

from d3ds.store import log


def die():
    os.kill(os.getpid(), signal.SIGKILL)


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
    die()


def tear_the_file(state, path):
    Path(path).write_bytes(b"PK")
    die()


def fail(*arguments):
    raise ZeroDivisionError("a fault on one rank")


def arm(doom):
    rank = os.environ["RANK"]
    if (doom, rank) == ("store write", "0"):
        on_call(log.CommitLog, "append", 2, tear_the_line)
    elif (doom, rank) == ("checkpoint", "1"):
        on_call(torch, "save", 4, tear_the_file)
    elif (doom, rank) == ("probe", "1"):
        on_call(torch.Tensor, "backward", 7, lambda *_: die())
    elif doom == "update":
        on_call(torch.optim.AdamW, "step", 8, lambda *_: die())
    elif (doom, rank) == ("exception", "1"):
        on_call(torch.Tensor, "backward", 3, fail)


if __name__ == "__main__":
    arm(os.environ["DOOM"])
    runpy.run_module("d3ds.train", run_name="__main__")
