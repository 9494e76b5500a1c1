"""What changed in a run, and after which step: stages, rewinds, amendments, branches, restarts."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from d3ds.console import counted
from d3ds.errors import D3dsError
from d3ds.incident.history import read_history
from d3ds.report import words
from d3ds.report.charts import Mark
from d3ds.report.health import recorded_series
from d3ds.run.aside import SetAside
from d3ds.run.record import RECORD, read_record
from d3ds.run.settings import StageSettings, read_settings
from d3ds.run.timeline import Timeline
from d3ds.safe_text import without_secrets
from d3ds.store.arrays import read_json
from d3ds.store.reader import find_root

_MOST_CURVES = 5  # of steps that were set aside

Event = dict[str, Any]


@dataclass
class Changes:
    marks: list[Mark] = field(default_factory=list)
    """The changes, in the order of their steps."""
    starts: list[Event] = field(default_factory=list)
    """The starts whose steps no rewind has undone."""
    set_aside: dict[str, tuple[int, np.ndarray]] = field(default_factory=dict)
    """For the latest `rewound/N`: the step before it, and its losses and gradient norms."""


def read_changes(path: Path, timeline: Timeline, aside: SetAside | None = None) -> Changes:
    events = _lasting(timeline.events)
    run = aside.folder.parents[1] if aside else find_root(path).parent
    found = Changes(starts=[event for event in events if event["event"] == "start"])
    for name, stage in timeline.stages.items():
        if name:
            sources = words.listed(list(dict.fromkeys(source for source, _ in stage["sources"])))
            text = f"The stage {name} began, for {counted(stage['steps'], 'step')} on {sources}."
            found.marks.append(Mark(stage["first_step"], "stage", name, text))
    for number, event in enumerate(events):
        if event["event"] == "branch":
            text = f"It branched from {event['parent']}, which trained the steps up to here."
            found.marks.append(Mark(event["step"], "branch", "branched", text))
        elif event["event"] == "rewind":
            is_inherited = any(later["event"] == "branch" for later in events[number:])
            found.marks += _rewind(None if is_inherited else run, event, found)
    found.set_aside = dict(list(found.set_aside.items())[-_MOST_CURVES:])
    if aside and aside.run and not (path / RECORD).is_file():  # the rewind undid no amendment
        amended = _amendments(aside.run, found.marks, before=aside.step)
    else:
        amended = _amendments(path, found.marks)
    found.marks += _restarts(events, amended)
    found.marks.sort(key=lambda mark: mark.step)
    return found


def _lasting(events: list[Event]) -> list[Event]:
    """Drop the starts in steps that were undone, and a parent's rewinds beyond a branch."""
    kept: list[Event] = []
    for event in (event for event in events if event["event"] != "diverged"):
        if event["event"] == "branch":
            kept = [e for e in kept if e["step"] < event["step"]]
        elif event["event"] == "rewind":
            kept = [e for e in kept if e["step"] < event["step"] or e["event"] != "start"]
        kept.append(event)
    return kept


def _rewind(run: Path | None, event: Event, found: Changes) -> list[Mark]:
    """Describe a rewind, and keep its curves. One that undid no trained step is left out."""
    step, name = event["step"], event["folder"]
    text = (
        "It was rewound to here." if run else "The run that it branched from was rewound to here."
    )
    with suppress(D3dsError):  # the folder may have been deleted
        if run is not None:
            later = recorded_series(read_history(run / name))[:, step:].copy()
            if not later.size:
                return []
            found.set_aside[name] = step, later
            text = (
                f"It was rewound to here from step {step + later.shape[1]:,}. The later steps are "
                f"in {name}, and `d3ds report` on that folder shows them."
            )
    return [Mark(step, "rewind", "rewound", text)]


