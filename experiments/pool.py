"""Whether a pool favours any kind of text: the kept samples beside the passed-over ones.

python -m experiments.pool [--data ../shared/data/pretrain] [--tokenizer runs/bpe-1024]

A sample is a paragraph of up to 128 tokens. Its loss is under a small model of other text.
"""

import argparse
import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

import d3ds
from d3ds.console import table
from experiments.balance import Bed, Setting

POOL, STEPS, BATCH = 8, 200, 16


def paragraphs(data: Path, tokenizer: str) -> dict[str, list[torch.Tensor]]:
    """As many as the run is offered, so that each is either kept or passed over."""
    encoder, found = AutoTokenizer.from_pretrained(tokenizer), []
    for file in sorted(data.glob("*.train.jsonl")):
        texts = [part for line in file.open() for part in json.loads(line)["text"].split("\n\n")]
        rows = encoder(texts, verbose=False)["input_ids"]
        found += [(file.name.partition(".")[0], row[:128]) for row in rows if len(row) >= 8]
    sources: dict[str, list[torch.Tensor]] = {}
    for place in np.random.default_rng(0).permutation(len(found))[: POOL * STEPS * BATCH]:
        sources.setdefault(found[place][0], []).append(torch.tensor(found[place][1]))
    return sources


def small_model(data: Path, tokenizer: str) -> Any:
    bed = Bed(Setting(valid_tokens=64 * 512), data, tokenizer)
    model, text = bed.model(0), torch.cat(list(bed.valid.values()))
    adam = torch.optim.AdamW(model.parameters(), 3e-3)
    for rows in torch.randperm(len(text)).split(BATCH):
        bed.loss(model, text[rows]).backward()
        adam.step()
        adam.zero_grad()
    return model


@torch.no_grad()
def losses_of(model: Any, samples: list[torch.Tensor]) -> np.ndarray:
    losses = np.empty(len(samples))
    for places in np.array_split(np.argsort(list(map(len, samples))), len(samples) // BATCH):
        labels = pad_sequence([samples[place] for place in places], True, -100)
        logits = model(labels.clamp(min=0)).logits[:, :-1].transpose(1, 2)
        each = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
        losses[places] = each.sum(dim=1) / (labels[:, 1:] >= 0).sum(dim=1)
    return losses


def main(data: Path, tokenizer: str) -> None:
    sources = paragraphs(data, tokenizer)
    samples = [sample for rows in sources.values() for sample in rows]
    sampler = d3ds.BalancedBatchSampler(sources, BATCH, pool=POOL)
    is_kept = np.isin(np.arange(len(samples)), list(islice(sampler, STEPS)))
    names = np.repeat(list(sources), list(map(len, sources.values())))
    lengths = np.array(list(map(len, samples)))
    losses = losses_of(small_model(data, tokenizer), samples)
    columns = {f"share of {name}": names == name for name in sorted(sources)} | {
        "tokens": lengths,
        "share of the shortest tenth": lengths <= np.quantile(lengths, 0.1),
        "loss": losses,
        "share of the easiest twentieth": losses <= np.quantile(losses, 0.05),
        "share of the hardest twentieth": losses >= np.quantile(losses, 0.95),
    }
    rows = []
    for name, values in columns.items():
        chance = 1.96 * values.std() * np.sqrt(1 / is_kept.sum() + 1 / (~is_kept).sum())
        figures = (values[is_kept].mean(), values[~is_kept].mean(), chance)
        rows.append([name, *(f"{figure:.3f}" for figure in figures)])
    print(table(["", "kept", "passed over", "by chance, up to"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/pretrain"))
    parser.add_argument("--tokenizer", default="runs/bpe-1024", help="experiments/tokenizer.py's")
    main(**vars(parser.parse_args()))
