"""A run with its files opened and checked: all that can be known before a rank starts."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.deepspeed import lookup
from d3ds.config.loading import read_values
from d3ds.config.run import RunConfig, StageConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.config.train import Checkpointing
from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.parts import TextDataset
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from d3ds.job import deepspeed_json
from d3ds.job.defaults import with_defaults
from d3ds.job.identity import Changes, Identity, stage_identity
from d3ds.job.opened import OpenedData
from d3ds.job.replaying import check_replay
from d3ds.job.seq_len import describe_cuts, has_seq_len, with_bounded_passes, with_seq_len
from d3ds.job.stages import EarlierStages, Stage, plan_stage, with_later_cuts, with_ramp_length
from d3ds.job.sums import with_fp32_sums
from d3ds.model.build import (
    build_model,
    collate_for,
    load_architecture,
    model_fingerprint,
    position_limit,
)
from d3ds.model.checkpoint import SourceCheckpoint, refuse_as_name
from d3ds.model.context_parallel import check_context_parallel
from d3ds.model.dry_run import check_layout, check_model
from d3ds.plan.schedule import Schedule
from d3ds.run.folder import LOGS, RunFolder
from d3ds.run.record import RECORD, read_record
from d3ds.run.settings import StageSettings, read_settings
from d3ds.store.reader import find_root, open_stages
from d3ds.watch.projection import why_not_watched
from d3ds.window import RunInfo


class Job:
    """A config with its tokenizer, architecture and data opened, and its stages planned."""

    def __init__(self, config: RunConfig, ranks: int) -> None:
        self.ranks, self.data_ranks = ranks, ranks // config.train.context_parallel
        """A batch is divided among the `data_ranks`, each of which may be a group of ranks."""
        self.deepspeed = deepspeed_json.read_settings(config.deepspeed)
        written = config
        config = deepspeed_json.reconcile(with_defaults(config), self.deepspeed, ranks)
        if config.model.name is not None:
            refuse_as_name(config.model.name)
        self.tokenizer = load_tokenizer(config.tokenizer_name)
        # A derived length is within the model's positions, so it cannot change the architecture.
        longest = max((p.data.seq_len for p in config.phases if has_seq_len(p)), default=1)
        self.architecture = load_architecture(config.model, self.tokenizer, longest)
        config = with_seq_len(config, self.tokenizer, position_limit(self.architecture))
        self.data = OpenedData(
            config, self.tokenizer, self.architecture.get_text_config().vocab_size
        )
        self.config = config = with_bounded_passes(config, written, self.deepspeed, self.data.train)
        """With its defaults filled in."""
        self.phases = {p.name: p for p in config.phases}
        self.collate = collate_for(self.architecture, self.tokenizer)
        checkpoint = config.model.checkpoint
        self.start = (
            SourceCheckpoint.find(checkpoint)
            if checkpoint and not _has_left_start(config)
            else None
        )
        """`model.checkpoint`, until the run has a checkpoint of its own."""
        self.valid = {name: self.data.parts(p.data, "valid") for name, p in self.phases.items()}
        self._history: Mapping[str, list[StageSettings]] = {}
        self._plans: dict[tuple[str, ...], list[Stage]] = {}
        self.listed = self.as_new = self.plan(list(self.phases))
        """The stages in the config's order. `as_new` has them without the run's amendments."""
        self.config = config.with_phases(list(map(with_ramp_length, self.listed)))
        self.recorded = _with_written_micro_batches(self.config, written)
        """As the run records it: without what depends on the ranks or their devices."""
        self.data.exclusions.check(lambda: _recorded_files(config.output))
        if config.stage_order == "influence":  # any stage may come to replay any other
            self.plan(list(self.phases)[::-1])

    def adopt(self, history: Mapping[str, list[StageSettings]]) -> None:
        """From now on, plan with the amendments of the run in `output`, which match this config."""
        if history != self._history:
            self._history, self._plans = history, {}
            self.listed = self.plan(list(self.phases))

    def leaves_passes_open(self, stage: Stage) -> bool:
        """Whether nothing in the config or DeepSpeed's JSON sets the size of the stage's passes."""
        train = next(phase.train for phase in self.recorded.phases if phase.name == stage.name)
        is_sized = train.micro_batch_size or train.micro_batch_tokens
        return not (is_sized or deepspeed_json.fixes_micro_batch(self.deepspeed))

    def resize(self, checkpointing: Checkpointing, sizes: Mapping[str, dict[str, int]]) -> None:
        """Take what was chosen for the device. `sizes` has keys of `train`, by stage."""

        def resized(phase: StageConfig) -> StageConfig:
            train = phase.train.model_copy(update=sizes.get(phase.name))
            return phase.model_copy(update={"train": train})

        def replanned(stages: list[Stage]) -> list[Stage]:
            return [replace(stage, config=resized(stage.config)) for stage in stages]

        model = self.config.model.model_copy(update={"activation_checkpointing": checkpointing})
        config = self.config.with_phases(list(map(resized, self.config.phases)))
        self.config = config.model_copy(update={"model": model})
        self.phases = {name: resized(phase) for name, phase in self.phases.items()}
        self._plans = {names: replanned(stages) for names, stages in self._plans.items()}
        self.listed = replanned(self.listed)

    def plan(
        self, order: Sequence[str], history: Mapping[str, list[StageSettings]] | None = None
    ) -> list[Stage]:
        """Plan these stages, in this order. `history` defaults to the one that it has adopted."""
        if history is not None:
            return self._plan(order, history)
        # A stage keeps samples for those that follow it, so the others are planned as well.
        names = (*order, *(name for name in self.phases if name not in order))
        if names not in self._plans:
            self._plans[names] = with_later_cuts(self._plan(names, self._history))
        return self._plans[names][: len(order)]

    def target(self, stage: str) -> Corpus | None:
        parts = self.data.parts(self.phases[stage].data, "target")
        return Corpus(parts) if parts else None

    def cuts(self) -> list[str]:
        """Describe what `seq_len` takes from conversations, a line for each source."""
        trained = dict.fromkeys(part for stage in self.listed for part in stage.corpus.parts)
        lines = describe_cuts(trained, "data.train")
        for stage in self.listed:
            for key in ("valid", "target"):
                lines += describe_cuts(self.data.parts(stage.config.data, key), f"data.{key}")
        return list(dict.fromkeys(lines))

    @cached_property
    def has_even_samples(self) -> bool:
        """Whether all samples of each stage have one length, and attend to all of it."""
        parts = (part for stage in self.as_new for part in stage.corpus.parts)
        return all(isinstance(part, TextDataset) and not part.packed for part in parts)

    @cached_property
    def skeleton(self) -> Any:
        """The model without its weights."""
        return build_model(self.config.model, self.architecture, weights=False)

    @property
    def zero_stage(self) -> int:
        return int(lookup(self.deepspeed, "zero_optimization.stage") or 0)

    @property
    def optimizer(self) -> str:
        in_json = lookup(self.deepspeed, "optimizer.type")
        return str(self.config.train.optimizer or in_json or "AdamW")

    def deepspeed_settings(self, precision: str, on_gpu: bool) -> dict[str, Any]:
        first = self.listed[0]
        settings = deepspeed_json.complete(
            self.deepspeed,
            first.config.train.model_copy(update={"precision": precision}),
            steps=first.steps,
            parameters=sum(parameter.numel() for parameter in self.skeleton.parameters()),
            on_gpu=on_gpu,
            logs=self.config.output / LOGS,
        )
        return with_fp32_sums(settings, self.config.output)

    def schedule(self, stage: Stage) -> ScheduleConfig:
        """Return the stage's `schedule` section, with what only the trainer knows filled in."""
        settings, follows = stage.config.schedule, stage.schedule.follows
        resolved: dict[str, Any] = {"step_size": settings.step_size or stage.config.train.lr}
        if follows is not None:
            root = find_root(follows)
            resolved["replay_from"] = root / stage.name if (root / stage.name).is_dir() else root
        return settings.model_copy(update=resolved)

    def fixed_order(self) -> list[str] | None:
        """Return the order of the stages, unless it is still to be measured."""
        if self.config.stage_order == "listed":
            return list(self.phases)
        if (follows := Schedule(self.config.schedule).follows) is None:
            return None
        order = [name for name in open_stages(follows) if name in self.phases]
        return order + [name for name in self.phases if name not in order]

    @cached_property
    def identity(self) -> Identity:
        """What a resumed run must share with its start."""
        train, start = self.config.train, self.start and self.start.fingerprint()
        if self.config.model.checkpoint and not start:
            start = read_record(self.config.output)["identity"]["run"].get("model.checkpoint")
        whole = {
            "model": model_fingerprint(self.config.model),
            "model.checkpoint": start,
            "data.tokenizer": self.tokenizer.fingerprint,
            "the optimizer": self.optimizer.lower(),
            "the ZeRO stage": self.zero_stage,
            "the use of stages": bool(self.config.stages),
            **{f"train.{key}": getattr(train, key) for key in ("seed", "weight_decay", "clip")},
            "train.betas": list(train.betas),
        }
        return {"run": whole} | {
            f"stage {s.name}": stage_identity(s, self.data) for s in self.as_new
        }

    def changes(self, record: dict[str, Any], begun: Iterable[str]) -> Changes:
        """Compare the config with a `run.json`, for the run and the stages that have `begun`."""
        where = f"cannot go on with the run in {self.config.output}"
        return Changes(record["identity"], self.identity, begun, where)

    def check(self) -> None:
        """Make the checks that opening has not made already."""
        check_model(self.config, self.architecture, self.skeleton, self.collate)
        shared = self.config.train.context_parallel
        check_context_parallel(shared, self.config.model, self.architecture)
        if self.start is not None and not RunFolder(self.config.output).latest_step():
            self.start.check(self.skeleton)
        if self.config.model.partitioned and self.zero_stage != 3:
            raise D3dsError("model.partitioned: only ZeRO-3 partitions the weights")
        if self.config.deepspeed not in deepspeed_json.PRESETS:
            self._check_deepspeed_settings()
        for stage in self.plan(self.fixed_order() or list(self.phases)):
            self._check_stage(stage)

    def check_batch_sizes(self, stage: Stage, trained: int) -> None:
        """Refuse a batch of a later step that the ranks cannot share."""
        ranks = deepspeed_json.describe_data_ranks(self.data_ranks, self.ranks // self.data_ranks)
        for steps in stage.order.segments.of_one_size(trained, stage.steps):
            if (size := stage.order.segments.at(steps.start).batch_size) % self.data_ranks:
                raise D3dsError(
                    f"{stage.where}the batch of step {steps.start + 1} has {size} sequences, which "
                    f"do not divide by {ranks}. Use other ranks, or make the start and "
                    "the increment of train.batch_ramp multiples of them."
                )

    def _plan(
        self, order: Sequence[str], history: Mapping[str, list[StageSettings]]
    ) -> list[Stage]:
        stages, earlier, begun = [], EarlierStages(), list(history)
        for count, name in enumerate(order, 1):
            recorded = history[name] if begun[:count] == list(order[:count]) else []
            amended = recorded if len(recorded) > 1 else ()
            stages.append(plan_stage(self.phases[name], earlier, self.data, amended))
            earlier.add(stages[-1], self.data)
        return stages

    def _check_stage(self, stage: Stage) -> None:
        schedule, batch_size = Schedule(self.schedule(stage)), stage.config.train.batch_size
        run = RunInfo(
            batch_size,
            window=min(schedule.window, stage.steps),
            steps=stage.steps,
            has_target=self.target(stage.name) is not None,
            optimizer=self.optimizer,
        )
        for _, size in stage.order.segments.batch_sizes:
            stage.schedule.check(replace(run, batch_size=size))
        steers = stage.config.mix.steer
        if steers and not run.has_target:
            raise D3dsError("mix.steer needs data.target: examples of what the model should learn")
        if (schedule.watches or steers) and (reason := why_not_watched(self.skeleton)):
            key = "mix.steer" if steers else "schedule.watch"
            raise D3dsError(f"{key} cannot work here: {reason}")
        check_layout(stage.config, self.skeleton, self.architecture)
        if stage.config.order.needs_scores and (scores := stage.order.scores):
            missing = np.isnan(scores()[stage.order.subset_ids()]).sum()
            if missing:
                raise D3dsError(
                    f"order.score: {missing:,} of the samples to train on have no score"
                )
        if schedule.follows is not None:
            self.check_batch_sizes(check_replay(stage, schedule.follows, self.data), 0)

    def _check_deepspeed_settings(self) -> None:
        with redirect_stdout(sys.stderr):  # DeepSpeed's log takes the stream that it finds
            from d3ds.backends.deepspeed.support import check_settings

        precision = self.config.train.precision.replace("auto", "fp32")
        try:
            check_settings(self.deepspeed_settings(precision, on_gpu=False))
        except Exception as error:  # DeepSpeed asserts, and raises every kind of error
            problem = " ".join(str(error).split("For further information")[0].split())
            raise D3dsError(f"{self.config.deepspeed}: {problem}") from error


def _with_written_micro_batches(config: RunConfig, written: RunConfig) -> RunConfig:
    phases = []
    for phase, given in zip(config.phases, written.phases, strict=True):
        train = phase.train.model_copy(update={"micro_batch_size": given.train.micro_batch_size})
        phases.append(phase.model_copy(update={"train": train}))
    return config.with_phases(phases)


def _has_left_start(config: RunConfig) -> bool:
    """Tell whether the run began from this `model.checkpoint`, and no longer needs it."""
    folder = RunFolder(config.output)
    if not (folder.latest_step() and folder.config.is_file() and (folder.path / RECORD).is_file()):
        return False
    return bool(
        lookup(read_values(folder.config, []), "model.checkpoint") == str(config.model.checkpoint)
    )


def _recorded_files(run: Path) -> set[str]:
    """Return the digests of all files that the run has had, also of those that were removed."""
    latest = (history[-1] for history in read_settings(run).values())
    return {digest for settings in latest for source in settings.sources for digest in source.files}
