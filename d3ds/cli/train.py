"""`d3ds train` and `d3ds check`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from d3ds.cli.paths import LocalPath
from d3ds.console import log, stacked

config_options = stacked(
    click.argument("config", type=LocalPath()),
    click.option(
        "--ranks",
        type=click.IntRange(min=1),
        help="Processes to train with.  [default: one per GPU, or 1]",
    ),
    click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override a key of the config, such as train.lr=1e-3.",
    ),
)


_amend_option = click.option(
    "--amend", is_flag=True, help="Take changed data settings from the newest checkpoint on."
)


@click.command()
@config_options
@_amend_option
def train(config: Path, ranks: int | None, overrides: tuple[str, ...], amend: bool) -> None:
    """Train as CONFIG says, on this machine. Run again, it resumes."""
    run_training(config, ranks, overrides, amend)


@click.command()
@config_options
@_amend_option
@click.option(
    "--gpu-memory",
    type=click.FloatRange(min=0, min_open=True, max=1e6),
    metavar="GB",
    help="Of each GPU that will train.  [default: this machine's, or 80]",
)
@click.option(
    "--gpu-tflops",
    type=click.FloatRange(min=0, min_open=True, max=1e6),
    metavar="N",
    help="The peak of each, for the run's time.  [default: this machine's, or 989]",
)
def check(
    config: Path,
    ranks: int | None,
    overrides: tuple[str, ...],
    amend: bool,
    gpu_memory: float | None,
    gpu_tflops: float | None,
) -> None:
    """Show what CONFIG would do, and fail on anything that would fail later. Needs no GPU."""
    from d3ds.job.loading import load_and_warn

    with _logged_warnings() as logged:
        loaded = load_and_warn(config, overrides)

        from d3ds.check.preview import preview
        from d3ds.train.launcher import choose_ranks

        ranks = ranks or choose_ranks(None)
        arguments = [str(config), *(f"--set={o}" for o in overrides)]
        click.echo(preview(loaded, ranks, amend, gpu_memory, logged, gpu_tflops, arguments))


@contextmanager
def _logged_warnings() -> Iterator[set[str]]:
    """Yield a set that collects the warnings logged inside the block."""
    warnings: set[str] = set()

    def note(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            warnings.add(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield warnings
    finally:
        log.removeFilter(note)


def run_training(
    config: Path, ranks: int | None, overrides: tuple[str, ...], amend: bool = False
) -> None:
    """Train to the end of the run. If it stops or fails first, exit with the launcher's code."""
    from d3ds.config.loading import load_to_train

    # Before the slow imports, so that a typo fails at once. Rank 0 gives the warnings.
    loaded = load_to_train(config, overrides)

    from d3ds.job.job import Job
    from d3ds.job.resume import Resume
    from d3ds.run.rewind import finish_rewind
    from d3ds.train.launcher import choose_ranks, exit_unless_done, launch

    finish_rewind(loaded.output)
    job = Job(loaded, choose_ranks(ranks))
    job.check()
    resume = Resume(job, amend)
    resume.check()
    if resume.is_finished():
        log.info("%s", resume.finished_notice())
        return
    arguments = [str(config), *(f"--set={o}" for o in overrides), *(["--amend"] if amend else [])]
    code = launch("d3ds.train", arguments, job.ranks)
    exit_unless_done(code, resume.is_finished())
