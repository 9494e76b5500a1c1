"""`d3ds bench`."""

import json
from pathlib import Path
from typing import Any, get_args

import click

from d3ds.bench import BENCHMARKS
from d3ds.cli.paths import OutputFile
from d3ds.config.schedule import EstimatorName


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(BENCHMARKS))
@click.option("--json", "output", type=OutputFile(), help="Also write the figures here.")
@click.option(
    "--ranks",
    type=click.IntRange(min=1),
    help="For the benchmarks that train.  [default: one per GPU, or 2]",
)
@click.option(
    "--config",
    metavar="FILE",
    help="For those, and for fidelity and estimates: this run's model and data.",
)
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a key of that config, or of the built-in one.",
)
@click.option(
    "--estimator",
    "estimators",
    multiple=True,
    type=click.Choice([*get_args(EstimatorName), "balance"]),
    help="Measure only these. For step and memory, also the policy balance.",
)
@click.option(
    "--lolib", metavar="FOLDER", help="For solvers: LOLIB's tables in IO/, with optima.tsv."
)
@click.option("--pairs", metavar="FILE", help="For pairs: a JSON list of preference pairs.")
@click.option("--quick", is_flag=True, help="Tiny sizes, only to see that it runs.")
def bench(names: tuple[str, ...], output: Path | None, ranks: int | None, **options: Any) -> None:
    """Measure what scheduling costs on this machine. With no names, run every benchmark."""
    from d3ds.bench import suite
    from d3ds.bench.figures import Options, hardware
    from d3ds.config.loading import load_config
    from d3ds.files import write_atomically, writing_to
    from d3ds.run.outputs import check_output, inputs_of

    if output is not None and options["config"] is not None:
        config = Path(options["config"])
        check_output(output, inputs_of(config, load_config(config, options["overrides"])))
    report: dict[str, Any] = {"format_version": 1, "hardware": hardware(), "benchmarks": {}}

    def save() -> None:
        if output is not None:
            with writing_to(output):
                write_atomically(output, json.dumps(report, indent=2) + "\n")

    save()  # a bad path fails before the wait
    click.echo(", ".join(f"{key}: {value}" for key, value in report["hardware"].items()))
    for name in names or BENCHMARKS:
        report["benchmarks"][name] = figures = suite.run(name, Options(**options), ranks)
        click.echo("\n" + suite.describe(name, figures))
        save()
