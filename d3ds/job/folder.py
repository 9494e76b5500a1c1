"""The run's folder: whose it is, whether it is finished, and the files at its top."""

import json
import math
import os
import shutil
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import IO, Any

import msgspec

from d3ds.config.loading import dump_config
from d3ds.config.train import LENGTH_KEYS
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.files import LEASE, PARTIAL, Lock, write_atomically, writing_to
from d3ds.incident.samples import check_unedited
from d3ds.job.amend import Amendment
from d3ds.job.changes import Changes
from d3ds.job.job import LOGS, Job
from d3ds.job.ramp import by_batch_size
from d3ds.job.stages import Stage
from d3ds.report.page import REPORT
from d3ds.run import manifest
from d3ds.run.comparison import COMPARISON, VERDICTS
from d3ds.run.evaluations import forget_evaluations
from d3ds.run.record import (
    MIXING,
    RECORD,
    RECORD_VERSION,
    has_saved_weights,
    read_record,
    write_record,
)
from d3ds.run.rewind import (
    LOCK,
    finish_rewind,
    lock_run,
    restate_store,
    steps_by_stage,
    unfinished_rewinds,
)
from d3ds.run.terms import Terms, terms_in
from d3ds.run.timeline import TIMELINE, append_event
from d3ds.store.arrays import METADATA, read_json
from d3ds.store.log import DamageError
from d3ds.store.reader import STORE_NAME, open_stages, read_attributes
from d3ds.store.writer import forget_skips, record_skip

_ABANDONED = "abandoned"
_NO_OBSTACLE = (
    LOCK,
    LOCK + LEASE,
    RECORD + PARTIAL,
    "lost+found",
    LOGS,
    MIXING,
    COMPARISON,
    VERDICTS,
    REPORT,
)


