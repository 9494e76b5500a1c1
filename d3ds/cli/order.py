"""`d3ds order`."""

from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from d3ds.cli.paths import LocalPath, OutputFile
from d3ds.config.limits import CONFIG
from d3ds.config.loading import apply_override
from d3ds.config.order import OTHER_NAMES, OrderConfig, StaticMethod
from d3ds.config.yaml_file import parse_yaml
from d3ds.console import log
from d3ds.errors import D3dsError

# microsoft/data-efficacy's YAML files have these names for the keys of `order`.
_DATA_EFFICACY_KEYS = {
    "folding_layer": "layers",
    "zigzag_layer": "layers",
    "num_sections": "sections",
    "folding_ratio": "ratio",
    "window_size": "jitter",
    "x_pct": "front",
    "y_pct": "back",
}


@click.command()
@click.argument("source", metavar="IN")
@click.argument("target", metavar="OUT", type=OutputFile())
@click.option("--method", required=True, type=click.Choice([*get_args(StaticMethod), *OTHER_NAMES]))
@click.option("--score-field", metavar="FIELD", help="The field to order by.")
@click.option(
    "--config",
    type=LocalPath(),
    help="Keys of `order:`, or a YAML file of data-efficacy.",
)
@click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Such as jitter=1000 or seed=1."
)
def order(
    source: str,
    target: Path,
    method: str,
    score_field: str | None,
    config: Path | None,
    overrides: tuple[str, ...],
) -> None:
    """Write the lines of the JSONL file IN to OUT in a static order, each with its bytes."""
    from d3ds.data.readers.lines import reorder_lines
    from d3ds.data.remote.url import located
    from d3ds.order.static import arrange
    from d3ds.run.outputs import check_output

    check_output(target, [located(source), config])
    values = parse_yaml(CONFIG.read(config), str(config), OrderConfig) if config else {}
    if not isinstance(values, dict):
        raise D3dsError(f"{config}: this should hold keys and values")
    given: dict[str, Any] = {}
    for override in overrides:
        apply_override(given, override, OrderConfig)
    values = _translate_keys(values, method) | _translate_keys(given, method) | {"method": method}
    values |= {"score_field": score_field} if score_field else {}
    seed = values.pop("seed", 0)
    if not isinstance(seed, int):
        raise D3dsError(f"seed: should be a whole number, not {seed!r}")
    if method != "shuffle" and not values.get("score_field"):
        raise D3dsError(f"the method '{method}' needs --score-field")
    settings = OrderConfig.parse(values, where=f"{config}: " if config else "")
    for key, _, reason in settings.uses():  # a file may well serve several methods
        if reason and key.removeprefix("order.") in _translate_keys(given, method):
            log.warning("%s has no effect: %s", key, reason)
    field = None if method == "shuffle" else settings.score_field
    count = reorder_lines(
        located(source), target, field, partial(arrange, settings=settings, seed=seed)
    )
    log.info("wrote %s lines to %s", f"{count:,}", target)


def _translate_keys(values: dict[str, Any], method: str) -> dict[str, Any]:
    """Rename data-efficacy's keys to those of `order`, and drop the ones that do not apply."""
    other_layers = "folding_layer" if method == "zigzag" else "zigzag_layer"
    unused = ("name", "version", "description", "use_gumbel", "temperature", other_layers)
    translated = {
        _DATA_EFFICACY_KEYS.get(key, key): value
        for key, value in values.items()
        if key not in unused
    }
    return translated | (
        {"gumbel": values.get("temperature", 1)} if values.get("use_gumbel") else {}
    )
