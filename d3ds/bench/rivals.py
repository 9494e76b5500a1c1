"""The loops that `d3ds train` races: plain PyTorch, and TRL's SFTTrainer.

Each trains the job's model on the job's samples, under DistributedDataParallel with a fused AdamW.
In bf16 they use autocast. Before each pass they call `passing(step, tokens)`.
"""

import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from deepspeed.accelerator import get_accelerator
from torch.utils.data import DataLoader, DistributedSampler

from d3ds.backends.ranks import world_size
from d3ds.job.job import Job
from d3ds.loading.attention import registered_attention
from d3ds.loading.head import without_logits
from d3ds.model.build import build_model
from d3ds.train.engine import choose_precision

Passing = Callable[[int, int], None]
_PACKED_SAMPLES = 2000


def plain_loop(job: Job, seed: int, folder: Path, passing: Passing) -> None:
    [stage], device = job.listed, torch.device(get_accelerator().current_device_name())
    train, on_gpu = stage.config.train, device.type != "cpu"
    assert train.micro_batch_size is not None
    network = build_model(job.config.model, job.architecture).to(device)
    model = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), train.lr, fused=True)
    corpus: Any = stage.corpus
    loader = DataLoader(
        corpus,
        train.micro_batch_size,
        sampler=DistributedSampler(corpus, seed=seed),
        collate_fn=job.collate,
        pin_memory=on_gpu,
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    passes, is_bf16 = train.batch_size // (train.micro_batch_size * world_size()), _is_bf16(job)
    for step in itertools.count():
        for number, batch in enumerate(itertools.islice(batches, passes), 1):
            passing(step, batch["input_ids"].numel())
            inputs = {key: value.to(device, non_blocking=True) for key, value in batch.items()}
            with nullcontext() if number == passes else model.no_sync():
                with torch.autocast(device.type, torch.bfloat16, enabled=is_bf16):
                    loss = model(**inputs, use_cache=False).loss
                (loss / passes).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip or math.inf)
        optimizer.step()
        optimizer.zero_grad()


def sft_trainer(job: Job, seed: int, folder: Path, passing: Passing, lends_head: bool) -> None:
    """Run TRL with packing and its fused head, and without its default activation checkpointing.

    Its packs are as long as d3ds's longest pass, and its steps hold at least as many tokens.
    Where FlashAttention cannot run, d3ds's attention stands in, since SDPA would attend over the
    whole pack. TRL's head is slow without a GPU, so `lends_head` puts d3ds's in its place.
    """
    import datasets
    import transformers
    import trl

    [stage], on_gpu = job.listed, get_accelerator().device_name() != "cpu"
    train, generator = stage.config.train, np.random.default_rng(seed)
    ids = generator.choice(len(stage.corpus), max(_PACKED_SAMPLES, train.batch_size * stage.steps))
    samples = [row for index in ids.tolist() for row in stage.corpus[index].rows()]
    columns = {key: [getattr(s, key) for s in samples] for key in ("input_ids", "labels")}
    pack = train.micro_batch_tokens or stage.config.data.seq_len
    tokens = sum(map(len, columns["input_ids"])) / len(ids) * train.batch_size / world_size()
    network = build_model(job.config.model, job.architecture)
    has_flash = on_gpu and _is_bf16(job) and transformers.utils.is_flash_attn_2_available()
    network.config._attn_implementation = (
        "flash_attention_2" if has_flash else registered_attention()
    )

    class Timed(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *args: Any, **keywords: Any) -> Any:
            passing(self.state.global_step, inputs.pop("tokens"))
            return super().training_step(model, inputs, *args, **keywords)

        def compute_loss(self, model: Any, inputs: Any, *args: Any, **keywords: Any) -> Any:
            if not lends_head:
                return super().compute_loss(model, inputs, *args, **keywords)
            with without_logits(model):
                inputs = {**inputs, "use_cache": False}
                return transformers.Trainer.compute_loss(self, model, inputs, *args, **keywords)

    datasets.disable_progress_bars()
    arguments = trl.SFTConfig(
        str(folder),
        packing=True,
        max_length=pack,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=math.ceil(tokens / pack),
        max_steps=stage.steps,
        learning_rate=train.lr,
        max_grad_norm=train.clip,
        optim="adamw_torch_fused",
        bf16=_is_bf16(job),
        activation_checkpointing=False,
        ddp_find_unused_parameters=False,
        use_cpu=not on_gpu,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=seed,
    )
    dataset, tokenizer = datasets.Dataset.from_dict(columns), job.tokenizer.for_transformers()
    trainer = Timed(network, arguments, train_dataset=dataset, processing_class=tokenizer)
    collate = trainer.data_collator

    def collate_and_count(packs: list[Any]) -> Any:
        return collate(packs) | {"tokens": sum(len(each["input_ids"]) for each in packs)}

    trainer.data_collator = collate_and_count
    trainer.train()


def _is_bf16(job: Job) -> bool:
    return choose_precision(job.config.train.precision) != "fp32"
