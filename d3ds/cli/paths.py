"""The types of the commands' paths."""

from pathlib import Path
from typing import Any

import click

from d3ds.config.section import local_path


class LocalPath(click.Path):
    """A path on a local disk. URLs are refused, or `s3://bucket` would become a folder `s3:`."""

    def convert(self, value: Any, param: Any, ctx: click.Context | None) -> Any:
        path = local_path(value, param.get_error_hint(ctx).strip("'"))
        return Path(str(super().convert(path, param, ctx)))


class OutputFile(LocalPath):
    """A file that the command writes. It must not be one of a run's own."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False)

    def convert(self, value: Any, param: Any, ctx: click.Context | None) -> Any:
        from d3ds.run.outputs import check_output

        check_output(path := super().convert(value, param, ctx))
        return path
