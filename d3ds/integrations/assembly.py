"""Putting together the parts that a scheduler runs: planner, loader, prober and recorders."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d3ds.backends.base import Backend, LossFn
from d3ds.backends.ranks import from_all_ranks, on_rank_zero, rank
from d3ds.data.samples.corpus import Corpus
from d3ds.errors import D3dsError
from d3ds.integrations.inputs import DataKeywords, Inputs
from d3ds.integrations.numbering import NumberedSource
from d3ds.integrations.recording import Recorder
from d3ds.integrations.texts import TextKeeper
from d3ds.integrations.watching import Watching
from d3ds.loading.batches import Loader
from d3ds.loading.datasets import SharedDataset
from d3ds.loading.layout import Layout
from d3ds.loading.workers import Collator, Workers
from d3ds.measure.prober import Prober
from d3ds.plan.plan_store import PlanStore
from d3ds.plan.planner import Planner
from d3ds.plan.position import digest
from d3ds.plan.replay import ReplayedOrder
from d3ds.plan.runner import PolicyRunner
from d3ds.plan.schedule import Schedule
from d3ds.plan.team import Team
from d3ds.plan.tokens import TokenReader
from d3ds.stopwatch import Stopwatch, clock
from d3ds.window import Arrays, Measurement, Window


@dataclass(frozen=True)
class Assembly:
    """The parts of a scheduler, built on one numbering of its sources."""

    inputs: Inputs
    identity: dict[str, Any]
    """The settings that a store and a checkpoint record, to notice a change."""
    planner: Planner
    loader: Loader
    prober: Prober
    recorder: Recorder
    watching: Watching | None


@dataclass
class Assembler:
    """Holds the checked arguments of `attach`. A resume may need the parts built again."""

    engine: Any
    backend: Backend
    data: DataKeywords
    schedule: Schedule
    store: Path | None
    layout: Layout | None
    collate_fn: Callable[[list[Any]], Any] | None
    count_fn: Callable[[Any], int] | None
    loss_fn: LossFn
    sample_loss_fn: LossFn
    target: Any
    grad_scaler: Any
    tokenizer: Any
    workers: tuple[int, int, bool]
    """`num_workers`, `prefetch_factor` and `pin_memory`."""

    def assemble(self, recorded: Sequence[NumberedSource] = ()) -> Assembly:
        """Build the parts, with the sources numbered as `recorded`. Every rank calls this."""
        backend, schedule, seed = self.backend, self.schedule, self.data.seed
        inputs, stopwatch = self.data.open(recorded), Stopwatch()
        clock.follow_torch()
        identity = inputs.identity | {"model": digest(sorted(backend.sizes.items()))}
        identity |= {"batch_size": self.data.batch_size, "seed": seed} | schedule.identity()
        if len(set(from_all_ranks(digest(identity)))) > 1:
            raise D3dsError("attach needs the same whole dataset and settings on every rank")

        seq_len, texts = None, None
        if isinstance(inputs.dataset, Corpus):
            seq_len = inputs.dataset.seq_len
        elif self.store is not None:
            readers = self.tokenizer, self.data.tokens_fn, backend.module
            texts = TextKeeper(self.store, inputs.numbered, *readers)
        is_watched = schedule.watches or inputs.order.steering is not None
        layout = self.layout and self.layout.for_run(is_watched, seq_len is not None)
        loader = self._loader(inputs, layout, texts.keep if texts else None)
        target = None if self.target is None else loader.of(self.target)
        dim = schedule.settings.sketch_dim
        prober = Prober(loader, self.loss_fn, dim, seed, self.sample_loss_fn, target, stopwatch)
        if any(measurement.needs_gradients for measurement in schedule.measurements):
            assert prober.gradients  # its shards are checked now, and not hours into the run
        planner = self._planner(inputs, identity, loader, prober, stopwatch)
        watching, steering = None, planner.order.steering
        if schedule.watches or steering:
            watching = Watching(
                self.engine,
                prober,
                schedule,
                inputs.sources,
                self.store,
                seed,
                self.grad_scaler,
                steering,
            )
        recorder = Recorder(backend, self.store, seq_len, texts)
        return Assembly(inputs, identity, planner, loader, prober, recorder, watching)

    def _loader(
        self, inputs: Inputs, layout: Layout | None, on_read: Callable[[int, Any], None] | None
    ) -> Loader:
        workers, shared = None, SharedDataset(inputs.dataset)
        if self.workers[0]:
            collator = Collator(inputs.dataset, self.collate_fn, layout, on_read)
            workers = Workers(collator, *self.workers)
        sizes = shared.locked(inputs.sizes) if layout else None
        return Loader(
            self.backend,
            shared,
            self.collate_fn,
            self.count_fn,
            workers,
            self.data.seed,
            layout,
            sizes,
            on_read,
        )

    def _planner(
        self,
        inputs: Inputs,
        identity: dict[str, Any],
        loader: Loader,
        prober: Prober,
        stopwatch: Stopwatch,
    ) -> Planner:
        def measure(measurements: Iterable[Measurement], window: Window) -> Arrays:
            if not prober.backend.between_steps:
                raise D3dsError(
                    "a window began in the middle of a gradient accumulation. "
                    "Call engine.step() once for each micro-batch, before taking the next."
                )
            return prober.measure(list(measurements), window)

        schedule, order, team = self.schedule, inputs.order, Team.of_all_ranks()
        tokens = TokenReader(loader.dataset, self.data.tokens_fn) if schedule.reads_tokens else None
        if tokens is not None and inputs.stream is None:
            tokens.check(inputs.trial_ids(), team)
        if schedule.follows is not None:
            order = ReplayedOrder(schedule.follows, identity, order)
            on_rank_zero(order.check)
        store = None
        if self.store is not None and rank() == 0:
            keep = schedule.settings.keep_sketches
            store = PlanStore(self.store, identity, inputs.sources, keep, stopwatch)
        runner = PolicyRunner(schedule, tokens, measure, team, stopwatch)
        return Planner(order, runner, self.data.seed, store)
