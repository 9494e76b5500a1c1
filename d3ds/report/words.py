"""The report's first screen: what was run, what it cost, and whether it helped."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from statistics import median
from typing import Any

from d3ds.config.run import RunConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.console import counted
from d3ds.plan.schedule import Schedule
from d3ds.report.charts import Mark
from d3ds.report.losses import Losses
from d3ds.report.windows import Windows
from d3ds.run.settings import StageSettings, batch_sizes_of
from d3ds.run.timeline import Timeline

_VERDICTS = {"helps": "helps", "harms": "harms", "no evidence": "shows no evidence of a difference"}
_INTERRUPTIONS = {"rewind": "rewound", "amendment": "amended"} | dict.fromkeys(
    ["restart", "change"], "restarted"
)
_POLICIES = {
    "balance": "Balance regroups samples so that the sampling noise of nearby steps cancels.",
    "d3": "D3 estimates from gradients which batch should go before which.",
    "greats": "GREATS draws more samples than it needs, and keeps those that seem to help most.",
    "replay": "A replay repeats another run's order.",
}
_MOST_NAMES = 8
# Halves that agree at r make a whole whose signal is 2r / (1 + r) of it. Here that is a half.
_LEAST_AGREEMENT = 1 / 3


def duration(seconds: float) -> str:
    for size, unit in [(3600, "h"), (60, "min")]:
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"


def listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def short_number(value: float) -> str:
    for size, letter in [(1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")]:
        if abs(value) >= max(size, 1e4):
            return f"{value / size:.4g}{letter}"
    return f"{value:,.5g}"


def date(iso: str) -> str:
    return f"{datetime.fromisoformat(iso):%Y-%m-%d at %H:%M} UTC"


def model_of(config: RunConfig, starts: list[dict[str, Any]]) -> str:
    model = config.model
    start = model.name or f"a fresh {model.architecture} model"
    start = f"the checkpoint {model.checkpoint}" if model.checkpoint else start
    return start + _size(starts) + ("" if model.lora is None else " with LoRA")


def _size(starts: list[dict[str, Any]]) -> str:
    """Give the model's size, which earlier releases did not record."""
    if not (starts and (whole := starts[-1].get("parameters"))):
        return ""
    trained = starts[-1]["trained_parameters"] or whole
    share = f" ({short_number(trained)} of them trained)" if trained < whole else ""
    return f" of {short_number(whole)} parameters{share}"


def hardware(start: dict[str, Any]) -> str:
    ranks, device = start["ranks"], start.get("device")
    if device in (None, "CPU"):
        return f"{ranks:,} {'CPU ' if device else ''}process{'es' if ranks > 1 else ''}"
    return f"{counted(ranks, 'GPU')} ({device})"


def ran_on(starts: list[dict[str, Any]]) -> str:
    return f"It ran on {listed(list(dict.fromkeys(map(hardware, starts))))}." if starts else ""


def batch(history: dict[str, list[StageSettings]], stored_sizes: list[int]) -> str:
    """Give the batch's size. Only a run of `d3ds train` records the length of its samples."""
    sizes = [size for own in history.values() for _, size in batch_sizes_of(own)] or stored_sizes
    if not sizes:
        return ""
    lengths = [settings.seq_len for own in history.values() for settings in own]
    length = f" of up to {_span(lengths)} tokens" if lengths else ""
    return f"A batch held {_span(sizes)} sample{'s' * (max(sizes) > 1)}{length}."


def _span(numbers: list[int]) -> str:
    low, *others = sorted(set(numbers))
    if not others:
        return f"{low:,}"
    return f"{low:,} {'or' if len(others) == 1 else 'to'} {others[-1]:,}"


def interruptions(marks: list[Mark]) -> str:
    counts = Counter(_INTERRUPTIONS[mark.kind] for mark in marks if mark.kind in _INTERRUPTIONS)
    done = [f"{verb} {counted(count, 'time')}" for verb, count in counts.items()]
    branches = [f"It is a branch, from step {m.step:,} on." for m in marks if m.kind == "branch"]
    return " ".join([*branches[-1:], *[f"It was {listed(done)}."] * bool(done)])


def what_was_trained(
    config: RunConfig, losses: Losses, timeline: Timeline, starts: list[dict[str, Any]]
) -> str:
    sources = dict.fromkeys(n for stage in timeline.stages.values() for n, _ in stage["sources"])
    text = f"It trained {model_of(config, starts)} for {counted(losses.steps, 'step')}"
    text += f" ({short_number(losses.tokens[-1, 1])} tokens)" if losses.tokens[-1, 1] > 0 else ""
    text += f" on {listed(list(sources))}." if sources else "."
    for step, loss in losses.valid.get(None, ())[-1:]:
        text += f" The validation loss was {loss:.4f} at step {step:,.0f}."
    return text


def what_was_stored(windows: Windows, losses: Losses, starts: list[dict[str, Any]]) -> str:
    model = f"a model{size} for " if (size := _size(starts)) else ""
    text = f"A loop outside d3ds trained {model}{counted(windows.trained_steps, 'step')}."
    return text if losses.train else f"{text} Its losses are in its own logs."


def policies(config: RunConfig) -> str:
    by_policy: dict[str, list[str]] = {}
    for phase in config.phases:
        order = f", on the order {phase.order.method}" if phase.order.needs_scores else ""
        by_policy.setdefault(_policy(phase.schedule) + order, []).append(phase.name)
    said = [
        f"{f'In {listed(stages)}, the' if len(by_policy) > 1 else 'The'} data's order came from "
        f"the policy {policy}."
        for policy, stages in by_policy.items()
    ]
    names = dict.fromkeys(name for phase in config.phases for name in phase.schedule.policies)
    return " ".join(said + _explained(names))


