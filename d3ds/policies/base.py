"""The base class of policies, and the plan that a policy returns."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal, cast

import numpy as np
from pydantic import ConfigDict, create_model

from d3ds.config.policies import PolicySettings, annotated_fields
from d3ds.config.section import Section
from d3ds.window import Arrays, ArraySpec, Measurement, RunInfo, Window


@dataclass(frozen=True)
class Plan:
    """A policy's result. The planner applies `selection`, then `grouping`, then `order`."""

    order: np.ndarray | None = None
    """[L] The window's rows in training order. By default they keep their order."""
    grouping: np.ndarray | None = None
    """[L, B] New batches, as indices into the flattened window. Each index occurs once."""
    selection: np.ndarray | None = None
    """A selector lists column indices for each row. The first `batch_size` are trained on."""
    findings: Arrays = field(default_factory=dict)
    """These arrays are stored beside the order."""
    memory: Arrays = field(default_factory=dict)
    """These arrays reach later windows and checkpoints. A policy must keep no other state."""
    fallback: str | None = None
    """The reason why the policy gave up, in which case the window stays as it was drawn."""


class Policy(PolicySettings):
    """A policy decides a window's order. Subclass it, list what it `needs`, and write `plan`.

    Its settings are its annotated class attributes or, if it has an `__init__`, that method's
    keywords. A config gives them as keys of `schedule`.
    """

    kind: ClassVar[Literal["select", "group", "order"]] = "order"
    """A list of policies runs the selector first, then those that group, then those that order."""
    needs: Sequence[str | Measurement] = ()
    """The measurements that `plan` reads: names such as `gradient`, or `Measurement` objects."""
    arrays: ClassVar[Mapping[str, ArraySpec]] = MappingProxyType({})
    """The storage format of findings and memory. Unlisted arrays are stored as they are."""
    plans_ahead: ClassVar[bool] = False
    """Whether `plan` may run in a second thread while the previous window trains. The policy must
    then need only `tokens`, read no `step_size` and draw no global random numbers."""
    lane_tokens: int | None = None
    """A grouping policy that needs only `tokens` may set this, to be planned by all ranks at once.

    Each batch is then cut into lanes, which are fixed columns of at least this many tokens. `plan`
    gets one lane as its window, on any rank. Annotate it in a subclass to make it a setting.
    """
    keeps_order: ClassVar[bool] = False
    """Whether the policy leaves every window as it was drawn."""

    def __init__(self, **settings: Any) -> None:
        checked = settings_of(type(self)).parse(settings, where=f"{type(self).__name__}: ")
        vars(self).update(checked)

    def plan(self, window: Window) -> Plan:
        """Plan a window, on rank 0 unless it is a lane. The same window must give the same plan."""
        raise NotImplementedError

    def check(self, run: RunInfo) -> None:
        """Raise `D3dsError` if the policy cannot work in this run."""

    @property
    def default_window(self) -> int:
        """A selector plans one step at a time, so that it chooses at the current weights."""
        return 1 if self.kind == "select" else super().default_window

    @property
    def follows(self) -> Path | None:
        """The run whose stored order replaces the shuffle, if there is one."""
        return None

    def unused_settings(self) -> set[str]:
        """Return the names of the settings that have no effect, given the others."""
        return set()

    def details(self) -> list[str]:
        """Return the words that `d3ds check` and the report print after the policy's name."""
        return []


class _Settings(Section):
    model_config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())


def settings_of(kind: type[Policy]) -> type[Section]:
    """Return the schema of a policy's settings."""
    return _schema(cast(Hashable, kind))  # mypy mistakes the class's hash for its instances'


@cache
def _schema(kind: Any) -> type[Section]:
    fields: dict[str, Any] = {}
    if kind.__init__ is Policy.__init__:
        found = annotated_fields(kind)
        for base in reversed(kind.__mro__):
            for name in inspect.get_annotations(base) if base is not Policy else ():
                if name in found and (name == "lane_tokens" or not hasattr(Policy, name)):
                    fields[name] = found[name]
    else:
        for name, given in inspect.signature(kind, eval_str=True).parameters.items():
            if given.kind in (given.POSITIONAL_OR_KEYWORD, given.KEYWORD_ONLY):
                hint = Any if given.annotation is given.empty else given.annotation
                fields[name] = (hint, ... if given.default is given.empty else given.default)
    return create_model(kind.__name__, __base__=_Settings, **fields)
