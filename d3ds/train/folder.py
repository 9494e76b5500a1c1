"""The run's folder: whose it is, whether it is finished, and the files at its top."""

import json
import math
import os
import shutil
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import IO, Any

from d3ds.config.loading import dump_config
from d3ds.console import log
from d3ds.data.records import RULES
from d3ds.errors import D3dsError
from d3ds.files import LEASE, PARTIAL, Lock, lock, write_atomically, writing_to
from d3ds.report.page import REPORT
from d3ds.run import manifest
from d3ds.run.comparison import COMPARISON, VERDICTS
from d3ds.run.evaluations import forget_evaluations
from d3ds.run.timeline import TIMELINE, append_event
from d3ds.store.arrays import METADATA, read_json
from d3ds.store.log import DamageError
from d3ds.store.reader import STORE_NAME, open_stages, read_attributes
from d3ds.store.writer import check_identity
from d3ds.train.job import LOGS, Job
from d3ds.train.rules import MIXING, RECORD, RECORD_VERSION, has_saved_weights, read_record
from d3ds.train.stages import Stage

_ABANDONED = "abandoned"
_LOCK = ".lock"
_NO_OBSTACLE = (
    _LOCK,
    _LOCK + LEASE,
    RECORD + PARTIAL,
    "lost+found",
    LOGS,
    MIXING,
    COMPARISON,
    VERDICTS,
    REPORT,
)
_LOCK_PATIENCE_SECONDS = 2  # ranks that were just killed may not be gone yet


