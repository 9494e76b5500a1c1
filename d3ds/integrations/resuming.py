"""What a scheduler accepts of a store or a state that was written under other settings."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from d3ds import migrations
from d3ds.backends.base import Backend
from d3ds.backends.ranks import on_rank_zero, world_size
from d3ds.backends.shapes import shapes_of
from d3ds.devices import device_name
from d3ds.errors import D3dsError
from d3ds.integrations.assembly import Assembler, Assembly
from d3ds.integrations.numbering import NumberedSource
from d3ds.integrations.ordering import EXCLUDE, MIX, ORDER
from d3ds.order.migrations import order_state
from d3ds.order.mixture import Mixture
from d3ds.order.state import OrderState
from d3ds.run.timeline import append_event
from d3ds.store.identity import changes, check_identity

_OF_THE_DATA = ("samples", "data", "the content of the data")
_AMENDABLE = (*_OF_THE_DATA, "batch_size", "batch_ramp", "context_ramp", MIX, ORDER, EXCLUDE)
_HOW_TO_AMEND = "pass amend=True to load_state_dict, or 'amend': True in Trainer's schedule"


def assembly_for(assembler: Assembler, assembly: Assembly, state: Mapping[str, Any]) -> Assembly:
    """Return `assembly`, or a new one if the state has another window or numbering of sources."""
    schedule, given = assembler.schedule, assembly.inputs.numbered
    is_named = {"policy", "window"} & schedule.settings.model_fields_set
    if assembler.store is None and not is_named:  # then only the state tells the run's window
        assembler.schedule = schedule.with_window(state["identity"]["window"])
    recorded = [NumberedSource(*source) for source in state.get("sources", ())]
    if (
        "sources" not in state
        and changes(state["identity"], assembly.identity).keys() & _OF_THE_DATA
    ):
        raise D3dsError(
            "cannot resume from this state: the data has changed. An earlier d3ds saved it, so "
            "give the same datasets, and amend those from a later checkpoint"
        )
    has_same_ids = [source[1:] for source in recorded] == [source[1:] for source in given]
    # A context ramp with no length of its own keeps the one that it began with.
    ramp, now = state["identity"].get("context_ramp"), assembly.identity.get("context_ramp")
    assembler.data.ramp_steps = ramp and ramp[1]
    is_alike = assembler.schedule.window == schedule.window and (not ramp or ramp == now)
    if (has_same_ids or not recorded) and is_alike:
        return assembly
    assembly.planner.close()
    return assembler.assemble(recorded)


def migrated(assembly: Assembly, state: dict[str, Any]) -> dict[str, Any]:
    """Give a state of an earlier release its cursors, on rank 0. That needs its own settings."""
    if "order" in state["position"]:
        return state
    order = assembly.inputs.order

    def cursors() -> OrderState:
        if not isinstance(order, Mixture):
            return OrderState()
        if changes(state["identity"], assembly.identity).keys() - {EXCLUDE}:
            raise D3dsError(
                "cannot amend this state: an earlier d3ds saved it, so only exclude can change. "
                "Resume with the old settings, and amend the others from a later checkpoint"
            )
        sources = [replace(source, excluded=source.excluded[:0]) for source in order.sources]
        return order_state(replace(order, sources=sources), state)

    rebuilt = on_rank_zero(lambda: cursors().to_json())
    return state | {"position": migrations.planner_state(state["position"], rebuilt)}


def check_store(assembly: Assembly, may_be_amended: bool) -> None:
    """Lock the store and refuse another run's. Only rank 0 calls this.

    While a state may yet be loaded as an amendment, settings that one could change may differ.
    """
    if assembly.planner.store is None:
        return
    store, identity = assembly.planner.store.writer, assembly.identity
    names = [name for name, _ in store.attributes.get("sources", [])]
    has_same_sources = names == [name for name, _ in assembly.inputs.sources]
    amendable = set(_AMENDABLE) - set(_OF_THE_DATA if has_same_sources else ())
    fixed = {key: value for key, value in identity.items() if key not in amendable}
    try:
        check_identity(f"{store.root} belongs to another run", store.identity, fixed)
        if not may_be_amended and (found := changes(store.identity, identity)):
            raise D3dsError(
                f"{store.root} belongs to another run: {'; '.join(found.values())}. To change "
                f"that run, resume it from a checkpoint and {_HOW_TO_AMEND}"
            )
    except D3dsError:
        assembly.planner.close()
        raise


def amended(assembly: Assembly, recorded: Mapping[str, Any], amend: bool) -> list[str]:
    """Say how a state's settings differ from today's. Refuse that, except as an amendment."""
    found = changes(recorded, assembly.identity)
    refusal = f"cannot resume from this state: {'; '.join(found.values())}"
    if found.keys() - set(_AMENDABLE):
        raise D3dsError(refusal)
    if found and not isinstance(assembly.planner.order, Mixture):
        raise D3dsError(f"{refusal}. A stream, a replay or an order of your own cannot be amended")
    if found and not amend:
        raise D3dsError(f"{refusal}. To take that from this step on, {_HOW_TO_AMEND}")
    repeated = [key for key in _OF_THE_DATA if key in found][1:]  # they tell of one change
    return [text for key, text in found.items() if key not in repeated]


def record_start(folder: Path, step: int, backend: Backend, **fields: Any) -> None:
    """Add a start to the timeline in `folder`, with the hardware and the model's size."""
    held = sum(map(math.prod, shapes_of(backend.module).values()))
    trained = sum(backend.sizes.values())
    # Where layers or experts are split over ranks, only `sizes` tells of all of them.
    whole = trained if backend.copies > backend.context.ranks else max(held, trained)
    sizes = {"parameters": whole or None, "trained_parameters": trained or None}
    device = "CPU" if backend.device.type == "cpu" else device_name()
    append_event(folder, "start", step=step, ranks=world_size(), device=device, **sizes, **fields)