class RunFolder:
    """Decides whether a job may use its `output`, and writes the run's records. For rank 0."""

    def __init__(self, job: Job, amend: bool = False) -> None:
        self._job, self._may_amend = job, amend
        self.amendment: Amendment | None = None
        """What `check` has found to amend. `begin` makes it part of the run."""
        self.path = job.config.output
        self.store = self.path / STORE_NAME
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.summary = self.path / "summary.json"
        self._refusal = f"cannot go on with the run in {self.path}"
        self._lock: Lock | None = None
        self._metrics: IO[bytes] | None = None
        self._compared: tuple[dict[str, Any], int] | None = None

    def check(self) -> None:
        """Refuse a folder that this job cannot start or go on in. Changes nothing."""
        self._check_folder()
        if any(stage.drawing.ramp for stage in self._job.listed):
            self._check_ramps()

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

    def finished_notice(self) -> str:
        notice = f"{self.path} is already finished. Raise {self._length_key} to extend it"
        if self.amendment is None:
            return f"{notice}."
        return f"{notice}, or go back with `d3ds rewind`: no step is left for the amendment."

    def warnings(self) -> list[str]:
        return self._job.warnings() + (self.amendment.warnings if self.amendment else [])

    def claim(self) -> dict[str, list[Terms]]:
        """Check the folder, and keep any other run out of it until `close`.

        Returns the terms for the job of every rank to adopt, as `begin` does.
        """
        finish_rewind(self.path)
        self.check()
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock_run(self.path)
            self.check()  # another run may have come and gone meanwhile
            if not has_saved_weights(self.path):
                self._abandon_other_attempt()
                self._write_record({})
        return self._terms()

    def begin(self, metrics_bytes: int, step: int) -> dict[str, list[Terms]]:
        """Record the config, and drop the metrics of the steps that will be trained again."""
        if step:
            self._compare(step)  # again, if a damaged checkpoint has sent the run further back
        if self.amendment is not None:
            self.amendment.prepare()
            log.info("amending the run: %s", self.amendment.describe())
        record = self.amendment.record if self.amendment else read_record(self.path)
        with writing_to(self.path):
            self._write_record(record)
            for name, history in terms_in(record).items():
                restate_store(self.store / name, history)
            write_atomically(self.path / "config.yaml", dump_config(self._job.config))
            for outdated in (self.summary, self.path / REPORT):
                outdated.unlink(missing_ok=True)
            self._metrics = (self.path / "metrics.jsonl").open("ab", buffering=0)
            self._metrics.truncate(min(metrics_bytes, self._metrics.tell()))
        forget_evaluations(self.path, after=step)
        date = datetime.now(UTC).isoformat(timespec="seconds")
        append_event(self.path, "start", step=step, ranks=self._job.ranks, date=date)
        return self._terms()

    def record_terms(self, stage: Stage, trained: int) -> None:
        """Before the stage's store is opened, as it must know what the sample ids are."""
        record = read_record(self.path)
        terms = record.get("terms", {}) | {stage.name: msgspec.to_builtins(stage.history)}
        with writing_to(self.path):
            self._write_record(record | {"terms": terms})
        restate_store(self.store / stage.name, stage.history, stage.config.train.batch_size)
        forget_skips(self.store / stage.name, trained)

    def log_skip(self, stage: Stage, step: int) -> None:
        record_skip(self.store / stage.name, step)

    def last_metrics(self, count: int, after: int) -> list[dict[str, Any]]:
        """The last lines, of those whose step is above `after`."""
        with (self.path / "metrics.jsonl").open("rb") as file:
            lines = []
            for text in deque(file, count):
                with suppress(ValueError):  # damage to the metrics is no reason to stop
                    lines.append(json.loads(text))
        return [line for line in lines if line["step"] > after]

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

    def _check_folder(self) -> None:
        if not (self.path / RECORD).exists():
            self._check_vacant()
            return
        read_record(self.path)
        if self._lock is None:
            lock_run(self.path).close()
        if unfinished_rewinds(self.path):
            raise D3dsError(f"{self._refusal}: a rewind was cut short; run `d3ds rewind` again")
        if not has_saved_weights(self.path):
            return
        saved = manifest.checkpoints_in(self.checkpoints)
        if (self.store / METADATA).exists():
            open_stages(self.store)
        elif saved:
            raise D3dsError(f"{self._refusal}: {self.store} is missing; bring it back")
        self._compare(manifest.checkpoint_step(saved[0]) if saved else 0)
        self._job.adopt(self._terms())
        self._check_length(saved)
        for stage in self._job.as_new:
            check_unedited(self.store / stage.name, stage.corpus.parts)

    def _write_record(self, kept: dict[str, Any]) -> None:
        job = self._job
        record = {"format_version": RECORD_VERSION, "identity": job.identity}
        write_record(self.path, kept | record)

    def _terms(self) -> dict[str, list[Terms]]:
        """Those of the run's own amendments. A replay's are of the run that it follows."""
        record = self.amendment.record if self.amendment else read_record(self.path)
        return terms_in(record) if record.get("amendments") else {}

    def _changes(self, record: dict[str, Any]) -> Changes:
        has_store = (self.store / METADATA).exists()
        begun = read_attributes(self.store).get("stages", [""]) if has_store else [""]
        return Changes(self._job, record, begun)

    def _compare(self, step: int) -> None:
        """Take the config as the recorded one, or as an amendment after `step`, or refuse it."""
        record = read_record(self.path)
        if self._compared == (record, step):  # an amendment reads the whole ledger
            return
        changes, amendments = self._changes(record), record.get("amendments", [])
        if amendments and any(stage.schedule.follows for stage in self._job.as_new):
            raise D3dsError(f"{self._refusal}: it has been amended, and cannot become a replay")
        last = amendments[-1]["step"] if amendments else 0
        if not changes and last <= step:
            self.amendment = None
        elif not step:
            raise changes.refusal("It has no checkpoint to go on from")
        elif self._may_amend:
            self.amendment = Amendment(self._job, record, step)
        elif not changes:
            raise D3dsError(
                f"{self._refusal}: it was amended after step {last}, and its newest whole "
                f"checkpoint is of step {step}. Add --amend to take the config from there on"
            )
        else:
            notes = Amendment(self._job, record, step).corrections.notes  # or why it cannot be
            advice = f"Add --amend to take that from step {step + 1} on"
            raise changes.refusal(". ".join([*notes, advice]))
        self._compared = (record, step)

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
            record = read_record(self.path)
            if self._changes(record) or record.get("amendments"):
                return False
        except D3dsError:
            return False
        # What a stage replays depends on the stages before it.
        return list(record["identity"]) == list(self._job.identity)

    def _check_ramps(self) -> None:
        """Only the batch sizes that are still to come must divide by the ranks."""
        saved = manifest.checkpoints_in(self.checkpoints)
        trained = steps_by_stage(self.path, manifest.checkpoint_step(saved[0])) if saved else {}
        for stage in self._job.listed:
            by_batch_size(stage, trained.get(stage.name, 0), stage.steps, self._job.ranks)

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
                f"{self._refusal}: it has trained {trained} steps, and {self._length_key} asks "
                f"for {asked}"
            )

    @property
    def _length_key(self) -> str:
        train = self._job.config.phases[-1].train
        return next(f"train.{key}" for key in LENGTH_KEYS if getattr(train, key))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
