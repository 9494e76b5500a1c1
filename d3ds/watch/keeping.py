"""Writes a watcher's sketches to the store, and estimates their size."""

from pathlib import Path

import numpy as np
import torch

from d3ds.backends.ranks import on_all_ranks, on_rank_zero, rank, world_size
from d3ds.config.schedule import ScheduleConfig
from d3ds.console import counted, log
from d3ds.errors import D3dsError
from d3ds.store.sample_sketches import SampleWriter, sample_dtype, steps_within
from d3ds.store.watched import NORMS, WatchLog, period_of, sums_dtype
from d3ds.store.watched_changes import resize_sums
from d3ds.watch.projection import Projection
from d3ds.watch.watcher import WatchedStep, Watcher
from d3ds_kernels.hashing import key_of

STEPS_PER_DIRECTION = 16
_MOST_TARGET_SAMPLES = 64


def target_samples(batch_size: int) -> int:
    return min(max(batch_size // 4, 1), _MOST_TARGET_SAMPLES)


class SketchWriter:
    """A listener that writes each rank's samples and, on rank 0, the sums. All ranks call it.

    With a target set, every 16th step is followed by a probe of a quarter batch of it, or less.
    The steps until the next probe are scored against that direction.
    """

    def __init__(
        self, watcher: Watcher, root: Path, sources: int, batch_size: int, budget: float, seed: int
    ) -> None:
        self._watcher, self._root, self._seed = watcher, root, seed
        projection = watcher.projection
        settings = {"dim": projection.dim, "sources": sources, "layers": projection.fingerprint}
        self._log = WatchLog(root, settings)
        self._target_samples = target_samples(batch_size)
        kept_steps = steps_within(budget, batch_size, projection.dim)
        self._samples = SampleWriter(root, projection.dim, kept_steps, rank(), world_size())
        self._can_write_samples = True
        self._sums, self._is_saved = np.zeros(1, self._log.sums.dtype), True

    def open(self, step: int) -> None:
        """Prepare to write from `step` on, dropping what an earlier attempt stored there."""
        on_rank_zero(lambda: self._truncate(step))
        on_all_ranks(lambda: self._samples.open(step))

    def __call__(self, watched: WatchedStep) -> None:
        self._write_samples(watched)
        direction = None
        if watched.step % STEPS_PER_DIRECTION == 0 and self._watcher.has_target:
            seed = key_of("target", self._seed, watched.step)
            direction = self._watcher.target_direction(self._target_samples, seed).cpu().numpy()
        if rank() == 0:
            self._add(watched, direction)

    def save(self) -> None:
        """Write the sums of a period that is not over. It needs no other rank."""
        if not self._is_saved:
            self._log.sums.append(self._sums)
            self._is_saved = True

    def sync(self) -> None:
        """Flush everything to the disk, before a checkpoint."""
        self._samples.sync()
        if rank() == 0:
            self.save()
            self._log.sums.sync()
            self._log.norms.sync()

    def _create(self) -> None:
        resize_sums(self._root, self._log.sources)  # an amendment may have added some
        found = WatchLog.find(self._root)
        if found is None:
            self._log.create()
        elif any(found.settings.get(key) != value for key, value in self._log.settings.items()):
            raise D3dsError(
                f"{found.folder} holds sketches of {found.dim} numbers, for other layers or "
                f"another watch_dim than now. Change that back, or delete the folder."
            )

    def _truncate(self, step: int) -> None:
        self._create()
        self.save()
        self._log.norms.truncate(step)
        self._log.sums.truncate(step)
        latest = self._log.sums.mapped()[-1:]
        self._sums = np.array(latest) if len(latest) else np.zeros_like(self._sums)

    def _write_samples(self, watched: WatchedStep) -> None:
        if not self._can_write_samples:
            return
        try:
            sketches, pieces = watched.sketches.cpu().numpy(), self._watcher.pieces
            self._samples.write(watched.step, watched.places, sketches, pieces)
        except D3dsError as error:  # losing these sketches must not end the run
            self._can_write_samples = False
            log.warning("%s. Rank %d keeps no more sketches of single samples.", error, rank())

    def _add(self, watched: WatchedStep, direction: np.ndarray | None) -> None:
        sums, counts = watched.source_sums.cpu().numpy(), watched.source_counts
        mean = sums.sum(axis=0, dtype=np.float64) / counts.sum()
        norms = (watched.step, watched.source_squares.sum() / counts.sum(), mean @ mean, 0)
        self._log.norms.append(np.array([norms], NORMS))

        period = period_of(watched.step)
        if int(self._sums["step"][0]) not in period:
            self.save()
            for name in ("samples", "squares", "aimed", "help", "sums"):
                self._sums[name] = 0
        [record] = self._sums
        record["step"], self._is_saved = watched.step, False
        record["samples"] += counts
        record["squares"] += watched.source_squares
        record["sums"] += sums
        if record["direction"].any():  # from before this step, which cannot have shaped it
            record["aimed"] += counts
            record["help"] += sums @ record["direction"]
        if direction is not None and 0 < (length := np.linalg.norm(direction)) < np.inf:
            record["direction"] = direction / length
        if watched.step == period[-1]:
            self.save()


def watch_bytes(
    dim: int, settings: ScheduleConfig, steps: int, batch_size: int, sources: int
) -> tuple[int, int]:
    """Return the bytes that a store keeps permanently, and those of single samples."""
    kept = min(steps_within(settings.watch_gb * 1e9, batch_size, dim), steps)
    periods, step = 0, 0
    while step < steps:
        periods, step = periods + 1, period_of(step).stop
    permanent = periods * sums_dtype(sources, dim).itemsize + steps * NORMS.itemsize
    return permanent, kept * batch_size * sample_dtype(dim).itemsize


def describe_watch(
    model: torch.nn.Module, settings: ScheduleConfig, steps: int, batch_size: int, sources: int
) -> str:
    """Tell `d3ds check` what would be sketched, and how much would be stored."""
    projection = Projection(model, settings.watch_dim, seed=0)
    watched = sum(layer.inputs.width * layer.outputs.width for layer in projection.layers)
    share = watched / sum(p.numel() for p in model.parameters() if p.requires_grad)
    kept = min(steps_within(settings.watch_gb * 1e9, batch_size, projection.dim), steps)
    permanent, per_sample = watch_bytes(projection.dim, settings, steps, batch_size, sources)
    which = "every step" if kept == steps else f"up to the last {counted(kept, 'step')}"
    return (
        f"watch: {counted(len(projection.layers), 'layer')}, with {share:.0%} of the trained "
        f"weights, in sketches of {projection.dim:,} numbers; {permanent / 1e6:,.1f} MB of sums by "
        f"source; {per_sample / 1e6:,.1f} MB for the samples of {which} "
        f"(watch_gb: {settings.watch_gb:g})"
    )
