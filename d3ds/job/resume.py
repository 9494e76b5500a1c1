"""Deciding whether a job may start or go on in its `output`, and recording that it does."""

import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from d3ds.config.loading import dump_config
from d3ds.config.train import LENGTH_KEYS
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.files import LEASE, PARTIAL, Lock, write_atomically, writing_to
from d3ds.incident.samples import check_unedited
from d3ds.job.amend import Amendment, History
from d3ds.job.cursors import new_epochs
from d3ds.job.identity import Changes
from d3ds.job.job import Job
from d3ds.job.stages import Stage
from d3ds.job.warnings import warnings_of
from d3ds.run import manifest
from d3ds.run.comparison import COMPARISON, VERDICTS
from d3ds.run.evaluations import forget_evaluations
from d3ds.run.folder import LOCK, LOGS, REPORT, RunFolder
from d3ds.run.record import (
    MIXING,
    RECORD,
    RECORD_VERSION,
    has_saved_weights,
    read_record,
    write_record,
)
from d3ds.run.rewind import finish_rewind, restate_store, steps_by_stage, unfinished_rewinds
from d3ds.run.settings import settings_in
from d3ds.run.timeline import TIMELINE
from d3ds.store.arrays import METADATA, read_json
from d3ds.store.log import DamageError
from d3ds.store.reader import STORE_NAME, open_stages, read_attributes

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


