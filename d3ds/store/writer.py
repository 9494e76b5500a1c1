"""Writing a store, so that a kill at any moment leaves every committed window whole."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.errors import D3dsError
from d3ds.files import PARTIAL, copy_once, link_once, lock, sync, write_atomically, writing_to
from d3ds.rows import codes_of, samples_of, shifts_of
from d3ds.store.arrays import METADATA, WindowArray, write_group
from d3ds.store.log import OVERFLOW, Commit, DamageError
from d3ds.store.reader import (
    CODE_ARRAYS,
    FORMAT_VERSION,
    LEFT_OUT,
    LOG,
    PROGRESS,
    SKIPPED,
    Store,
    encode_progress,
    read_attributes,
    read_skips,
)
from d3ds.window import Arrays, ArraySpec


def list_stages(root: Path, stages: list[str]) -> None:
    """Make `root` the group of these stages' stores: those begun so far, in training order."""
    with writing_to(root):
        write_group(root, {"format_version": FORMAT_VERSION, "stages": stages})


def record_left_out(root: Path, is_left_out: np.ndarray) -> None:
    """Record which samples `order.subset` leaves out, as one bit for each."""
    content = io.BytesIO()
    np.save(content, np.packbits(is_left_out))
    with writing_to(root):
        write_atomically(root / LOG / LEFT_OUT, content.getvalue())


def record_skip(root: Path, step: int) -> None:
    with writing_to(root):
        write_atomically(root / LOG / SKIPPED, json.dumps(sorted(read_skips(root) | {step})))


def forget_skips(root: Path, trained: int) -> None:
    """Forget the skips among the steps that will be trained again."""
    skips = read_skips(root)
    if any(step >= trained for step in skips):
        with writing_to(root):
            write_atomically(
                root / LOG / SKIPPED, json.dumps(sorted(s for s in skips if s < trained))
            )


