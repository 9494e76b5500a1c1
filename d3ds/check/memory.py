"""The memory that one rank needs, from the buffers that DeepSpeed keeps at each ZeRO stage.

The peak comes in a backward pass or in the optimizer's step. `d3ds bench sizing` compares the
estimate with measured peaks. It counts tensors, and not the driver's or the allocator's reserves.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from d3ds.check.activations import Activations, activations_of
from d3ds.config.deepspeed import lookup
from d3ds.job.job import Job
from d3ds.job.layout import largest_pass
from d3ds.job.stages import Stage
from d3ds.measure.curvature import Commutator, Lookahead, Secant
from d3ds.measure.hutchinson import Hutchinson
from d3ds.model.build import DTYPES

_FP32 = 4
_LOGIT_BYTES = 3 * _FP32  # the log-probabilities, their gradient, and that of the logits
_WORKING_SHARE = 0.3  # of a layer's activations: the gradients that its backward pass holds at once
_ALL_REDUCED_AT_ONCE = 500_000_000  # parameters, without ZeRO
_BILLION = 1_000_000_000  # DeepSpeed's default for several limits
_PROBE_COPIES = {Hutchinson: 2.25, Secant: 2, Lookahead: 2, Commutator: 3}  # of a shard, in fp32


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of the whole model, from which memory and checkpoints are estimated."""

    parameters: int
    trained: int
    largest: int
    """The number of parameters in the largest tensor."""
    itemsize: int
    """The bytes of one weight."""
    moments: int
    """The bytes of the optimizer's moments."""

    @classmethod
    def of(cls, job: Job, precision: str) -> "ModelSizes":
        parameters = list(job.skeleton.parameters())
        trained = sum(p.numel() for p in parameters if p.requires_grad)
        name, with_two = job.optimizer.lower(), trained
        if name == "muon":  # it keeps one moment of each matrix, and leaves the rest to AdamW
            ends = job.skeleton.get_input_embeddings(), job.skeleton.get_output_embeddings()
            tables = {p for module in filter(None, ends) for p in module.parameters()}
            others = (p for p in parameters if p.requires_grad and (p.ndim < 2 or p in tables))
            with_two = sum(p.numel() for p in others)
        moments = _FP32 * (trained + (0 if name in ("sgd", "lion", "adagrad") else with_two))
        if name == "sgd" and not lookup(job.deepspeed, "optimizer.params.momentum"):
            moments = 0
        sizes = [p.numel() for p in parameters]
        return cls(sum(sizes), trained, max(sizes), DTYPES[precision].itemsize, moments)

    def optimizer_bytes(self, zero_stage: int) -> int:
        """The moments and the fp32 master weights, which only ZeRO-0 in fp32 does without."""
        has_masters = zero_stage > 0 or self.itemsize < _FP32
        return self.moments + (_FP32 * self.trained if has_masters else 0)


@dataclass(frozen=True)
class Memory:
    """The bytes that one rank needs."""

    parts: dict[str, float]
    """The bytes on its device at the peak, by what they hold."""
    offloaded: float
    """The bytes offloaded to its host."""

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


def estimate_memory(job: Job, stage: Stage, precision: str, on_gpu: bool = True) -> Memory:
    """Take the largest of four points in a step: three of the backward pass, and the update."""
    sizes, settings = ModelSizes.of(job, precision), job.deepspeed_settings(precision, on_gpu)
    zero = _Zero(sizes, settings, job.ranks)
    rows, length, is_repeated = largest_pass(job, stage)
    # On a CPU, attention with dropout is not fused.
    is_fused = on_gpu and job.architecture._attn_implementation != "eager"
    shape = rows, length, stage.config.data.seq_len
    saved = _activations(job, precision, shape, is_fused)
    logits = _LOGIT_BYTES * rows * length * job.architecture.get_text_config().vocab_size
    layer = saved.layer * (_WORKING_SHARE + job.config.model.activation_checkpointing)
    in_a_pass = {"buffers": zero.pass_buffers(), "probes": _probe_copies(stage) * zero.shard()}
    early = {"gradients": zero.gradients()} if is_repeated or zero.stage == 3 else {}
    points = [
        early | {"activations": saved.kept, "logits": logits} | in_a_pass,
        early | {"activations": saved.kept + layer} | in_a_pass,
        {"gradients": zero.gradients(), "activations": layer} | in_a_pass,
        {"gradients": zero.reduced_gradients(), "buffers": zero.step_buffers()},
    ]
    parts = {"weights": zero.weights(), "optimizer": zero.optimizer()}
    parts |= max(points, key=lambda held: sum(held.values()))
    return Memory({name: size for name, size in parts.items() if size}, zero.offloaded())


