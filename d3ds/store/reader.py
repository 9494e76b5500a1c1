"""Reading a store. Every read is checked against the commit log."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from d3ds import migrations
from d3ds.errors import D3dsError
from d3ds.files import check_version
from d3ds.rows import first_pieces, row_ids, samples_of
from d3ds.store.arrays import METADATA, WindowArray, read_json
from d3ds.store.log import Commit, CommitLog, DamageError, checksum

FORMAT_VERSION = 3
STORE_NAME = "sketches.zarr"
MIX_WEIGHTS = "mix_weights"  # the array of a steered window's weights
CODE_ARRAYS = {"samples": ("pieces", "shifts"), "left_out": ("left_out_pieces", "left_out_shifts")}
"""For each array of sample ids, the arrays of its rows' codes. A window without any lacks them."""
LOG = "log"
LEFT_OUT = "left_out.npy"
PROGRESS = "progress.json"
SOURCES = "sources.json"
TEXTS = "texts.json"
SKIPPED = "skipped.json"
_STEPS_PER_PIECE = 1024


def find_root(path: Path) -> Path:
    """Return the store that `path` means: a run folder, or the store itself."""
    return path / STORE_NAME if (path / STORE_NAME).exists() else path


def read_attributes(root: Path) -> dict[str, Any]:
    if not (root / METADATA).is_file():
        raise D3dsError(f"{root} is not a d3ds run or sketch store")
    metadata = read_json(root / METADATA)
    attributes = metadata.get("attributes", {}) if isinstance(metadata, dict) else {}
    check_version(root, attributes, FORMAT_VERSION)
    return dict(attributes)


def stored_identity(root: Path) -> dict[str, Any] | None:
    """Return the identity of the run that the store belongs to, or None without a store."""
    return read_attributes(root).get("identity") if (root / METADATA).is_file() else None


def read_skips(root: Path) -> set[int]:
    path = root / LOG / SKIPPED
    return set(read_json(path)) if path.exists() else set()


def encode_progress(counters: dict[str, int]) -> bytes:
    """Encode the counters with their checksum, at a fixed length that one disk sector holds."""
    sealed = {**counters, "crc32c": checksum(json.dumps(counters).encode())}
    return json.dumps(sealed).encode().ljust(255) + b"\n"


