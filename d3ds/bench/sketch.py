"""The speed of the sketch kernel on this machine's device, against torch's own operations."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch

from d3ds.backends.shards import ParamShard
from d3ds.bench.figures import Figure, Options, figure, in_turns, peak_bytes
from d3ds.errors import D3dsError
from d3ds.measure.sketcher import Sketcher
from d3ds_kernels import reference
from d3ds_kernels.hashing import key_of

_DIM = 3500
_LARGEST_ERROR = 1e-4
_SHARDS = 200  # about as many parameters as a 1B model has


def run(options: Options) -> Iterator[Figure]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size, rounds = (10**5, 2) if options.quick else (10**8, 15)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as on a rank that has one core; the kernel uses no more
    try:
        yield figure("largest error against the reference", _check(device))
        yield from _against_torch(torch.randn(size, device=device), rounds)
        yield from _bandwidth(torch.ones(11 * size, dtype=torch.bfloat16, device=device))
    finally:
        torch.set_num_threads(threads)


def _sketching(values: torch.Tensor, unaligned: int = 0) -> Callable[[], torch.Tensor]:
    """Return a call that sketches the values and their squares.

    The first `unaligned` shards begin at odd indices, as when a size does not divide by the ranks.
    """
    parts = values.split(-(-len(values) // (_SHARDS * 64)) * 64)
    starts = [2 * n + 1 if n < unaligned else 0 for n in range(len(parts))]
    shards = [
        ParamShard(str(n), torch.nn.Parameter(), start, start + len(part))
        for n, (start, part) in enumerate(zip(starts, parts, strict=True))
    ]
    work = partial(Sketcher(shards, _DIM, seed=0).sketch_with_square, parts)
    if not torch.equal(work(), work()):
        raise D3dsError("two sketches of the same values differ, so resuming would not be exact")
    return work


def _check(device: torch.device) -> float:
    """Compare an aligned and an unaligned shard of each type with the plain-Python reference."""
    dtypes, errors = (torch.float32, torch.bfloat16, torch.float16), []
    for dtype, (start, size) in product(dtypes, [(0, 16_384), (2**33 + 5, 9_999)]):
        values, key = torch.randn(size, device=device).to(dtype), key_of("sketch", 0, "w")
        sketcher = Sketcher([ParamShard("w", torch.nn.Parameter(), start, start + size)], _DIM, 0)
        exact = values.double().cpu().numpy()
        wanted = [reference.sketch(exact**n, key, start, _DIM) for n in (1, 2)]
        errors.append(abs(sketcher.sketch_with_square([values]).cpu().numpy() - wanted).max())
        signs = [reference.sign(key_of(0, "w"), start + at) for at in range(size)]
        errors.append(sketcher.signs(0, [device])[0].tolist() != signs)
        if sketcher.triton_failure is not None:  # the CPU's kernel would pass in its place
            raise D3dsError(f"the Triton kernel cannot run here: {sketcher.triton_failure}")
    error = float(torch.tensor(errors, dtype=torch.float64).max())  # torch's max keeps a NaN
    if not error < _LARGEST_ERROR:
        raise D3dsError(f"the kernel's sketch differs from the reference by {error:.3g}")
    return error


def _against_torch(fp32: torch.Tensor, rounds: int) -> Iterator[Figure]:
    for name, values in {"fp32": fp32, "bf16": fp32.bfloat16()}.items():
        ours = _sketching(values)
        fast = in_turns({"ours": ours, "sum": fp32.sum}, rounds)
        slow = in_turns({"ours": ours, "index_add": partial(_index_add, values)}, min(rounds, 3))
        yield figure(f"{name}: time over sum() of the fp32 buffer", fast["ours"] / fast["sum"])
        yield figure(f"{name}: speed over index_add_", slow["index_add"] / slow["ours"])


def _index_add(values: torch.Tensor) -> torch.Tensor:
    """A CountSketch in torch, with a cheap hash. On a CPU it takes pieces that fit the cache."""
    sketch, piece = values.new_zeros(_DIM, dtype=torch.float32), 1 << (24 if values.is_cuda else 16)
    for start in range(0, len(values), piece):
        part = values[start : start + piece]
        hashes = torch.arange(start, start + len(part), device=values.device) * 0x2545F4914F6CDD1D
        buckets = ((hashes >> 32) & 0x7FFFFFFF) * _DIM >> 31
        sketch.index_add_(0, buckets, torch.where(hashes < 0, -part, part).float())
    return sketch


def _bandwidth(values: torch.Tensor) -> Iterator[Figure]:
    """Sketch a rank's whole gradient, and compare the speed with that of reading it once."""
    where = f"{len(values):,} elements in bf16"
    with peak_bytes(values.is_cuda) as peak:
        works = {"aligned": _sketching(values)}
        yield figure(f"{where}: MB of extra memory", peak() / 1e6)
    works["one unaligned shard"] = _sketching(values, unaligned=1)
    works["all shards unaligned"] = _sketching(values, unaligned=_SHARDS)
    works["sum()"] = values.view(torch.float32).sum
    # On a GPU the host prepares one call while the last one runs, as it does in a probe.
    seconds = in_turns(works, 5, calls=20 if values.is_cuda else 1)
    speeds = {name: values.nbytes / rounds / 1e9 for name, rounds in seconds.items()}
    bandwidth = speeds.pop("sum()")
    yield figure("memory bandwidth, measured by sum(): GB per second", bandwidth)
    for name, speed in speeds.items():
        yield figure(f"{where}, {name}: GB read per second", speed)
        yield figure(f"{where}, {name}: share of memory bandwidth", speed / bandwidth)
