"""Does `d3ds spikes` name a planted document first, and none in a clean run?

deepspeed --num_gpus 1 experiments/incidents.py DATA FOLDER [--first-seed N] [--runs N] [--set ...]

DATA is a folder of *.train.jsonl. Each seed draws its own documents from those, and trains a tiny
model on them for one epoch: once as they are, and once with one bad document among them. With
--rate-spikes, the first seeds also train the clean data with one step at 30 times the rate. A run
that FOLDER already holds is only judged again.
"""

import argparse
import base64
import json
import random
from pathlib import Path

from d3ds.config.loading import apply_override
from d3ds.config.run import RunConfig
from d3ds.console import table
from d3ds.incident.diagnosis import diagnose
from d3ds.incident.history import read_history

CORPUS_BYTES, SOURCES = 180_000, 4
SHAPES = [(16, 64), (8, 128), (24, 48)]  # batch size and seq_len
SCRIPTS = [(0x430, 0x450), (0x3B1, 0x3C9), (0x4E00, 0x5E00), (0x627, 0x64A), (0x905, 0x939)]


def random_bytes(rng: random.Random, size: int) -> str:
    return rng.randbytes(size).decode("latin-1")


def repeats(rng: random.Random, size: int) -> str:
    units = ["a", "=", "0 ", "ha", "click here ", "null,", "the the ", "buy now! ", "\n", "N/A\t"]
    return rng.choice(units) * size


def another_script(rng: random.Random, size: int) -> str:
    letters = [chr(code) for code in range(*rng.choice(SCRIPTS))]
    words = ["".join(rng.choices(letters, k=rng.randint(2, 8))) for _ in range(200)]
    return " ".join(rng.choices(words, k=size))


def wrong_file(rng: random.Random, size: int) -> str:
    """An attachment, a table of numbers, checksums, or a genome."""
    numbers = (",".join(f"{rng.gauss(0, 50):.3f}" for _ in range(8)) for _ in range(size))
    checksums = (f"{rng.randbytes(20).hex()}  part-{n:05}.bin" for n in range(size))
    genome = ("".join(rng.choices("ACGT", k=70)) for _ in range(size))
    attachment = base64.encodebytes(rng.randbytes(size)).decode().split()
    return "\n".join(rng.choice([numbers, checksums, genome, attachment]))


KINDS = [random_bytes, repeats, another_script, wrong_file]


def write_sources(
    data: Path, folder: Path, seed: int, has_incident: bool
) -> tuple[str, int] | None:
    """Returns the planted document's file and line."""
    rng, sources, planted = random.Random(seed), {}, None
    for path in rng.sample(sorted(data.glob("*.train.jsonl")), SOURCES):
        texts = [json.loads(line)["text"] for line in path.read_text().split("\n") if line]
        own = sources[folder / path.name] = []
        while sum(map(len, own)) < CORPUS_BYTES / SOURCES:
            text, size = rng.choice(texts), rng.randint(200, 2000)
            own.append(text[rng.randint(0, max(len(text) - size, 0)) :][:size])
    if has_incident:
        path, size = rng.choice(list(sources)), rng.randint(500, 2000)
        text = KINDS[seed % len(KINDS)](rng, size).encode()[:size].decode(errors="ignore")
        place = rng.randrange(len(sources[path]))
        sources[path].insert(place, text if text.strip() else f"a{text}a")
        planted = str(path), place + 1
    folder.mkdir(parents=True, exist_ok=True)
    for path, own in sources.items():
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in own))
    return planted


def train_tiny(folder: Path, seed: int, overrides: list[str], rate_spike: int | None) -> None:
    from d3ds.bench.workload import llama
    from d3ds.train.loop import train
    from d3ds.train.objectives import Objective
    from d3ds.train.process import join_ranks
    from d3ds.train.stopping import StopRequest

    class Jolted(Objective):
        def loss(self, engine, stage, step, parts, index):
            for group in engine.optimizer.param_groups if step == rate_spike else ():
                group["lr"] *= 30
            return super().loss(engine, stage, step, parts, index)

    join_ranks()
    batch_size, seq_len = SHAPES[seed % len(SHAPES)]
    values = {
        "model": llama(48, 2, 128),
        "data": {"train": f"{folder}/*.jsonl", "seq_len": seq_len, "cache": str(folder / "cache")},
        "train": {"epochs": 1, "batch_size": batch_size, "micro_batch_size": batch_size},
        "schedule": {"policy": "shuffle"},
        "deepspeed": "zero0",
        "output": str(folder / "run"),
    }
    for override in ["train.lr=5e-3", f"train.seed={seed}", *overrides]:
        apply_override(values, override)
    train(RunConfig.parse(values), StopRequest(), Jolted())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--rate-spikes", type=int, default=0, metavar="RUNS")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    options = parser.parse_args()

    def judge(name: str, seed: int) -> tuple[int, list[tuple[str, int]], tuple[str, int] | None]:
        """The number of spikes, the blamed documents, and the planted one."""
        folder = options.folder.resolve() / f"{name}-{seed}"
        planted = write_sources(options.data, folder, seed, name == "incident")
        if not (folder / "run" / "summary.json").exists():
            train_tiny(folder, seed, options.set, 50 + seed * 7 % 60 if name == "rate" else None)
        found = diagnose(read_history(folder / "run"))
        entries = (document.as_json() for document in found.documents)
        return len(found.spikes), [(each["file"], each["line"]) for each in entries], planted

    jolted = [judge("rate", options.first_seed + n) for n in range(options.rate_spikes)]
    rows, first, blamed = [], 0, 0
    for seed in range(options.first_seed, options.first_seed + options.runs):
        spikes, documents, planted = judge("incident", seed)
        clean_spikes, clean_documents, _ = judge("clean", seed)
        rank = documents.index(planted) + 1 if planted in documents else "none"
        first, blamed = first + (rank == 1), blamed + bool(clean_documents)
        figures = seed, spikes, len(documents), rank, clean_spikes, len(clean_documents)
        rows.append([KINDS[seed % len(KINDS)].__name__.replace("_", " "), *map(str, figures)])
    titles = ["kind", "seed", "spikes", "documents", "its rank", "clean: spikes", "documents"]
    print(table(titles, rows))
    print(f"The planted document came first in {first} of {options.runs} incidents.")
    print(f"{blamed} of {options.runs} clean runs blamed a document.")
    if jolted:
        seen, blamed = (sum(bool(run[column]) for run in jolted) for column in (0, 1))
        print(f"Of {len(jolted)} jolts of the rate, {seen} spiked, and {blamed} blamed a document.")


if __name__ == "__main__":
    main()
