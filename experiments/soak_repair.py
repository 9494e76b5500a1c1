"""Put one run through kills, rewinds, amendments and changes of world size, and audit its samples.

python experiments/soak_repair.py runs/soak-repair --events 1000

Each life trains under ZeRO-2 until a rank gets SIGKILL, just before a random one of its writes or
forward passes. Rewinds are killed in the same way. Every document has a text of its own, and the
ranks note the texts that their model is fed, so the audit does not take the ledger's word. The
order must be one that the tests' list model allows.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import random
import runpy
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

import d3ds
from d3ds.run import manifest
from d3ds.run.timeline import read_timeline
from d3ds.store.contents import damage, ledger
from d3ds.store.reader import open_stages
from tests.order.list_model import ListModel, Settings, Stage, Step

SIZES = {"a": 41, "b": 53, "c": 67, "d": 79}
BATCH_SIZES, WORLD_SIZES, WINDOW = (6, 12), (1, 1, 1, 2, 2, 3), 5
DOCUMENT_TOKENS, SEQ_LENS = 16, (16, 32)
# In the last life, each source gets 3 samples a step. It ends its epoch, and goes through another.
LAST_STEPS = 2 * max(SIZES.values()) // 3 + WINDOW
FORKS = multiprocessing.get_context("fork")
SLOW_IMPORTS = (
    *("d3ds.train.loop", "d3ds.job.loading", "d3ds.integrations.attach", "zarr"),
    *("deepspeed.runtime.zero.muon.muon_optimizer", "deepspeed.module_inject.auto_ep_layer"),
    *("torch.utils.cpp_extension", "transformers.models.gpt2.modeling_gpt2"),
)
WRITES = ("os.rename", "os.truncate", "os.remove", "os.mkdir", "os.rmdir")


def text_of(source: str, number: int) -> str:
    """With its end token, it has DOCUMENT_TOKENS."""
    return f"{source}{number:014}"


def die_at(moment: int) -> Callable[[], None]:
    """Count this process's changes to the disk, and the calls of the result. 0 is never."""

    def tick() -> None:
        nonlocal moment
        moment -= 1
        if moment == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event: str, details: tuple[Any, ...]) -> None:
        if event in WRITES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            tick()

    sys.addaudithook(audit)
    return tick


