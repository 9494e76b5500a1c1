"""Building the DeepSpeed engine for a job."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from d3ds.backends.context import share_rows
from d3ds.backends.deepspeed import muon
from d3ds.backends.deepspeed.checkpoints import start_from
from d3ds.backends.deepspeed.state import load_whole_state_dict
from d3ds.backends.deepspeed.ulysses import ulysses_context
from d3ds.backends.ranks import from_all_ranks, on_rank_zero, rank
from d3ds.check.fitting import choose
from d3ds.check.memory import Estimator
from d3ds.console import log
from d3ds.data.samples.conversations import ChatDataset
from d3ds.devices import gpu_bytes, has_native_bf16
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.model.build import DTYPES, base_model, load_architecture, make_trainable
from d3ds.model.compiling import compile_blocks
from d3ds.model.lora import chat_tokens, untrained_rows
from d3ds.model.parameters import Choices
from d3ds.randomness import seed_all
from d3ds.run.manifest import checkpoints_in, read_manifest
from d3ds.train.opening import weights_folder
from d3ds_kernels.hashing import key_of

_PARTITIONED_FROM = 1_000_000_000  # parameters: in fp32, 8 ranks would take 32 GB of their host


def build_engine(job: Job, resumes: bool = False) -> Any:
    """Build the engine with the run's initial weights. If it `resumes`, the caller loads others."""
    precision = choose_precision(job.config.train.precision)
    _fit_to_gpus(job, precision)
    config, on_gpu = job.config, get_accelerator().device_name() != "cpu"
    settings, start = job.deepspeed_settings(precision, on_gpu), None if resumes else job.start
    model, choices = _model_and_choices(job, settings, DTYPES[precision], resumes)
    keeps_optimizer = not resumes and _keeps_optimizer(job, precision, choices)
    if start is not None and not keeps_optimizer:
        log.info("%s gives the weights; the optimizer starts afresh", start.checkpoint)
        load_whole_state_dict(model, start.weights)
    if config.model.compile:
        compile_blocks(model)
    if config.train.context_parallel > 1:
        share_rows(model, ulysses_context(config.train.context_parallel))
    if uses_muon := config.train.optimizer == "muon":
        muon.run_uncompiled()
    with muon.left_to_adam(model, choices.not_for_muon) if uses_muon else nullcontext():
        engine, *_ = deepspeed.initialize(
            model=model, model_parameters=choices.groups(model), config=settings
        )
    engine.d3ds_choices = asdict(choices)
    muon.update_on_every_rank(engine)
    if start is not None and keeps_optimizer:
        start_from(engine, start.checkpoint)
    seed_all(key_of("dropout", config.train.seed, rank()))
    return engine


def _fit_to_gpus(job: Job, precision: str) -> None:
    """Settle what the config leaves to the device, for the smallest GPU of any rank."""
    is_auto = job.recorded.model.activation_checkpointing == "auto"
    if not (is_auto or any(map(job.leaves_passes_open, job.listed))) or not (own := gpu_bytes()):
        return
    smallest = min(from_all_ranks(own))
    fit = on_rank_zero(lambda: choose(Estimator(job, precision), smallest))
    job.resize(fit.checkpointing, fit.sizes)
    log.info("for GPUs of %.0f GB: %s", smallest / 1e9, fit.describe())


def _model_and_choices(
    job: Job, settings: dict[str, Any], dtype: torch.dtype, resumes: bool
) -> tuple[Any, Choices]:
    """Build the model and choose its parameter groups. A resumed run keeps its recorded ones."""
    model, recorded = job.config.model, None
    if resumes:
        folder = job.config.output / "checkpoints"
        recorded = on_rank_zero(lambda: Choices.recorded(*checkpoints_in(folder)))
        if (in_effect := recorded.in_effect(model)).settings != model.settings:
            log.info("this run goes on without %s, as it began", recorded.unused_settings)
            job.architecture = on_rank_zero(lambda: load_architecture(in_effect, job.tokenizer, 1))
    elif job.start is not None:
        recorded = Choices.recorded(job.start.checkpoint)
    origin = weights_folder(model.name)
    seed_all(job.config.train.seed)
    with _partitioning(settings) if _is_partitioned(job) else nullcontext():
        network = base_model(origin, job.architecture, dtype, strict=recorded is None)
    tables = (network.get_input_embeddings(), network.get_output_embeddings())
    with deepspeed.zero.GatheredParameters([m.weight for m in tables if model.lora]):
        rows = recorded.token_rows if recorded else on_rank_zero(lambda: _token_rows(job, network))
        network = make_trainable(network, model, rows)
    if recorded and resumes:
        return network, recorded
    return network, Choices.of(network, job.config.train.optimizer == "muon", rows)


def _token_rows(job: Job, network: Any) -> list[int]:
    """Find the chat tokens that the base model never learnt, which LoRA alone cannot teach."""
    parts = (part for stage in job.as_new for part in stage.corpus.parts)
    chats = next((part for part in parts if isinstance(part, ChatDataset)), None)
    if job.config.model.lora is None or chats is None:
        return []
    tokens = chat_tokens(job.tokenizer, chats[0].input_ids.tolist())
    if rows := untrained_rows(network.get_output_embeddings().weight, tokens):
        log.info("the base model never learnt %s; LoRA trains them too", job.tokenizer.decode(rows))
    return rows


def _keeps_optimizer(job: Job, precision: str, choices: Choices) -> bool:
    """Whether the optimizer's state in `model.checkpoint` fits this run."""
    if job.start is None or not job.start.keeps_optimizer(job.zero_stage, precision):
        return False
    had_muon = read_manifest(job.start.checkpoint)["layout"].get("muon") is not None
    saved = Choices.recorded(job.start.checkpoint)
    has_groups = (saved.undecayed, saved.not_for_muon) == (choices.undecayed, choices.not_for_muon)
    return has_groups and had_muon == (job.config.train.optimizer == "muon")


def choose_precision(asked: str) -> str:
    accelerator = get_accelerator()
    if asked == "fp16" and not accelerator.is_fp16_supported():
        raise D3dsError("train.precision: this machine's accelerator has no fp16; use bf16 or fp32")
    if asked != "auto":
        return asked
    if accelerator.device_name() == "cuda":  # DeepSpeed would also count emulated bf16
        return "bf16" if has_native_bf16() else "fp32"
    return (
        "bf16" if accelerator.device_name() != "cpu" and accelerator.is_bf16_supported() else "fp32"
    )


def _is_partitioned(job: Job) -> bool:
    """Whether each rank builds only its own shard of the model."""
    if job.config.model.partitioned is not None:
        return job.config.model.partitioned
    return job.zero_stage == 3 and job.skeleton.num_parameters() >= _PARTITIONED_FROM


@contextmanager
def _partitioning(settings: dict[str, Any]) -> Iterator[None]:
    """Make transformers build and load models under `deepspeed.zero.Init`."""
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    held = HfDeepSpeedConfig(settings)  # transformers keeps only a weak reference
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del held
