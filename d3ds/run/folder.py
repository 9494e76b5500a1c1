"""A run's folder: where its files lie, and writing the metrics and the summary."""

import json
import math
import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from d3ds.errors import D3dsError
from d3ds.files import Lock, lock, write_atomically, writing_to
from d3ds.run import manifest
from d3ds.store.reader import STORE_NAME

LOCK = ".lock"
LOGS = "logs"
REPORT = "report.html"
_LOCK_PATIENCE_SECONDS = 2  # ranks that were just killed may not be gone yet


class RunFolder:
    """The files of one run. Only rank 0 writes them."""

    def __init__(self, path: Path) -> None:
        self.path, self.store, self.checkpoints = path, path / STORE_NAME, path / "checkpoints"
        self.config, self.metrics = path / "config.yaml", path / "metrics.jsonl"
        self.model, self.summary = path / "model", path / "summary.json"
        self._metrics: IO[bytes] | None = None

    def latest_step(self) -> int:
        """Return the step of the newest checkpoint, or 0."""
        saved = manifest.checkpoints_in(self.checkpoints)
        return manifest.checkpoint_step(saved[0]) if saved else 0

    def lock(self) -> Lock:
        """Keep other writers out, until the result is closed."""
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        with writing_to(self.path):
            while (holder := lock(self.path / LOCK, wait=False)) is None:
                if time.monotonic() > deadline:
                    raise D3dsError(f"{self.path} is locked: another run is writing to it")
                time.sleep(0.1)
        return holder

    def open_metrics(self, length: int) -> None:
        """Keep this many bytes of the metrics, and append to them from now on."""
        with writing_to(self.path):
            self._metrics = self.metrics.open("ab", buffering=0)
            self._metrics.truncate(min(length, self._metrics.tell()))

    def last_metrics(self, count: int, after: int) -> list[dict[str, Any]]:
        """Return up to `count` of the latest lines whose step is above `after`."""
        with self.metrics.open("rb") as file:
            lines = []
            for text in deque(file, count):
                with suppress(ValueError):  # damage to the metrics is no reason to stop
                    lines.append(json.loads(text))
        return [line for line in lines if line["step"] > after]

    def log_metrics(self, line: dict[str, Any]) -> None:
        assert self._metrics is not None
        rest = (json.dumps(_finite(line)) + "\n").encode()
        with writing_to(self.path):
            while rest:
                rest = rest[self._metrics.write(rest) :]

    def sync_metrics(self) -> int:
        """Flush the metrics, and return their length for a checkpoint to remember."""
        assert self._metrics is not None
        with writing_to(self.path):
            os.fsync(self._metrics.fileno())
        return os.fstat(self._metrics.fileno()).st_size

    def write_summary(self, summary: dict[str, Any]) -> None:
        with writing_to(self.path):
            write_atomically(self.summary, json.dumps(_finite(summary), indent=2) + "\n")

    def close(self) -> None:
        if self._metrics is not None:
            self._metrics.close()


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
