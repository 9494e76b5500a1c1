"""What `attach` does where its caller names no policy or window."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from d3ds import randomness
from d3ds.config.schedule import ScheduleConfig
from d3ds.data.samples.targets import TokensFn, has_tokens
from d3ds.loading.datasets import is_map_style
from d3ds.store.arrays import METADATA
from d3ds.store.reader import stored_identity


def names_an_order(mix: Any, order: Any) -> bool:
    """Whether `attach`'s keywords say which samples a step holds, which `balance` would undo."""
    if isinstance(order, Mapping):
        order = None if order.get("method", "shuffle") == "shuffle" else order
    return order is not None or (isinstance(mix, Mapping) and bool(mix.get("at")))


def left_out_keys(
    settings: ScheduleConfig,
    store: Path | None,
    dataset: Any,
    tokens_fn: TokensFn | None,
    is_ordered: bool,
) -> Mapping[str, Any]:
    """Return values for keys left out: the store's, or else `balance` where that can work."""
    if "policy" in settings.model_fields_set:
        return {}
    identity = store and stored_identity(store)
    kept = {"window": identity["window"]} if identity else {}
    if not settings.has_default_policy:
        return kept
    if store and (store / "advantage" / METADATA).exists():
        return kept | {"policy": "d3"}
    can_balance = not is_ordered and _is_map_of_tokens(dataset, tokens_fn)
    return kept if can_balance else kept | {"policy": "shuffle"}


def _is_map_of_tokens(dataset: Any, tokens_fn: TokensFn | None) -> bool:
    if not is_map_style(dataset) or not len(dataset):
        return False
    with randomness.seeded(0):  # a dataset that draws random numbers must not take training's
        return tokens_fn is not None or has_tokens(dataset[0])
