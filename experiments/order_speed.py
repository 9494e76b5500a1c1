"""`d3ds order` against a checkout of microsoft/data-efficacy: the same orders, time and memory.

python experiments/order_speed.py CHECKOUT ../shared/data/pretrain runs/order --megabytes 1000
"""

import argparse
import filecmp
import json
import os
import random
import sys
import time
from itertools import cycle
from pathlib import Path

FIELD = "average_test_score"  # what that tool's YAML files name


def write_scored(data: Path, path: Path, megabytes: float) -> None:
    """Real documents, over and over, with random scores that have many ties."""
    texts = [
        json.loads(line)["text"] for file in sorted(data.glob("*.jsonl")) for line in file.open()
    ]
    generator = random.Random(0)
    with path.open("wb") as file:
        for number, text in enumerate(cycle(texts)):
            record = {"id": number, "text": text, FIELD: round(generator.gauss(0, 1), 2)}
            file.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
            if file.tell() > megabytes * 1e6:
                return


def run(*command: object) -> dict[str, float]:
    started = time.perf_counter()
    child = os.posix_spawn(sys.executable, [sys.executable, *map(str, command)], os.environ)
    _, status, usage = os.wait4(child, 0)
    assert status == 0, command
    return {"seconds": round(time.perf_counter() - started, 2), "MB": round(usage.ru_maxrss / 1e3)}


def both(checkout: Path, source: Path, method: str) -> dict[str, object]:
    config = checkout / "data_ordering" / "config" / f"{method}.yaml"
    outputs = [source.with_name(name) for name in ("theirs.jsonl", "ours.jsonl")]
    os.sync()
    theirs = run(
        checkout / "data_ordering" / "entry.py",
        *("--input_data_path", source, "--output_data_path", outputs[0]),
        *("--method", method, "--config_path", config),
    )
    os.sync()
    ours = run("-m", "d3ds", "order", source, outputs[1], "--method", method, "--config", config)
    is_same = filecmp.cmp(*outputs, shallow=False)
    for output in outputs:
        output.unlink()
    return {"method": method, "same bytes": is_same, "theirs": theirs, "ours": ours}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkout", "data", "scratch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--methods", default="sorting,folding,zigzag,stair,saw")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    write_scored(arguments.data, arguments.scratch / "scored.jsonl", arguments.megabytes)
    for method in arguments.methods.split(","):
        print(
            json.dumps(both(arguments.checkout, arguments.scratch / "scored.jsonl", method)),
            flush=True,
        )
