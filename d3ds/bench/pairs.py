"""TRL's DPOTrainer with shared prompts, against the same trainer at its best settings.

All train in fp32 on the same pairs in the same steps, with TRL's fused head, a fused AdamW and no
activation checkpointing. A pass has as many pairs as plain TRL is fastest with. On a CPU, every
head skips prompts and padding, as it would on a GPU.
"""

import tempfile
import time
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from d3ds.bench.figures import Figure, Options, figure
from d3ds.bench.workload import config_of, llama
from d3ds.errors import D3dsError
from d3ds.files import read_users_json
from d3ds.integrations.pairs import scoring_only_answers
from d3ds.job.job import Job
from d3ds.loading.sharing import share_prefixes
from d3ds.model.build import build_model
from d3ds.randomness import seeded
from d3ds.store.contents import ledger

_STEPS = 3  # the first is not timed


class _Run(NamedTuple):
    seconds: float
    positions: int
    """Those that the model and its reference computed in the timed steps."""
    gradient: torch.Tensor
    """The first step's."""


def run(options: Options) -> Iterator[Figure]:
    if find_spec("trl") is None:
        raise D3dsError("bench pairs races TRL. Run: pip install trl")
    import datasets

    datasets.disable_progress_bars()
    pairs = _read_pairs(Path(options.pairs)) if options.pairs else _made_up_pairs(options.quick)
    built_in = {
        "model": llama(16, 1, 16) if options.quick else llama(256, 2, 688),
        "data": {"seq_len": 2048},
        "train": {"batch_size": 4 if options.quick else 8},
    }
    job, data = Job(config_of(options, built_in), 1), datasets.Dataset.from_list(pairs)
    with tempfile.TemporaryDirectory(dir=".") as scratch, scoring_only_answers():
        size = _fastest_pass(job, data, Path(scratch))
        seeds = range(1 if options.quick else 3)
        rounds = [_round(job, data, size, seed, Path(scratch, str(seed))) for seed in seeds]
    plain = [runs.pop("TRL") for runs in rounds]
    yield figure("pairs in a pass with which TRL is fastest", size)
    for name in rounds[0]:
        both = [(theirs, runs[name]) for theirs, runs in zip(plain, rounds, strict=True)]
        speed = np.array([theirs.seconds / ours.seconds for theirs, ours in both])
        saving = np.array([theirs.positions / ours.positions for theirs, ours in both])
        errors = [
            float((ours.gradient - theirs.gradient).norm() / theirs.gradient.norm())
            for theirs, ours in both
        ]
        yield figure(f"{name}: speed over TRL", speed)
        yield figure(f"{name}: TRL's positions over its own", saving)
        yield figure(f"{name}: time saved over positions saved", (1 - 1 / speed) / (1 - 1 / saving))
        yield figure(f"{name}: relative difference from TRL's gradient", errors)


def _round(job: Job, data: Any, size: int, seed: int, folder: Path) -> dict[str, _Run]:
    """Train with the schedule, and then without it on the pairs that it drew."""
    scheduled = _trainer(job, data, size, folder, {"layout": "auto", "seed": seed})
    runs = {"layout auto": _timed(scheduled)}
    drawn = scheduled.train_dataset.select([n for step in ledger(folder) for n in step["samples"]])
    runs["TRL"] = _timed(_trainer(job, drawn, size, folder))
    runs["share_prefixes"] = _timed(share_prefixes(_trainer(job, drawn, size, folder)))
    return runs


def _fastest_pass(job: Job, data: Any, folder: Path) -> int:
    """Double the pairs in plain TRL's pass, for as long as that makes it faster."""
    size, seconds = 1, _timed(_trainer(job, data, 1, folder), steps=2).seconds
    while job.config.train.batch_size % (2 * size) == 0:
        doubled = _timed(_trainer(job, data, 2 * size, folder), steps=2).seconds
        if doubled >= seconds:
            break
        size, seconds = 2 * size, doubled
    return size


def _trainer(job: Job, data: Any, size: int, folder: Path, schedule: Any = None) -> Any:
    import transformers
    import trl

    from d3ds.hf import ScheduleMixin

    class Scheduled(ScheduleMixin, trl.DPOTrainer):
        pass

    def model() -> Any:
        with seeded(0):
            return build_model(job.config.model, job.architecture).float()

    arguments = trl.DPOConfig(
        str(folder),
        max_length=job.config.data.seq_len,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=job.config.train.batch_size // size,
        train_sampling_strategy="random" if schedule else "sequential",
        optim="adamw_torch_fused",
        max_grad_norm=0,
        bf16=False,
        activation_checkpointing=False,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    given = {"train_dataset": data, "processing_class": job.tokenizer.for_transformers()}
    if schedule:
        trainer = Scheduled(model(), model(), arguments, schedule=schedule, **given)
    else:
        trainer = trl.DPOTrainer(model(), model(), arguments, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _timed(trainer: Any, steps: int = _STEPS) -> _Run:
    import transformers

    times, positions = [], []
    gradients: list[torch.Tensor] = []

    def count(module: Any, inputs: Any) -> None:
        if trainer.state.global_step > 0:
            positions.append(inputs[0].numel())

    class Clock(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            if not gradients:
                trained = (p for p in trainer.model.parameters() if p.grad is not None)
                gradients.append(torch.cat([p.grad.ravel().cpu() for p in trained]))

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    for model in (trainer.model, trainer.ref_model):
        model.get_input_embeddings().register_forward_pre_hook(count)
    trainer.add_callback(Clock())
    trainer.args.max_steps = steps
    trainer.train()
    return _Run(times[-1] - times[0], sum(positions), gradients[0])


def _made_up_pairs(quick: bool) -> list[dict[str, str]]:
    """Draw texts whose lengths are skewed as real ones are."""
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(3 if quick else 5.5, 0.7, (100, 3)).astype(int) + 1

    def text(length: int) -> str:
        return generator.integers(ord("a"), ord("z"), length, np.uint8).tobytes().decode()

    return [{"prompt": text(p), "chosen": text(c), "rejected": text(r)} for p, c, r in lengths]


def _read_pairs(path: Path) -> list[dict[str, str]]:
    """Read a JSON list of pairs. Turns are joined as plain text, since only the tokens count."""
    records, pairs = read_users_json(path), []
    if not isinstance(records, list) or not records:
        raise D3dsError(f"{path}: it should be a JSON list of preference pairs")
    for number, record in enumerate(records, 1):
        try:
            prompt = record.get("prompt") or record["conversations"]
            parts = {"prompt": prompt, "chosen": record["chosen"], "rejected": record["rejected"]}
            pairs.append({name: _text_of(part) for name, part in parts.items()})
        except (AttributeError, KeyError, TypeError):
            raise D3dsError(
                f"{path}: record {number} should have 'chosen', 'rejected', and 'prompt' or "
                "'conversations', as text or as turns"
            ) from None
    return pairs


def _text_of(part: Any) -> str:
    if isinstance(part, Mapping):
        return _text_of(part.get("content", part.get("value"))) + "\n"
    return part if isinstance(part, str) else "".join(map(_text_of, part))