def _restarts(events: list[Event], amended: dict[int, list[str]]) -> Iterator[Mark]:
    """Describe each start but the first. `amended` has the keys that amendments have told of."""
    last = next((event for event in events if event["event"] == "start"), {})
    for before, event in pairwise(events):
        if event["event"] != "start":
            continue
        step, changed = event["step"], []
        if event.get("amended"):
            text = f"It was amended: {'; '.join(event['amended'])}."
            yield Mark(step, "amendment", "amended", text)
        if "config" in last and "config" in event:
            differences = _differences(last["config"], event["config"])
            told = amended.get(step, [])
            changed += [t for k, t in differences.items() if not any(_is_of(k, n) for n in told)]
        if words.hardware(last) != words.hardware({"device": last.get("device")} | event) and (
            "device" in last or last["ranks"] != event["ranks"]
        ):
            changed.append(f"it moved to {words.hardware(event)}")
        last, date = event, words.date(event["date"])
        if changed:
            yield Mark(step, "change", "changed", f"On a restart on {date}, {'; '.join(changed)}.")
        elif before["event"] == "start" and not (event.get("amended") or step in amended):
            yield Mark(step, "restart", "", f"It was restarted on {date}.")


def _amendments(run: Path, marks: list[Mark], before: float = math.inf) -> dict[int, list[str]]:
    """Add the amendments of `run.json` to `marks`, and return the keys of each by its step."""
    if not ((run / RECORD).is_file() and read_json(run / RECORD).get("amendments")):
        return {}
    amendments = read_record(run)["amendments"]
    texts = [*(one["before"]["config"] for one in amendments), (run / "config.yaml").read_text()]
    history, keys = read_settings(run), {}
    for one, configs in zip(amendments, pairwise(map(yaml.safe_load, texts)), strict=True):
        if one["step"] >= before:
            break
        differences, said = _differences(*configs), []
        for stage, changed in one["changed"].items():
            place = one["before"]["settings"][stage]
            for key in changed:
                said += _amended(key, history[stage][place - 1], history[stage][place], differences)
        keys[one["step"]] = [key for changed in one["changed"].values() for key in changed]
        text = "; ".join(dict.fromkeys(said)) or "its sources were read anew"
        marks.append(Mark(one["step"], "amendment", "amended", f"It was amended: {text}."))
    return keys


def _amended(
    key: str, before: StageSettings, after: StageSettings, differences: dict[str, str]
) -> list[str]:
    """Say how a key changed. The config cannot tell that for the keys that name files."""
    if key == "data.train":
        old, new = ([s.name for s in own.sources if s.drawable] for own in (before, after))
        added = [f"the source {name} was added" for name in new if name not in old]
        return added + [f"the source {name} was removed" for name in old if name not in new]
    if key == "the weights of data.train":
        was, now = (_weights(own) for own in (before, after))
        return [f"the weights became {now or 'the sizes of the sources'}"] if was != now else []
    if key == "data.exclude":
        earlier, spans = (sum(map(len, own.masks.excluded.values())) for own in (before, after))
        left_out = counted(spans, "passage")
        return [f"data.exclude leaves out {left_out}, where it left out {earlier or 'none'}"]
    return [text for name, text in differences.items() if _is_of(name, key)] or [f"{key} changed"]


def _weights(settings: StageSettings) -> str:
    weighted = (source for source in settings.data[0]["train"] if source.get("weight") is not None)
    return words.listed(
        [f"{s['weight']:g} for {s.get('name') or Path(str(s['path'])).name}" for s in weighted]
    )


def _is_of(name: str, key: str) -> bool:
    """Whether a config's dotted `name`, perhaps in a stage, is an amendment's `key` or in it."""
    return bool(re.search(rf"(^|\.){re.escape(key.split()[0])}($|\.)", name))


def _differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    """Say how each dotted key differs between two configs."""
    old, new = dict(_flat(before)), dict(_flat(after))
    return {
        key: without_secrets(f"{key} went from {old.get(key, 'unset')} to {new.get(key, 'unset')}")
        for key in old | new
        if old.get(key) != new.get(key)
    }


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if key == "stages" and value:
            value = {stage["name"]: stage for stage in value}
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value not in (None, []):
            yield f"{prefix}{key}", f"{value:.12g}" if isinstance(value, float) else str(value)
