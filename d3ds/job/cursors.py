"""The cursors that a job starts from, and where a change of data makes a source begin again."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.job.migrations import state_from_ledger, state_from_parents_ledger
from d3ds.job.stages import Stage
from d3ds.order.state import OrderState
from d3ds.run import manifest
from d3ds.run.rewind import steps_by_stage
from d3ds.run.settings import read_settings


def state_at(job: Job, step: int, stages: Sequence[Stage]) -> OrderState:
    """Return the cursors at the job's own checkpoint of `step`. `stages` have begun by then."""
    checkpoint = job.config.output / "checkpoints" / manifest.checkpoint_name(step)
    return _saved_state(checkpoint) or state_from_ledger(job.config.output, step, stages)


def inherited_state(job: Job) -> OrderState:
    """Return the cursors that a new run takes over from `model.checkpoint`."""
    if job.start is None:
        return OrderState()
    state = _saved_state(job.start.checkpoint)
    if state is None and (run := job.start.run) is not None:
        with suppress(D3dsError):  # that run's records are no reason to refuse its weights
            step = manifest.checkpoint_step(job.start.checkpoint)
            state = state_from_parents_ledger(run, step, job.listed)
    return (state or OrderState()).for_another_run()


def new_epochs(job: Job, step: int) -> list[str]:
    """Return a sentence for each source that repeats text early, in the run's steps after `step`.

    That happens where samples of a new length overlap the trained ones, or where a file comes back
    in a source with other files.
    """
    trained = steps_by_stage(job.config.output, step) if step else {}
    stages = job.plan([*trained, *(name for name in job.phases if name not in trained)])
    found, current = list(_regrouped_files(job, stages)), max(len(trained) - 1, 0)
    cuts = {(s.cursor_key, s.seq_len, s.packed) for t in stages for s in t.history[-1].sources}
    if len(cuts) == len({key for key, *_ in cuts}) and job.config.model.checkpoint is None:
        return found
    state = state_at(job, step, stages[: current + 1]) if step else inherited_state(job)
    for stage in stages[current:]:
        order, start = stage.order, trained.get(stage.name, 0)
        before = order.begin(state, start)
        state = order.skip(before, start, max(stage.steps, start), estimate=True)
        for source in (source for source in order.sources if source.is_drawn):
            first, last = before.cursors[source.key], state.cursors[source.key]
            if first.shares_epoch_with_another_cut() and last.epoch > first.epoch:
                left = first.left(source, first.epoch, estimate=True)
                needed = last.trained - first.trained
                found.append(
                    f"{stage.where}the source '{source.name}' begins a new epoch, so text repeats: "
                    f"at data.seq_len = {source.cut.seq_len}, {left:,} of its samples hold no "
                    f"token that this epoch has trained, and {needed:,} are needed"
                )
    return found


def _saved_state(checkpoint: Path) -> OrderState | None:
    """Read a scheduler's state without unpickling anything. None if it has no cursors."""
    for path in sorted(checkpoint.glob("scheduler-*.json")):
        with suppress(ValueError, LookupError, TypeError):  # its checksum will tell of any damage
            return OrderState.from_json(json.loads(path.read_bytes())["position"]["order"])
    return None


def _regrouped_files(job: Job, stages: Sequence[Stage]) -> Iterator[str]:
    """A cursor belongs to a source's files together, so it cannot follow one of them elsewhere."""
    owners: dict[str, tuple[list[str], str]] = {}  # by file: its source's files, and who had it
    if job.start is not None and (run := job.start.run) is not None:
        with suppress(D3dsError):
            records = (s for history in read_settings(run).values() for s in history[-1].sources)
            owners = {file: (s.files, str(run)) for s in records for file in s.files}
    for stage in stages:
        drawn = [
            source for source in stage.history[-1].sources if source.drawable and source.is_own
        ]
        for source in drawn:
            earlier = (owners[file] for file in source.files if file in owners)
            if where := next((where for files, where in earlier if files != source.files), None):
                yield (
                    f"{stage.where}the source '{source.name}' begins a new epoch, so text may "
                    f"repeat: {where} had one of its files in a source with other files. Keep that "
                    "source as it was, and add files as another source"
                )
        owners |= {file: (s.files, f"stage '{stage.name}'") for s in drawn for file in s.files}