class Store:
    """The arrays and the commit log of one run, or of one stage."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.attributes = read_attributes(root)
        if "identity" not in self.attributes:
            raise D3dsError(f"{root} holds the stages of a run; name one, as {root}/STAGE")
        self.identity: dict[str, Any] = self.attributes["identity"]
        self.log = CommitLog(root / LOG / "commits.jsonl")
        self._arrays: dict[str, WindowArray] = {}

    def progress(self) -> dict[str, int]:
        """Return `trained_steps`, and `pruned_windows`: how many have lost their sketches."""
        path = self.root / LOG / PROGRESS
        sealed = read_json(path)
        fields = sealed.items() if isinstance(sealed, dict) else ()
        counters = {key: value for key, value in fields if key != "crc32c"}
        if json.loads(encode_progress(counters)) != sealed:
            raise DamageError(f"{path} is damaged")
        return counters

    def array(self, name: str) -> WindowArray:
        if name not in self._arrays:
            self._arrays[name] = WindowArray(self.root / name)
        return self._arrays[name]

    def commit(self, window: int) -> Commit:
        if not 0 <= window < len(self.log):
            raise D3dsError(f"{self.root} holds {len(self.log)} windows, and no window {window}")
        return self.log.read(window)

    def read(self, commit: Commit, name: str) -> np.ndarray:
        """Read one array of one window, without its padding."""
        if name not in commit.chunks:
            reason = commit.fallback or "its policy did not measure that"
            raise D3dsError(f"{self.root}: window {commit.window} has no {name}: {reason}")
        expected_checksum, *shape = commit.chunks[name]
        try:
            array = self.array(name)
            shape = migrations.chunk_shape(name, shape)
            shape = [*shape, *array.chunk_shape[len(shape) :]][: len(array.shape)]
            return array.read(commit.window, shape, expected_checksum)
        except DamageError as error:
            if self.is_pruned(name, commit.window):
                raise D3dsError(
                    f"{self.root}: keep_sketches has removed the sketches of window {commit.window}"
                ) from None
            raise DamageError(f"window {commit.window}: {error}") from None

    def read_ids(self, commit: Commit, name: str = "samples") -> np.ndarray:
        """Read an array of sample ids, and join them with their codes into the rows' ids."""
        codes = (self.read(commit, own) if own in commit.chunks else 0 for own in CODE_ARRAYS[name])
        return row_ids(self.read(commit, name), *codes)

    def is_prunable(self, name: str) -> bool:
        """Whether `keep_sketches` deletes this array from old windows."""
        is_there = (self.root / name / METADATA).exists()
        attributes = self.array(name).attributes if is_there else {}
        return migrations.is_prunable(name, attributes)

    def is_pruned(self, name: str, window: int) -> bool:
        try:
            return window < self.progress()["pruned_windows"] and self.is_prunable(name)
        except DamageError:
            return False

    def planned_steps(self) -> int:
        if not len(self.log):
            return 0
        last = self.log.read(len(self.log) - 1)
        return last.first_step + last.steps

    def batch_sizes(self) -> list[tuple[int, int]]:
        """List each step, from 0, at which the number of rows changes, with that number."""
        sizes = self.attributes.get("batch_sizes", [(0, self.identity["batch_size"])])
        return [(step, size) for step, size in sizes]

    def batch_size_at(self, steps: Any) -> np.ndarray:
        """Return the number of rows of a step, or of each of an array of steps."""
        firsts, sizes = np.transpose(self.batch_sizes())
        return np.asarray(sizes[np.searchsorted(firsts, steps, side="right") - 1])

    def skipped(self) -> set[int]:
        """Return the steps, from 0, that used up their batch and made no update."""
        return read_skips(self.root)

    def windows_before(self, step: int) -> int:
        """Count the windows that begin before this step."""
        return bisect_left(range(len(self.log)), step, key=lambda w: self.log.read(w).first_step)

    def steps_of(self, commit: Commit) -> range:
        """Return the steps that follow this plan. An amendment begins the next window early."""
        end = commit.first_step + commit.steps
        if commit.window + 1 < len(self.log):
            with suppress(DamageError):  # reading that window will report it
                end = min(end, self.log.read(commit.window + 1).first_step)
        return range(commit.first_step, end)

    def batches(self, start: int, stop: int, name: str = "samples") -> Iterator[np.ndarray]:
        """Yield the sample ids of each of these steps, or those that it left out."""
        return map(samples_of, self.rows(start, stop, name))

    def rows(self, start: int, stop: int, name: str = "samples") -> Iterator[np.ndarray]:
        """Yield what `batches` does, as the rows' ids, which tell their pieces and shifts."""
        window = self.windows_before(start + 1) - 1
        while start < stop:
            commit = self.commit(max(window, 0))
            end = min(self.steps_of(commit).stop, stop)
            rows = self.read_ids(commit, name)
            yield from rows[start - commit.first_step : end - commit.first_step]
            start, window = end, window + 1

    @property
    def drawn_arrays(self) -> list[str]:
        """The arrays whose samples have had their turn, which includes those a selector drops."""
        return ["samples", "left_out"] if self.identity.get("oversample") else ["samples"]

    def ids(self, start: int, stop: int, names: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the samples that these arrays hold for these steps, in chunks of bounded size."""
        for batches in (self.rows(start, stop, name) for name in names):
            while rows := list(islice(batches, _STEPS_PER_PIECE)):
                yield samples_of(first_pieces(np.concatenate(rows)))


def open_stages(path: Path) -> dict[str, Store]:
    """Open a run's stores by stage, in training order. Without stages, the one is named ''."""
    root = find_root(path)
    stages = read_attributes(root).get("stages")
    if stages is None:
        return {"": Store(root)}
    # A stage is listed just before its store is made.
    made = [name for name in stages if name != stages[-1] or (root / name / METADATA).exists()]
    return {name: Store(root / name) for name in made}
