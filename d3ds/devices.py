"""This machine's GPUs and cores. torch is imported late, so that commands start quickly."""

import os
import re
import sys
from pathlib import Path

from d3ds.console import log
from d3ds.errors import D3dsError

DEVICE_FILES = Path("/dev")
# The makers' dense 16-bit TFLOPS, by a pattern of the device's name. The first match counts.
_PEAK_TFLOPS = {
    r"MIG": None,
    r"H[128]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"G?H[128]00": 989,
    r"A[18]00": 312,
    r"GB200": 2500,
    r"B200": 2250,
    r"L40S": 362,
    r"MI3(00|25)X": 1307,
}


def usable_cores(pid: int = 0) -> int:
    """Count the cores of a process, which Slurm or a container may have limited."""
    return len(os.sched_getaffinity(pid)) if sys.platform == "linux" else os.cpu_count() or 1


def cores_per_rank() -> int:
    """Count this rank's share of its node's cores, whether or not it is bound to them."""
    variable = os.environ.get
    if variable("SLURM_CPUS_PER_TASK") and variable("SLURM_NTASKS") == variable("WORLD_SIZE"):
        return min(usable_cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    # The launcher has the cores of all its ranks, also where it has bound each to a few.
    local_ranks = int(variable("LOCAL_SIZE") or variable("LOCAL_WORLD_SIZE") or 1)
    shared = max(usable_cores(), usable_cores(os.getppid()))
    return max(min(usable_cores(), shared // local_ranks), 1)


def gpu_count() -> int:
    import torch

    return 0 if os.environ.get("DS_ACCELERATOR") == "cpu" else torch.cuda.device_count()


def has_native_bf16() -> bool:
    """Whether a GPU computes bf16 in hardware. A V100 or a T4 only emulates it, slowly."""
    import torch

    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def gpu_bytes() -> int | None:
    """The memory of the GPU that this process uses, or None without one."""
    import torch

    if not (gpu_count() and torch.cuda.is_available()):
        return None
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)


def device_name() -> str:
    """The name of that GPU, or `CPU` without one."""
    import torch

    return str(torch.cuda.get_device_name()) if gpu_bytes() else "CPU"


def peak_flops() -> float | None:
    """That GPU's most 16-bit operations a second, or None if they are not known."""
    name = device_name()
    found = (peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{pattern}\b", name))
    tflops = next(found, None)
    return tflops and tflops * 1e12


def check_gpus() -> None:
    """Speak up where this machine has GPUs that torch cannot use, unless the CPU was asked for."""
    import torch

    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or os.environ.get("DS_ACCELERATOR") == "cpu" or torch.cuda.is_available():
        return
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
    problem = (
        f"this machine has GPUs, but torch {torch.__version__}, which {build}, cannot use them"
    )
    advice = "Install a torch that suits the driver, or set DS_ACCELERATOR=cpu to use the CPU."
    if torch.cuda.device_count():  # it counts through NVML, which works with any driver
        raise D3dsError(f"{problem}. {advice}")
    if any(DEVICE_FILES.glob("nvidia[0-9]*")):
        log.warning("%s, so this runs on the CPU. %s", problem, advice)
