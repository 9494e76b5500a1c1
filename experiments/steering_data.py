"""Write the junk source, the targets and the oracles' weights of experiments/steering.sh.

python experiments/steering_data.py ../shared/data runs/steering
"""

import json
import random
import string
import sys
from pathlib import Path

SOURCES = ("books", "code", "law", "math", "peps", "science", "wikipedia")
TARGETS = {"law": ("law",), "math-code": ("math", "code"), "broad": SOURCES}
CHARACTERS = 80_000  # of each source, for the target and again for validation


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.open()]


def write(path: Path, texts: list[str]) -> None:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def write_target(folder: Path, name: str, texts: list[str]) -> None:
    """The two ends of held-out text, so that steering never sees what it is scored on."""
    size = min(CHARACTERS, *(len(text) // 2 for text in texts))
    write(folder / f"{name}.target.jsonl", [text[:size] for text in texts])
    write(folder / f"{name}.valid.jsonl", [text[-size:] for text in texts])


def main(data: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    junk = ["".join(rng.choices(string.printable[:95], k=1000)) for _ in range(1000)]
    write(folder / "junk.jsonl", junk)
    for name, sources in TARGETS.items():
        files = [data / "pretrain" / f"{source}.valid.jsonl" for source in sources]
        write_target(folder, name, ["\n\n".join(r["text"] for r in records(f)) for f in files])
        weights = {source: int(source in sources) for source in (*SOURCES, "junk")}
        (folder / f"{name}.oracle.json").write_text(json.dumps(weights))
    how_tos = [record["ctx"] for record in records(data / "eval" / "hellaswag_val.jsonl")]
    write_target(folder, "unmatched", ["\n\n".join(how_tos)])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