class Resume:
    """A job on its way into its folder, as a new run or as one that goes on. For rank 0."""

    def __init__(self, job: Job, amend: bool = False) -> None:
        self._job, self._may_amend = job, amend
        self.folder, self._path = RunFolder(job.config.output), job.config.output
        self.amendment: Amendment | None = None
        """What `check` has found to amend. `begin` makes it part of the run."""
        self._refusal = f"cannot go on with the run in {self._path}"
        self._lock: Lock | None = None
        self._compared: tuple[dict[str, Any], int] | None = None

    def check(self) -> None:
        """Refuse a folder that this job cannot start or go on in. It changes nothing."""
        self._check_folder()
        self._check_batch_sizes()

    def is_finished(self) -> bool:
        if not self.folder.summary.exists() or not self.folder.model.exists():
            return False
        summary = read_json(self.folder.summary)
        trained = summary.get("stages") or {"": summary["steps"]}
        if trained.keys() != self._job.phases.keys():
            return False
        return trained == {stage.name: stage.steps for stage in self._job.plan(list(trained))}

    def finished_notice(self) -> str:
        notice = f"{self._path} is already finished. Raise {self._length_key} to extend it"
        if self.amendment is None:
            return f"{notice}."
        return f"{notice}, or go back with `d3ds rewind`: no step is left for the amendment."

    def warnings(self) -> list[str]:
        found = warnings_of(self._job) + new_epochs(self._job, self.folder.latest_step())
        return found + (self.amendment.warnings if self.amendment else [])

    def claim(self) -> History:
        """Check the folder, and keep any other run out of it until `close`.

        Return the history for the job of every rank to adopt, as `begin` does.
        """
        finish_rewind(self._path)
        self.check()
        with writing_to(self._path):
            self._path.mkdir(parents=True, exist_ok=True)
            self._lock = self.folder.lock()
            self.check()  # another run may have come and gone meanwhile
            if not has_saved_weights(self._path):
                self._abandon_other_attempt()
                self._write_record({})
        return self._history()

    def begin(self, metrics_bytes: int, step: int) -> History:
        """Record the config, and drop the metrics of the steps that will be trained again."""
        if step:
            self._compare(step)  # again, if a damaged checkpoint has sent the run further back
        if self.amendment is not None:
            self.amendment.prepare()
            log.info("amending the run: %s", self.amendment.describe())
        record = self.amendment.record if self.amendment else read_record(self._path)
        with writing_to(self._path):
            self._write_record(record)
            for name, history in settings_in(record).items():
                restate_store(self.folder.store / name, history)
            write_atomically(self._path / "config.yaml", dump_config(self._job.recorded))
            for outdated in (self.folder.summary, self._path / REPORT):
                outdated.unlink(missing_ok=True)
        self.folder.open_metrics(metrics_bytes)
        forget_evaluations(self._path, after=step)
        return self._history()

    def record_stage(self, stage: Stage) -> None:
        """Record what a stage's sample ids are, before its store is opened."""
        record = read_record(self._path)
        settings = record.get("settings", {}) | {stage.name: msgspec.to_builtins(stage.history)}
        with writing_to(self._path):
            self._write_record(record | {"settings": settings})
        restate_store(self.folder.store / stage.name, stage.history)

    def close(self) -> None:
        self.folder.close()
        if self._lock is not None:
            self._lock.close()

    def _check_folder(self) -> None:
        if not (self._path / RECORD).exists():
            self._check_vacant()
            return
        read_record(self._path)
        if self._lock is None:
            self.folder.lock().close()
        if unfinished_rewinds(self._path):
            raise D3dsError(f"{self._refusal}: a rewind was cut short; run `d3ds rewind` again")
        if not has_saved_weights(self._path):
            return
        saved = manifest.checkpoints_in(self.folder.checkpoints)
        if (self.folder.store / METADATA).exists():
            open_stages(self.folder.store)
        elif saved:
            raise D3dsError(f"{self._refusal}: {self.folder.store} is missing; bring it back")
        self._compare(manifest.checkpoint_step(saved[0]) if saved else 0)
        self._job.adopt(self._history())
        self._check_length(saved)
        for stage in self._job.as_new:
            check_unedited(self.folder.store / stage.name, stage.corpus.parts)

    def _write_record(self, kept: dict[str, Any]) -> None:
        job = self._job
        record = {"format_version": RECORD_VERSION, "identity": job.identity}
        write_record(self._path, kept | record)

    def _history(self) -> History:
        """Return the run's own history. That of a replay is the followed run's, and left out."""
        record = self.amendment.record if self.amendment else read_record(self._path)
        return settings_in(record) if record.get("amendments") else {}

    def _changes(self, record: dict[str, Any]) -> Changes:
        has_store = (self.folder.store / METADATA).exists()
        begun = read_attributes(self.folder.store).get("stages", [""]) if has_store else [""]
        return self._job.changes(record, begun)

    def _compare(self, step: int) -> None:
        """Take the config as the recorded one, or as an amendment after `step`, or refuse it."""
        record = read_record(self._path)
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
            notes = Amendment(self._job, record, step).corrections  # or why it cannot be
            advice = f"Add --amend to take that from step {step + 1} on"
            raise changes.refusal(". ".join([*notes, advice]))
        self._compared = (record, step)

    def _abandon_other_attempt(self) -> None:
        """Move aside what a start with another config left, before it had saved any weights."""
        if not self.folder.store.exists() or self._is_same_attempt():
            return
        folders = (self._path / _ABANDONED / str(number) for number in count(1))
        aside = next(folder for folder in folders if not (folder / STORE_NAME).exists())
        aside.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # copied, as it may be the config that is in use
            shutil.copy(self._path / "config.yaml", aside)
        # The store goes last: after a kill, the next start then finishes the move.
        for name in ("metrics.jsonl", TIMELINE, REPORT, STORE_NAME):
            with suppress(FileNotFoundError):
                (self._path / name).rename(aside / name)
        log.warning(
            "%s was begun with another config or other data, and saved no weights. It starts "
            "anew; the records of that attempt are now in %s",
            self._path,
            aside,
        )

    def _is_same_attempt(self) -> bool:
        try:
            record = read_record(self._path)
            if self._changes(record) or record.get("amendments"):
                return False
        except D3dsError:
            return False
        # What a stage replays depends on the stages before it.
        return list(record["identity"]) == list(self._job.identity)

    def _check_batch_sizes(self) -> None:
        """Only the batch sizes that are still to come must divide by the ranks."""
        step = self.folder.latest_step()
        trained = steps_by_stage(self._path, step) if step else {}
        for stage in self._job.listed:
            self._job.check_batch_sizes(stage, trained.get(stage.name, 0))

    def _check_vacant(self) -> None:
        nearest = next(
            path for path in [self._path, *self._path.absolute().parents] if path.exists()
        )
        if not nearest.is_dir():
            raise D3dsError(f"output: {nearest} is a file, not a folder")
        if not os.access(nearest, os.W_OK):
            raise D3dsError(f"output: cannot write to {nearest}")
        for entry in sorted(self._path.iterdir()) if self._path.exists() else ():
            if entry.name not in _NO_OBSTACLE:
                raise D3dsError(
                    f"output: {self._path} holds something other than a d3ds run ({entry.name}). "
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
