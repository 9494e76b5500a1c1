"""Records what release 0.1.0 does, for the tests beside this file.

    mkdir ../old && git archive 4f1e81b | tar -x -C ../old && old=$(realpath ../old)
    PYTHONPATH=$old:$old/kernels python tests/released/record.py [loops] [sources] [runs]

Run it only to add a case, and only on that commit. If a test fails, the code is what changed.
"""

import contextlib
import json
import os
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cases
import yaml
from torch.optim.optimizer import register_optimizer_step_pre_hook

from d3ds.train.launcher import free_port

RECORDED = Path(__file__).resolve().parent / "recorded"
NUDGES = 6

MODEL = {
    "architecture": "llama",
    "settings": {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 12,
        "initializer_range": 0.3,
    },
}
# No cosine: the rates are part of a window's basis, and its last bit depends on the C library.
TRAIN = {"batch_size": 4, "lr": 0.01, "lr_schedule": "wsd", "warmup_steps": 2}
TEXT = {"train": ["prose.jsonl", "sums.jsonl"], "seq_len": 24}
STAGES = [
    {"name": "prose", "data": {"train": "prose.jsonl"}, "train": {"steps": 5}},
    {
        "name": "sums",
        "data": {"train": "sums.jsonl"},
        "train": {"steps": 12},
        "replay": 0.25,
        "blend_steps": 4,
    },
    {
        "name": "talk",
        "data": {"train": "chats.jsonl", "seq_len": 96},
        "train": {"epochs": 1.5},
        "schedule": {"policy": "balance", "window": 4},
        "replay": 0.3,
    },
]
RUNS = {
    "zero3-d3": {
        "data": TEXT | {"valid": "sums.jsonl"},
        "train": TRAIN | {"steps": 14, "checkpoint_every": 4},
        "schedule": {"policy": "d3", "window": 3, "sketch_dim": 100},
        "deepspeed": "zero3",
    },
    "balanced-mixture": {
        "data": TEXT,
        "train": TRAIN | {"steps": 17, "checkpoint_every": 6, "micro_batch_size": 2},
        "mix": {"weights": {"prose": 3, "sums": 1}, "at": {12: {"prose": 1, "sums": 1}}},
        "schedule": {"policy": "balance", "window": 4},
        "deepspeed": "zero2",
    },
    "staged-conversations": {
        "data": {"seq_len": 96},
        "train": TRAIN | {"checkpoint_every": 5, "keep_checkpoints": 1},
        "schedule": {"policy": "balance", "window": 3},
        "deepspeed": "zero1",
        "stages": [
            {"name": "questions", "data": {"train": "questions.jsonl"}, "train": {"steps": 3}},
            {
                "name": "talk",
                "data": {"train": "chats.jsonl", "seq_len": 192, "packing": True},
                "train": {"steps": 11},
                "replay": 0.25,
                "blend_steps": 3,
            },
            {
                "name": "again",
                "data": {"train": "questions.jsonl"},
                "train": {"steps": 3},
                "order": {"method": "sort", "score": "length"},
                "schedule": {"policy": "shuffle"},
            },
        ],
    },
}
LAUNCHES = {"zero3-d3": (2, 7), "balanced-mixture": (1, 10), "staged-conversations": (1, 8)}
"""Each run's ranks, and the steps trained when it is killed: a window past its checkpoint."""


