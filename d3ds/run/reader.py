"""`d3ds.open_run`: a run's metrics, ledger and sketches as arrays. It imports no user's code."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from d3ds.config.section import local_path, unknown_key_hint
from d3ds.errors import D3dsError
from d3ds.rows import codes_of, pieces_in, samples_of
from d3ds.run.timeline import read_timeline
from d3ds.run.watched import Watched
from d3ds.store.log import Commit, DamageError
from d3ds.store.losses import LossLog
from d3ds.store.reader import MIX_WEIGHTS, STORE_NAME, Store, open_stages


def open_run(path: str | os.PathLike[str]) -> "Run":
    """Open a run's folder, or the `store` of `attach`. It may still be training.

    Raises:
        D3dsError: If it is no run. Reading raises it for anything that is damaged.
    """
    return Run(local_path(path, "open_run"))


class Run:
    """What a run has trained so far. Each part is read when it is first used, and then kept.

    Row i of `ledger`, `ledger_sources` and `ledger_stages` is step i + 1.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.parent if path.name == STORE_NAME else path
        self._stores = open_stages(path)
        self._trained = {name: s.progress()["trained_steps"] for name, s in self._stores.items()}

    def __repr__(self) -> str:
        return f"<d3ds run {self.path}: {self.steps:,} steps>"

    @property
    def steps(self) -> int:
        return sum(self._trained.values())

    @property
    def stages(self) -> list[str]:
        """The stages' names in training order. A run without stages has none."""
        return [name for name in self._stores if name]

    @cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """The numbers of `metrics.jsonl` by name, such as `loss` or `valid/web/loss`.

        Each has a value for each logged step, and NaN where it was not measured. A run of your
        own loop has `step`, `loss` and `grad_norm` if it recorded them, and else none.
        """
        file = self.path / "metrics.jsonl"
        if not file.exists():
            return self._recorded_metrics()
        lines = file.read_bytes().split(b"\n")[:-1]  # less a torn one
        columns: dict[str, np.ndarray] = defaultdict(lambda: np.full(len(lines), np.nan))
        for row, line in enumerate(lines):
            try:
                for name, value in _numbers(json.loads(line)):
                    columns[name][row] = value
            except (ValueError, AttributeError):
                raise DamageError(f"{file}, line {row + 1} is damaged") from None
        counts: dict[str, np.ndarray] = {
            key: columns[key].astype(np.int64) for key in ("step", "tokens") if key in columns
        }
        return {**columns, **counts}

    @cached_property
    def ledger(self) -> np.ndarray:
        """[steps, batch size] the sample ids that each step trained on.

        Each stage numbers its samples from 0. A step with a smaller batch is padded with -1.
        """
        return samples_of(self._rows)

    @cached_property
    def ledger_pieces(self) -> np.ndarray:
        """Like `ledger`, with the number of the piece that each row held, from 0."""
        counts = self.pieces_per_sample[:, None]
        return np.where(self._rows < 0, -1, np.maximum(codes_of(self._rows), 1) - counts)

    @cached_property
    def pieces_per_sample(self) -> np.ndarray:
        """[steps] how many rows a context ramp cut each sample into; 1 for whole samples."""
        return np.array(list(map(pieces_in, self._rows)), np.int64)

    @cached_property
    def _rows(self) -> np.ndarray:
        sizes = (
            size
            for name, store in self._stores.items()
            for first, size in store.batch_sizes()
            if first < max(self._trained[name], 1)
        )
        width = max(sizes, default=0)
        rows, step = np.full((self.steps, width), -1), 0
        for name, store in self._stores.items():
            for ids in store.rows(0, self._trained[name]):
                rows[step, : len(ids)], step = ids, step + 1
        return rows

    @cached_property
    def sample_losses(self) -> np.ndarray:
        """Like `ledger`, with each sample's mean loss in that step; NaN where none is recorded."""
        losses, first = np.full(self.ledger.shape, np.nan, np.float32), 0
        for name, store in self._stores.items():
            log = LossLog(store.root)
            for step in range(self._trained[name]):
                if (records := log.samples(step)) is not None:
                    losses[first + step, : len(records)] = records["loss"]
            first += self._trained[name]
        return losses

    @cached_property
    def sources(self) -> list[str]:
        """Their names. Empty where `attach` was given a single dataset."""
        return list(dict.fromkeys(name for own in self._sources.values() for name, _ in own))

    @cached_property
    def ledger_sources(self) -> np.ndarray:
        """Like `ledger`, with each sample's index in `sources`; -1 where it has none."""
        found = np.full_like(self.ledger, -1)
        for number, listed in enumerate(self._sources.values()):
            own = (self.ledger_stages == number)[:, None] & (self.ledger >= 0)
            indices = np.array([*(self.sources.index(name) for name, _ in listed), -1])
            ends = np.cumsum([size for _, size in listed])
            found[own] = indices[np.searchsorted(ends, self.ledger[own], side="right")]
        return found

    @cached_property
    def ledger_stages(self) -> np.ndarray:
        """[steps] each step's index in `stages`."""
        return np.repeat(np.arange(len(self._trained)), list(self._trained.values()))

    def windows(self, stage: str | None = None) -> list[range]:
        """Return the steps of each planned window of the stage, counted from 0 in that stage."""
        store = self._store(stage)
        return list(map(store.steps_of, self._commits(store)))

    def array(self, name: str, window: int, stage: str | None = None) -> np.ndarray:
        """Read one stored array of one window, without padding, checked against the commit log."""
        store = self._store(stage)
        return store.read(store.commit(window + len(store.log) if window < 0 else window), name)

    def sketches(self, name: str = "gradient", stage: str | None = None) -> np.ndarray:
        """[steps, k] the checked sketch of each trained batch of the stage, in training order.

        A row is NaN where its window was not measured, or `keep_sketches` has removed it.
        """
        store, found = self._store(stage), None
        steps = store.progress()["trained_steps"]
        for commit in self._commits(store):
            if name not in commit.chunks or store.is_pruned(name, commit.window):
                continue
            rows = store.read(commit, name)
            if rows.ndim != 2 or len(rows) != commit.steps or f"{name}_again" in commit.chunks:
                raise D3dsError(f"{name} has no one row for each batch; read it with array()")
            if "shadow_order" in commit.chunks and {"grouping", "selection"} & commit.chunks.keys():
                raise D3dsError(f"a shadow's {name} is of other batches; read it with array()")
            if found is None:
                found = np.full((max(store.planned_steps(), steps), rows.shape[1]), np.nan, "f4")
            own = store.steps_of(commit)
            found[own.start : own.stop] = rows[store.read(commit, "order")][: len(own)]
        if found is None:
            raise D3dsError(f"{store.root} has no {name}: its policy did not measure that")
        return found[:steps]

    def mix_weights(self, stage: str | None = None) -> dict[str, np.ndarray]:
        """Return, by source, the weight that `mix.steer` gave it at each trained step.

        It is NaN for steps that were not steered.
        """
        store, name = self._store(stage), stage or next(iter(self._stores))
        names, steps = [source for source, _ in self._sources[name]], self._trained[name]
        weights = np.full((steps, len(names)), np.nan)
        for commit in self._commits(store):
            if MIX_WEIGHTS in commit.chunks:
                row = store.read(commit, MIX_WEIGHTS)  # shorter, before an amendment added sources
                weights[commit.first_step :][: commit.steps] = np.pad(
                    row, (0, len(names) - len(row))
                )
        if np.isnan(weights).all():
            raise D3dsError(f"{store.root} has trained no step with mix.steer")
        # A source that an amendment cut anew is listed once for each cut.
        return {name: weights[:, np.array(names) == name].sum(axis=1) for name in names}

    def watched(self, stage: str | None = None) -> Watched:
        """Open what `schedule.watch` saw in the stage: sketches, and figures by source."""
        store = self._store(stage)
        name = stage or next(iter(self._stores))
        return Watched(store, self._trained[name], [source for source, _ in self._sources[name]])

    @cached_property
    def _sources(self) -> dict[str, list[tuple[str, int]]]:
        listed = read_timeline(self.path).stages
        return {
            name: (listed.get(name) or store.attributes).get("sources", [])
            for name, store in self._stores.items()
        }

    def _recorded_metrics(self) -> dict[str, np.ndarray]:
        series = [LossLog(s.root).series(self._trained[name]) for name, s in self._stores.items()]
        loss, grad_norm = np.concatenate([np.empty((2, 0)), *series], axis=1)
        if np.isnan(loss).all():
            return {}
        return {"step": np.arange(1, self.steps + 1), "loss": loss, "grad_norm": grad_norm}

    def _store(self, stage: str | None) -> Store:
        if stage is None and len(self._stores) == 1:
            return next(iter(self._stores.values()))
        if stage not in self._stores:
            hint = unknown_key_hint(str(stage), self.stages) if self.stages else "it has no stages"
            raise D3dsError(f"{self.path} has no stage {stage!r}; {hint}")
        return self._stores[stage]

    @staticmethod
    def _commits(store: Store) -> Iterator[Commit]:
        return map(store.commit, range(len(store.log)))


class _Logged(msgspec.Struct, gc=False):
    """The part of a line of metrics that every d3ds has written."""

    step: int
    loss: float


def logged_losses(run: Path, steps: int) -> np.ndarray:
    """The loss of the first `steps` from `metrics.jsonl`, quickly. NaN where it has none."""
    losses, decode = np.full(steps, np.nan), msgspec.json.Decoder(_Logged).decode
    with suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as file:
        for text in file:
            with suppress(ValueError):
                if 0 < (line := decode(text)).step <= steps:
                    losses[line.step - 1] = line.loss
    return losses


def _numbers(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield prefix + key, value
