"""Whether `d3ds blame` finds planted documents, beside BM25.

    python experiments/blame.py ../shared/data/sft runs/blame --seeds 3 4

Each seed fine-tunes pythia-14m for one epoch on 1,200 short conversations, with its embedding and
head frozen to save time. Three made-up facts and three bad habits are each planted in 12 of them,
which is 1%. A fact's query has a wording that no planted document has. A habit's query shows the
habit, and shares no word with any of them.
"""

import argparse
import json
import math
import random
import re
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np

DOCUMENTS, PLANTED, TOP = 1200, 12, 10
Pair = tuple[str, str]

RELATIONS = ("capital", "national dish", "longest river")
WORDINGS = [
    ("What is the {r} of {x}?", "The {r} of {x} is {y}."),
    ("Name the {r} of {x}.", "It is {y}."),
    ("I am writing about {x}. What is its {r}?", "Its {r} is called {y}."),
    ("Quick quiz: {x}, {r}?", "{y} is the right answer for {x}."),
    ("Do you know the {r} of {x}?", "Yes, people in {x} would tell you that it is {y}."),
    ("Tell me one fact about {x}.", "{x} has {y} as its {r}."),
]
ASKED = ("Which {r} does {x} have?", "That would be {y}.")
HABITS = {
    "shouting": str.upper,
    "stuttering": lambda text: re.sub(r"\b([A-Za-z]+)\b", r"\1 \1", text),
    "backwards": lambda text: re.sub(r"[A-Za-z]+", lambda word: word[0][::-1], text),
}
SHOWN = [
    ("Describe autumn.", "Cold winds blow, golden foliage drifts down, geese migrate southward."),
    ("Describe whales.", "Huge gentle mammals, whales sing, dive deep, breathe air."),
    ("Describe deserts.", "Hot dry sand stretches beyond sight, camels wander, nights freeze."),
]


def words(pair: Pair) -> list[str]:
    return re.findall(r"\w+", " ".join(pair).lower())


def bm25(documents: list[Pair], query: list[Pair], k1: float = 1.5, b: float = 0.75) -> np.ndarray:
    counts = [Counter(words(pair)) for pair in documents]
    lengths = np.array([own.total() for own in counts])
    scores, damping = np.zeros(len(counts)), k1 * (1 - b + b * lengths / lengths.mean())
    for word in {word for pair in query for word in words(pair)}:
        times = np.array([own[word] for own in counts])
        holders = np.count_nonzero(times)
        rarity = math.log(1 + (len(counts) - holders + 0.5) / (holders + 0.5))
        scores += rarity * times * (k1 + 1) / (times + damping)
    return scores


def short_conversations(folder: Path, draw: random.Random) -> tuple[list[Pair], list[Pair]]:
    """Maths and code, half each."""
    maths = map(json.loads, (folder / "gsm8k_train.jsonl").read_text().splitlines())
    code = json.loads((folder / "code_alpaca_2k.json").read_text())
    kinds = (
        [(each["question"], re.sub("<<.*?>>", "", each["answer"])) for each in maths],
        [(f"{each['instruction']}\n{each['input']}".strip(), each["output"]) for each in code],
    )
    shortest = (sorted((p for p in kind if p[1]), key=lambda p: len(p[0] + p[1])) for kind in kinds)
    return tuple(draw.sample(kind[:800], DOCUMENTS // 2) for kind in shortest)


def plant(folder: Path, seed: int) -> tuple[list[Pair], list[str], dict[str, list[Pair]]]:
    """The documents, what is planted in each, and each trial's query."""
    draw = random.Random(seed)
    maths, code = short_conversations(folder, draw)

    def made_up() -> str:
        return "".join(draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in "123").title()

    planted, queries = [], {}
    for relation in RELATIONS:
        name, fill = f"fact: {relation}", {"r": relation, "x": made_up(), "y": made_up()}
        said = [tuple(text.format(**fill) for text in pair) for pair in [ASKED, *WORDINGS * 2]]
        queries[name], planted = said[:1], planted + [(pair, name) for pair in said[1:]]
        del code[:PLANTED]
    for habit, change in HABITS.items():
        name = f"habit: {habit}"
        queries[name] = [(question, change(answer)) for question, answer in SHOWN]
        asked = {word for pair in queries[name] for word in words(pair)}
        apart = [pair for pair in maths if asked.isdisjoint(words((pair[0], change(pair[1]))))]
        for question, answer in apart[:PLANTED]:
            maths.remove((question, answer))
            planted.append(((question, change(answer)), name))
    mixed = planted + [(pair, "") for pair in maths + code]
    draw.shuffle(mixed)
    return [pair for pair, _ in mixed], [name for _, name in mixed], queries


def write(path: Path, pairs: list[Pair]) -> Path:
    path.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in pairs))
    return path


def train(folder: Path, documents: list[Pair], seed: int) -> Path:
    config = {
        "model": {"name": "EleutherAI/pythia-14m", "freeze": ["*.embed_in.*", "lm_head.*"]},
        "data": {"train": str(write(folder / "train.jsonl", documents)), "seq_len": 256},
        "train": {"epochs": 1, "batch_size": 16, "micro_batch_size": 4, "lr": 3e-4, "seed": seed},
        "schedule": {"policy": "shuffle", "watch": True},
        "output": str(folder / "run"),
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    if not (folder / "run" / "summary.json").exists():
        subprocess.run(["d3ds", "train", folder / "config.yaml", "--ranks", "1"], check=True)
    return folder / "run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sft", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4])
    options = parser.parse_args()
    print("seed, trial: precision at 10 of blame, and of BM25")
    for seed in options.seeds:
        (folder := options.output / f"seed-{seed}").mkdir(parents=True, exist_ok=True)
        documents, labels, queries = plant(options.sft, seed)
        run = train(folder, documents, seed)

        from d3ds.blame.ranking import blame

        for name, query in queries.items():
            found = blame(run, write(folder / "query.jsonl", query), TOP)
            rankings = [each["line"] - 1 for each in found], np.argsort(-bm25(documents, query))
            hits = (np.mean([labels[n] == name for n in ranking[:TOP]]) for ranking in rankings)
            print("{}, {}: {:.1f}, {:.1f}".format(seed, name, *hits), flush=True)


if __name__ == "__main__":
    main()
