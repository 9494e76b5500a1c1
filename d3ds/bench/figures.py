"""What every benchmark takes and returns, and how it measures time and memory."""

import ctypes
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import ArrayLike

from d3ds.errors import D3dsError

Figure = dict[str, Any]
_MMAP_THRESHOLD = -3  # mallopt's number for it


@dataclass(frozen=True)
class Options:
    """The options of `d3ds bench`."""

    quick: bool = False
    """Use tiny sizes, which only show that a benchmark runs."""
    config: str | None = None
    overrides: tuple[str, ...] = ()
    estimators: tuple[str, ...] = ()
    lolib: str | None = None
    pairs: str | None = None


def figure(name: str, samples: ArrayLike) -> Figure:
    """Summarise the samples of one measurement, in the form that `--json` writes."""
    values = np.atleast_1d(samples).astype(np.float64)
    p10, median, p90 = np.percentile(values, [10, 50, 90]).tolist()
    spread = {"median": median, "mean": values.mean(), "p10": p10, "p90": p90}
    return {"name": name, **spread, "target": "", "samples": values.tolist()}


def in_turns(
    works: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[str, np.ndarray]:
    """Time each function once a round. They take turns, so a ratio within a round is fair."""
    seconds = [[seconds_of(work, calls) for work in works.values()] for _ in range(rounds)]
    return dict(zip(works, np.array(seconds).T, strict=True))


def seconds_of(work: Callable[[], object], calls: int = 1) -> float:
    """Time a call on average, including the work that it queues on a GPU."""
    import torch

    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - started) / calls


@contextmanager
def peak_bytes(on_gpu: bool = False) -> Iterator[Callable[[], int]]:
    """Yields a function that tells how far memory has risen, at most, since the block began."""
    if on_gpu:
        import torch

        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        yield lambda: torch.cuda.max_memory_allocated() - start
        return
    if platform.libc_ver()[0] != "glibc":
        raise D3dsError("this benchmark reads peak memory from /proc, so it needs Linux and glibc")
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(_MMAP_THRESHOLD, 1 << 17)  # or freed arrays would stay with the process
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    start = _high_water_mark()
    try:
        yield lambda: _high_water_mark() - start
    finally:
        libc.mallopt(_MMAP_THRESHOLD, 1 << 25)


def _high_water_mark() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def hardware() -> dict[str, Any]:
    import torch

    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0]
    return {
        "processor": processor.strip("\t: "),
        "cores": psutil.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "gpus": [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())],
        **{name: version(name) for name in ("d3ds", "torch", "deepspeed", "numba")},
    }