def write_cases(name, results):
    """One case to a line."""
    lines = (
        f"{json.dumps(case)}: {json.dumps(result, separators=(',', ':'))}"
        for case, result in results.items()
    )
    (RECORDED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_data():
    generator = random.Random(0)
    words = "the a river stone runs under over old mill wheel turns slowly by night and day".split()  # noqa: SIM905

    def phrase(most):
        return " ".join(generator.choices(words, k=generator.randint(1, most)))

    def addition():
        a, b = generator.randint(0, 999), generator.randint(0, 9999)
        return f"{a} + {b} = {a + b}"

    def scored(text):
        return {"text": text, "score": generator.randint(0, 9999), "kind": generator.choice("aab")}

    def chat():
        roles = ["user", "assistant"] * generator.randint(1, 2)
        return {"messages": [{"role": role, "content": phrase(2)} for role in roles]}

    files = {
        "prose": [scored(phrase(12)) for _ in range(30)],
        "sums": [scored(addition()) for _ in range(30)],
        "chats": [chat() for _ in range(40)],
        "questions": [{"question": addition(), "answer": phrase(5)} for _ in range(20)],
    }
    for name, records in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def write_config(name, **sections):
    Path(name).write_text(yaml.safe_dump({"model": MODEL, "output": "run", **sections}))


def run_loop(name, seed, nudge=0):
    return cases.Loop(name, Path(tempfile.mkdtemp(dir=".")) / "store.zarr", seed, nudge).train()


def steady_loop(name):
    """The first seed whose ledger stays the same when the weights are nudged, and its loop."""
    for seed in range(3):
        loop = run_loop(name, seed)
        nudged = (run_loop(name, seed, nudge) for nudge in range(1, NUDGES + 1))
        if all(cases.ledger(other.store) == cases.ledger(loop.store) for other in nudged):
            return seed, loop
    sys.exit(f"{name}: its order hangs on rounding; choose settings with wider margins")


def stop_loop(name, seed, folder):
    folder.mkdir(parents=True)
    loop = cases.Loop(name, Path(tempfile.mkdtemp(dir=".")) / "store.zarr", seed)

    def after_step(step):
        if step == cases.SAVED_AT:
            loop.save(folder / "state.pt")
        if step == cases.KILLED_AT:
            shutil.copytree(loop.store, folder / "store.zarr")

    loop.train(after_step)


def loops():
    results = {}
    for name in cases.LOOPS:
        seed, loop = steady_loop(name)
        results[name] = {
            "seed": seed,
            "ledger": cases.ledger(loop.store),
            "bases": cases.bases(loop.store),
            "losses": [round(loss, 5) for loss in loop.losses],
        }
    for name in cases.STOPPED_LOOPS:
        stop_loop(name, results[name]["seed"], Path("stopped", name))
    write_cases("loops", results)
    write_cases("samplers", {name: batches() for name, batches in cases.SAMPLERS.items()})
    shutil.make_archive(RECORDED / "loops", "zip", "stopped")


def sources():
    write_data()
    shared = {"train": TRAIN | {"steps": 30}, "schedule": {"policy": "shuffle", "window": 4}}
    write_config("plain.yaml", data=TEXT, **shared)
    write_config("staged.yaml", data={"seq_len": 24}, stages=STAGES, **shared)
    target = "--set=data.target=sums.jsonl"
    cases.command("score", "plain.yaml", "--method=dsir", "--output=scores.npz", target)
    cases.command("select", "plain.yaml", "--score-field=score", "--top=0.5", "--output=kept.npz")
    cases.command("prepare", "prose.jsonl", "--tokenizer=bytes", "--output=tokens/prose")
    shutil.make_archive(RECORDED / "sources", "zip", ".")
    results = {
        name: cases.exported("plain.yaml", overrides, f"{name}.npy")
        for name, overrides in cases.SOURCES.items()
    }
    for stage in cases.STAGES:
        results[f"stage {stage}"] = cases.exported("staged.yaml", [], f"{stage}.npy", stage)
    write_cases("sources", results)


def runs():
    results = {}
    for name, (ranks, killed_at) in LAUNCHES.items():
        Path(name).mkdir()
        with contextlib.chdir(name):
            write_data()
            write_config("config.yaml", **RUNS[name])
            launcher = [Path(sys.executable).with_name("deepspeed"), "--hostfile", os.devnull]
            launcher += [f"--num_gpus={ranks}", f"--master_port={free_port()}", "--no_local_rank"]
            subprocess.run([*launcher, __file__, str(killed_at), RECORDED / name], check=True)
            metrics = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
            stage = "talk" if "stages" in RUNS[name] else ""
            results[name] = {
                "ranks": ranks,
                "stage": stage,
                "ledger": cases.ledger("run"),
                "bases": cases.bases(f"run/sketches.zarr/{stage}"),
                "metrics": [[line["tokens"], round(line["loss"], 5)] for line in metrics],
            }
    write_cases("runs", results)


def train_and_archive(killed_at, archive):
    """`d3ds.train`. On the way it archives its folder, as a kill at that moment would leave it."""

    def before_step(*_):
        trained = Path("run/metrics.jsonl").read_text().count("\n")
        if trained == int(killed_at) and os.environ["RANK"] == "0":
            shutil.make_archive(archive, "zip", ".")

    register_optimizer_step_pre_hook(before_step)
    sys.argv[1:] = ["config.yaml"]
    runpy.run_module("d3ds.train", run_name="__main__")


def main(parts):
    RECORDED.mkdir(exist_ok=True)
    for record in (loops, sources, runs):
        if record.__name__ in parts or not parts:
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
                os.environ.update(XDG_CACHE_HOME=cache, DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
                with contextlib.chdir(folder):
                    record()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train_and_archive(*sys.argv[1:])
    else:
        main(sys.argv[1:])
