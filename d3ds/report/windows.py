"""Reading a run's stores: totals over all windows, and the arrays of evenly spaced ones."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.policies.diagnostics import diagnose
from d3ds.run.aside import has_store, stores_of
from d3ds.run.timeline import Timeline
from d3ds.store.log import Commit, DamageError
from d3ds.store.reader import Store

MOST_WINDOWS = 400
MOST_COLOURS = 8
_MOST_FINE_SOURCES = 24
LARGEST_PICTURE = 128  # batches a side; a longer window is shown in means of neighbours
_MATRIX_BYTES = 2_000_000
_OTHERS = "all others"


@dataclass(frozen=True)
class OrderedWindow:
    """A window that has an advantage matrix."""

    stage: str
    index: int
    first_step: int
    """The window's first step in the whole run, counted from 0."""
    advantage: np.ndarray
    order: np.ndarray
    figures: dict[str, float]
    shares: np.ndarray | None
    """Each source's share of each batch, as [L, sources] in the order of the matrix's rows."""
    fine_shares: np.ndarray | None = None
    """The same shares, for the longer list `Windows.fine_sources`."""


@dataclass
class Windows:
    """What the report shows of a run's windows."""

    identity: dict[str, Any] = field(default_factory=dict)
    batch_sizes: list[int] = field(default_factory=list)
    count: int = 0
    with_matrix: int = 0
    trained_steps: int = 0
    seconds: Counter[str] = field(default_factory=Counter)
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    """The names of the windows that fell back to a shuffle, by reason."""
    damage: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    """One source for each colour. If the run has more, the last groups the smaller ones."""
    fine_sources: list[str] = field(default_factory=list)
    """A longer list of the same kind, for the influence grid."""
    ordered: list[OrderedWindow] = field(default_factory=list)
    along: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """The first step of some windows, with the sources' shares in each trained step."""


def window_name(stage: str, index: int) -> str:
    return f"{stage}, window {index}" if stage else f"window {index}"


def read_windows(
    path: Path, timeline: Timeline, wanted: tuple[int, ...] = (), since: int = 0
) -> Windows:
    """Read the windows after step `since`. The matrices of those in `wanted` are always read."""
    steps_before, stores = stores_of(path) if has_store(path) else (0, {})
    listed = {name: store.attributes for name, store in stores.items()} | timeline.stages
    sources = [source for stage in listed.values() for source in stage.get("sources", [])]
    windows = Windows(
        trained_steps=steps_before,
        sources=_largest(sources, MOST_COLOURS),
        fine_sources=_largest(sources, _MOST_FINE_SOURCES),
    )
    total = max(sum(len(store.log) for store in stores.values()), 1)
    for stage, store in stores.items():
        windows.identity = store.identity
        if store.identity.get("context_ramp"):  # its rows are pieces of samples
            windows.batch_sizes.append(store.identity["batch_size"])
        else:
            windows.batch_sizes += [size for _, size in store.batch_sizes()]
        first = store.windows_before(since - windows.trained_steps) if since else 0
        share, matrices = len(store.log) / total, _add_totals(windows, stage, store, first)
        side = min(store.identity["window"], LARGEST_PICTURE)
        row = side * (2 if side < store.identity["window"] else 1) + 2 * MOST_COLOURS  # in bytes
        room = min(_MATRIX_BYTES // (side * row), MOST_WINDOWS)
        room = min(room, max(10**8 // store.identity["window"] ** 2, 1))  # or reading is slow
        with_matrix = {*_spread(matrices, math.ceil(room * share)), *set(wanted) & set(matrices)}
        held = list(range(max(first - 1, 0), len(store.log)))  # one window may span `since`
        mixed = set(_spread(held, math.ceil(MOST_WINDOWS * share)))
        reader = _WindowReader(windows, stage, store, listed[stage])
        for index in sorted(with_matrix | mixed):
            try:
                reader.read(store.commit(index), index in with_matrix, index in mixed)
            except DamageError as error:
                windows.damage.append(str(error))
        windows.trained_steps += reader.trained
    return windows


def _add_totals(windows: Windows, stage: str, store: Store, first: int) -> list[int]:
    """Add a stage's counts and times to `windows`, and list its matrices from window `first` on."""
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
        if "advantage" in outline.chunks and index >= first:
            matrices.append(index)
    windows.with_matrix += len(matrices)
    return matrices


def _spread(items: list[int], most: int) -> list[int]:
    indices = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[index] for index in indices]


def _largest(sources: list[tuple[str, int]], most: int) -> list[str]:
    sizes: Counter[str] = Counter()
    for name, size in sources:
        sizes[name] = max(sizes[name], size)
    if len(sizes) <= most:
        return list(sizes)
    largest = dict(sizes.most_common(most - 1))
    return [*(name for name in sizes if name in largest), _OTHERS]


class _WindowReader:
    """Reads single windows of one stage."""

    def __init__(self, windows: Windows, stage: str, store: Store, listed: dict[str, Any]) -> None:
        self._windows, self._stage, self._store = windows, stage, store
        self._first_step = listed.get("first_step", windows.trained_steps)
        self._names = [name for name, _ in listed.get("sources", [])]
        self._ends = np.cumsum([size for _, size in listed.get("sources", [])])
        try:
            self.trained = store.progress()["trained_steps"]
        except DamageError as error:
            self.trained = store.planned_steps()
            windows.damage.append(str(error))

    def read(self, commit: Commit, with_matrix: bool, for_mix: bool) -> None:
        store, first_step = self._store, self._first_step + commit.first_step
        windows, samples = self._windows, store.read(commit, "samples") if self._names else None
        if for_mix and samples is not None and commit.first_step < self.trained:
            trained = samples[: min(self.trained, store.steps_of(commit).stop) - commit.first_step]
            windows.along.append((first_step, self._shares(trained, windows.sources)))
        if not with_matrix:
            return
        advantage, order = store.read(commit, "advantage"), store.read(commit, "order")
        by_row = None if samples is None else samples[np.argsort(order)]
        if "shadow_order" in commit.chunks:  # what was trained on may not be what was measured
            order = store.read(commit, "shadow_order")
            by_row = None if {"grouping", "selection"} & commit.chunks.keys() else by_row
        figures = diagnose(advantage, order)
        if "agreement" in commit.chunks:
            figures["agreement"] = float(store.read(commit, "agreement"))
        shares = [
            None if by_row is None else self._shares(by_row, shown)
            for shown in (windows.sources, windows.fine_sources)
        ]
        windows.ordered.append(
            OrderedWindow(
                self._stage, commit.window, first_step, advantage, order, figures, *shares
            )
        )

    def _shares(self, samples: np.ndarray, shown: list[str]) -> np.ndarray:
        """Return shares as [batches, shown]. The last of `shown` takes all unlisted sources."""
        columns = {name: number for number, name in enumerate(shown)}
        column_of = np.array([columns.get(name, len(shown) - 1) for name in self._names])
        sources = np.searchsorted(self._ends, samples, side="right").clip(max=len(self._ends) - 1)
        cells = column_of[sources] + len(shown) * np.arange(len(samples))[:, None]
        counts = np.bincount(cells.ravel(), minlength=len(samples) * len(shown))
        return counts.reshape(len(samples), -1) / samples.shape[1]
