"""One rank of a search. The ranks need no GPU or engine, so they join through gloo."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

import click

from d3ds.config.section import local_path
from d3ds.config.urls import before_url, refuse_secrets
from d3ds.console import log, show_logs
from d3ds.errors import D3dsError
from d3ds.find.request import FindOptions, find_options


@click.command()
@click.argument("path", metavar="RUN|CONFIG")
@find_options
@click.option("--output", required=True, help="The launcher writes to standard output itself.")
@click.option("--local_rank", type=int, hidden=True, expose_value=False)
def main(path: str, output: str, **options: Any) -> None:
    """Do what `d3ds find` does, on any number of nodes. Start it with the deepspeed launcher."""
    show_logs(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        for argument in (path, output, options["query"] or "", *options["overrides"]):
            refuse_secrets(argument, f"{before_url(argument)}: ")
        written = local_path(output, "--output")
        _search(FindOptions(local_path(path, "RUN|CONFIG"), output=written, **options), written)
    except D3dsError as error:
        log.error("%s", error)
        sys.exit(1)


def _search(options: FindOptions, output: Path) -> None:
    if "RANK" not in os.environ:
        raise D3dsError("start this with `deepspeed --module`, or use `d3ds find`")
    import torch.distributed as dist

    from d3ds.backends.ranks import on_rank_zero
    from d3ds.files import replacing, writing_to
    from d3ds.find.search import search

    def write() -> None:
        with writing_to(output), replacing(output) as new, new.open("w") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    dist.init_process_group("gloo")
    entries = search(options, shared=True)
    on_rank_zero(write)
    dist.destroy_process_group()


main(prog_name="deepspeed --module d3ds.find")