def stored_policies(starts: list[dict[str, Any]]) -> str:
    """Name the policies of a user's loop, which earlier releases did not record."""
    if not (starts and (names := starts[-1].get("policies"))):
        return ""
    said = f"The data's order came from the policy {' then '.join(names)}."
    return " ".join([said, *_explained(names)])


def _explained(policies: Iterable[str]) -> list[str]:
    return [_POLICIES[name] for name in policies if name in _POLICIES]


def policy_settings(config: RunConfig) -> list[str]:
    """Describe each built-in policy with its settings, which would crowd the first screen."""
    schedules = (_built_in(phase.schedule) for phase in config.phases)
    return list(dict.fromkeys(own.describe() for own in schedules if own is not None))


def _policy(settings: ScheduleConfig) -> str:
    schedule = _built_in(settings)
    if schedule is None:
        text = " then ".join(settings.policies)
    elif schedule.keeps_order or schedule.follows:
        text = schedule.describe()
    else:
        text = " then ".join(settings.policies)
        text += f", which planned up to {schedule.window:,} steps at a time (a window)"
    return f"{text}, as a shadow: its plans were stored but not used" if settings.shadow else text


def _built_in(settings: ScheduleConfig) -> Schedule | None:
    """Build the schedule, or return None if it has a user's policy, which a report must not run."""
    return Schedule(settings) if settings.without_own_policies() is settings else None


def _keeps_order(settings: ScheduleConfig) -> bool:
    return (schedule := _built_in(settings)) is not None and schedule.keeps_order


def what_it_cost(clock: tuple[float, float] | None, windows: Windows) -> list[str]:
    if clock is None:
        spent = sum(windows.seconds[name] for name in ("probe", "solve", "store"))
        return [
            f"Planning the order took {duration(spent)}. The time of training is not on record."
        ]
    total, waiting = clock
    if total <= waiting:
        return [f"Planning the order has taken {duration(waiting)} so far."]
    return [
        f"Training took {duration(total)}. Of that, {duration(waiting)} ({waiting / total:.0%}) "
        f"was spent planning the order, so it took {total / (total - waiting):.2f} times as long "
        "as its steps alone.",
        "Start-up, compiling, validation, checkpoints and steps that were undone are not counted.",
    ]


def padding_and_waiting(summary: dict[str, Any], starts: list[dict[str, Any]]) -> list[str]:
    """Describe the measured padding and waiting. An older summary records neither."""
    if "padding" not in summary:
        return []
    text = f"Padding added {summary['padding'] - 1:.0%} to the tokens that it computed."
    if any(start["ranks"] > 1 for start in starts):
        text += (
            f" A step waits for the busiest process, which had {summary['waiting']:.2f} times the "
            "mean work."
        )
    return [text]


def locate_entry(entry: dict[str, Any]) -> str:
    """Say where an entry of `d3ds spikes` is: its file and line, or its index in a dataset."""
    if "file" in entry:
        item = f", item {entry['item']}" if "item" in entry else ""
        where = f"{entry['file']}:{entry['line']}{item}"
    else:
        where = f"Index {entry['index']}"
    source = "" if entry["source"] is None else f", of {entry['source']}"
    loss = "not finite" if entry["loss"] is None else f"{entry['loss']:.4g}"
    return f"{where}{source}. Its sample's loss was {loss}."


def whether_it_helped(config: RunConfig | None) -> list[str]:
    """Say what can be known of a run that is part of no comparison."""
    phases = config.phases if config else []
    is_shuffled = [not (p.order.needs_scores or p.train.reweight) for p in phases]
    if phases and all(is_shuffled):
        if all(_keeps_order(phase.schedule) for phase in phases):
            return [
                "There is nothing to judge: it trained in a plain shuffle, which is the baseline."
            ]
        if all(_keeps_order(phase.schedule) or phase.schedule.shadow for phase in phases):
            return ["Neither helped nor harmed: as a shadow, it trained in the shuffled order."]
    return [
        "Not known. One run cannot show that: it takes runs with this order and with a plain "
        "shuffle, on the same few seeds. `d3ds compare` makes them."
    ]


def _agreement(windows: Windows) -> float | None:
    readings = (window.figures.get("agreement", math.nan) for window in windows.ordered)
    finite = list(filter(math.isfinite, readings))
    return median(finite) if finite else None


def disagreement(windows: Windows) -> list[str]:
    if (agreement := _agreement(windows)) is None or agreement >= _LEAST_AGREEMENT:
        return []
    return [
        "Warning: the order was planned from sketches, which are compressed gradients, and their "
        f"two halves do not agree (cosine {agreement:.2f}). So the order is mostly noise. Raise "
        "schedule.sketch_dim, or choose another estimator or policy."
    ]


def verdict(name: str, comparison: dict[str, Any]) -> str:
    entry, baseline = comparison["policies"][name], comparison["baseline"]
    per_token, per_second = (
        _VERDICTS[entry["verdict"][key]] for key in ("per_token", "per_second")
    )
    (low, high), difference = entry["interval"], entry["difference"]
    text = f"Against {baseline}, {name} {per_token} per token"
    text += " and per second." if per_token == per_second else f", and {per_second} per second."
    return f"{text} Its loss differs by {difference:+.4f} (95%: {low:+.4f} to {high:+.4f})."


def token_gain(entry: dict[str, Any]) -> str:
    if entry["token_gain"] is None:
        return ""
    low, high = ("?" if end is None else f"{end:+.1%}" for end in entry["token_gain_interval"])
    star = "*" if entry["token_gain_is_extrapolated"] else ""
    return f"{entry['token_gain']:+.1%}{star} ({low} to {high})"
