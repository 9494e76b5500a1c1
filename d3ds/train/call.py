"""Calling one function on new ranks, for the commands that need an engine but are not a run.

The launcher starts this module with a file that holds the function's name and arguments. A rank
imports the function only after it has joined the others, and rank 0 saves the result beside it.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from d3ds.files import write_atomically
from d3ds.train.launcher import exit_unless_done, launch
from d3ds.train.process import run_rank
from d3ds.train.stopping import StopRequest


def call_on_ranks(ranks: int, function: str, /, **keywords: Any) -> Any:
    """Return rank 0's `function(stop=..., **keywords)`, where `function` is `module:name`."""
    with tempfile.TemporaryDirectory() as scratch:
        call, result = Path(scratch, "call"), Path(scratch, "result")
        call.write_bytes(pickle.dumps((function, keywords)))
        code = launch(__name__, [str(call)], ranks)
        exit_unless_done(code, result.exists())
        return pickle.loads(result.read_bytes())


def _serve(stop: StopRequest) -> None:
    call = Path(sys.argv[-1])
    function, keywords = pickle.loads(call.read_bytes())
    result = resolve_name(function)(stop=stop, **keywords)
    if os.environ["RANK"] == "0":
        write_atomically(call.with_name("result"), pickle.dumps(result))


if __name__ == "__main__":
    run_rank(_serve)