def be_a_rank(folder: Path, life: int, place: dict[str, int], amend: bool, doom: int) -> None:
    import torch

    os.environ.update({name: str(value) for name, value in place.items()})
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    fed, engines = (folder / "fed.jsonl").open("ab", buffering=0), []
    tick = die_at(doom)

    def note(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if type(module).__name__ == "DeepSpeedEngine":
            engines[:] = [module]
        if engines and module is engines[0].module.transformer.wte and torch.is_grad_enabled():
            texts = [bytes(t for t in row if t < 256).decode() for row in inputs[0].tolist()]
            fed.write(json.dumps([life, engines[0].global_steps + 1, texts]).encode() + b"\n")
            tick()

    torch.nn.modules.module.register_module_forward_pre_hook(note)
    sys.argv[1:] = [str(folder / "config.yaml"), *(["--amend"] if amend else [])]
    runpy.run_module("d3ds.train", run_name="__main__")


def be_a_rewind(run: Path, step: int, doom: int) -> None:
    from d3ds.run.rewind import rewind

    die_at(doom)
    rewind(run, step)


class Soak:
    """Draws the events, and remembers the settings that each life was given."""

    def __init__(self, folder: Path, seed: int, pool: int) -> None:
        self.pool = pool
        self.folder, self.run, self.random = folder, folder / "run", random.Random(seed)
        self.events, self.details = Counter[str](), Counter[str]()
        self.lives: list[dict[str, Any]] = []
        folder.mkdir(parents=True)
        for source, size in SIZES.items():
            lines = (json.dumps({"text": text_of(source, n)}) + "\n" for n in range(size))
            (folder / f"{source}.jsonl").write_text("".join(lines))
        self.settings: dict[str, Any] = {"weights": dict.fromkeys("abc"), "batch": 6}
        self.settings |= {"seq_len": 16, "exclude": [], "skip": []}
        self._is_changed = self._needs_flag = False

    def saved_steps(self) -> list[int]:
        """Newest first."""
        saved = manifest.checkpoints_in(self.run / "checkpoints")
        return list(map(manifest.checkpoint_step, saved))

    def amend(self) -> None:
        """Each kind of setting changes with even odds."""
        draw, before = self.random, self.settings
        while self.settings == before:
            sources = draw.sample(list(SIZES), draw.randint(1, len(SIZES)))
            by_weight = {source: draw.choice([1, 2, 7]) for source in sources}
            new = {
                "weights": draw.choice([by_weight, by_weight, dict.fromkeys(sources)]),
                "batch": draw.choice(BATCH_SIZES),
                "seq_len": draw.choice(SEQ_LENS),
                "exclude": [(s, draw.randrange(SIZES[s])) for s in sources * 2],
                "skip": [self.saved_steps()[0] + draw.randint(1, 4)],
            }
            self.settings = before | {key: new[key] for key in new if draw.random() < 0.5}
        self._is_changed = self._needs_flag = True

    def rewind(self) -> None:
        step = self.random.choice(self.saved_steps()[:3])
        for doom in (self.random.randint(1, 90), self.random.randint(1, 90), 0):
            process = FORKS.Process(target=be_a_rewind, args=(self.run, step, doom))
            process.start()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                break
            self.events["kills"] += 1
            self.details["kills inside a rewind"] += 1
        if process.exitcode or self.saved_steps()[0] != step:
            sys.exit(f"the rewind to step {step} failed")
        self.events["rewinds"] += 1
        self._needs_flag = True

    def live(self, steps: int | None = None) -> None:
        """Until a kill; or, given `steps`, to the end of a run of that length."""
        from d3ds.train.launcher import free_port

        size, starts = self.random.choice(WORLD_SIZES), len(read_timeline(self.run).starts)
        saved = manifest.checkpoints_in(self.run / "checkpoints")
        size_before = manifest.read_manifest(saved[0])["layout"]["world_size"] if saved else size
        victim = self.random.choice([0, self.random.randrange(size)])
        doom = 0 if steps else self.random.randint(1, 24 if victim else 260)
        self._write_config(steps or 10**6)
        self.lives.append(self.settings)
        shared = {"WORLD_SIZE": size, "LOCAL_SIZE": size, "MASTER_PORT": free_port()}
        ranks = []
        for rank in range(size):
            place = shared | {"RANK": rank, "LOCAL_RANK": rank}
            arguments = (len(self.lives) - 1, place, self._needs_flag, doom * (rank == victim))
            ranks.append(FORKS.Process(target=be_a_rank, args=(self.folder, *arguments)))
            ranks[-1].start()
        ranks[victim].join()  # if another rank fails, so does this one
        for rank in ranks:
            rank.join(None if steps else 0)
            rank.kill()
            rank.join()
        if ranks[victim].exitcode != (0 if steps else -signal.SIGKILL):
            sys.exit(f"life {len(self.lives)} failed; see {self.folder / 'log'}")
        self.events["kills"] += not steps
        self.details["kills inside a checkpoint"] += any(self.run.glob("checkpoints/*.partial"))
        if len(read_timeline(self.run).starts) == starts:
            self.details["kills before training resumed"] += 1
            return
        self.events["amendments"] += self._is_changed
        self.events["changes of world size"] += size != size_before
        self._is_changed = self._needs_flag = False

    def finish(self) -> None:
        everything: dict[str, Any] = {"weights": dict.fromkeys(SIZES, 1), "batch": 12}
        everything |= {"seq_len": 16, "exclude": [], "skip": []}
        self._is_changed |= everything != self.settings
        self.settings, self._needs_flag = everything, True
        self.live(self.saved_steps()[0] + LAST_STEPS)

    def _write_config(self, steps: int) -> None:
        folder, settings = self.folder, self.settings
        listed = [(s, n) for s, n in settings["exclude"] if s in settings["weights"]]
        entries = ({"file": f"{folder}/{s}.jsonl", "line": n + 1} for s, n in listed)
        (folder / "exclude.jsonl").write_text("".join(json.dumps(e) + "\n" for e in entries))
        train = [
            {"path": f"{folder}/{s}.jsonl", "weight": w} for s, w in settings["weights"].items()
        ]
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1}
        config = {
            "model": {"architecture": "gpt2", "settings": sizes},
            "data": {"train": train, "seq_len": settings["seq_len"]},
            "train": {
                "steps": steps,
                "batch_size": settings["batch"],
                "skip_steps": settings["skip"],
                "lr_schedule": "constant",
                "checkpoint_every": 2 if steps == 10**6 else 1000,
                "keep_checkpoints": 4,
            },
            "schedule": {"policy": "balance", "window": WINDOW, "pool": self.pool},
            "deepspeed": "zero2",
            "output": str(self.run),
        }
        config["data"] |= {"cache": str(folder / "cache"), "exclude": str(folder / "exclude.jsonl")}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))


