"""The `d3ds` command. Commands import what they need when they run, so `--help` is quick."""

import gc
import sys

import click

from d3ds.cli import (
    bench,
    compare,
    demo,
    evaluate,
    export,
    offline,
    order,
    prepare,
    report,
    solve,
    store,
    train,
)
from d3ds.console import log, show_logs
from d3ds.errors import D3dsError


@click.group(
    commands=[
        demo.demo,
        train.train,
        train.check,
        compare.compare,
        report.report,
        evaluate.evaluate,
        bench.bench,
        order.order,
        offline.score,
        offline.select,
        offline.mix,
        prepare.prepare,
        export.export,
        store.ledger,
        store.store,
        solve.solve,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="d3ds")
def d3ds() -> None:
    """Decide in what order a language model sees its training data, while it trains."""


def main() -> None:
    show_logs()
    gc.set_threshold(100_000)  # at the default, collections take a third of the imports' time
    try:
        d3ds()
    except D3dsError as error:
        log.error("%s", error)
        sys.exit(1)
