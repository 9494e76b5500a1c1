"""What a run's stores say: totals over all windows, and a closer look at evenly spaced ones."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.policies.diagnostics import diagnose
from d3ds.run.timeline import Timeline
from d3ds.store.arrays import METADATA
from d3ds.store.log import Commit, DamageError
from d3ds.store.reader import Store, find_root, open_stages

MOST_WINDOWS = 400
MOST_DOMAINS = 8
LARGEST_PICTURE = 128  # batches a side; a longer window is shown in means of neighbours
_MATRIX_BYTES = 2_000_000
_OTHERS = "all others"


@dataclass(frozen=True)
class Ordered:
    """A window that has an advantage matrix."""

    stage: str
    index: int
    first_step: int
    """In the whole run, from 0."""
    advantage: np.ndarray
    order: np.ndarray
    figures: dict[str, float]
    shares: np.ndarray | None
    """[L, domains], by the matrix's rows."""


@dataclass
class Windows:
    identity: dict[str, Any] = field(default_factory=dict)
    count: int = 0
    with_matrix: int = 0
    trained_steps: int = 0
    seconds: Counter[str] = field(default_factory=Counter)
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    """By reason, the windows' names."""
    damage: list[str] = field(default_factory=list)
    domains: list[str] = field(default_factory=list)
    ordered: list[Ordered] = field(default_factory=list)
    along: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """For some windows: the first step, and the domains' shares in each trained step."""


def window_name(stage: str, index: int) -> str:
    return f"{stage}, window {index}" if stage else f"window {index}"


def read_windows(path: Path, timeline: Timeline, wanted: tuple[int, ...] = ()) -> Windows:
    """`wanted` are windows to look at in any case, in each stage that has them."""
    windows = Windows(domains=_largest_domains(timeline))
    stores = open_stages(path) if (find_root(path) / METADATA).exists() else {}
    total = max(sum(len(store.log) for store in stores.values()), 1)
    for stage, store in stores.items():
        windows.identity = store.identity
        share, matrices = len(store.log) / total, _add_totals(windows, stage, store)
        side = min(store.identity["window"], LARGEST_PICTURE)
        room = min(_MATRIX_BYTES // (side * (side + 2 * MOST_DOMAINS)), MOST_WINDOWS)
        room = min(room, max(10**8 // store.identity["window"] ** 2, 1))  # or reading is slow
        closer = {*_spread(matrices, math.ceil(room * share)), *set(wanted) & set(matrices)}
        mixed = set(_spread(list(range(len(store.log))), math.ceil(MOST_WINDOWS * share)))
        look = _Look(windows, stage, store, timeline.stages.get(stage))
        for index in sorted(closer | mixed):
            try:
                look.at(store.commit(index), index in closer, index in mixed)
            except DamageError as error:
                windows.damage.append(str(error))
        windows.trained_steps += look.trained
    return windows


def _add_totals(windows: Windows, stage: str, store: Store) -> list[int]:
    """Returns the windows that have a matrix."""
    matrices = []
    for index, outline in enumerate(store.log.outlines()):
        windows.count += 1
        if outline is None:
            windows.damage.append(f"line {index + 1} of {store.log.path} is damaged")
            continue
        for name, seconds in outline.seconds.items():
            windows.seconds[name] += seconds  # type: ignore[assignment]
        if outline.fallback is not None:
            windows.fallbacks.setdefault(outline.fallback, []).append(window_name(stage, index))
        if "advantage" in outline.chunks:
            matrices.append(index)
    windows.with_matrix += len(matrices)
    return matrices


def _spread(items: list[int], most: int) -> list[int]:
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[place] for place in places]


def _largest_domains(timeline: Timeline) -> list[str]:
    sizes: Counter[str] = Counter()
    for stage in timeline.stages.values():
        for name, size in stage["sources"]:
            sizes[name] = max(sizes[name], size)
    if len(sizes) <= MOST_DOMAINS:
        return list(sizes)
    largest = dict(sizes.most_common(MOST_DOMAINS - 1))
    return [*(name for name in sizes if name in largest), _OTHERS]


class _Look:
    """Reads single windows of one stage."""

    def __init__(
        self, windows: Windows, stage: str, store: Store, listed: dict[str, Any] | None
    ) -> None:
        self._windows, self._stage, self._store = windows, stage, store
        self._first_step = listed["first_step"] if listed else windows.trained_steps
        sources, domains = listed["sources"] if listed else [], windows.domains
        self._ends = np.cumsum([size for _, size in sources])
        self._domain_of = np.array([domains.index(n) if n in domains else -1 for n, _ in sources])
        try:
            self.trained = store.progress()["trained_steps"]
        except DamageError as error:
            self.trained = store.planned_steps()
            windows.damage.append(str(error))

    def at(self, commit: Commit, closely: bool, for_domains: bool) -> None:
        store, first_step = self._store, self._first_step + commit.first_step
        shares = self._shares(store.read(commit, "samples")) if len(self._ends) else None
        if for_domains and shares is not None and commit.first_step < self.trained:
            self._windows.along.append((first_step, shares[: self.trained - commit.first_step]))
        if not closely:
            return
        advantage, order = store.read(commit, "advantage"), store.read(commit, "order")
        by_row = None if shares is None else shares[np.argsort(order)]
        if "shadow_order" in commit.chunks:  # what was trained on may not be what was measured
            order = store.read(commit, "shadow_order")
            by_row = None if {"grouping", "selection"} & commit.chunks.keys() else by_row
        figures = diagnose(advantage, order)
        if "agreement" in commit.chunks:
            figures["agreement"] = float(store.read(commit, "agreement"))
        self._windows.ordered.append(
            Ordered(self._stage, commit.window, first_step, advantage, order, figures, by_row)
        )

    def _shares(self, samples: np.ndarray) -> np.ndarray:
        sources = np.searchsorted(self._ends, samples, side="right").clip(max=len(self._ends) - 1)
        count = len(self._windows.domains)
        domains = self._domain_of[sources] % count
        return np.stack([(domains == number).mean(axis=1) for number in range(count)], axis=1)
