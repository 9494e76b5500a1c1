"""One rank of a comparison."""

from typing import Any

import click

from d3ds.compare.request import CompareOptions, request_options
from d3ds.console import log
from d3ds.train.process import rank_options, run_rank
from d3ds.train.stopping import StopRequest


@click.command()
@rank_options
@request_options
def main(**options: Any) -> None:
    """Do what `d3ds compare` does, on any number of nodes. Start it with the deepspeed launcher."""

    def work(stop: StopRequest) -> None:
        from d3ds.backends.ranks import on_rank_zero
        from d3ds.compare.report import write_report
        from d3ds.compare.trials import train_all

        trials = train_all(CompareOptions(**options), stop)
        on_rank_zero(lambda: write_report(trials))
        log.info("the comparison is in %s", trials.output / "compare.json")

    run_rank(work)


main(prog_name="deepspeed --module d3ds.compare")
