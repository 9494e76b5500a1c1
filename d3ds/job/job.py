"""A run with its files opened and checked: all that can be known before a rank starts."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.data import DataConfig
from d3ds.config.deepspeed import lookup
from d3ds.config.order import STEERING_KEYS, MixConfig
from d3ds.config.run import RunConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.data.digest import digest_of
from d3ds.data.samples.corpus import Corpus, Part, open_parts
from d3ds.data.samples.exclusions import Exclusions
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from d3ds.job import deepspeed_json
from d3ds.job.defaults import with_defaults
from d3ds.job.ramp import ramp_warning
from d3ds.job.repeats import repeat_warnings
from d3ds.job.replaying import check_replay
from d3ds.job.seq_len import describe_cuts, has_seq_len, with_bounded_passes, with_seq_len
from d3ds.job.stages import Stage, plan_stage
from d3ds.model.build import (
    build_model,
    collate_for,
    load_architecture,
    model_fingerprint,
    position_limit,
)
from d3ds.model.checkpoint import Start, refuse_as_name
from d3ds.model.dry_run import check_layout, check_model
from d3ds.order.pool import pooled_sources
from d3ds.order.weights import weights_by_step
from d3ds.plan.position import digest
from d3ds.plan.schedule import Schedule
from d3ds.run.manifest import checkpoints_in
from d3ds.run.record import named_as_recorded
from d3ds.run.terms import Terms, read_terms
from d3ds.store.reader import find_root, open_stages
from d3ds.watch.projection import why_not_watched
from d3ds.window import RunInfo

LOGS = "logs"
_MANY_EPOCHS = 4


class Job:
    """A config with its tokenizer, architecture and data opened, and its stages planned."""

    def __init__(self, config: RunConfig, ranks: int) -> None:
        self.ranks = ranks
        self.deepspeed = deepspeed_json.read_settings(config.deepspeed)
        written = config
        config = deepspeed_json.reconcile(with_defaults(config), self.deepspeed, ranks)
        if config.model.name is not None:
            refuse_as_name(config.model.name)
        self.tokenizer = load_tokenizer(config.data.tokenizer or config.model.name or "bytes")
        # A derived length is within the model's positions, so it cannot change the architecture.
        longest = max((p.data.seq_len for p in config.phases if has_seq_len(p)), default=1)
        self.architecture = load_architecture(config.model, self.tokenizer, longest)
        config = with_seq_len(config, self.tokenizer, position_limit(self.architecture))
        self.config = config = with_bounded_passes(config, written, self.deepspeed)
        """With its defaults filled in, as the run records it."""
        self.phases = {p.name: p for p in config.phases}
        self.collate = collate_for(self.architecture, self.tokenizer)
        self.start = Start.find(config.model.checkpoint) if config.model.checkpoint else None
        self._vocab_size = self.architecture.get_text_config().vocab_size
        self._opened: dict[str, list[Part]] = {}
        self.valid = {name: self._parts(p.data, "valid") for name, p in self.phases.items()}
        lists = dict.fromkeys(p.data.exclude for p in config.phases if p.data.exclude)
        self._exclusions = Exclusions(lists, self.tokenizer, config.data.cache)
        self._terms: Mapping[str, list[Terms]] = {}
        self.listed = self.as_new = self.plan(list(self.phases))
        """The stages in the config's order. `as_new` has them without the run's amendments."""
        self._exclusions.check(_recorded_files(config.output) if lists else set())
        if config.stage_order == "influence":  # any stage may come to replay any other
            self.plan(list(self.phases)[::-1])

    def adopt(self, terms: Mapping[str, list[Terms]]) -> None:
        """From now on, plan with the amendments of the run in `output`, which match this config."""
        if terms != self._terms:
            self._terms = terms
            self.listed = self.plan(list(self.phases))

    def plan(
        self, order: Sequence[str], terms: Mapping[str, list[Terms]] | None = None
    ) -> list[Stage]:
        """`terms` are by stage, in training order. Default: those that it has adopted."""
        terms = self._terms if terms is None else terms
        stages: list[Stage] = []
        for count, name in enumerate(order, 1):
            history = terms[name] if list(terms)[:count] == list(order[:count]) else []
            stages.append(
                plan_stage(
                    self.phases[name],
                    stages,
                    self.open_train,
                    self.tokenizer,
                    self._exclusions,
                    history if len(history) > 1 else (),
                )
            )
        return stages

    def open_train(self, data: DataConfig) -> list[Part]:
        return self._parts(data, "train")

    def target(self, stage: str) -> Corpus | None:
        parts = self._parts(self.phases[stage].data, "target")
        return Corpus(parts) if parts else None

    def cuts(self) -> list[str]:
        """What `seq_len` takes from conversations, a line for each source."""
        lines = []
        for stage in self.listed:
            lines += describe_cuts(stage.corpus.parts, "data.train")
            for key in ("valid", "target"):
                lines += describe_cuts(self._parts(stage.config.data, key), f"data.{key}")
        return list(dict.fromkeys(lines))

    def warnings(self) -> list[str]:
        overdrawn = [
            f"the source '{part.name}' will be drawn {drawn / size:.1f} times over"
            + (f" in stage '{stage.name}'" if stage.name else "")
            for stage in self.listed
            for part, drawn, size in zip(
                stage.corpus.parts, stage.draws(), stage.sizes(), strict=True
            )
            if size and drawn > _MANY_EPOCHS * size
        ]
        found = [*self.cuts(), *overdrawn]
        found += filter(None, map(ramp_warning, self.listed))
        if self.config.train.optimizer == "muon" and self.config.train.clip and self.zero_stage:
            found.append(
                "train.clip: ZeRO clips Muon's orthogonalised update and not the gradient, "
                "which can shrink every step many times over. Set it to 0."
            )
        if self.start is not None and not checkpoints_in(self.config.output / "checkpoints"):
            found += repeat_warnings(self.start, self.listed)
        return found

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
        return deepspeed_json.complete(
            self.deepspeed,
            first.config.train.model_copy(update={"precision": precision}),
            steps=first.steps,
            parameters=sum(parameter.numel() for parameter in self.skeleton.parameters()),
            on_gpu=on_gpu,
            logs=self.config.output / LOGS,
        )

    def schedule(self, stage: Stage) -> ScheduleConfig:
        """The stage's section, with what only the trainer knows filled in."""
        settings, follows = stage.config.schedule, stage.schedule.follows
        resolved: dict[str, Any] = {"step_size": settings.step_size or stage.config.train.lr}
        if follows is not None:
            root = find_root(follows)
            resolved["replay_from"] = root / stage.name if (root / stage.name).is_dir() else root
        return settings.model_copy(update=resolved)

    def fixed_order(self) -> list[str] | None:
        """The order of the stages, unless it is still to be measured. A replay measures nothing."""
        if self.config.stage_order == "listed":
            return list(self.phases)
        if (follows := Schedule(self.config.schedule).follows) is None:
            return None
        order = [name for name in open_stages(follows) if name in self.phases]
        return order + [name for name in self.phases if name not in order]

    @cached_property
    def identity(self) -> dict[str, dict[str, Any]]:
        """What a resumed run must share with its start, by config key: for all, and by stage."""
        train = self.config.train
        whole = {
            "model": model_fingerprint(self.config.model)
            + (self.start.fingerprint() if self.start else ""),
            "data.tokenizer": self.tokenizer.fingerprint,
            "the optimizer": self.optimizer.lower(),
            "the ZeRO stage": self.zero_stage,
            "the use of stages": bool(self.config.stages),
            **{f"train.{key}": getattr(train, key) for key in ("seed", "weight_decay", "clip")},
            "train.betas": list(train.betas),
        }
        return {"run": whole} | {f"stage {s.name}": self._identity(s) for s in self.as_new}

    def check(self) -> None:
        """The checks that opening has not made already."""
        check_model(self.config, self.architecture, self.skeleton, self.collate)
        if self.start is not None and not checkpoints_in(self.config.output / "checkpoints"):
            self.start.check(self.skeleton)
        if self.config.model.partitioned and self.zero_stage != 3:
            raise D3dsError("model.partitioned: only ZeRO-3 partitions the weights")
        if self.config.deepspeed not in deepspeed_json.PRESETS:
            self._check_deepspeed_settings()
        for stage in self.plan(self.fixed_order() or list(self.phases)):
            self._check_stage(stage)

    def _check_stage(self, stage: Stage) -> None:
        schedule, batch_size = Schedule(self.schedule(stage)), stage.config.train.batch_size
        run = RunInfo(
            batch_size,
            window=min(schedule.window, stage.steps),
            steps=stage.steps,
            has_target=self.target(stage.name) is not None,
            optimizer=self.optimizer,
        )
        for size in {batch_size, *(size for _, size in stage.history[-1].ramp)}:
            stage.schedule.check(replace(run, batch_size=size))
        if schedule.pool > 1:
            pooled_sources(stage.order, ())
        steers = stage.config.mix.steer
        if steers and not run.has_target:
            raise D3dsError("mix.steer needs data.target: examples of what the model should learn")
        if (schedule.watches or steers) and (reason := why_not_watched(self.skeleton)):
            key = "mix.steer" if steers else "schedule.watch"
            raise D3dsError(f"{key} cannot work here: {reason}")
        check_layout(stage.config, self.skeleton, self.architecture)
        if stage.scores and (missing := np.isnan(stage.scores()[stage.allowed()]).sum()):
            raise D3dsError(f"order.score: {missing:,} of the samples to train on have no score")
        if schedule.follows is not None:
            check_replay(self, stage, schedule.follows)

    def _check_deepspeed_settings(self) -> None:
        with redirect_stdout(sys.stderr):  # DeepSpeed's log takes the stream that it finds
            from d3ds.backends.deepspeed.support import check_settings

        precision = self.config.train.precision.replace("auto", "fp32")
        try:
            check_settings(self.deepspeed_settings(precision, on_gpu=False))
        except Exception as error:  # DeepSpeed asserts, and raises every kind of error
            problem = " ".join(str(error).split("For further information")[0].split())
            raise D3dsError(f"{self.config.deepspeed}: {problem}") from error

    def _identity(self, stage: Stage) -> dict[str, Any]:
        phase = stage.config
        parts, order = self.open_train(phase.data), phase.order
        excluded, skipped = stage.history[-1].masks.excluded, phase.train.skip_steps
        own = sum(map(len, parts))
        sizes = stage.sizes()[: len(parts)]
        blocks = weights_by_step(phase.mix, [part.name for part in parts], sizes)
        mix = None if phase.mix == MixConfig() else digest_of(blocks)
        if phase.mix.steer:
            target = [part.fingerprint for part in self._parts(phase.data, "target")]
            mix = digest_of(mix, phase.mix.model_dump(include=set(STEERING_KEYS)), target)
        by_scores = stage.scores and [
            order.model_dump(exclude={"score", "subset"}, exclude_defaults=True),
            digest(stage.scores()[:own]),
        ]
        return {
            "data.seq_len": phase.data.seq_len,
            "data.packing": phase.data.packing,
            "data.separate_documents": phase.data.separate_documents or None,
            "data.unmixed_batches": phase.data.unmixed_batches,
            "data.train": digest_of([part.fingerprint for part in parts]),
            "the weights of data.train": digest_of([part.weight for part in parts]),
            "train.batch_size": phase.train.batch_size,
            "train.batch_ramp": digest_of(ramp) if (ramp := stage.history[-1].ramp) else None,
            **{f"schedule.{key}": value for key, value in stage.schedule.identity().items()},
            "mix": mix,
            "order or its scores": by_scores and digest_of(by_scores),
            "the length, which that order depends on,": by_scores
            and (phase.train.steps or phase.train.epochs or phase.train.tokens),
            "order.subset": order.subset and digest(stage.allowed()[: sum(sizes)]),
            "replay": phase.replay,
            "blend_steps": phase.blend_steps,
            "data.exclude": digest_of(sorted(excluded.items())) if excluded else None,
            "data.mask_repeats": phase.data.mask_repeats,
            "train.skip_steps": digest_of(skipped) if skipped else None,
        }

    def _parts(self, data: DataConfig, key: str) -> list[Part]:
        """The sources under `key`: train, valid or target. Each is opened only once."""
        others = {"train", "valid", "target", "exclude", "mask_repeats"} - {key}
        name = data.model_dump_json(exclude=others)
        if name not in self._opened:
            kinds = ("valid", "target") if key == "train" else ()
            held = [p for s in self.phases.values() for k in kinds for p in self._parts(s.data, k)]
            parts = open_parts(
                getattr(data, key), data, self.tokenizer, vocab_size=self._vocab_size, held_out=held
            )
            self._opened[name] = named_as_recorded(parts, self.config)
        return self._opened[name]


def _recorded_files(run: Path) -> set[str]:
    """The digests of all files that the run has had, also those that amendments have removed."""
    latest = (history[-1] for history in read_terms(run).values())
    return {digest for terms in latest for source in terms.sources for digest in source.files}
