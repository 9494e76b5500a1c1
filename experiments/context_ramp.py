"""The recall task and the measurements behind docs/context_ramp.md. context_ramp.sh calls this.

python experiments/context_ramp.py recall TOKENIZER FILE     writes the task's training text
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

FILLER, PASSAGE_WORDS, KEY_WORDS = " 1", 4, 32
RECALL_LENGTH, RECALL_DOCUMENTS, RECALL_GAPS, RECALL_ITEMS = 512, 4000, (32, 384), 64
NEAR = 32


@cache
def load_tokenizer(folder: str) -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(folder)


def key_words(tokenizer: transformers.PreTrainedTokenizerBase) -> list[str]:
    """Return the last tokens of the vocabulary that are a space and some letters."""
    texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    return [text for text in texts if text[0] == " " and text[1:].isalpha()][-KEY_WORDS:]


def write_recall(tokenizer: str, file: str) -> None:
    """Each document repeats one passage of random words, with a log-uniform gap of filler."""
    words, rng = key_words(load_tokenizer(tokenizer)), np.random.default_rng(0)
    lines = []
    for _ in range(RECALL_DOCUMENTS):
        passage = "".join(rng.choice(words, PASSAGE_WORDS, replace=False))
        gap = int(RECALL_LENGTH ** rng.random())
        repeats = max(RECALL_LENGTH // (gap + PASSAGE_WORDS), 1)
        lines.append(json.dumps({"text": passage + (FILLER * gap + passage) * repeats}) + "\n")
    Path(file).write_text("".join(lines))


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


def recall_gain(model: torch.nn.Module, tokenizer: str, gap: int) -> float:
    """How much a passage's words, after its first, gain from its being seen before the gap."""
    encode, rng = load_tokenizer(tokenizer), np.random.default_rng(1)
    words = key_words(encode)
    pairs = [rng.choice(words, (2, PASSAGE_WORDS), replace=False) for _ in range(RECALL_ITEMS)]
    losses = []
    for first in (1, 0):  # another passage, and then the same one
        texts = ["".join([*pair[first], FILLER * gap, *pair[0]]) for pair in pairs]
        rows = torch.tensor(encode(texts)["input_ids"])
        losses.append(by_position(model, rows)[1 - PASSAGE_WORDS :].mean().item())
    return losses[0] - losses[1]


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
    if any(source["name"] == "recall" for source in config["data"]["train"]):
        figures |= {f"recall at {gap}": recall_gain(model, tokenizer, gap) for gap in RECALL_GAPS}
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
    {"recall": write_recall, "measure": measure}[sys.argv[1]](*sys.argv[2:])
