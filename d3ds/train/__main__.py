from pathlib import Path

import click

from d3ds.train.process import rank_options, run_rank
from d3ds.train.stopping import StopRequest


@click.command()
@rank_options
def main(config: Path, overrides: tuple[str, ...]) -> None:
    """Train as CONFIG says, or go on with that run. Start it with the deepspeed launcher."""

    def work(stop: StopRequest) -> None:
        from d3ds.config.loading import load_config
        from d3ds.train.loop import train

        train(load_config(config, overrides), stop)

    run_rank(work)


main(prog_name="deepspeed --module d3ds.train")
