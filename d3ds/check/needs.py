"""The memory and disk that a job needs, and what `d3ds check` cannot verify on this machine."""

from pathlib import Path

import torch

from d3ds.check.disk import estimate_disk, room_for
from d3ds.check.memory import Memory, estimate_memory
from d3ds.config.deepspeed import lookup
from d3ds.console import counted
from d3ds.devices import gpu_count, has_native_bf16
from d3ds.job.job import Job
from d3ds.model.build import uses_flash_attention

_USUAL_GPU_GB = 80
_SAFE_SHARE = 0.9  # the rest goes to the driver, to NCCL and to gaps between tensors


class Needs:
    """A job's estimated memory and disk, with warnings where they do not fit.

    `gpu_gb` is the size of the GPUs that will train. It defaults to this machine's, or else to 80.
    """

    def __init__(self, job: Job, gpu_gb: float | None = None) -> None:
        self._job, self._is_size_given = job, gpu_gb is not None
        self._has_gpu = gpu_count() > 0 and torch.cuda.is_available()
        self._gpu_bytes = (gpu_gb or _USUAL_GPU_GB) * 1e9
        if self._has_gpu and gpu_gb is None:
            self._gpu_bytes = torch.cuda.get_device_properties(0).total_memory
        self._precision: str = job.config.train.precision
        if self._precision == "auto":
            self._precision = "fp32" if self._has_gpu and not has_native_bf16() else "bf16"
        by_stage = {s.name: estimate_memory(job, s, self._precision) for s in job.listed}
        self._stage, self._memory = max(by_stage.items(), key=lambda entry: entry[1].peak)
        self._disk = estimate_disk(job, self._precision)
        self.warnings = [*self._memory_warnings(), *self._disk_warnings()]

    def describe(self) -> list[str]:
        memory, disk = self._memory, self._disk
        parts = ", ".join(f"{name} {_size(size)}" for name, size in memory.parts.items())
        where = f", in stage {self._stage}" if self._stage else ""
        on_host = f"; and {_size(memory.offloaded)} on its host" if memory.offloaded else ""
        return [
            f"memory: about {_size(memory.peak)} for each GPU, on "
            f"{counted(self._job.ranks, 'rank')} in {self._precision}{where} ({parts}){on_host}",
            f"disk: cache {_size(disk.cache)}; store up to {_size(disk.store)}; "
            f"checkpoints up to {disk.checkpoints} x {_size(disk.checkpoint)}; "
            f"model {_size(disk.model)}",
        ]

    def unchecked(self) -> list[str]:
        job, found = self._job, []
        if not self._has_gpu:
            assumed = [] if self._is_size_given else [f"{_USUAL_GPU_GB} GB each (--gpu-memory)"]
            assumed += ["bf16 in hardware"] if job.config.train.precision == "auto" else []
            found.append(
                "the GPUs and their driver, as this machine has none"
                + (f". The figures assume {' and '.join(assumed)}" if assumed else "")
            )
        if uses_flash_attention(job.architecture):
            found.append(
                "whether FlashAttention is installed where you train. It needs a GPU, so plain "
                "PyTorch stood in for it"
            )
        if lookup(job.deepspeed, "optimizer") or self._memory.offloaded:
            found.append("whether DeepSpeed can compile its own optimizer there, if it needs to")
        if job.config.model.name and not Path(job.config.model.name).is_dir():
            found.append(f"the weights of {job.config.model.name}, which it does not download")
        return found

    def _memory_warnings(self) -> list[str]:
        peak = self._memory.peak
        if peak <= _SAFE_SHARE * self._gpu_bytes:
            return []
        verdict = "will not fit" if peak > self._gpu_bytes else "may not fit"
        return [
            f"each GPU needs about {_size(peak)} of memory, which {verdict} in "
            f"{_size(self._gpu_bytes)}. Try {_remedies(self._job, self._memory)}."
        ]

    def _disk_warnings(self) -> list[str]:
        output = self._job.config.output
        if self._disk.needed <= (room := room_for(output)):
            return []
        return [
            f"{output} needs up to {_size(self._disk.needed)}, and its disk has room for "
            f"{_size(room)}. Choose another output, or lower train.keep_checkpoints or "
            "schedule.keep_sketches."
        ]


def _remedies(job: Job, memory: Memory) -> str:
    """Advise on whichever is larger: the activations, or the model's own state."""
    of_a_pass = memory.parts.get("activations", 0) + memory.parts.get("logits", 0)
    if of_a_pass > memory.peak / 2:
        smaller = "a lower train.micro_batch_size or train.micro_batch_tokens"
        recomputes = job.config.model.activation_checkpointing
        return smaller if recomputes else f"model.activation_checkpointing, or {smaller}"
    if job.zero_stage < 3:
        return "deepspeed: zero3" + (" on more ranks" if job.ranks == 1 else "")
    return "more ranks, model.lora, or offloading in a DeepSpeed JSON"


def _size(size: float) -> str:
    if size >= 1e12:
        return f"{size / 1e12:,.1f} TB"
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
