"""One rank of a training run."""

from pathlib import Path

import click

from d3ds.errors import D3dsError
from d3ds.train.process import rank_options, run_rank
from d3ds.train.stopping import StopRequest


@click.command()
@rank_options
@click.option("--amend", is_flag=True, help="Take changed data settings from the checkpoint on.")
@click.option(
    "--print-saved-step",
    is_flag=True,
    help="Train nothing. Print the step of the run's newest checkpoint, or 0.",
)
def main(config: Path, overrides: tuple[str, ...], amend: bool, print_saved_step: bool) -> None:
    """Train as CONFIG says, or go on with that run. Start it with the deepspeed launcher."""

    def work(stop: StopRequest) -> None:
        from d3ds.job.loading import load_and_warn
        from d3ds.train.loop import train

        train(load_and_warn(config, overrides), stop, amend=amend)

    if print_saved_step:
        click.echo(_saved_step(config, overrides))
    else:
        run_rank(work)


def _saved_step(config: Path, overrides: tuple[str, ...]) -> int:
    from d3ds.config.loading import load_config
    from d3ds.run.manifest import checkpoint_step, checkpoints_in

    try:
        output = load_config(config, overrides).output
    except D3dsError as error:
        raise click.ClickException(str(error)) from None
    return max(map(checkpoint_step, checkpoints_in(output / "checkpoints")), default=0)


main(prog_name="deepspeed --module d3ds.train")
