"""The memory that one rank needs, from the buffers that DeepSpeed keeps at each ZeRO stage.

The peak comes in a backward pass or in the optimizer's step. `d3ds bench sizing` compares the
estimate with measured peaks. It counts tensors, and not the driver's or the allocator's reserves.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any

from d3ds.check.activations import Activations
from d3ds.config.deepspeed import lookup
from d3ds.config.train import Checkpointing
from d3ds.integrations.laying_out import width_of
from d3ds.job.job import Job
from d3ds.job.layout import Pass, largest_pass
from d3ds.job.stages import Stage
from d3ds.loading.head import tiled_network
from d3ds.loading.tiles import tokens_in_a_tile
from d3ds.measure.curvature import Commutator, Lookahead, Secant
from d3ds.measure.hutchinson import Hutchinson
from d3ds.model.build import DTYPES
from d3ds.model.compiling import blocks_of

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
    """The parameters in the largest tensor, or in a compiled block, which is gathered whole."""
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
        blocks = blocks_of(job.skeleton) if job.config.model.compile else ()
        largest = max(*sizes, *(sum(p.numel() for p in block.parameters()) for block in blocks))
        return cls(sum(sizes), trained, largest, DTYPES[precision].itemsize, moments)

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
    return Estimator(job, precision, on_gpu).as_configured(stage)


class Estimator:
    """Estimates a job's memory for any pass. It runs a copy of the model once, when it is made."""

    def __init__(self, job: Job, precision: str, on_gpu: bool = True) -> None:
        self.job, self._precision, self._on_gpu = job, precision, on_gpu
        self._sizes = ModelSizes.of(job, precision)
        self._zero = self._zero_of(job)
        # On a CPU, attention with dropout is not fused.
        is_fused = on_gpu and job.architecture._attn_implementation != "eager"
        longest = max(phase.data.seq_len for phase in job.phases.values())
        model, dtype = job.config.model, DTYPES[precision]
        self._saved = Activations(model, job.architecture, dtype, longest, is_fused)
        self._is_tiled = tiled_network(job.skeleton) is not None

    def under(self, zero: dict[str, int]) -> "Estimator":
        """Return one for the same job with this `zero_optimization`."""
        other, job = copy(self), copy(self.job)
        job.deepspeed = job.deepspeed | {"zero_optimization": zero}
        other._zero = self._zero_of(job)
        return other

    def as_configured(self, stage: Stage) -> Memory:
        given = self.job.config.model.activation_checkpointing
        return self.memory(stage, largest_pass(self.job, stage), given != "auto" and given)

    def memory(self, stage: Stage, shape: Pass, checkpointing: Checkpointing) -> Memory:
        """Take the largest of four points in a step: three of the backward pass, and the update."""
        zero, shared, length = self._zero, stage.config.train.context_parallel, shape.length
        rows = shape.rows / shared
        kept = self._saved.kept(rows, length, checkpointing)
        if shared > 1:  # each rank embeds whole rows, and has their gradient
            kept += 2 * shape.rows * length * width_of(self.job.architecture) * self._sizes.itemsize
        # Under `selective`, a block is recomputed in the room that the one after it has left.
        layer = self._saved.layer(rows, length) * (_WORKING_SHARE + (checkpointing is True))
        in_a_pass = {"buffers": zero.pass_buffers(), "probes": _probe_copies(stage) * zero.shard()}
        early = {"gradients": zero.gradients()} if shape.is_repeated or zero.keeps_sums else {}
        points = [
            early | {"activations": kept, "logits": self._logits(stage, rows * length)} | in_a_pass,
            early | {"activations": kept + layer} | in_a_pass,
            {"gradients": zero.gradients(), "activations": layer} | in_a_pass,
            {"gradients": zero.gradients_at_update(), "buffers": zero.step_buffers()},
        ]
        parts = {"weights": zero.weights(), "optimizer": zero.optimizer()}
        parts |= max(points, key=lambda held: sum(held.values()))
        return Memory({name: size for name, size in parts.items() if size}, zero.offloaded())

    def _logits(self, stage: Stage, tokens: float) -> float:
        """The head holds all logits, or one tile and the fp32 gradients that it adds up."""
        job, itemsize = self.job, self._sizes.itemsize
        vocabulary = job.architecture.get_text_config().vocab_size
        head = job.skeleton.get_output_embeddings()
        is_watched = stage.schedule.watches or stage.config.mix.steer
        if not self._is_tiled or (is_watched and hasattr(head, "lora_A")):
            return _LOGIT_BYTES * tokens * vocabulary
        cast = itemsize if itemsize < _FP32 else 0
        tile = min(tokens, tokens_in_a_tile(vocabulary, self._on_gpu)) * vocabulary
        trained = sum(p.numel() for p in head.parameters() if p.requires_grad)
        of_inputs = _FP32 * tokens * width_of(job.architecture)
        return 2 * (_FP32 + cast) * tile + (_FP32 + cast) * trained + of_inputs

    def _zero_of(self, job: Job) -> "_Zero":
        return _Zero(self._sizes, job.deepspeed_settings(self._precision, self._on_gpu), job.ranks)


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
        self._sums_in_fp32 = summed_as is DTYPES["fp32"] and sizes.itemsize < _FP32
        self._has_whole_sums = (
            self.stage == 1 and self._sums_in_fp32 and not self._offloads_optimizer
        )
        self.keeps_sums = self.stage == 3 or self._has_whole_sums
        """Whether the gradients' buffer stays between steps."""
        self._bucket = sizes.itemsize * self._get("reduce_bucket_size")
        is_widened = settings.get("communication_data_type") == "fp32" and sizes.itemsize < _FP32
        # What is reduced gets a copy in fp32, which ZeRO-3 copies again to join it.
        self._sent_copies = is_widened * (2 if self.stage == 3 else 1) * _FP32 / sizes.itemsize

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
        if self._has_whole_sums and not lookup(self._settings, "bf16.immediate_grad_update"):
            return self._gradient_bytes + self._sizes.trained * self._sizes.itemsize
        return self._gradient_bytes if self.stage < 2 else self.gradients_at_update()

    def gradients_at_update(self) -> float:
        if self._has_whole_sums:
            return self.gradients()
        return 0 if self._offloads_optimizer else self._gradient_bytes / self._shards

    def pass_buffers(self) -> float:
        """The gradients on their way to other ranks, and the weights that ZeRO-3 has gathered."""
        sizes = self._sizes
        if self.stage == 0 or self._has_whole_sums:
            return sizes.itemsize * sizes.largest
        buckets = self._bucket * (2 if self._get("overlap_comm") and self.stage < 3 else 1)
        largest = sizes.itemsize * sizes.largest
        buffers = buckets + largest + self._sent_copies * max(self._bucket, largest)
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
        if self._has_whole_sums:
            return _FP32 * min(sizes.trained, _ALL_REDUCED_AT_ONCE)
        at_once = sizes.trained / self._shards
        if self.stage == 3:
            at_once = min(at_once, self._get("sub_group_size", _BILLION) or at_once)
        if self.stage == 0:
            flat = sizes.itemsize * min(at_once, _ALL_REDUCED_AT_ONCE)
            return flat if sizes.itemsize == _FP32 else _FP32 * at_once
        is_cast = sizes.itemsize < _FP32 and not self._sums_in_fp32
        copies = at_once * (_FP32 + (sizes.itemsize if is_cast else 0))
        return copies + (self._bucket if self.stage == 3 else 0)

    def offloaded(self) -> float:
        sizes = self._sizes
        optimizer = sizes.optimizer_bytes(self.stage) + _FP32 * sizes.trained
        weights = sizes.parameters * sizes.itemsize if self._offloads_weights else 0
        return (weights + (optimizer if self._offloads_optimizer else 0)) / self._ranks

    def _get(self, key: str, default: Any = None) -> Any:
        value = lookup(self._settings, f"zero_optimization.{key}")
        return default if value is None else value
