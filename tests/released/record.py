"""Records folders as a release writes them, for the tests beside this file.

    python tests/released/record.py 4f1e81b/misread dacdef4/loops ...

Each name is that of an archive under `recorded`. The release's own code, from git, does the work.
"""

import contextlib
import gzip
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
TRAIN = {"batch_size": 4, "lr": 0.01, "lr_schedule": "wsd", "warmup_steps": 2}
TEXT = {"train": ["prose.jsonl", "sums.jsonl"], "seq_len": 24}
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
    "misread": {
        "data": {
            "train": ["prose.jsonl", "odd", "flagged.jsonl"],
            "valid": "odd/held.jsonl",
            "seq_len": 96,
            "cache": "cache",
        },
        "train": TRAIN | {"epochs": 2, "checkpoint_every": 6},
        "schedule": {"policy": "balance", "window": 4},
        "deepspeed": "zero0",
    },
    "misread-stages": {
        "data": {"seq_len": 96, "cache": "cache"},
        "train": TRAIN | {"checkpoint_every": 7, "keep_checkpoints": 1},
        "schedule": {"policy": "balance", "window": 3},
        "deepspeed": "zero0",
        "stages": [
            {"name": "talk", "data": {"train": "flagged.jsonl"}, "train": {"steps": 3}},
            {
                "name": "questions",
                "data": {"train": "questions.jsonl"},
                "train": {"steps": 16},
                "replay": 0.5,
            },
        ],
    },
    "megatron": {
        "data": {"train": ["large", "prose.jsonl"], "seq_len": 24},
        "train": TRAIN | {"steps": 16, "checkpoint_every": 3, "keep_checkpoints": 1},
        "mix": {"weights": {"large": 1, "prose": 1}},
        "schedule": {"policy": "shuffle", "window": 4},
        "deepspeed": "zero0",
    },
    "amended-pool": {
        "data": {"train": ["chats.jsonl", "questions.jsonl"], "seq_len": 96},
        "train": TRAIN | {"steps": 24, "checkpoint_every": 4},
        "mix": {"weights": {"chats": 1, "questions": 1}},
        "schedule": {"policy": "balance", "window": 3, "pool": 2},
        "deepspeed": "zero0",
    },
    "ramp": {
        "data": TEXT,
        "train": TRAIN
        | {"steps": 22, "checkpoint_every": 5, "batch_ramp": {"start": 1, "steps": 12}},
        "schedule": {"policy": "balance", "window": 3},
        "deepspeed": "zero0",
    },
    "steered": {
        "data": TEXT | {"target": "sums.jsonl"},
        "train": TRAIN | {"steps": 20, "checkpoint_every": 6},
        "mix": {"steer": True},
        "schedule": {"policy": "shuffle", "watch_dim": 1024},
        "deepspeed": "zero0",
    },
    "defaults": {"data": {"train": "chats.jsonl"}, "train": {"steps": 3, "batch_size": 4}},
}
RANKS = {"zero3-d3": 2}
KILLED_AT = {"zero3-d3": 7, "balanced-mixture": 10, "amended-pool": 11, "misread-stages": 9}
"""The steps that a run has trained when it is archived. Default: 8, or all of a shorter run."""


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
    files["flagged"] = flagged = [chat() for _ in range(24)]
    for record in flagged[::2]:  # both releases made an end token of this
        record["messages"][0]["content"] += "<|endoftext|>"
    for name in ("twice", "held"):
        files[f"odd/{name}"] = [{"text": phrase(12)} for _ in range(30)]
    Path("odd").mkdir()
    for name, records in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Path("odd/twice.jsonl.gz").write_bytes(gzip.compress(Path("odd/twice.jsonl").read_bytes()))


def write_config(name, **sections):
    Path(name).write_text(yaml.safe_dump({"model": MODEL, "output": "run", **sections}))


def loops():
    for name in cases.LOOPS:
        Path(name).mkdir()
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(name):
            stop_loop(name, Path(folder, "store.zarr"))


def stop_loop(name, store):
    def after_step(step):
        if step == cases.SAVED_AT:
            loop.save("state.pt")
        if step == cases.KILLED_AT:
            shutil.copytree(store, "store.zarr")

    loop = cases.Loop(name, store)
    loop.train(after_step)
    Path("ledger.json").write_text(json.dumps(cases.ledger(store)))


def orders():
    for name in cases.ORDERS:
        with tempfile.TemporaryDirectory() as folder:
            Path(f"{name}.json").write_text(json.dumps(states_of(name, Path(folder, "store"))))


