"""What the releases and today's code run alike, through the public interface only.

Data and first weights come from Python's generator, so they have the same bits on every CPU.
Changing a case changes what was recorded: add a new one instead.
"""

import json
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from torch import nn

import d3ds
from d3ds.cli import d3ds as commands

RECORDED = Path(__file__).resolve().parent / "recorded"
FIRST, SECOND = RELEASES = ("4f1e81b", "dacdef4")
HERE = "{folder}"
"""Stands in an archive for the folder that it was recorded in."""
VOCABULARY, LENGTH = 19, 12


def unpack(release, name, folder):
    """Returns the ledger that the release went on to write, if the archive has one."""
    shutil.unpack_archive(RECORDED / release / f"{name}.zip", folder)
    for path in folder.rglob("sources.json"):
        path.write_text(path.read_text().replace(HERE, str(folder)))
    if name == "megatron":
        write_megatron(folder)
    return json.loads(path.read_text()) if (path := folder / "ledger.json").exists() else None


def write_megatron(folder):
    """Over 1 MiB, and so too large for the archives."""
    documents, length = 1200, 500
    ids = np.frombuffer(random.Random(0).randbytes(documents * length), np.uint8)
    ids.astype("<u2").tofile(folder / "large.bin")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1)
    numbers = np.arange(documents + 1, dtype="<i8")
    arrays = np.full(documents, length, "<i4"), numbers[:-1] * 2 * length, numbers
    (folder / "large.idx").write_bytes(head + b"".join(array.tobytes() for array in arrays))


def command(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def ledger(run):
    return [json.loads(line) for line in command("ledger", run).splitlines()]


def trained_samples(entries):
    return [(entry.get("stage"), sample) for entry in entries for sample in entry["samples"]]


def samples(count, seed=0):
    """Each sample favours low token ids to its own degree, so that their losses differ widely."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        skew = 1 + 4 * generator.random()
        rows.append([int(VOCABULARY * generator.random() ** skew) for _ in range(LENGTH)])
    return [{"input_ids": torch.tensor(row)} for row in rows]


class Stream(torch.utils.data.IterableDataset):
    """Each pass begins at another sample."""

    def __init__(self, rows):
        self.rows, self.first = rows, 0

    def set_epoch(self, epoch):
        self.first = 5 * epoch

    def __iter__(self):
        return iter(self.rows[self.first :] + self.rows[: self.first])


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 6)
        self.head = nn.Linear(6, VOCABULARY)
        values = random.Random(1)
        for parameter in self.parameters():
            flat = [2 * values.random() - 1 for _ in range(parameter.numel())]
            parameter.data = torch.tensor(flat).view_as(parameter)

    def forward(self, tokens):
        logits = self.head(self.embed(tokens[:, :-1]).tanh()).transpose(1, 2)
        return nn.functional.cross_entropy(logits, tokens[:, 1:], reduction="none").mean(dim=1)


_FOUR = {"window": 4, "sketch_dim": 64}
LOOPS = {
    "d3": {**_FOUR, "policy": "d3"},
    "balance": {**_FOUR, "policy": "balance"},
    "high_loss+balance+d3": {**_FOUR, "policy": ["high_loss", "balance", "d3"]},
    "max_overhead d3": {**_FOUR, "window": 3, "max_overhead": 0.9},
    "stream d3": {**_FOUR, "stream": True},
}
"""Keywords of `attach`, and `stream`. The last two leave the policy to the release's default."""
_SPLIT = {**_FOUR, "policy": "balance", "split": 25}
_WEIGHTS = {"weights": {"a": 1, "b": 2}}
_SORTED = {"method": "sort", "score": np.arange(42) * 11 % 42}
_SUBSET = {"subset": np.arange(42) % 5 > 0}
ORDERS = {
    "sources": _SPLIT,
    "weights": _SPLIT | {"mix": _WEIGHTS},
    "mix.at": _SPLIT | {"mix": _WEIGHTS | {"at": {9: {"a": 3, "b": 1}}}},
    "subset": _SPLIT | {"order": _SUBSET},
    "lone subset": _FOUR | {"policy": "balance", "order": _SUBSET},
    "sorted": _SPLIT | {"policy": "shuffle", "order": _SORTED},
    "sorted subset": _SPLIT | {"policy": "shuffle", "order": _SORTED | _SUBSET},
    "sorted weights": _SPLIT | {"policy": "shuffle", "order": _SORTED, "mix": _WEIGHTS},
    "sorted by size": _SPLIT
    | {"policy": "shuffle", "order": _SORTED, "mix": {"weights": {"a": 25, "b": 17}}},
    "curriculum": _SPLIT | {"policy": "shuffle", "order": _SORTED | {"method": "easy_to_hard"}},
    "pool": _SPLIT | {"pool": 2},
    "pool, weights and subset": _SPLIT | {"pool": 2, "mix": _WEIGHTS, "order": _SUBSET},
    "selector": _SPLIT | {"policy": "high_loss"},
    "selector and weights": _SPLIT | {"policy": "high_loss", "mix": _WEIGHTS},
    "steered": _SPLIT | {"mix": {"steer": True}, "target": samples(4, seed=1), "watch_dim": 1024},
}
"""What only the second release's `attach` could do. `split` makes two sources, a and b."""
SAVED_AT, KILLED_AT = 2, 7
"""A recorded state is of the first step, inside a window. Its store is of the second."""


class Loop:
    """A user's plain PyTorch loop: 16 steps over 42 samples in batches of 4."""

    def __init__(self, name, store, data=None):
        keywords, data = dict((LOOPS | ORDERS)[name]), data or samples(42)
        if split := keywords.pop("split", None):
            data = {"a": data[:split], "b": data[split:]}
        self.model, self.losses = Bigram(), []
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02, weight_decay=0.1)
        self.scheduler = d3ds.attach(
            self.model,
            Stream(data) if keywords.pop("stream", False) else data,
            store=store,
            steps=16,
            optimizer=self.optimizer,
            batch_size=4,
            loss_fn=lambda model, batch: model(batch["input_ids"]).mean(),
            sample_loss_fn=lambda model, batch: model(batch["input_ids"]),
            **keywords,
        )

    def train(self, after_step=lambda step: None):
        for batches in self.scheduler.by_step():
            loss = torch.cat([self.model(batch["input_ids"]) for batch in batches]).mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.item())
            after_step(self.scheduler.step)
        return self

    def save(self, path):
        parts = ("model", "optimizer", "scheduler")
        torch.save({part: getattr(self, part).state_dict() for part in parts}, path)

    def load(self, path):
        for part, state in torch.load(path).items():
            getattr(self, part).load_state_dict(state)
        return self