class RunFolder:
    """Decides whether a job may use its `output`, and writes the run's records. For rank 0."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.path = job.config.output
        self.store = self.path / STORE_NAME
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.summary = self.path / "summary.json"
        self._refusal = f"cannot go on with the run in {self.path}"
        self._lock: Lock | None = None
        self._metrics: IO[bytes] | None = None

    def check(self) -> None:
        """Refuse a folder that this job cannot start or go on in. Changes nothing."""
        if not (self.path / RECORD).exists():
            self._check_vacant()
            return
        read_record(self.path)
        if self._lock is None:
            self._acquire().close()
        if not has_saved_weights(self.path):
            return
        saved = manifest.checkpoints_in(self.checkpoints)
        self._check_identity()
        if (self.store / METADATA).exists():
            open_stages(self.store)
        elif saved:
            raise D3dsError(f"{self._refusal}: {self.store} is missing; bring it back")
        self._check_length(saved)

    def has_checkpoints(self) -> bool:
        return bool(manifest.checkpoints_in(self.checkpoints))

    def is_finished(self) -> bool:
        if not self.summary.exists() or not self.model.exists():
            return False
        summary = read_json(self.summary)
        trained = summary.get("stages") or {"": summary["steps"]}
        if trained.keys() != self._job.phases.keys():
            return False
        return trained == {stage.name: stage.steps for stage in self._job.plan(list(trained))}

    def claim(self) -> None:
        """Check the folder, and keep any other run out of it until `close`."""
        self.check()
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._acquire()
            self.check()  # another run may have come and gone meanwhile
            if not has_saved_weights(self.path):
                self._abandon_other_attempt()
                self._write_record()

    def begin(self, metrics_bytes: int, step: int) -> None:
        """Record the config, and drop the metrics of the steps that will be trained again."""
        with writing_to(self.path):
            self._write_record()
            write_atomically(self.path / "config.yaml", dump_config(self._job.config))
            for outdated in (self.summary, self.path / REPORT):
                outdated.unlink(missing_ok=True)
            self._metrics = (self.path / "metrics.jsonl").open("ab", buffering=0)
            self._metrics.truncate(min(metrics_bytes, self._metrics.tell()))
        forget_evaluations(self.path, after=step)
        date = datetime.now(UTC).isoformat(timespec="seconds")
        append_event(self.path, "start", step=step, ranks=self._job.ranks, date=date)

    def log_stage(self, stage: Stage, first_step: int) -> None:
        sources = [[part.name, len(part)] for part in stage.corpus.parts]
        fields = {"first_step": first_step, "steps": stage.steps, "sources": sources}
        append_event(self.path, "stage", name=stage.name, **fields)

    def log_clock(self, step: int, train_seconds: float, schedule_seconds: float) -> None:
        seconds = {"train_seconds": train_seconds, "schedule_seconds": schedule_seconds}
        append_event(self.path, "clock", step=step, **{k: round(v, 3) for k, v in seconds.items()})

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
        for file in (self._metrics, self._lock):
            if file is not None:
                file.close()

    def _write_record(self) -> None:
        job = self._job
        record = {"format_version": RECORD_VERSION, "rules": job.rules, "identity": job.identity}
        write_atomically(self.path / RECORD, json.dumps(record, indent=2))

    def _check_identity(self) -> None:
        """Refuse a config that differs from the recorded one in what has begun."""
        recorded, current = read_record(self.path)["identity"], self._job.identity
        has_store = (self.store / METADATA).exists()
        begun = read_attributes(self.store).get("stages", [""]) if has_store else [""]
        for part, stage in [("run", ""), *((f"stage {name}", name) for name in begun)]:
            if part not in recorded:
                continue
            if part not in current:
                raise D3dsError(
                    f"{self._refusal}: stage '{stage}' has begun, and is no longer listed"
                )
            try:
                where = f"{self._refusal}, stage '{stage}'" if stage else self._refusal
                check_identity(where, recorded[part], current[part])
            except D3dsError as error:
                if self._job.rules == RULES or not str(error).endswith("data.train has changed"):
                    raise
                raise D3dsError(
                    f"{error}. An earlier d3ds began this run, so its data is read as it was then, "
                    "with any backups and logs in its folders. Bring back those files, or start a "
                    "run with another `output` and with `model.checkpoint` set to this one"
                ) from None

    def _abandon_other_attempt(self) -> None:
        """Move aside what a start with another config left, before it had saved any weights."""
        if not self.store.exists() or self._is_same_attempt():
            return
        folders = (self.path / _ABANDONED / str(number) for number in count(1))
        aside = next(folder for folder in folders if not (folder / STORE_NAME).exists())
        aside.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # copied, as it may be the config that is in use
            shutil.copy(self.path / "config.yaml", aside)
        # The store goes last: after a kill, the next start then finishes the move.
        for name in ("metrics.jsonl", TIMELINE, REPORT, STORE_NAME):
            with suppress(FileNotFoundError):
                (self.path / name).rename(aside / name)
        log.warning(
            "%s was begun with another config or other data, and saved no weights. It starts "
            "anew; the records of that attempt are now in %s",
            self.path,
            aside,
        )

    def _is_same_attempt(self) -> bool:
        try:
            self._check_identity()
        except D3dsError:
            return False
        # What a stage replays depends on the stages before it.
        return list(read_record(self.path)["identity"]) == list(self._job.identity)

    def _acquire(self) -> Lock:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        with writing_to(self.path):
            while (holder := lock(self.path / _LOCK, wait=False)) is None:
                if time.monotonic() > deadline:
                    raise D3dsError(f"{self.path} is locked: another run is writing to it")
                time.sleep(0.1)
        return holder

    def _check_vacant(self) -> None:
        nearest = next(path for path in [self.path, *self.path.absolute().parents] if path.exists())
        if not nearest.is_dir():
            raise D3dsError(f"output: {nearest} is a file, not a folder")
        if not os.access(nearest, os.W_OK):
            raise D3dsError(f"output: cannot write to {nearest}")
        for entry in sorted(self.path.iterdir()) if self.path.exists() else ():
            if entry.name not in _NO_OBSTACLE:
                raise D3dsError(
                    f"output: {self.path} holds something other than a d3ds run ({entry.name}). "
                    "Name a new or empty folder."
                )

    def _check_length(self, saved: list[Path]) -> None:
        try:
            for checkpoint in saved:
                manifest.read_manifest(checkpoint)
        except DamageError:  # loading falls back, and says so
            pass
        trained = manifest.checkpoint_step(saved[0]) if saved else 0
        asked = sum(stage.steps for stage in self._job.listed)
        if trained > asked and self._job.config.stage_order == "listed":
            raise D3dsError(
                f"{self._refusal}: it has trained {trained} steps, and train.steps asks for {asked}"
            )


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