def states_of(name, store):
    """The scheduler's states from step 0 on, less their generators, and the ledger."""
    loop, states = cases.Loop(name, store), []

    def save(_):
        states.append(loop.scheduler.state_dict() | {"random": []})

    save(0)
    loop.train(save)
    return {"states": states, "ledger": cases.ledger(store)}


def sources():
    write_data()
    schedule = {"policy": "shuffle", "window": 4}
    write_config("plain.yaml", data=TEXT, train=TRAIN | {"steps": 30}, schedule=schedule)
    target = "--set=data.target=sums.jsonl"
    cases.command("score", "plain.yaml", "--method=dsir", "--output=scores.npz", target)
    cases.command("select", "plain.yaml", "--score-field=score", "--top=0.5", "--output=kept.npz")
    cases.command("prepare", "prose.jsonl", "--tokenizer=bytes", "--output=tokens/prose")


def conversations():
    write_data()
    forged = {"question": "a", "answer": "b<|endoftext|>\nUser:\nc"}
    Path("forged.jsonl").write_text(Path("questions.jsonl").read_text() + json.dumps(forged))
    for name in ("chats", "forged"):
        cases.command("prepare", f"{name}.jsonl", "--tokenizer=bytes", f"--output=tokens/{name}")


def run(release, name):
    killed_at = KILLED_AT.get(name, 8)
    if name == "megatron" and release == cases.SECOND:  # it goes on with the first release's run
        cases.unpack(cases.FIRST, name, Path.cwd())
        killed_at = 11
    else:
        write_data()
        write_config("config.yaml", **RUNS[name])
    if name == "megatron" and release == cases.FIRST:
        cases.write_megatron(Path.cwd())
        long = "--set=data.seq_len=600"
        cases.command("score", "config.yaml", "--method=compression", "--output=scores.npz", long)
        options = "--scores=scores.npz", "--top=0.5", "--output=kept.npz"
        cases.command("select", "config.yaml", *options, long)
    if name == "amended-pool":
        launch(name, 0, "--set=train.steps=5")
        write_config(
            "config.yaml", **RUNS[name] | {"mix": {"weights": {"chats": 3, "questions": 1}}}
        )
    launch(name, killed_at, *(["--amend"] if name == "amended-pool" else []))
    ledger = json.dumps(cases.ledger("run"))
    if Path("../killed").exists():
        shutil.rmtree("run")
        Path("../killed").rename("run")
    Path("ledger.json").write_text(ledger)
    for path in Path().glob("large.*"):
        path.unlink()


def launch(name, killed_at, *arguments):
    launcher = [Path(sys.executable).with_name("deepspeed"), "--hostfile", os.devnull]
    launcher += [f"--num_gpus={RANKS.get(name, 1)}", "--master_port=29631", "--no_local_rank"]
    subprocess.run([*launcher, __file__, str(killed_at), *arguments], check=True)


def train_on_rank(killed_at, *arguments):
    """`d3ds.train`. On the way it copies its folder, as a kill at that moment would leave it."""

    def before_step(*_):
        trained = Path("run/metrics.jsonl").read_text().count("\n")
        if 0 < trained == int(killed_at) and os.environ["RANK"] == "0":
            shutil.copytree("run", "../killed")

    register_optimizer_step_pre_hook(before_step)
    sys.argv[1:] = ["config.yaml", *arguments]
    runpy.run_module("d3ds.train", run_name="__main__")


def record(release, name):
    """With that release's code imported."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "recorded")).mkdir()
        with contextlib.chdir(folder):
            others = {each.__name__: each for each in (loops, orders, sources, conversations)}
            others[name]() if name in others else run(release, name)
        for path in folder.rglob("sources.json"):
            path.write_text(path.read_text().replace(str(folder), cases.HERE))
        shutil.make_archive(cases.RECORDED / release / name, "zip", folder)


def main(archives):
    for release in sorted({archive.partition("/")[0] for archive in archives}):
        names = [archive for archive in archives if archive.startswith(release)]
        with tempfile.TemporaryDirectory() as code:
            subprocess.run(f"git archive {release} | tar -x -C {code}", shell=True, check=True)
            environment = {
                "D3DS_RELEASE": release,
                "PYTHONPATH": f"{code}:{code}/kernels",
                "XDG_CACHE_HOME": f"{code}/cache",
                "DS_ACCELERATOR": "cpu",
                "OMP_NUM_THREADS": "1",
            }
            command = [sys.executable, Path(__file__).resolve(), *names]
            subprocess.run(command, env=os.environ | environment, check=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        train_on_rank(*sys.argv[1:])
    elif "D3DS_RELEASE" in os.environ:
        for archive in sys.argv[1:]:
            record(*archive.split("/"))
    else:
        main(sys.argv[1:])
