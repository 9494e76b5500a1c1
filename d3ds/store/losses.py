"""Each trained sample's loss, and each step's loss and gradient norm, in a store's log folder.

`steps.bin` has one record of fixed size for each step, which says where the step's samples lie in
`samples.bin`. They are in the ledger's order. A step that was not recorded is a record of zeros.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np

from d3ds.files import copy_once, sync, writing_to
from d3ds.store.log import checksum
from d3ds.store.reader import LOG

SLICES = 16
"""A sample's loss is also kept for this many equal parts of it, to tell its documents apart."""
SAMPLE = np.dtype([("loss", "<f4"), ("targets", "<u4"), ("slices", "u1", SLICES)])
STEP = np.dtype(
    [("loss", "<f4"), ("grad_norm", "<f4"), ("first", "<u8"), ("samples", "<u4"), ("crc", "<u4")]
)
_PER_NAT, _NO_TARGETS = 8, 255


def pack_slices(losses: np.ndarray) -> np.ndarray:
    """To a byte each, in eighths of a nat. NaN stands for a slice without targets."""
    eighths = np.clip(np.round(losses * _PER_NAT), 0, _NO_TARGETS - 1)
    return np.nan_to_num(eighths, nan=_NO_TARGETS).astype(np.uint8)


def unpack_slices(packed: np.ndarray) -> np.ndarray:
    return np.where(packed == _NO_TARGETS, np.nan, packed / _PER_NAT)


class LossLog:
    """Steps are numbered from 0, within the store. Read only those that the store has trained."""

    def __init__(self, root: Path) -> None:
        self._steps, self._samples = root / LOG / "steps.bin", root / LOG / "samples.bin"

    def write(self, step: int, loss: float, grad_norm: float, samples: np.ndarray) -> None:
        """Record a step in place of any from there on, which a resumed run trains again."""
        with writing_to(self._steps), self._steps.open("a+b") as steps:
            before = os.pread(steps.fileno(), STEP.itemsize, max(step - 1, 0) * STEP.itemsize)
            with self._samples.open("ab") as file:
                first = file.tell() // SAMPLE.itemsize if step else 0
                if step and len(before) == STEP.itemsize and any(before):
                    [last] = np.frombuffer(before, STEP)
                    first = min(first, int(last["first"]) + int(last["samples"]))
                if file.tell() != first * SAMPLE.itemsize:
                    file.truncate(first * SAMPLE.itemsize)
                file.write(samples.tobytes())
            record = np.array([(loss, grad_norm, first, len(samples), 0)], STEP)
            record["crc"] = step_checksum(record, samples)
            if steps.tell() != step * STEP.itemsize:
                steps.truncate(step * STEP.itemsize)
            steps.write(record.tobytes())

    def sync(self) -> None:
        """Before a checkpoint, so that a power cut loses no step that it has trained."""
        if self._steps.exists():
            with writing_to(self._steps):
                sync(self._samples)
                sync(self._steps)

    def copy_from(self, step: int, root: Path) -> None:
        """Copy the steps from `step` on to another store. The earlier samples stay a hole."""
        records, copy = _read(self._steps, STEP, step, sys.maxsize), LossLog(root)
        if not records["samples"].any():
            return
        start = int(records["first"][records["samples"] > 0][0]) * SAMPLE.itemsize
        copy._samples.parent.mkdir(parents=True, exist_ok=True)
        with self._samples.open("rb") as source, copy._samples.open("wb") as target:
            source.seek(start)
            target.seek(start)
            shutil.copyfileobj(source, target)
        sync(copy._samples)
        copy_once(self._steps, copy._steps)

    def series(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The loss and the gradient norm of the first `steps`, unchecked. NaN where unknown."""
        records, found = _read(self._steps, STEP, 0, steps), np.full((2, steps), np.nan)
        for row, name in enumerate(["loss", "grad_norm"]):
            found[row, : len(records)] = np.where(records["samples"] > 0, records[name], np.nan)
        return found[0], found[1]

    def samples(self, step: int) -> np.ndarray | None:
        """A step's `SAMPLE` records. None if it was not recorded, or fails its checksum."""
        record = _read(self._steps, STEP, step, 1)
        if not len(record) or not record["samples"][0]:
            return None
        samples = _read(self._samples, SAMPLE, int(record["first"][0]), int(record["samples"][0]))
        return samples if step_checksum(record, samples) == record["crc"][0] else None

    def is_infinite(self, step: int) -> bool:
        """Whether that step is on record with a loss that is not finite."""
        losses = _read(self._steps, STEP, step, 1)["loss"]
        return bool(np.isinf(losses).any()) and self.samples(step) is not None

    def span(self, start: int, stop: int) -> list[np.ndarray | None]:
        """`samples` of each of those steps, in two reads."""
        records = _read(self._steps, STEP, start, stop - start)
        held = records[records["samples"] > 0]
        first = int(held["first"][0]) if len(held) else 0
        block = _read(self._samples, SAMPLE, first, int(held["samples"].sum()))
        found: list[np.ndarray | None] = [None] * (stop - start)
        for number, (_, _, at, count, crc) in enumerate(records.tolist()):
            if count:
                own = block[at - first :][:count]
                is_whole = step_checksum(records[number : number + 1], own) == crc
                # One damaged record misplaces the block, and must not cost its neighbours.
                found[number] = own if is_whole else self.samples(start + number)
        return found


def step_checksum(record: np.ndarray, samples: np.ndarray) -> int:
    return checksum(record.tobytes()[: -STEP["crc"].itemsize] + samples.tobytes())


def _read(path: Path, dtype: np.dtype, first: int, count: int) -> np.ndarray:
    """As many of those records as the file holds whole."""
    held = path.stat().st_size // dtype.itemsize if path.exists() else 0
    if first >= held:
        return np.empty(0, dtype)
    return np.fromfile(path, dtype, min(count, held - first), offset=first * dtype.itemsize)
