"""A `schedule:` section with its policies loaded: what it measures, costs and ignores."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from d3ds.config.keys import misplaced_key_hint
from d3ds.config.schedule import ScheduleConfig
from d3ds.config.section import describe_error
from d3ds.errors import D3dsError
from d3ds.order.base import Order
from d3ds.policies import choosing
from d3ds.policies.base import Policy, settings_of
from d3ds.policies.registry import code_digest
from d3ds.store.log import LINE_BYTES
from d3ds.window import Measurement, RunInfo, WindowShape

_NOT_HASHED = ("replay_from", "keep_sketches", "watch")  # they cannot change a plan
_FIRST_WINDOW = 16  # steps: soon planned, and long enough to hide the planning of a whole window
_OF_WATCH = ("watch_dim", "watch_gb")


class ScheduleWarning(UserWarning):
    """A schedule works, but likely not as it was meant to."""


@dataclass(frozen=True)
class NamedPolicy:
    """One policy of a schedule, with what it needs."""

    name: str
    policy: Policy

    @cached_property
    def needs(self) -> list[str | Measurement]:
        needs = self.policy.needs
        return [needs] if isinstance(needs, str) else list(needs)

    @cached_property
    def measurements(self) -> list[Measurement]:
        """The needs that take passes through the model, with duplicates left out."""
        wanted = [need for need in self.needs if need != "tokens"]
        if not wanted:
            return []
        from d3ds.measure import resolve

        return resolve(wanted, self.name)

    @property
    def lane_tokens(self) -> int | None:
        """The tokens in a lane, or None if the policy plans whole windows."""
        has_lanes = self.policy.kind == "group" and all(need == "tokens" for need in self.needs)
        return self.policy.lane_tokens if has_lanes else None


class Schedule:
    """The policies of a `schedule:` section, loaded. `where` goes before its keys in errors."""

    def __init__(self, settings: ScheduleConfig, where: str = "schedule.") -> None:
        self.settings, self._where = settings, where
        try:
            policies, self._given = choosing.make_policies(
                settings.policies, settings.model_extra or {}
            )
        except ValidationError as error:
            raise D3dsError(where + describe_error(error, misplaced_key_hint)) from None
        except ValueError as error:
            raise D3dsError(f"{where.rstrip('.: ')}: {error}") from error
        names = map(choosing.name_of, settings.policies)
        self.policies = [NamedPolicy(*pair) for pair in zip(names, policies, strict=True)]
        self.window = settings.window or choosing.default_window(policies)
        self.oversample = settings.oversample if policies[0].kind == "select" else 1
        """Samples that are drawn for each that is trained on."""
        self._has_lanes = self.policies[0].lane_tokens is not None
        self.pool = settings.pool if self._has_lanes else 1
        """Samples that the first policy chooses from for each that is trained on."""
        if self.pool > 1 and settings.shadow:
            raise D3dsError(f"{where}pool: it changes the draw, so it cannot be a shadow")
        self.follows = policies[0].follows
        self.keeps_order = all(policy.keeps_order for policy in policies)
        self.signature = self._signature()
        """Everything that can change a plan, including the code of a user's policies."""

    def with_window(self, window: int) -> "Schedule":
        defaults = {"policy": self.settings.policy, "window": window}
        return Schedule(self.settings.with_defaults(defaults), self._where)

    def identity(self) -> dict[str, int | None]:
        """Return the settings that a run cannot change. None stands for one that is off."""
        factors = {"oversample": self.oversample, "pool": self.pool}
        sizes = {"window": self.window, "sketch_dim": self.settings.sketch_dim}
        return sizes | {key: value if value > 1 else None for key, value in factors.items()}

    def length_at(self, start: int) -> int:
        """Return the most steps in the window that begins at this step."""
        return min(self.window, _FIRST_WINDOW) if self._has_lanes and not start else self.window

    def count_windows(self, order: Order, start: int, stop: int) -> int:
        """Count the windows that these steps of `order` are planned in."""
        first = min(start + self.length_at(start), stop) if self._has_lanes and not start else start
        return order.count_windows(start, first, self.window) + order.count_windows(
            first, stop, self.window
        )

    @property
    def measurements(self) -> list[Measurement]:
        return [measurement for named in self.policies for measurement in named.measurements]

    @property
    def reads_tokens(self) -> bool:
        return any("tokens" in named.needs for named in self.policies)

    @property
    def reads_watched(self) -> bool:
        return any(measurement.needs_watch for measurement in self.measurements)

    @property
    def watches(self) -> bool:
        return self.settings.watch or self.reads_watched

    @property
    def reads_target(self) -> bool:
        return self.watches or any(
            {"target_gradient", "candidate_score"} & m.arrays.keys() for m in self.measurements
        )

    def code(self) -> str | None:
        """Hash the code of a user's policies and measurements, if there are any."""
        own = [named for named in self.policies if not choosing.is_built_in(named.name)]
        objects = [each for named in own for each in (named.policy, *named.needs)]
        return code_digest(objects) if own else None

    def describe(self) -> str:
        pool = f", from a pool of {self.pool}" if self.pool > 1 else ""
        names = (
            named.name + (f" ({', '.join(details)})" if (details := named.policy.details()) else "")
            for named in self.policies
        )
        return " then ".join(names) + pool

    def check(self, run: RunInfo) -> None:
        for named in self.policies:
            parts: list[Policy | Measurement] = [named.policy, *named.measurements]
            for part in parts:
                try:
                    part.check(run)
                except D3dsError as error:
                    raise D3dsError(f"{self._where.rstrip('.: ')}: {error}") from error

    def uses(self) -> list[tuple[str, Any, str | None]]:
        """List each key that is no default, with its value and any reason why it is unused."""
        used = {"policy", "window", "watch", *(_OF_WATCH if self.watches else ())}
        if not self.keeps_order:
            used |= {"shadow"}
        if self.oversample > 1:
            used |= {"oversample"}
        if self.pool > 1:
            used |= {"pool"}
        if self.measurements:
            used |= {"max_overhead", "step_size"}
        if any(spec.prunable for m in self.measurements for spec in m.arrays.values()):
            used |= {"sketch_dim", "keep_sketches"}
        for entry, named in zip(self.settings.policies, self.policies, strict=True):
            if not choosing.is_built_in(entry):
                used |= {"step_size", "sketch_dim", "keep_sketches"}  # it may read them itself
            if entry is not named.policy:  # else it came with its settings
                keys = settings_of(type(named.policy)).model_fields.keys()
                used |= keys - named.policy.unused_settings()
        reason = f"the policy {self.describe()} does not read it"
        reasons = dict.fromkeys(_OF_WATCH, "watch is off")
        changed = self._changed().items()
        return [(k, value, None if k in used else reasons.get(k, reason)) for k, value in changed]

    def passes(self, batch_size: int, ranks: int = 1, steps: int | None = None) -> float:
        """Return what measuring adds to a step, in forward and backward passes over a batch."""
        shapes = self._shapes(batch_size, ranks, steps or self.window)
        return sum(measurement.passes(shape) for measurement, shape in shapes)

    def measured_share(self, batch_size: int) -> float:
        """Return the share of the windows that `max_overhead` pays for.

        It is counted for one rank, so that no change of world size changes the choice.
        """
        shapes, budget = self._shapes(batch_size, 1, self.window), self.settings.max_overhead
        passes = sum(measurement.budgeted_passes(shape) for measurement, shape in shapes)
        return 1.0 if budget is None or passes <= budget else budget / passes

    def is_measured(self, window: int, batch_size: int) -> bool:
        """A window is measured once those before it have saved up for it."""
        share = self.measured_share(batch_size)
        return math.floor((window + 1) * share) > math.floor(window * share)

    def store_bytes(self, batch_size: int, windows: int, steps: int) -> int:
        """Estimate the store's size for `windows` of up to `steps` steps, uncompressed."""
        drawn = batch_size * self.oversample
        shape = WindowShape(steps, batch_size, drawn, self.settings.sketch_dim)
        kept, pruned = LINE_BYTES + 8 * steps * (batch_size + 1), 0
        if self.pool > 1:
            kept += 8 * steps * batch_size * (2 * self.pool - 1)
        for named in self.policies:
            kept += 8 * steps * {"select": 2 * drawn, "group": batch_size}.get(named.policy.kind, 0)
            kept += sum(spec.bytes(shape) for spec in named.policy.arrays.values())
        for measurement, own in self._shapes(batch_size, 1, steps):
            kept += sum(s.bytes(own) for s in measurement.arrays.values() if not s.prunable)
            pruned += measurement.stored_bytes(own)
        return windows * kept + min(windows, self.settings.keep_sketches or windows) * pruned

    def _shapes(
        self, batch_size: int, ranks: int, steps: int
    ) -> list[tuple[Measurement, WindowShape]]:
        shapes = []
        for named in self.policies:
            drawn = batch_size * (self.oversample if named.policy.kind == "select" else 1)
            shape = WindowShape(steps, batch_size, drawn, self.settings.sketch_dim, ranks)
            shapes += [(measurement, shape) for measurement in named.measurements]
        return shapes

    def _changed(self) -> dict[str, Any]:
        """Return the policy, the window, and the other settings that differ from their defaults."""
        own, fields = dict(self.settings), ScheduleConfig.model_fields.items()
        changed = {key: own[key] for key, field in fields if own[key] != field.default}
        return {"policy": own["policy"]} | changed | {"window": self.window} | self._given

    def _signature(self) -> str:
        left_out = _NOT_HASHED + (() if self.reads_watched else _OF_WATCH)
        # Defaults are included, so that writing one out later changes nothing.
        settings = choosing.defaults(self.settings.policies, self._given) | self._changed()
        values = {key: value for key, value in settings.items() if key not in left_out}
        if (code := self.code()) is not None:
            values["policy"] = [code] + [
                [type(named.policy).__name__, vars(named.policy)] for named in self.policies
            ]
        return to_json(dict(sorted(values.items())), fallback=_plain).decode()


def _plain(value: Any) -> Any:
    """Make any value JSON. One whose repr holds its address will match no stored plan."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [type(value).__name__, vars(value)] if isinstance(value, Measurement) else repr(value)
