"""The copying task and the measurements behind docs/context_ramp.md. context_ramp.sh calls this.

python experiments/context_ramp.py copy TOKENIZER FILE       writes the task's training text
python experiments/context_ramp.py measure DATA COMPARISON...  prints a table of each comparison
"""

import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from torch.nn.functional import cross_entropy

from d3ds.compare.statistics import interval
from d3ds.console import table

KEY_WORDS, COPY_LENGTH, COPY_DOCUMENTS = 32, 512, 6000
PASSAGE, DISTANCES, COPY_ITEMS = 32, (64, 384), 32
NEAR = 32


@cache
def load_tokenizer(folder: str) -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(folder)


def key_words(tokenizer: transformers.PreTrainedTokenizerBase) -> list[str]:
    """Return the last tokens of the vocabulary that are a space and some letters."""
    texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    return [text for text in texts if text[0] == " " and text[1:].isalpha()][-KEY_WORDS:]


def copy_document(rng: np.random.Generator) -> list[int]:
    """Draw stretches of words. Each is new, or is copied from a log-uniform distance up to 448."""
    words: list[int] = []
    while len(words) < COPY_LENGTH:
        distance = int(4 * 112 ** rng.random())
        if distance > len(words) or rng.random() < 0.2:
            words += rng.integers(KEY_WORDS, size=12).tolist()
        else:
            for _ in range(16):
                words.append(words[-distance])
    return words[: COPY_LENGTH - 1]  # the end token makes it one whole sample


def as_texts(tokenizer: str, documents: list[list[int]]) -> list[str]:
    words = key_words(load_tokenizer(tokenizer))
    return ["".join(words[n] for n in document) for document in documents]


def write_copy(tokenizer: str, file: str) -> None:
    rng = np.random.default_rng(0)
    texts = as_texts(tokenizer, [copy_document(rng) for _ in range(COPY_DOCUMENTS)])
    Path(file).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


@cache
def validation_rows(data: str, tokenizer: str, length: int, per_source: int) -> torch.Tensor:
    """Return the evenly spaced samples that a run validates on."""
    encode, rows = load_tokenizer(tokenizer), []
    for file in sorted(Path(data).glob("*.valid.jsonl")):
        documents = encode([json.loads(line)["text"] for line in file.open()])["input_ids"]
        tokens = torch.tensor([t for each in documents for t in (*each, encode.eos_token_id)])
        samples = tokens.unfold(0, length, length)
        rows.append(samples[torch.arange(per_source) * len(samples) // per_source])
    return torch.cat(rows)


@torch.no_grad()
def by_position(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    """Return the mean loss of the tokens at each position from the second on."""
    losses = []
    for batch in rows.split(max(2048 // rows.shape[1], 1)):
        logits, targets = model(batch).logits[:, :-1], batch[:, 1:]
        loss = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        losses.append(loss.view_as(targets))
    return torch.cat(losses).mean(0)


def copy_figures(model: torch.nn.Module, tokenizer: str) -> dict[str, float]:
    """Give the loss on new documents of the task, and on a passage that was seen far back."""

    def losses_of(documents: list[list[int]]) -> torch.Tensor:
        rows = load_tokenizer(tokenizer)(as_texts(tokenizer, documents))["input_ids"]
        return by_position(model, torch.tensor(rows))

    rng, quarter = np.random.default_rng(1), COPY_LENGTH // 4
    losses = losses_of([copy_document(rng) for _ in range(COPY_ITEMS)])
    figures = {"task": losses, "its first quarter": losses[:quarter]}
    figures["its last quarter"] = losses[-quarter:]
    for distance in DISTANCES:
        starts = rng.integers(KEY_WORDS, size=(COPY_ITEMS, distance)).tolist()
        # A passage's first four words only tell the model where it is.
        losses = losses_of([start + start[:PASSAGE] for start in starts])
        figures[f"passage at {distance}"] = losses[4 - PASSAGE :]
    return {name: losses.mean().item() for name, losses in figures.items()}


def figures_of(run: Path, data: str) -> dict[str, float]:
    """Measure a run's model. The figures are kept in the run's folder."""
    if (kept := run / "context.json").exists():
        return json.loads(kept.read_text())
    config = yaml.safe_load((run / "config.yaml").read_text())
    summary = json.loads((run / "summary.json").read_text())
    tokenizer, length = config["data"]["tokenizer"], config["data"]["seq_len"]
    rows = validation_rows(data, tokenizer, length, config["train"]["eval_samples"])
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    losses, quarter = by_position(model, rows), length // 4
    if abs(losses.mean() - summary["valid_loss"]) > 1e-3:
        sys.exit(f"error: {run} was not validated on the text in {data}")
    # The last quarter's tokens again, each after only 32 to 63 tokens.
    windows = rows[:, -quarter - NEAR :].unfold(1, 2 * NEAR, NEAR).flatten(0, 1)
    last, near = losses[-quarter:].mean().item(), by_position(model, windows)[-NEAR:].mean().item()
    figures = {
        "loss": losses.mean().item(),
        "first quarter": losses[: quarter - 1].mean().item(),
        "last quarter": last,
        "distant gain": near - last,
        "seconds": summary["train_seconds"],
    }
    if any(source["name"] == "copy" for source in config["data"]["train"]):
        figures |= copy_figures(model, tokenizer)
    kept.write_text(json.dumps(figures))
    return figures


def with_interval(values: np.ndarray, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f} ± {interval(values)[1] - values.mean():.3f}"


def measure(data: str, *comparisons: str) -> None:
    """Print each arm's figures, and their paired differences from each shuffle's."""
    transformers.logging.disable_progress_bar()
    for folder in comparisons:
        report = json.loads(Path(folder, "compare.json").read_text())
        longer = {f"shuffle, {each['share']:.0%} longer": each for each in report["longer"]}
        arms = {}
        for name, entry in (report["policies"] | longer).items():
            seeds = [figures_of(Path(run), data) for run in entry["runs"]]
            arms[name] = {key: np.array([each[key] for each in seeds]) for key in seeds[0]}
        titles = list(arms[report["baseline"]])
        rows = [[name, *map(with_interval, arm.values())] for name, arm in arms.items()]
        print(table([folder, *titles], rows), end="\n\n")
        for base in (report["baseline"], *longer):
            rows = [[name, *against(arm, arms[base])] for name, arm in arms.items() if name != base]
            print(table([f"against {base}", *titles], rows), end="\n\n")


def against(arm: dict[str, np.ndarray], base: dict[str, np.ndarray]) -> list[str]:
    return [
        "x " + with_interval(values / base[key])
        if key == "seconds"
        else with_interval(values - base[key], "+")
        for key, values in arm.items()
    ]


if __name__ == "__main__":
    {"copy": write_copy, "measure": measure}[sys.argv[1]](*sys.argv[2:])
