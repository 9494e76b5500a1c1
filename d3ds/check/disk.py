"""The disk that a job's token cache, store, checkpoints and model take."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from d3ds.check.memory import ModelSizes
from d3ds.job.job import Job
from d3ds.job.stages import Stage
from d3ds.run.retention import ALWAYS_KEPT, count_saves, most_on_disk
from d3ds.store.losses import SAMPLE, STEP
from d3ds.store.reader import STORE_NAME
from d3ds.watch.keeping import watch_bytes
from d3ds.watch.projection import Projection


@dataclass(frozen=True)
class Disk:
    """The bytes that a job takes on the disk."""

    cache: int
    """It is measured, since opening a job fills the cache."""
    store: int
    checkpoint: int
    checkpoints: int
    """How many there are at most: an old one goes only when the new one is whole."""
    needed_checkpoints: int
    """How many of those must fit. The others go when the disk is short."""
    model: int

    @property
    def needed(self) -> int:
        return self.store + self.needed_checkpoints * self.checkpoint + self.model


def estimate_disk(job: Job, precision: str) -> Disk:
    sizes, stage = ModelSizes.of(job, precision), job.zero_stage
    # ZeRO-3 saves trained weights only as the optimizer's masters.
    weights = sizes.parameters - (sizes.trained if stage == 3 else 0)
    saves = count_saves((s.steps, s.config.train.checkpoint_every) for s in job.listed)
    keep = job.config.train.keep_checkpoints
    return Disk(
        cache=_cache_bytes(job),
        store=sum(store_bytes(job, each) for each in job.listed),
        checkpoint=weights * sizes.itemsize + sizes.optimizer_bytes(stage),
        checkpoints=most_on_disk(saves, keep),
        needed_checkpoints=most_on_disk(saves, keep or ALWAYS_KEPT),
        model=sizes.parameters * sizes.itemsize,
    )


def room_for(output: Path) -> int:
    """Return the disk's free bytes, plus those of the run's store, checkpoints and model."""
    nearest = next(path for path in [output, *output.absolute().parents] if path.exists())
    own = (
        path
        for name in (STORE_NAME, "checkpoints", "model")
        for path in output.glob(f"{name}/**/*")
    )
    return shutil.disk_usage(nearest).free + sum(path.lstat().st_size for path in own)


def store_bytes(job: Job, stage: Stage) -> int:
    """Bound the bytes of the ledger, the plans, the samples' losses and what `watch` keeps."""
    schedule, size, segments = stage.schedule, stage.config.train.batch_size, stage.order.segments
    total = stage.steps * STEP.itemsize
    for steps in segments.of_one_size(0, stage.steps):
        windows = schedule.count_windows(stage.order, steps.start, steps.stop)
        longest = min(schedule.window, len(steps))
        rows = segments.at(steps.start).batch_size * segments.at(steps.start).pieces
        total += schedule.store_bytes(rows, windows, longest) + len(steps) * rows * SAMPLE.itemsize
    if schedule.watches:
        settings, sources = stage.config.schedule, len(stage.corpus.parts)
        dim = Projection(job.skeleton, settings.watch_dim, seed=0).dim
        total += sum(watch_bytes(dim, settings, stage.steps, size, sources))
    return total


def _cache_bytes(job: Job) -> int:
    """Add up the files that were tokenised. A user's token files are read where they lie."""
    parts = list({part for stage in job.listed for part in stage.corpus.parts})
    parts += [part for own in job.valid.values() for part in own]
    parts += [part for name in job.phases if (target := job.target(name)) for part in target.parts]
    segments = [segment for part in parts for segment in part.extents if segment.shard.files]
    made = {path for each in segments if isinstance(path := each.file.tokens.path, Path)}
    stems = {path.stem for path in made}
    entries = (entry for folder in {path.parent for path in made} for entry in folder.iterdir())
    return sum(entry.stat().st_size for entry in entries if entry.stem in stems)
