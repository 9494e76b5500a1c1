"""How often each estimator predicts the better of A then B, and B then A, against training both.

deepspeed --num_gpus 1 experiments/stage_order.py CONFIG [--set KEY=VALUE]...

A and B are each pair of CONFIG's sources. Both orders are trained for train.steps in each stage,
from the same start, and are judged by the validation loss on both sources.
"""

import argparse
import json
from collections import defaultdict
from itertools import combinations
from pathlib import Path
from typing import get_args

import numpy as np

from d3ds.config.loading import read_values
from d3ds.config.run import RunConfig
from d3ds.config.schedule import EstimatorName
from d3ds.console import table
from d3ds.data.readers.sources import find_shards
from d3ds.experimental.stage_order import stage_advantage
from d3ds.job.job import Job
from d3ds.model.loss import language_loss
from d3ds.train.engine import build_engine
from d3ds.train.loop import train
from d3ds.train.process import run_rank
from d3ds.train.stopping import StopRequest


def staged(values: dict, pair: tuple[str, str], sources: dict[str, dict]) -> RunConfig:
    stages = [{"name": name, "data": sources[name]} for name in pair]
    output = Path(values["output"], "-".join(pair))
    return RunConfig.parse(
        values | {"stages": stages, "schedule": {"policy": "shuffle"}, "output": output}
    )


def final_loss(config: RunConfig, stop: StopRequest) -> float:
    train(config, stop)
    return json.loads((config.output / "summary.json").read_text())["valid_loss"]


def main(values: dict, stop: StopRequest) -> None:
    sources = defaultdict(dict)
    for split in ("train", "valid"):
        for shard in find_shards(values["data"][split]):
            sources[shard.name][split] = values["data"][split].replace("*", shard.name)
    gains, predictions = [], defaultdict(list)
    for pair in combinations(sources, 2):
        config = staged(values, pair, sources)
        gains.append(
            final_loss(staged(values, pair[::-1], sources), stop) - final_loss(config, stop)
        )
        job = Job(config, ranks=1)
        engine = build_engine(job)
        for name in get_args(EstimatorName):
            predictions[name].append(stage_advantage(engine, job, name, language_loss)[0, 1])
        engine.destroy()
    rows = []
    for name, predicted in predictions.items():
        right = np.sign(predicted) == np.sign(gains)
        rows.append(
            [name, f"{right.sum()} of {len(gains)}", f"{np.mean(np.abs(gains) * ~right):.4f}"]
        )
    print(table(["estimator", "right", "mean loss given up"], rows))
    print(f"A coin gives up {np.mean(np.abs(gains)) / 2:.4f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--local_rank", type=int)
    arguments = parser.parse_args()
    run_rank(lambda stop: main(read_values(arguments.config, arguments.set), stop))
