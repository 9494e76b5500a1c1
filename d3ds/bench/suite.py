"""Running a benchmark by name, in this process or on new ranks, and printing its figures."""

from pkgutil import resolve_name

from d3ds.bench import IN_PROCESS, ON_ONE_RANK
from d3ds.bench.figures import Figure, Options
from d3ds.console import table
from d3ds.devices import gpu_count
from d3ds.train.call import call_on_ranks
from d3ds.train.launcher import choose_ranks

# Every other benchmark is the function `run` in the module of its name.
_SHARED_MODULES = {
    **dict.fromkeys(("step", "select", "record"), "steps"),
    **dict.fromkeys(("spikes", "report"), "spikes"),
    **dict.fromkeys(("pretraining", "sft"), "race"),
    **dict.fromkeys(("memory", "sizing"), "memory"),
    **dict.fromkeys(("fidelity", "estimates"), "estimators"),
}


def run(name: str, options: Options, ranks: int | None) -> list[Figure]:
    if name in IN_PROCESS:
        return run_here(name, options)
    ranks = choose_ranks(1 if name in ON_ONE_RANK else ranks or gpu_count() or 2)
    figures = []
    for size in sorted({max(ranks // 2, 1), ranks}) if name == "memory" else [ranks]:
        figures += call_on_ranks(size, f"{__name__}:run_here", name=name, options=options)
    return figures


def run_here(name: str, options: Options, stop: object = None) -> list[Figure]:
    """A benchmark has nothing to save, so it never looks at a request to `stop`."""
    where = f"{_SHARED_MODULES[name]}:{name}" if name in _SHARED_MODULES else f"{name}:run"
    return list(resolve_name(f"d3ds.bench.{where}")(options))


def describe(name: str, figures: list[Figure]) -> str:
    keys = ("median", "mean", "p10", "p90")
    rows = [
        [f["name"], *(f"{f[key]:.3g}" for key in keys), str(len(f["samples"]))] for f in figures
    ]
    return table([name, *keys, "n"], rows)
