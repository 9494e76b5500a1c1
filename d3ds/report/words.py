"""The report's first screen: what was run, what it cost, and whether it helped."""

import math
from statistics import median
from typing import Any

from d3ds.config.run import RunConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.console import counted
from d3ds.plan.schedule import Schedule
from d3ds.report.losses import Losses
from d3ds.report.svg import short_number
from d3ds.report.windows import Windows
from d3ds.run.timeline import Timeline

_VERDICTS = {"helps": "helps", "harms": "harms", "no evidence": "shows no evidence of a difference"}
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


def model_of(config: RunConfig) -> str:
    model = config.model
    start = model.name or f"a fresh {model.architecture} model"
    start = f"the checkpoint {model.checkpoint}" if model.checkpoint else start
    return start if model.lora is None else f"{start} with LoRA"


def what_was_run(config: RunConfig, losses: Losses, timeline: Timeline, done: bool) -> list[str]:
    sources = dict.fromkeys(n for stage in timeline.stages.values() for n, _ in stage["sources"])
    ranks = listed([str(n) for n in dict.fromkeys(start["ranks"] for start in timeline.starts)])
    text = f"It trained {model_of(config)} for {counted(losses.steps, 'step')}"
    text += f" ({short_number(losses.tokens[-1, 1])} tokens)"
    text += f" on {listed(list(sources))}" if sources else ""
    text += f", with {ranks} {'rank' if ranks == '1' else 'ranks'}." if ranks else "."
    text += "" if done else " It is not finished."
    restarts = len(timeline.starts) - 1
    text += f" It was restarted {counted(restarts, 'time')}." if restarts > 0 else ""
    by_policy: dict[str, list[str]] = {}
    for phase in config.phases:
        order = f", on the order {phase.order.method}" if phase.order.needs_scores else ""
        by_policy.setdefault(_policy(phase.schedule) + order, []).append(phase.name)
    policies = [
        f"In {listed(stages)}, the policy was {policy}."
        if config.stages
        else f"The policy was {policy}."
        for policy, stages in by_policy.items()
    ]
    if losses.final_valid is not None:
        step, loss = losses.final_valid
        policies.append(f"The validation loss was {loss:.4f} at step {step:,}.")
    return [text, " ".join(policies)]


def what_was_stored(windows: Windows, losses: Losses) -> list[str]:
    size = windows.identity["batch_size"]
    return [
        f"A loop outside d3ds trained {counted(windows.trained_steps, 'step')} of {size:,} "
        f"samples, in {counted(windows.count, 'window')}."
        + ("" if losses.train else " Its losses are in its own logs.")
    ]


def _policy(settings: ScheduleConfig) -> str:
    schedule = _built_in(settings)
    if schedule is None:
        text = " then ".join(settings.policies)
    elif schedule.keeps_order or schedule.follows:
        text = schedule.describe()
    else:
        text = f"{schedule.describe()}, in windows of {schedule.window}"
    return f"{text}, as a shadow" if settings.shadow else text


def _built_in(settings: ScheduleConfig) -> Schedule | None:
    """Build the schedule, or return None if it has a user's policy, which a report must not run."""
    return Schedule(settings) if settings.without_own_policies() is settings else None


def _keeps_order(settings: ScheduleConfig) -> bool:
    return (schedule := _built_in(settings)) is not None and schedule.keeps_order


def what_it_cost(clock: tuple[float, float] | None, windows: Windows) -> list[str]:
    if clock is None:
        spent = sum(windows.seconds[name] for name in ("probe", "solve", "store"))
        return [f"Planning took {duration(spent)}. The time of training is not on record."]
    total, waiting = clock
    if total <= waiting:
        return [f"Planning has taken {duration(waiting)} so far."]
    return [
        f"Training took {duration(total)}. Of that, {duration(waiting)} ({waiting / total:.0%}) "
        f"was spent waiting for plans, so it took {total / (total - waiting):.2f} times as long "
        "as its steps alone.",
        "Start-up, validation, checkpoints and steps that a restart repeated are not counted.",
    ]


def padding_and_waiting(summary: dict[str, Any]) -> list[str]:
    """Describe the measured padding and waiting. An older summary records neither."""
    if "padding" not in summary:
        return []
    return [
        f"Padding: it computed {summary['padding']:.2f} times its real tokens. Waiting: the "
        f"slowest rank's passes cost {summary['waiting']:.2f} times the ranks' mean."
    ]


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
        "Not known. One run cannot show that: it takes paired runs against a shuffle, on several "
        "seeds. `d3ds compare` makes them."
    ]


def _agreement(windows: Windows) -> float | None:
    readings = (window.figures.get("agreement", math.nan) for window in windows.ordered)
    finite = list(filter(math.isfinite, readings))
    return median(finite) if finite else None


def disagreement(windows: Windows) -> list[str]:
    if (agreement := _agreement(windows)) is None or agreement >= _LEAST_AGREEMENT:
        return []
    return [
        f"Warning: the two halves of the sketches do not agree (cosine {agreement:.2f}). The graph "
        "is mostly the sketches' noise, and so is an order made from it. Raise "
        "schedule.sketch_dim, or choose another estimator or policy."
    ]


def how_sure_the_graph_was(windows: Windows) -> list[str]:
    fallbacks, said = sum(map(len, windows.fallbacks.values())), []
    if (agreement := _agreement(windows)) is not None:
        verb = "agree" if agreement >= _LEAST_AGREEMENT else "do not agree,"
        said.append(f"Two halves of its sketches {verb} at a cosine of {agreement:.2f}.")
    if fallbacks:
        said.append(f"{fallbacks:,} of {counted(windows.count, 'window')} fell back to a shuffle.")
    return [" ".join(said)] if said else []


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
