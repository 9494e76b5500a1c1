"""Hugging Face's Trainer, in scheduled order. The names in `__all__` are public."""

import copy
import inspect
import itertools
import json
import math
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from d3ds.backends.base import Backend, unsupported
from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import launched_ranks
from d3ds.config.keys import TRAINER_KEYWORDS, misplaced_key_hint
from d3ds.config.order import MixConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.config.section import local_path
from d3ds.errors import D3dsError
from d3ds.extras import require
from d3ds.files import read_users_json, write_atomically, writing_to
from d3ds.integrations.attach import attach
from d3ds.integrations.laying_out import choose_layout
from d3ds.integrations.numbering import NumberedSource, continued, list_sources
from d3ds.integrations.ordering import Ordering
from d3ds.integrations.pairs import known_by_its_pairs, trainer_loss_of
from d3ds.integrations.scheduler import Scheduler
from d3ds.integrations.trainer_loss import TrainerLoss
from d3ds.loading.datasets import Sources, has_sources, is_map_style
from d3ds.loading.sharing import share_prefixes
from d3ds.measure.losses import SampleLosses
from d3ds.order.mixture import Mixture
from d3ds.order.state import OrderState
from d3ds.plan.schedule import Schedule, ScheduleWarning
from d3ds.store.reader import STORE_NAME

require("accelerate", "d3ds.hf")

from transformers import Trainer  # noqa: E402
from transformers.trainer_utils import get_last_checkpoint  # noqa: E402

__all__ = ["ScheduleMixin", "ScheduledTrainer"]

_STATE_NAME = "d3ds_scheduler.json"


