"""One rank of `d3ds score` or `d3ds mix`, whose options come as JSON."""

import json
from importlib import import_module
from pathlib import Path

import click

from d3ds.config.loading import load_config
from d3ds.train.process import rank_options, run_rank

_JOBS = {
    "model_scores": "d3ds.offline.model_scores",
    "doremi": "d3ds.experimental.doremi",
    "regmix": "d3ds.experimental.regmix",
}


@click.command()
@rank_options
@click.argument("job", type=click.Choice(list(_JOBS)))
@click.argument("options")
def main(config: Path, overrides: tuple[str, ...], job: str, options: str) -> None:
    run_rank(
        lambda stop: import_module(_JOBS[job]).run(
            load_config(config, overrides), stop, **json.loads(options)
        )
    )


main()