@lru_cache(8)
def _activations(
    job: Job, precision: str, shape: tuple[int, int, int], is_fused: bool
) -> Activations:
    """It builds a model, and most stages of a job have the same shape."""
    return activations_of(job.config.model, job.architecture, DTYPES[precision], *shape, is_fused)


def _probe_copies(stage: Stage) -> float:
    measurements = stage.schedule.measurements
    copies = (n for kind, n in _PROBE_COPIES.items() for m in measurements if isinstance(m, kind))
    return max(copies, default=0) + any(getattr(m, "precondition", False) for m in measurements)


class _Zero:
    """The bytes that one rank holds under a complete DeepSpeed config."""

    def __init__(self, sizes: ModelSizes, settings: dict[str, Any], ranks: int) -> None:
        self._sizes, self._settings, self._ranks = sizes, settings, ranks
        self.stage = int(self._get("stage", 0))
        self._shards = ranks if self.stage else 1
        self._offloads_optimizer = self.stage > 0 and self._get("offload_optimizer.device") == "cpu"
        self._offloads_weights = self.stage == 3 and self._get("offload_param.device") == "cpu"
        summed_as = DTYPES.get(lookup(settings, "data_types.grad_accum_dtype"))
        self._gradient_bytes = sizes.trained * (summed_as.itemsize if summed_as else sizes.itemsize)
        self._bucket = sizes.itemsize * self._get("reduce_bucket_size")

    def shard(self) -> float:
        """Return the part of the trained weights that this rank probes, in fp32."""
        return 0 if self._offloads_optimizer else _FP32 * self._sizes.trained / self._ranks

    def weights(self) -> float:
        whole = self._sizes.parameters * self._sizes.itemsize
        if self.stage < 3:
            return whole
        group = self._get("zero_hpz_partition_size", 1)
        second_copy = whole / min(group, self._ranks) if group > 1 else 0
        return second_copy + (0 if self._offloads_weights else whole / self._ranks)

    def optimizer(self) -> float:
        whole = self._sizes.optimizer_bytes(self.stage)
        return 0 if self._offloads_optimizer else whole / self._shards

    def gradients(self) -> float:
        """The gradients that are kept between micro-batches."""
        return self._gradient_bytes if self.stage < 2 else self.reduced_gradients()

    def reduced_gradients(self) -> float:
        return 0 if self._offloads_optimizer else self._gradient_bytes / self._shards

    def pass_buffers(self) -> float:
        """The gradients on their way to other ranks, and the weights that ZeRO-3 has gathered."""
        sizes = self._sizes
        if self.stage == 0:
            return sizes.itemsize * sizes.largest
        buckets = self._bucket * (2 if self._get("overlap_comm") and self.stage < 3 else 1)
        buffers = buckets + sizes.itemsize * sizes.largest
        if self.stage < 3:
            return buffers
        # The last layers stay gathered, as the backward pass needs them within that distance.
        kept = self._get("stage3_max_reuse_distance", _BILLION) / 2
        ahead = self._get("stage3_prefetch_bucket_size")
        live = min(kept + ahead, self._get("stage3_max_live_parameters", _BILLION))
        return buffers + sizes.itemsize * min(live + sizes.largest, sizes.parameters)

    def step_buffers(self) -> float:
        """Flat copies of the gradients, in fp32 and in their own type."""
        sizes = self._sizes
        if self._offloads_optimizer:
            return 0
        at_once = sizes.trained / self._shards
        if self.stage == 3:
            at_once = min(at_once, self._get("sub_group_size", _BILLION) or at_once)
        if self.stage == 0:
            flat = sizes.itemsize * min(at_once, _ALL_REDUCED_AT_ONCE)
            return flat if sizes.itemsize == _FP32 else _FP32 * at_once
        copies = at_once * (_FP32 + (sizes.itemsize if sizes.itemsize < _FP32 else 0))
        return copies + (self._bucket if self.stage == 3 else 0)

    def offloaded(self) -> float:
        sizes = self._sizes
        optimizer = sizes.optimizer_bytes(self.stage) + _FP32 * sizes.trained
        weights = sizes.parameters * sizes.itemsize if self._offloads_weights else 0
        return (weights + (optimizer if self._offloads_optimizer else 0)) / self._ranks

    def _get(self, key: str, default: Any = None) -> Any:
        value = lookup(self._settings, f"zero_optimization.{key}")
        return default if value is None else value