class ScheduleMixin:
    """Put it before any subclass of Trainer: `class Mine(ScheduleMixin, SFTTrainer)`.

    Args:
        schedule: Any key of the config's `schedule:` section, and `attach`'s `store`, `seed`,
            `mix`, `order`, `exclude`, `batch_ramp`, `context_ramp`, `layout`, `lengths`,
            `tokens_fn`, `sample_loss_fn`, `target` and `data_group`. With `amend`, a resume takes
            changed data settings. The store is by default in `output_dir`. `train_dataset` may be
            a dict of datasets by name.
    """

    def __init__(self, *args: Any, schedule: Mapping[str, Any] | None = None, **kwargs: Any):
        given = dict(schedule or {})
        amend = given.pop("amend", False)
        if not isinstance(amend, bool):
            raise D3dsError(f"schedule: amend should be True or False, not {amend!r}")
        keywords = {key: given.pop(key) for key in TRAINER_KEYWORDS if key in given}
        if keywords.get("store") is not None:
            local_path(keywords["store"], "schedule: store")
        place = _place_of("args", type(self))
        arguments = args[place] if len(args) > place else kwargs.get("args")
        if output_dir := getattr(arguments, "output_dir", None):  # before Trainer makes the folder
            local_path(output_dir, "output_dir")
        settings = Schedule(
            ScheduleConfig.parse(given, "schedule: ", misplaced_key_hint), "schedule: "
        )
        self._d3ds = _Feed(settings, given | keywords, amend)
        place = _place_of("train_dataset", type(self))
        is_positional = len(args) > place
        dataset: Any = args[place] if is_positional else kwargs.get("train_dataset")
        self._d3ds_sources = dict(dataset) if has_sources(dataset) else {}
        if has_sources(dataset):  # the trainer sets itself up on the first
            first = Sources(self._d3ds_sources).datasets[0]
            if is_positional:
                args = (*args[:place], first, *args[place + 1 :])
            else:
                kwargs["train_dataset"] = first
        super().__init__(*args, **kwargs)
        if self._d3ds_sources:
            self.train_dataset = Sources(self._d3ds_sources)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return self._prepare_sources(super()._prepare_dataset, dataset, *args, **kwargs)  # type: ignore[misc]

    def _precompute_ref_logps(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if self._d3ds.layout == "auto":  # TRL does this long before the scheduler is made
            share_prefixes(self.model if self.ref_model is None else self.ref_model)
        return self._prepare_sources(super()._precompute_ref_logps, dataset, *args, **kwargs)  # type: ignore[misc]

    def _prepare_sources(
        self, prepare: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """TRL takes the first source for the training set. The others get what it does to that."""
        sources = self._d3ds_sources
        if dataset is not next(iter(sources.values()), None):
            return prepare(dataset, *args, **kwargs)
        sources |= {name: prepare(own, *args, **kwargs) for name, own in sources.items()}
        return next(iter(sources.values()))

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        _check(self)
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        self._d3ds.saved = _read_state(Path(checkpoint)) if checkpoint else None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
        finally:
            self._d3ds.close()

    def get_train_dataloader(self: Any) -> Any:
        loader = super().get_train_dataloader()  # type: ignore[misc]
        return self._d3ds.begin(self, loader) if self.is_in_train else loader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Trainer counts epochs as if all steps had had today's data and batch size."""
        values = super().set_initial_training_values(args, dataloader)  # type: ignore[misc]
        epochs, steps_per_epoch, *rest, steps = values
        if args.max_steps < 0 and (amended := self._d3ds.steps_of_epochs(steps)) != steps:
            epochs, steps = math.ceil(amended / steps_per_epoch), amended
        return epochs, steps_per_epoch, *rest, steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # the scheduler's state has the position; nothing is skipped through

    def training_step(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        feed = self._d3ds
        if feed.scheduler is None:
            return super().training_step(model, *args, **kwargs)  # type: ignore[misc]
        with (
            feed.loss.training(model, feed.next_weight()) as terms,
            feed.scheduler._recorder.watching(self.accelerator, terms),
        ):
            return super().training_step(model, *args, **kwargs)  # type: ignore[misc]

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer comes here after each optimizer step, before any checkpoint."""
        if self._d3ds.scheduler is not None:
            self._d3ds.scheduler.record_step(grad_norm)
        return super()._maybe_log_save_evaluate(loss, grad_norm, *args, **kwargs)  # type: ignore[misc]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        scheduler = self._d3ds.scheduler
        if scheduler is not None and "loss" in logs:
            logs |= {f"schedule/{name}": value for name, value in scheduler.figures.items()}
        super().log(logs, *args, **kwargs)  # type: ignore[misc]

    def _save_rng_state(self: Any, output_dir: str) -> None:
        """All ranks come here, and before the file that marks a checkpoint as complete."""
        super()._save_rng_state(output_dir)  # type: ignore[misc]
        scheduler = self._d3ds.scheduler
        state = None if scheduler is None else scheduler.state_dict()
        if state and self.args.should_save:
            state |= {"trainer_epochs": self._d3ds.epochs, "knows_pairs": self._d3ds.knows_pairs}
            with writing_to(Path(output_dir)):
                write_atomically(Path(output_dir) / _STATE_NAME, json.dumps(state))


class ScheduledTrainer(ScheduleMixin, Trainer):
    """Trainer, with one more argument: `schedule={...}`."""


class _Feed:
    """What Trainer takes for its data loader. Each of its epochs reads on from one scheduler."""

    def __init__(self, schedule: Schedule, keywords: dict[str, Any], amend: bool) -> None:
        self._schedule, self._keywords, self._amend = schedule, keywords, amend
        self.layout = keywords.get("layout")
        self.saved: dict[str, Any] | None = None
        self.epochs: tuple[int, int, int] | None = None
        """In a run by epochs: an epoch's samples, a step's, and the steps that amendments added."""
        self.scheduler: Scheduler | None = None
        self._batches: Generator[Any, None, None] | None = None

    def begin(self, trainer: Any, loader: Any) -> "_Feed":
        """Trainer's own loader has the dataset and the collator, less the unused columns."""
        self.close()
        self._trainer, self._collate_fn, self.dataset = trainer, loader.collate_fn, loader.dataset
        if type(self.dataset).__name__ == "IterableDatasetShard":
            self.dataset = self.dataset.dataset
        self.loss, self.knows_pairs = trainer_loss_of(trainer), _knows_pairs(self.saved)
        self._tokens_fn = self._keywords.get("tokens_fn")
        if self.knows_pairs or "policy" in self._keywords or not is_map_style(self.dataset):
            self._tokens_fn = self._tokens_fn or self.loss.tokens_fn
        if self.knows_pairs:
            self.dataset = known_by_its_pairs(self.dataset)
        self._order: Any = self._keywords.get("order")
        self._size: int | None = None
        self.epochs = None
        if is_map_style(self.dataset) and not hasattr(self._order, "batches"):
            # Scores come from the dataset that still has all its columns.
            dataset = trainer.train_dataset if self._order else self.dataset
            keywords = self._order, self._keywords.get("exclude"), self._tokens_fn
            self._ordering = Ordering(dataset, None, *keywords, "schedule: ")
            self._size = sum(source.drawable for source in self._ordering.sources())
            self._order = self._order and self._ordering.resolved()
        if self._keywords.get("batch_ramp") and trainer.args.max_steps <= 0:
            raise D3dsError("schedule: batch_ramp makes epochs differ in steps; give max_steps")
        return self

    def steps_of_epochs(self, steps: int) -> int:
        """Correct Trainer's count of steps, so that an amended run still ends with its epochs."""
        trainer, saved, size = self._trainer, self.saved or {}, self._size
        if size is None:
            return steps
        epochs = trainer.args.num_train_epochs
        per_step = trainer.get_total_train_batch_size(trainer.args) * self._schedule.oversample
        old_size, old_per_step, added = saved.get("trainer_epochs") or (size, per_step, 0)
        if self._amend and (old_size, old_per_step) != (size, per_step):
            step = saved["position"]["step"]
            if (done := self._samples_done(saved, per_step)) is None:  # keep the share that is left
                old_steps = math.ceil(epochs * math.ceil(old_size / old_per_step)) + added
                left = (old_steps - step) * old_per_step * size / old_size
            else:
                left = epochs * size - done
            added = step + max(math.ceil(left / per_step), 0) - steps
        self.epochs = size, per_step, added
        return steps + added

    def _samples_done(self, saved: dict[str, Any], per_step: int) -> int | None:
        """Count today's samples in the epochs so far. None if the sources share no epoch."""
        state, step = OrderState.from_json(saved["position"]["order"]), saved["position"]["step"]
        if state.joint is None or self._keywords.get("mix"):
            return None
        recorded = [NumberedSource(*source) for source in saved["sources"]]
        sources = self._ordering.sources(continued(recorded, list_sources(self.dataset)))
        order = Mixture(sources, [(0, per_step)])
        state = order.begin(state, step)
        if state.joint is None:
            return None
        begun = 1 + max(state.joint.epochs.values(), default=0)
        return begun * order.size - (order.left_in_epoch(state) or 0)

    def next_weight(self) -> float | None:
        """Return the next pass's `loss_weight` under a layout. Trainer fetches a step at once."""
        assert self.scheduler is not None
        layout, weights = self.scheduler._loader.layout, self.scheduler.loss_weights
        if layout is None or layout.mode == "fixed":
            return None
        return weights[next(self._passes) % len(weights)]

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = self.scheduler = None

    def __len__(self) -> int:
        """Count the micro-batches in an epoch of whole steps. A stream needs `max_steps`."""
        args = self._trainer.args
        per_step = self._trainer.get_total_train_batch_size(args) * self._schedule.oversample
        steps, rest = divmod(self._size or len(self.dataset), per_step)
        steps += bool(rest) and is_map_style(self.dataset) and not args.dataloader_drop_last
        return int(max(steps, 1) * args.gradient_accumulation_steps)

    def __iter__(self) -> Iterator[Any]:
        if self._batches is None:  # only now is the model wrapped, and its checkpoint loaded
            self.scheduler, self._passes = self._attach(), itertools.count()
            if self.saved is not None:
                self.scheduler.load_state_dict(self.saved, self._amend)
            self.scheduler._check_sizes(keeps_passes=True)  # Trainer counts micro-batches itself
            self._batches = self.scheduler.__iter__()
        # Not the generator itself, which whoever drops this iterator might close.
        return iter(self._batches.__next__, None)

    def _attach(self) -> Scheduler:
        trainer, args, dataset = self._trainer, self._trainer.args, self.dataset
        workers = {
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor or 2,
            "pin_memory": args.dataloader_pin_memory and torch.cuda.is_available(),
        }
        if workers["num_workers"] and not is_map_style(dataset):
            dataset, workers = DataLoader(dataset, None, collate_fn=copy.copy, **workers), {}
        defaults: dict[str, Any] = {
            "store": Path(args.output_dir) / STORE_NAME,
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }
        loop = {
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "batch_size": trainer.get_total_train_batch_size(args),
            "micro_batch_size": trainer._train_batch_size,
        }
        keywords: dict[str, Any] = defaults | self._keywords
        keywords |= {"order": self._order, "tokens_fn": self._tokens_fn}
        if any(isinstance(each, SampleLosses) for each in self._schedule.measurements):
            keywords.setdefault("sample_loss_fn", self.loss.sample_loss_fn)
        if self.layout in ("auto", "unpadded", "grouped"):
            group = keywords.get("data_group")
            backend = backend_for(trainer.model_wrapped, **loop, data_group=group)
            keywords |= self._layout_keywords(backend, dataset, keywords)
        return attach(
            trainer.model_wrapped,
            dataset,
            steps=trainer.state.max_steps,
            collate_fn=self._collate_fn,
            loss_fn=self.loss,
            count_fn=self.loss.count,
            grad_scaler=trainer.accelerator.scaler,
            tokenizer=_tokenizer_of(trainer),
            **loop | workers | keywords,
        )

    def _layout_keywords(
        self, backend: Backend, dataset: Any, given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return `attach`'s `layout` and `lengths`. Every rank calls this."""
        name = given["layout"]
        if reason := self.loss.why_not_laid_out(backend, dataset, self._collate_fn):
            if self._trainer.is_world_process_zero():
                notice = f"the layout '{name}' is not used, as it could change the gradient"
                warnings.warn(f"d3ds: {notice}: {reason}", ScheduleWarning, stacklevel=2)
            return {"layout": None}
        layout = choose_layout(backend, name, None, given.get("sample_loss_fn") is not None)
        assert layout is not None
        steers = MixConfig.parse(given.get("mix") or {}, "schedule: mix.").steer
        shares = layout.for_run(self._schedule.watches or steers, False).shares_prefixes
        if (lengths := given.get("lengths")) is None:
            lengths = _lengths_of(self._trainer.train_dataset, self.loss, shares)
        return {"layout": self.loss.prepare_layout(name, shares), "lengths": lengths}


def _knows_pairs(saved: Mapping[str, Any] | None) -> bool:
    """A DPO run of an earlier release keeps its fingerprint, and `shuffle` as its default."""
    return saved is None or bool(saved.get("knows_pairs"))


def _tokenizer_of(trainer: Any) -> Any:
    """`processing_class` may be absent, or made for images. Most collators hold a tokenizer too."""
    given = trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None)
    return next((each for each in given if hasattr(each, "decode")), None)


def _lengths_of(dataset: Any, loss: TrainerLoss, shares: bool) -> Any:
    if isinstance(dataset, Sources):
        named = zip(dataset.names, dataset.datasets, strict=True)
        return {name: loss.lengths(own, shares) for name, own in named}
    return loss.lengths(dataset, shares)


def _place_of(name: str, kind: type) -> int:
    """Return a parameter's place among the arguments that the mixin passes on. TRL's differ."""
    bases = kind.__mro__[kind.__mro__.index(ScheduleMixin) + 1 :]
    signatures = (list(inspect.signature(base.__init__).parameters) for base in bases)  # type: ignore[misc]
    return next(names.index(name) - 1 for names in signatures if name in names)


def _check(trainer: Any) -> None:
    args = trainer.args
    if launched_ranks() > args.world_size:
        raise D3dsError(
            f"{launched_ranks()} ranks were launched, but Trainer has not joined them, so each "
            "would train alone. On CPU ranks, set use_cpu=True in the training arguments."
        )
    if trainer.get_cp_size() > 1 or trainer.get_sp_size() > 1:
        raise unsupported("context or sequence parallelism")
    if args.n_gpu > 1:
        raise unsupported("several GPUs in one process; start it with torchrun or deepspeed")
    if args.auto_find_batch_size:
        raise unsupported("auto_find_batch_size, since a store has one batch size")
    if args.train_sampling_strategy != "random":
        raise D3dsError(
            f"train_sampling_strategy is '{args.train_sampling_strategy}', but the schedule "
            "decides the order. Leave it out."
        )


def _read_state(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / _STATE_NAME).is_file():
        raise D3dsError(
            f"cannot resume from {checkpoint}: it has no {_STATE_NAME}. It was saved without a "
            "schedule, or with save_only_model. Load its weights, and start a new run."
        )
    return dict(read_users_json(checkpoint / _STATE_NAME))
