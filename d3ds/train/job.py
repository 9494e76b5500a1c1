"""A run with its files opened and checked: all that can be known before a rank starts."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cached_property, partial
from typing import Any

import numpy as np

from d3ds.config.data import DataConfig
from d3ds.config.deepspeed import lookup
from d3ds.config.order import MixConfig
from d3ds.config.run import RunConfig, StageConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.data.corpus import Corpus, Part, open_parts
from d3ds.data.digest import digest_of
from d3ds.data.records import RULES
from d3ds.data.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from d3ds.order.weights import weights_by_step
from d3ds.plan.position import digest
from d3ds.plan.replay import StoredOrder
from d3ds.plan.schedule import Schedule
from d3ds.run.manifest import checkpoints_in
from d3ds.store.reader import find_root, open_stages
from d3ds.train import deepspeed_json
from d3ds.train.model import build_model, collate_for, load_architecture, model_fingerprint
from d3ds.train.rehearsal import check_layout, check_model
from d3ds.train.rules import old_rules_warning, rules_for
from d3ds.train.stages import Stage, plan_stage
from d3ds.train.start import Start
from d3ds.watch.projection import why_not_watched
from d3ds.window import RunInfo

LOGS = "logs"
_MANY_EPOCHS = 4


class Job:
    """A config with its tokenizer, architecture and data opened, and its stages planned."""

    def __init__(self, config: RunConfig, ranks: int, rules: int | None = None) -> None:
        """`rules` for reading the data are, by default, those that the run's folder asks for."""
        self.ranks = ranks
        self.rules = rules or rules_for(config)
        self.deepspeed = deepspeed_json.read_settings(config.deepspeed)
        self.config = config = deepspeed_json.reconcile(config, self.deepspeed, ranks)
        self.phases = {phase.name: phase for phase in config.phases}
        self.tokenizer = load_tokenizer(config.data.tokenizer or config.model.name or "bytes")
        longest = max(phase.data.seq_len for phase in config.phases)
        self.architecture = load_architecture(config.model, self.tokenizer, longest)
        self.collate = collate_for(self.architecture, self.tokenizer)
        self.start = Start.find(config.model.checkpoint) if config.model.checkpoint else None
        self._vocab_size = self.architecture.get_text_config().vocab_size
        self._opened: dict[str, list[Part]] = {}
        self.valid = {name: self._parts(p.data, "valid") for name, p in self.phases.items()}
        self.listed = self.plan(list(self.phases))
        if config.stage_order == "influence":  # any stage may come to replay any other
            self.plan(list(self.phases)[::-1])

    def plan(self, order: Sequence[str]) -> list[Stage]:
        stages: list[Stage] = []
        for name in order:
            stages.append(plan_stage(self.phases[name], stages, self._open, self.tokenizer))
        return stages

    def target(self, stage: str) -> Corpus | None:
        parts = self._parts(self.phases[stage].data, "target")
        return Corpus(parts) if parts else None

    def warnings(self) -> list[str]:
        return self._old_rules_warnings() + [
            f"the source '{part.name}' will be drawn {drawn / size:.1f} times over"
            + (f" in stage '{stage.name}'" if stage.name else "")
            for stage in self.listed
            for part, drawn, size in zip(
                stage.corpus.parts, stage.draws(), stage.sizes(), strict=True
            )
            if drawn > _MANY_EPOCHS * size
        ]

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
        return {"run": whole} | {f"stage {s.name}": self._identity(s) for s in self.listed}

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
        stage.schedule.check(run)
        if schedule.watches and (reason := why_not_watched(self.skeleton)):
            raise D3dsError(f"schedule.watch cannot work here: {reason}")
        check_layout(stage.config, self.skeleton, self.architecture)
        if stage.scores and (missing := np.isnan(stage.scores()[stage.allowed()]).sum()):
            raise D3dsError(f"order.score: {missing:,} of the samples to train on have no score")
        if schedule.follows is not None:
            identity = {"samples": len(stage.corpus), "data": stage.corpus.fingerprint}
            identity["batch_size"] = batch_size
            StoredOrder(schedule.follows, identity, None).verify(stage.steps)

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
        parts, order = self._open(phase, phase), phase.order
        oversample = stage.schedule.oversample
        own = sum(map(len, parts))
        sizes = stage.sizes()[: len(parts)]
        blocks = weights_by_step(phase.mix, [part.name for part in parts], sizes)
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
            "schedule.window": stage.schedule.window,
            "schedule.sketch_dim": phase.schedule.sketch_dim,
            "schedule.oversample": oversample if oversample > 1 else None,
            "mix": None if phase.mix == MixConfig() else digest_of(blocks),
            "order or its scores": by_scores and digest_of(by_scores),
            "the length, which that order depends on,": by_scores
            and (phase.train.steps or phase.train.epochs),
            "order.subset": order.subset and digest(stage.allowed()[: sum(sizes)]),
            "replay": phase.replay,
            "blend_steps": phase.blend_steps,
        }

    def _old_rules_warnings(self) -> list[str]:
        if self.rules == RULES:
            return []
        found = (
            old_rules_warning(
                f"data.{key}",
                self._parts(phase.data, key),
                partial(self._parts, phase.data, key, RULES),
            )
            for phase in self.phases.values()
            for key in ("train", "valid", "target")
        )
        return list(dict.fromkeys(filter(None, found)))

    def _open(self, owner: StageConfig, cut_as: StageConfig) -> list[Part]:
        cutting = {"seq_len": cut_as.data.seq_len, "packing": cut_as.data.packing}
        return self._parts(owner.data.model_copy(update=cutting), "train")

    def _parts(self, data: DataConfig, key: str, rules: int | None = None) -> list[Part]:
        """The sources under `key`: train, valid or target. Each is opened only once."""
        rules = rules or self.rules
        others = {"train", "valid", "target"} - {key}
        name = f"{rules} {data.model_dump_json(exclude=others)}"
        if name not in self._opened:
            self._opened[name] = open_parts(
                getattr(data, key), data, self.tokenizer, vocab_size=self._vocab_size, rules=rules
            )
        return self._opened[name]
