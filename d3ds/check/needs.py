"""The memory, disk and time that a job needs, and what `d3ds check` cannot verify here."""

from pathlib import Path

from d3ds.check.disk import estimate_disk, room_for
from d3ds.check.fitting import advise_zero, choose
from d3ds.check.memory import Estimator, Memory
from d3ds.check.timing import describe_time
from d3ds.config.deepspeed import lookup
from d3ds.console import counted
from d3ds.devices import gpu_bytes, has_native_bf16, peak_flops
from d3ds.job.job import Job
from d3ds.model.build import uses_flash_attention
from d3ds.run.record import has_saved_weights

_USUAL_GPU_GB, _USUAL_GPU_TFLOPS = 80, 989
_SAFE_SHARE = 0.9  # the rest goes to the driver, to NCCL and to gaps between tensors


class Needs:
    """Fits a job to its GPUs, and estimates its memory, disk and time.

    `gpu_gb` and `gpu_tflops` describe the GPUs that will train. They default to this machine's, or
    else to an H100's.
    """

    def __init__(
        self, job: Job, gpu_gb: float | None = None, gpu_tflops: float | None = None
    ) -> None:
        self._job, self._is_size_given = job, gpu_gb is not None
        own = gpu_bytes()
        self._has_gpu = own is not None
        self._gpu_bytes = gpu_gb * 1e9 if gpu_gb else own or _USUAL_GPU_GB * 1e9
        self._precision: str = job.config.train.precision
        if self._precision == "auto":
            self._precision = "fp32" if self._has_gpu and not has_native_bf16() else "bf16"
        self._peak = gpu_tflops and gpu_tflops * 1e12
        if not gpu_tflops and self._precision != "fp32":
            self._peak = peak_flops() if self._has_gpu else _USUAL_GPU_TFLOPS * 1e12
        estimator = Estimator(job, self._precision)
        self._advice = None
        if job.ranks > 1 and not has_saved_weights(job.config.output):  # a run keeps its stage
            self._advice = advise_zero(estimator, self._gpu_bytes)
        self._fit = choose(estimator, self._gpu_bytes)
        job.resize(self._fit.checkpointing, self._fit.sizes)
        by_stage = {stage.name: estimator.as_configured(stage) for stage in job.listed}
        self._stage, self._memory = max(by_stage.items(), key=lambda entry: entry[1].peak)
        self._disk = estimate_disk(job, self._precision)
        self.warnings = [*self._memory_warnings(), *self._disk_warnings()]

    def describe(self) -> list[str]:
        job, memory, disk = self._job, self._memory, self._disk
        parts = ", ".join(f"{name} {_size(size)}" for name, size in memory.parts.items())
        where = f", in stage {self._stage}" if self._stage else ""
        on_host = f"; and {_size(memory.offloaded)} on its host" if memory.offloaded else ""
        if job.config.train.checkpoint_in_background:
            on_host += f"; the hosts share a copy of {_size(disk.checkpoint)} during a save"
        return [
            f"memory: about {_size(memory.peak)} for each GPU, on "
            f"{counted(job.ranks, 'rank')} in {self._precision}{where} ({parts}){on_host}",
            f"for GPUs of {_size(self._gpu_bytes)}: {self._fit.describe()}",
            *([f"advice: {self._advice}"] if self._advice else []),
            f"time: {describe_time(job, self._peak)}",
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
        if job.config.model.compile:
            found.append("model.compile, which needs Triton and a C compiler where you train")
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
        train, model = job.config.train, job.config.model
        if model.activation_checkpointing is not True:
            return "model.activation_checkpointing: auto, or a smaller micro-batch"
        if train.micro_batch_size == 1:
            return "a higher train.context_parallel, or a lower data.seq_len"
        return "a lower train.micro_batch_size or train.micro_batch_tokens"
    if job.zero_stage < 3:
        return "deepspeed: zero3" + (" on more ranks" if job.ranks == 1 else "")
    return "more ranks, model.lora, or offloading in a DeepSpeed JSON"


def _size(size: float) -> str:
    if size >= 1e12:
        return f"{size / 1e12:,.1f} TB"
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
