"""Every engine that d3ds supports, and the checks that it gets.

To add one, write an `Engine` (`Ddp` is a short one) and list it here. It then gets every check.
Its variants name fewer, to save time. The sketches are always checked.
"""

from dataclasses import dataclass, replace

from tests.backends.deepspeed_engines import Split, Zero
from tests.backends.fsdp_engine import Fsdp
from tests.backends.megatron_engine import Megatron
from tests.backends.torch_engines import Ddp, Engine, OneProcess
from tests.support.engines import FP32_SUMS, OFFLOAD, SETUPS, Setup

ESTIMATORS = ("hutchinson", "secant", "lookahead", "commutator", "adam", "fisher", "first_order")
TRACE, FAILED_PROBE, RESUME = "trace", "failed probe", "resume"


@dataclass(frozen=True)
class Case:
    ranks: int
    """0 is the tests' own process."""
    engine: Engine
    checks: tuple[str, ...] = (TRACE, FAILED_PROBE, RESUME, *ESTIMATORS)
    is_variant: bool = False
    """It runs only with `--variants`."""

    def __str__(self):
        return f"{self.engine}-on-{self.ranks}"

    @property
    def estimators(self):
        return [name for name in ESTIMATORS if name in self.checks]


def _zero_checks(setup):
    if setup == Setup(setup.stage, micro=3):
        return (TRACE, *ESTIMATORS)
    if setup == Setup(setup.stage):  # it accumulates, so a probe can fail in the middle of that
        return (TRACE, FAILED_PROBE)
    resumed = [Setup(0, "bf16"), Setup(1, "fp16"), Setup(2, zero=OFFLOAD)]
    resumed.append(Setup(3, "bf16", more=FP32_SUMS))
    return (TRACE, RESUME) if setup in resumed else (TRACE,)


HPZ = {"zero_hpz_partition_size": 2}
RELEASING = {"stage3_max_live_parameters": 100, "stage3_max_reuse_distance": 0}
_SPLIT = (TRACE, RESUME, *ESTIMATORS)
_ON_TWO = [Case(2, Zero(setup), _zero_checks(setup)) for setup in SETUPS]
CASES = [
    Case(0, OneProcess(micro=1)),
    Case(2, Ddp()),
    Case(2, Fsdp()),
    Case(2, Zero(Setup(3, "bf16", zero=HPZ | RELEASING)), (TRACE, FAILED_PROBE)),
    *(case for case in _ON_TWO if case.checks != (TRACE,)),
    Case(2, Split("pipeline", 2, 1), _SPLIT),
    Case(2, Split("llama", 2, 1), _SPLIT),
    Case(2, Split("experts", 2, 2), _SPLIT),
    Case(2, Megatron(tensor=2), _SPLIT),
]
VARIANTS = [
    # No resume: DDP regroups its buckets after a process's first step, so a sum of 3 rounds anew.
    Case(3, Ddp(), (TRACE, "secant")),
    Case(3, Ddp({"find_unused_parameters": True, "gradient_as_bucket_view": True}), (TRACE,)),
    Case(3, Ddp({"static_graph": True}, recompute=True), (TRACE,)),
    Case(2, Fsdp(precision="bf16"), (TRACE,)),
    Case(2, Fsdp(variant="late sync"), (TRACE, FAILED_PROBE)),
    Case(2, Fsdp(variant="offload"), (TRACE,)),
    Case(2, Fsdp(variant="whole norm"), (TRACE, "secant")),
    Case(2, Fsdp("llama", variant="columns"), (TRACE, "secant")),
    Case(4, Fsdp("pipeline", replicas=2)),
    Case(4, Zero(Setup(3, batch=8, zero=HPZ), "pipeline"), (TRACE, RESUME, "lookahead")),
    *(case for case in _ON_TWO if case.checks == (TRACE,)),
    *(Case(1, Zero(Setup(stage, micro=2)), ()) for stage in range(4)),
    *(Case(3, Zero(Setup(stage, micro=2)), ()) for stage in range(3)),
    Case(3, Zero(Setup(3, micro=2)), ESTIMATORS),
    Case(2, Split("pipeline", 2, 0), (TRACE,)),
    Case(4, Split("pipeline", 2, 1), (TRACE,)),
    Case(4, Split("pipeline", 4, 0), (TRACE,)),
    Case(4, Split("pipeline", 2, 1, "bf16"), (TRACE,)),
    Case(2, Split("llama", 2, 0), (TRACE,)),
    Case(4, Split("llama", 2, 2), (TRACE,)),
    Case(4, Split("llama", 2, 3), (TRACE,)),
    Case(2, Split("llama", 2, 2, "bf16"), (TRACE,)),
    Case(4, Split("phi3", 2, 1), (TRACE,)),
    Case(2, Split("phi3", 2, 3), (TRACE,)),
    Case(4, Split("experts", 2, 0), (TRACE,)),
    Case(2, Split("experts", 2, 1), (TRACE,)),
    Case(4, Split("experts", 2, 2), (TRACE,)),
    Case(2, Megatron(tensor=2, bf16=True), (TRACE, "secant")),
    Case(2, Megatron(distributed=True, bf16=True), (TRACE, "secant")),
    Case(2, Megatron(overlap=True, per_token=True), (TRACE, "secant")),
    Case(4, Megatron(tensor=2, distributed=True), (TRACE, "secant")),
    Case(4, Megatron(tensor=2, distributed=True, overlap=True), (TRACE, "secant")),
]
CASES += [replace(case, is_variant=True) for case in VARIANTS]


def cases(check):
    return [case for case in CASES if check in case.checks]