class StoreWriter(Store):
    """The one writer of a store. Opening an existing store changes nothing in it.

    `identity` and `sources` are for a store that it creates.
    """

    def __init__(
        self,
        root: Path,
        identity: dict[str, Any],
        keep_sketches: int | None,
        sources: Sequence[tuple[str, int]] = (),
    ) -> None:
        is_new = not (root / METADATA).exists()
        if is_new:
            _check_vacant(root)
        else:
            read_attributes(root)
        with writing_to(root):
            (root / LOG).mkdir(parents=True, exist_ok=True)
            holder = lock(root / LOG / "lock", wait=False)
            if holder is None:
                raise D3dsError(f"{root} is being written by another run")
            self._lock = holder
            if is_new and not (root / METADATA).exists():
                _create(root, identity, sources)
        try:
            super().__init__(root)
        except D3dsError:
            self.close()
            raise
        self._keep_sketches = keep_sketches
        self._capacity = 0
        try:
            self._progress = self.progress()
        except DamageError:  # never flushed, so a power cut may lose it; both counters catch up
            self._progress = {"trained_steps": 0, "pruned_windows": 0}

    def close(self) -> None:
        self._lock.close()

    @property
    def trained_steps(self) -> int:
        return self._progress["trained_steps"]

    def restate(self, identity: dict[str, Any], sources: Sequence[tuple[str, int]]) -> None:
        """Record what the sample ids are, which an amendment may have changed."""
        restated = {"identity": self.identity | identity, "sources": list(map(list, sources))}
        if identity["batch_size"] != self.identity["batch_size"]:  # it no longer tells the past's
            self._update(**restated, batch_sizes=list(map(list, self.batch_sizes())))
        self._update(**restated)

    def reserve(self, windows: int) -> None:
        """Size the arrays for this many windows, as they are next written."""
        self._capacity = windows

    def append(self, commit: Commit, arrays: Arrays, specs: Mapping[str, ArraySpec]) -> None:
        """Commit a window, in place of any that were committed from that index on."""
        with writing_to(self.root):
            self._update(format_version=FORMAT_VERSION)  # an older store's lines stay as they are
            self.discard_from(commit.window)
            earlier = [entry for entry in self.batch_sizes() if entry[0] < commit.first_step]
            self._record_sizes([*earlier, (commit.first_step, arrays["samples"].shape[1])])
            for name, value in _with_codes_apart(arrays).items():
                array = self._array_for(name, value, specs.get(name), commit.steps)
                array.grow(max(self._capacity, commit.window + 1), value.shape)
                commit.chunks[name] = [array.write(commit.window, value), *value.shape]
            self.log.append(commit)
            if self._keep_sketches is not None:
                self._prune(commit.window + 1 - self._keep_sketches)

    def record_trained(self, steps: int) -> None:
        if steps != self._progress["trained_steps"]:
            with writing_to(self.root):
                self._update_progress(trained_steps=steps)

    def copy_later_steps(self, steps: int, aside: Path) -> None:
        """Copy what the store holds beyond `steps` steps to a store `aside`, if there is any."""
        kept = self.windows_before(steps)
        if kept >= len(self.log) and steps >= self.trained_steps:
            return
        for chunk in self.root.glob("*/c.*"):  # the last kept window's ledger may go on
            if int(chunk.name.split(".")[1]) >= kept - (
                chunk.parent.name in ("samples", *CODE_ARRAYS["samples"])
            ):
                link_once(chunk, aside / chunk.relative_to(self.root))
        logs = (
            self.root / LOG / name for name in (self.log.path.name, OVERFLOW, PROGRESS, SKIPPED)
        )
        for path in [self.root / METADATA, *self.root.glob(f"*/{METADATA}"), *logs]:
            copy_once(path, aside / path.relative_to(self.root))

    def cut_back(self, steps: int) -> None:
        """End the ledger after `steps` steps. After a kill, the same call finishes the work."""
        kept = self.windows_before(steps)
        pruned = min(self._progress["pruned_windows"], kept)
        self._update_progress(trained_steps=steps, pruned_windows=pruned)
        sync(self.root / LOG / PROGRESS)
        self._forget_sizes_after(kept)
        self.log.truncate(kept)
        for chunk in list(self.root.glob("*/c.*")):
            if int(chunk.name.split(".")[1]) >= kept:
                chunk.unlink()
        forget_skips(self.root, steps)

    def _record_sizes(self, sizes: Sequence[tuple[int, int]]) -> None:
        changes = [[next(same)[0], size] for size, same in groupby(sizes, lambda entry: entry[1])]
        if changes != list(map(list, self.batch_sizes())):
            self._update(batch_sizes=changes)

    def _forget_sizes_after(self, windows: int) -> None:
        """Drop the batch sizes that began with later windows, before those go."""
        if 0 < windows < len(self.log) and len(sizes := self.batch_sizes()) > 1:
            with suppress(DamageError):  # the next commit then drops them
                last = self.commit(windows - 1).first_step
                self._record_sizes([entry for entry in sizes if entry[0] <= last])

    def _update(self, **attributes: Any) -> None:
        if self.attributes | attributes != self.attributes:
            self.attributes |= attributes | {"format_version": FORMAT_VERSION}
            self.identity = self.attributes["identity"]
            with writing_to(self.root):
                write_group(self.root, self.attributes)

    def _update_progress(self, **counters: int) -> None:
        """Write in place and do not flush: this runs at every step, also on a full disk."""
        self._progress |= counters
        descriptor = os.open(self.root / LOG / PROGRESS, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, encode_progress(self._progress))
        finally:
            os.close(descriptor)

    def _array_for(
        self, name: str, value: np.ndarray, spec: ArraySpec | None, steps: int
    ) -> WindowArray:
        """A new array has room for a window of full length, wherever an axis counts steps."""
        if name not in self._arrays and not (self.root / name / METADATA).exists():
            spec = spec or ArraySpec(("steps",) if value.shape[:1] == (steps,) else ())
            shape = list(value.shape)
            for axis, size in enumerate(spec.shape[: value.ndim]):
                if size == "steps":
                    shape[axis] = max(shape[axis], self.identity["window"])
            attributes = {"prunable": spec.prunable}
            self._arrays[name] = WindowArray.create(
                self.root / name, shape, value.dtype, attributes
            )
        array = self.array(name)
        if value.ndim != len(array.shape) or not np.can_cast(value.dtype, array.dtype, "same_kind"):
            raise D3dsError(
                f"{array.folder} holds {array.dtype.name} with {len(array.shape)} axes, and a "
                f"policy now gives {value.dtype.name} with {value.ndim}. Give that another name."
            )
        return array

    def _all_arrays(self) -> dict[str, WindowArray]:
        names = [path.parent.name for path in self.root.glob(f"*/{METADATA}")]
        return {name: self.array(name) for name in names if name != LOG}

    def discard_from(self, window: int) -> None:
        """Take back the commits first, then their chunks, and those of a torn commit."""
        committed = len(self.log)
        self._forget_sizes_after(window)
        self.log.truncate(window)
        for array in self._all_arrays().values():
            for stale in range(window, committed + 1):
                array.remove(stale)
        if self._progress["pruned_windows"] > window:
            self._update_progress(pruned_windows=window)

    def _prune(self, windows: int) -> None:
        pruned = self._progress["pruned_windows"]
        if windows <= pruned:
            return
        # Recorded first, so that a kill leaves a spare chunk and never a missing one.
        self._update_progress(pruned_windows=windows)
        for name, array in self._all_arrays().items():
            if self.is_prunable(name):
                for window in range(max(pruned - 1, 0), windows):
                    array.remove(window)


def _with_codes_apart(arrays: Arrays) -> Arrays:
    """Split the rows' ids into sample ids and codes, for any reader of Zarr."""
    apart = dict(arrays)
    for name in filter(arrays.__contains__, CODE_ARRAYS):
        apart[name] = samples_of(ids := arrays[name])
        pairs = zip(CODE_ARRAYS[name], (codes_of(ids), shifts_of(ids)), strict=True)
        apart |= {own: codes for own, codes in pairs if codes.any()}
    return apart


def _check_vacant(root: Path) -> None:
    """Refuse a folder that holds more than a killed `_create` leaves."""
    if root.is_file():
        raise D3dsError(f"{root} is a file, and a sketch store is a folder")
    commits = root / LOG / "commits.jsonl"
    if commits.is_file() and commits.stat().st_size:
        raise DamageError(f"{root / METADATA} is missing")
    ours = {LOG, "lock", METADATA, PROGRESS, commits.name}
    for path in root.rglob("*"):
        if path.name.removesuffix(PARTIAL) not in ours:
            raise D3dsError(f"{root} is not a sketch store: it holds {path.relative_to(root)}")


def _create(root: Path, identity: dict[str, Any], sources: Sequence[tuple[str, int]]) -> None:
    # The log's folder is an empty group, so that Zarr lists the store without complaint.
    write_group(root / LOG)
    write_atomically(root / LOG / "commits.jsonl", b"")
    write_atomically(
        root / LOG / PROGRESS, encode_progress({"trained_steps": 0, "pruned_windows": 0})
    )
    attributes = {"format_version": FORMAT_VERSION, "identity": identity, "sources": list(sources)}
    write_group(root, attributes)
