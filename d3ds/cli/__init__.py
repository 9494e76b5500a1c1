"""The `d3ds` command. Commands import what they need when they run, so `--help` is quick."""

import gc
import os
import re
import sys
import traceback
from contextlib import redirect_stdout
from itertools import pairwise
from typing import Any

import click

from d3ds.cli import (
    bench,
    blame,
    checkpoints,
    compare,
    demo,
    evaluate,
    export,
    find,
    incident,
    offline,
    order,
    prepare,
    report,
    solve,
    store,
    train,
)
from d3ds.config.section import expand_home
from d3ds.config.urls import before_url, refuse_secrets
from d3ds.console import PrintableStream, log, show_logs
from d3ds.errors import D3dsError
from d3ds.safe_text import safe_message

_HOME_ARGUMENT = re.compile(r"^(--[\w-]+=)?((?:\./)?~.*)", re.DOTALL)


class _Commands(click.Group):
    """Expands `~`, refuses secrets in URLs, and keeps control characters out of the output."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded = []
        for before, argument in pairwise(["", *args]):
            if before != "--text" and not argument.startswith("--text="):  # a passage is no path
                refuse_secrets(argument, f"{before_url(argument)}: ")
                # A shell leaves the `~` of `--output=~/x`, and any in quotes.
                argument = _HOME_ARGUMENT.sub(lambda m: (m[1] or "") + expand_home(m[2]), argument)
            expanded.append(argument)
        return super().parse_args(ctx, expanded)

    def invoke(self, ctx: click.Context) -> Any:
        stdout: Any = PrintableStream(sys.stdout)
        try:
            with redirect_stdout(stdout):
                return super().invoke(ctx)
        except click.ClickException as error:
            error.message = safe_message(error.message)  # type: ignore[misc]
            raise


@click.group(
    cls=_Commands,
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
        incident.show,
        incident.spikes,
        find.find,
        blame.blame,
        checkpoints.rewind,
        checkpoints.branch,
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
    # Or Numba ends with a terminal's reset code, which standard output would show escaped.
    os.environ.setdefault("NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING", "1")
    gc.set_threshold(100_000)  # at the default, collections take a third of the imports' time
    try:
        d3ds()
    except D3dsError as error:
        log.error("%s", error)
        sys.exit(1)
    except Exception:  # through the log, since a traceback can quote a name or a record
        log.error("d3ds failed:\n%s", traceback.format_exc().rstrip())
        sys.exit(1)
