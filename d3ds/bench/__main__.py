"""One rank of a benchmark. `suite.py` starts it."""

import json
import sys
from pathlib import Path

from d3ds.train.process import run_rank
from d3ds.train.stopping import StopRequest


def work(stop: StopRequest) -> None:
    from d3ds.backends.ranks import on_rank_zero
    from d3ds.bench.figures import Options
    from d3ds.bench.suite import run_here

    name, options, result = sys.argv[-3:]
    figures = run_here(name, Options(**json.loads(options)))
    on_rank_zero(lambda: Path(result).write_text(json.dumps(figures)))


run_rank(work)
