"""Stores each trained sample's loss, and each step's loss and gradient norm.

`steps.bin` has one record for each step, which says where the step's samples lie in `samples.bin`,
and holds their checksum. They are in the ledger's order. A step that was not recorded is a record
of zeros.
"""

import shutil
from pathlib import Path

import numpy as np

from d3ds.files import copy_once, writing_to
from d3ds.store.log import checksum
from d3ds.store.reader import LOG
from d3ds.store.records import RecordFile

SLICES = 16
"""A sample's loss is also kept for this many equal parts of it, to tell its documents apart."""
SAMPLE = np.dtype([("loss", "<f4"), ("targets", "<u4"), ("slices", "u1", SLICES)])
STEP = np.dtype(
    [("loss", "<f4"), ("grad_norm", "<f4"), ("first", "<u8"), ("samples", "<u4"), ("crc", "<u4")]
)
_PER_NAT, _NO_TARGETS = 8, 255


def pack_slices(losses: np.ndarray) -> np.ndarray:
    """Round losses to a byte each, in eighths of a nat. NaN means a slice without targets."""
    eighths = np.clip(np.round(losses * _PER_NAT), 0, _NO_TARGETS - 1)
    return np.nan_to_num(eighths, nan=_NO_TARGETS).astype(np.uint8)


def unpack_slices(packed: np.ndarray) -> np.ndarray:
    return np.where(packed == _NO_TARGETS, np.nan, packed / _PER_NAT)


class LossLog:
    """The losses of one store, whose steps count from 0. Read only the steps that it trained."""

    def __init__(self, root: Path) -> None:
        self._steps = RecordFile(root / LOG / "steps.bin", STEP)
        self._samples = RecordFile(root / LOG / "samples.bin", SAMPLE)

    def write(self, step: int, loss: float, grad_norm: float, samples: np.ndarray) -> None:
        """Record a step in place of any from there on, which a resumed run trains again."""
        with writing_to(self._steps.path):
            first = len(self._samples) if step else 0
            if step and any((before := self._steps.read(step - 1, 1)).tobytes()):
                first = min(first, int(before["first"][0]) + int(before["samples"][0]))
            record = np.array([(loss, grad_norm, first, len(samples), 0)], STEP)
            record["crc"] = step_checksum(record, samples)
            self._samples.write_at(first, samples.tobytes())
            self._steps.write_at(step, record.tobytes())

    def sync(self) -> None:
        """Flush before a checkpoint, so that a power cut loses no step that it has trained."""
        self._samples.sync()
        self._steps.sync()

    def copy_from(self, step: int, root: Path) -> None:
        """Copy the steps from `step` on to another store. The earlier samples become a hole."""
        records, copy = self._steps.read(step), LossLog(root)
        if not records["samples"].any():
            return
        start = int(records["first"][records["samples"] > 0][0]) * SAMPLE.itemsize
        (root / LOG).mkdir(parents=True, exist_ok=True)
        with self._samples.path.open("rb") as source, copy._samples.path.open("wb") as target:
            source.seek(start)
            target.seek(start)
            shutil.copyfileobj(source, target)
        copy._samples.sync()
        copy_once(self._steps.path, copy._steps.path)

    def series(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the first steps' losses and gradient norms, unchecked, with NaN where unknown."""
        records, found = self._steps.read(0, steps), np.full((2, steps), np.nan)
        for row, name in enumerate(["loss", "grad_norm"]):
            found[row, : len(records)] = np.where(records["samples"] > 0, records[name], np.nan)
        return found[0], found[1]

    def samples(self, step: int) -> np.ndarray | None:
        """Return a step's `SAMPLE` records, or None if they are missing or fail their checksum."""
        record = self._steps.read(step, 1)
        if not record["samples"].any():
            return None
        samples = self._samples.read(int(record["first"][0]), int(record["samples"][0]))
        return samples if step_checksum(record, samples) == record["crc"][0] else None

    def is_infinite(self, step: int) -> bool:
        """Whether the step is recorded with a loss that is not finite."""
        losses = self._steps.read(step, 1)["loss"]
        return bool(np.isinf(losses).any()) and self.samples(step) is not None

    def span(self, start: int, stop: int) -> list[np.ndarray | None]:
        """Return `samples(step)` for each step of the range, with two reads in all."""
        records = self._steps.read(start, stop - start)
        held = records[records["samples"] > 0]
        first = int(held["first"][0]) if len(held) else 0
        block = self._samples.read(first, int(held["samples"].sum()))
        found: list[np.ndarray | None] = [None] * (stop - start)
        for number, (_, _, at, count, crc) in enumerate(records.tolist()):
            if count:
                samples = block[at - first :][:count]
                is_intact = step_checksum(records[number : number + 1], samples) == crc
                # One damaged record misplaces the block, and must not cost its neighbours.
                found[number] = samples if is_intact else self.samples(start + number)
        return found


def step_checksum(record: np.ndarray, samples: np.ndarray) -> int:
    return checksum(record.tobytes()[: -STEP["crc"].itemsize] + samples.tobytes())
