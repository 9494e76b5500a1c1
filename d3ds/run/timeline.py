"""A run's `timeline.jsonl`: when it was started, what its stages draw from, and its clock.

It is apart from the metrics, which are the same however often a run is interrupted. The store of a
user's loop has one in its `log` folder, with the starts and rewinds.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from d3ds.files import check_version, writing_to

FORMAT_VERSION = 2
"""Version 1 had no `cuts`, `branch` or `diverged` event, and no model or device in a start."""
TIMELINE = "timeline.jsonl"
_GOING_BACK = ("start", "rewind", "branch")


def append_event(run: Path, event: str, **fields: Any) -> None:
    """Append a line. An event after a stop begins a new one, in case a kill tore the last."""
    lead = "\n" if event in _GOING_BACK and (run / TIMELINE).exists() else ""
    if event == "start":
        date = datetime.now(UTC).isoformat(timespec="seconds")
        fields = {"format_version": FORMAT_VERSION, "date": date} | fields
    with writing_to(run), (run / TIMELINE).open("a") as file:
        file.write(lead + json.dumps({"event": event, **fields}) + "\n")


@dataclass
class Timeline:
    starts: list[dict[str, Any]] = field(default_factory=list)
    """Each start has its `step`, which is the steps trained before it, `ranks` and `date`."""
    events: list[dict[str, Any]] = field(default_factory=list)
    """Every `start`, `rewind`, `branch` and `diverged` in turn, also in steps that were undone."""
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each stage has its `first_step`, its `steps`, and the name and size of its `sources`."""
    clock: list[tuple[int, float, float]] = field(default_factory=list)
    """A step, with `train_seconds` and `schedule_seconds` up to it."""
    cuts: list[str] = field(default_factory=list)
    """What `seq_len` took from conversations, a sentence for each source."""


def read_timeline(run: Path) -> Timeline:
    """Read the timeline, if there is one. What was trained twice counts once."""
    timeline = Timeline()
    stages: list[tuple[int, dict[str, Any]]] = []  # each entry after the step that it holds from
    for line in _whole_lines(run / TIMELINE):
        if line["event"] == "start":
            check_version(run / TIMELINE, line, FORMAT_VERSION)
            timeline.starts.append(line)
        if line["event"] in (*_GOING_BACK, "diverged"):
            timeline.events.append(line)
        if line["event"] in _GOING_BACK:
            while timeline.clock and timeline.clock[-1][0] > line["step"]:
                timeline.clock.pop()
        if line["event"] in ("rewind", "branch"):
            stages = [(since, stage) for since, stage in stages if since < line["step"]]
        elif line["event"] == "stage":
            resumed = timeline.starts[-1]["step"] if timeline.starts else 0
            stages.append((max(resumed, line.get("first_step", 0)), line))
        elif line["event"] == "cuts":
            timeline.cuts += [text for text in line["lines"] if text not in timeline.cuts]
        elif line["event"] == "clock":
            timeline.clock.append((line["step"], line["train_seconds"], line["schedule_seconds"]))
    timeline.stages = {stage["name"]: stage for _, stage in stages}
    return timeline


def _whole_lines(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    with path.open("rb") as file:
        for text in file:
            try:
                line = msgspec.json.decode(text)
            except ValueError:
                continue
            if isinstance(line, dict) and "event" in line:
                yield line
