"""Tokens a second and peak memory of configs/llama_1b.yaml, for one window of each policy.

python -m experiments.throughput OUTPUT.json [--set KEY=VALUE]...
"""

import gc
import json
import os
import resource
import shutil
import sys
from functools import partial
from pathlib import Path

import click

from d3ds.train.launcher import choose_ranks, launch
from d3ds.train.process import run_rank

CONFIG = Path(__file__).parents[1] / "configs" / "llama_1b.yaml"
TOY = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


@click.command()
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--policies", default="shuffle,balance,d3", show_default=True)
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE")
@click.option("--ranks", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--quick", is_flag=True, help="A toy model, only to see that it runs.")
@click.option("--warm-up/--no-warm-up", default=True, help="Train two steps of each policy first.")
@click.option("--local_rank", type=int, hidden=True, expose_value=False)
def main(output, policies, overrides, ranks, quick, warm_up):
    if "RANK" not in os.environ:
        sys.exit(launch("experiments.throughput", sys.argv[1:], choose_ranks(ranks)))
    toy = [f"model.settings.{key}={value}" for key, value in TOY.items()] if quick else []
    overrides = ("data.valid=[]", *toy, *overrides)
    run_rank(lambda stop: measure(output, policies.split(","), overrides, warm_up))


def measure(output, policies, overrides, warm_up):
    import torch

    from d3ds.backends.ranks import from_all_ranks, rank
    from d3ds.bench.figures import Options, hardware, seconds_of
    from d3ds.bench.workload import workload
    from d3ds.console import table

    options, rows = Options(config=str(CONFIG), overrides=overrides), []
    with workload(options, {"data": {}, "train": {}}) as load:
        config, on_gpu = load.stage.config, load.engine.device.type == "cuda"
        steps = config.schedule.window
        for policy in policies if warm_up else []:  # compiles, and gives Adam its state
            load.train(2, policy=policy)
        for policy in policies:
            gc.collect()
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            store = output.with_name(f"{output.stem}-{policy}.zarr")
            if rank() == 0:
                shutil.rmtree(store, ignore_errors=True)  # or its plan would be reused
            seconds = seconds_of(partial(load.train, steps, policy=policy, store=store))
            peak = torch.cuda.max_memory_allocated() if on_gpu else resident_peak()
            tokens = steps * config.train.batch_size * config.data.seq_len
            rows.append({"policy": policy, "tokens_per_second": tokens / seconds})
            rows[-1]["peak_gb"] = max(from_all_ranks(peak)) / 1e9
        report = {"hardware": hardware(), "parameters": load.parameters, "overrides": overrides}
    if rank() == 0:
        output.write_text(json.dumps(report | {"policies": rows}, indent=2) + "\n")
        cells = [
            [r["policy"], f"{r['tokens_per_second']:.1f}", f"{r['peak_gb']:.2f}"] for r in rows
        ]
        print(table([f"{load.parameters:,} parameters", "tokens a second", "peak GB"], cells))


def resident_peak():
    """On a CPU, the peak is the process's since it began."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if __name__ == "__main__":
    main()