def documents_by_sample(source: str, stage: Stage) -> list[set[int]]:
    count = stage.seq_len // DOCUMENT_TOKENS
    return [set(range(n * count, (n + 1) * count)) for n in range(SIZES[source] // count)]


def row_text(source: str, number: int, shift: int, settings: Settings) -> str:
    """Cut a row out of its source's text, less end tokens and excluded documents."""
    length = settings.stages[0].seq_len
    text = "".join(
        ("" if (source, n) in settings.exclude else text_of(source, n)).ljust(DOCUMENT_TOKENS)
        for n in range(SIZES[source])
    )
    text = text[: len(text) // length * length]
    start = number * length + int(f"{shift:04b}"[::-1], 2) * length // 16
    return (text + text)[start : start + length].replace(" ", "")


def as_modelled(settings: dict[str, Any]) -> Settings:
    weights, sizes = settings["weights"], {"batch_size": settings["batch"], "steps": 0}
    given = weights if all(weights.values()) else None
    stage = Stage(
        tuple(weights), **sizes, weights=given, seq_len=settings["seq_len"], policy="balance"
    )
    return Settings((stage,), frozenset(settings["exclude"]))


def faults(folder: Path, lives: list[dict[str, Any]]) -> Iterator[str]:
    """A step counts as the last life that reached it has trained it."""
    run, life_of, fed = folder / "run", dict[int, int](), defaultdict(list)
    for life, step, texts in map(json.loads, (folder / "fed.jsonl").read_text().splitlines()):
        life_of[step] = life
        fed[life, step] += texts
    store, entries = open_stages(run)[""], list(ledger(run))
    sources = read_timeline(run).stages[""]["sources"]
    by_id = [(source, number) for source, size in sources for number in range(size)]
    windows = {}
    for commit in map(store.commit, range(len(store.log))):
        span = commit.first_step, commit.first_step + commit.steps
        windows |= dict.fromkeys(range(*span), span)
    steps = []
    for step, entry in enumerate(entries, 1):
        given, samples = lives[life_of[step]], [by_id[index] for index in entry["samples"]]
        settings = as_modelled(given)
        shifts = entry.get("shifts", [0] * len(samples))
        texts = [
            row_text(*row, shift, settings) for row, shift in zip(samples, shifts, strict=True)
        ]
        if sorted(texts) != sorted(fed[life_of[step], step]):
            yield f"step {step}: the model was not fed the ledger's samples, less the excluded"
        if entry.get("skipped", False) != (step in given["skip"]):
            yield f"step {step}: the ledger and train.skip_steps disagree"
        steps.append(Step(0, step - 1, samples, [], windows[step - 1], settings, shifts=shifts))
    try:
        ListModel(documents_by_sample, lambda source, document: {document}).follow(steps)
    except AssertionError as fault:
        yield str(fault)
    metrics = (run / "metrics.jsonl").read_text().splitlines()
    if [json.loads(line)["step"] for line in metrics] != list(range(1, len(entries) + 1)):
        yield "metrics.jsonl does not have each step once"
    yield from damage(store)


def warm_up() -> None:
    """Imports and compiled kernels, which each rank would else spend most of its life on."""
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    assert sys.modules["deepspeed.ops"].__compatible_ops__  # DeepSpeed probes them once, slowly
    list(d3ds.BalancedBatchSampler([[n, n + 1, 0] for n in range(30)], 6, window=WINDOW))
    gc.freeze()


def main(folder: Path, events: int, minutes: float, seed: int, pool: int) -> None:
    os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    deadline = time.monotonic() + 60 * minutes
    warm_up()
    soak = Soak(folder.absolute(), seed, pool)
    while (soak.events.total() < events and time.monotonic() < deadline) or not soak.saved_steps():
        if soak.saved_steps() and soak.random.random() < 0.6:
            soak.rewind()
        if soak.saved_steps() and soak.random.random() < 0.85:
            soak.amend()
        soak.live()
        print(soak.events.total(), "events; saved", soak.saved_steps()[:1], file=sys.stderr)
    soak.finish()
    (soak.folder / "lives.json").write_text(json.dumps(soak.lives))  # for a look at any fault
    wrong, trained = list(faults(soak.folder, soak.lives)), list(ledger(soak.run))
    totals = {"steps": len(trained), "samples": sum(len(entry["samples"]) for entry in trained)}
    found = {"events": soak.events.total(), **soak.events, **soak.details, **totals}
    print(json.dumps(found | {"wrong": wrong}))
    sys.exit(bool(wrong))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--events", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="Audit by then.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pool", type=int, default=2, help="1 trains without a pool.")
    main(**vars(parser.parse_args()))
