"""What is asked of release 0.1.0 and of today's code alike, through the public interface only.

Data and first weights come from Python's generator, so they have the same bits on every CPU.
Changing a case changes what was recorded: add a new one instead.
"""

import json
import random
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner
from torch import nn

import d3ds
from d3ds.cli import d3ds as commands

VOCABULARY, LENGTH = 19, 12


def command(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def ledger(run):
    return [json.loads(line) for line in command("ledger", run).splitlines()]


def commit_lines(store):
    return (Path(store) / "log" / "commits.jsonl").read_text().splitlines()


def bases(store):
    """For each window, the hash that decides whether its stored plan is used again."""
    return [json.loads(line)["basis"] for line in commit_lines(store)]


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
    def __init__(self, nudge=0):
        """A `nudge` other than 0 seeds a change of the weights, some 100 times their rounding."""
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 6)
        self.head = nn.Linear(6, VOCABULARY)
        values, noise = random.Random(1), random.Random(nudge)
        for parameter in self.parameters():
            flat = [2 * values.random() - 1 for _ in range(parameter.numel())]
            if nudge:
                flat = [value * (1 + noise.uniform(-1e-5, 1e-5)) for value in flat]
            parameter.data = torch.tensor(flat).view_as(parameter)

    def forward(self, tokens):
        logits = self.head(self.embed(tokens[:, :-1]).tanh()).transpose(1, 2)
        return nn.functional.cross_entropy(logits, tokens[:, 1:], reduction="none").mean(dim=1)


_SELECTORS = ("high_loss", "moderate_loss", "self_paced", "greats")
_ESTIMATORS = ("secant", "fisher", "first_order", "commutator")
_FOUR = {"window": 4, "sketch_dim": 64}
_HARD_TO_SOLVE = {"window": 16, "sketch_dim": 16, "estimator": "commutator", "batch_size": 1}
LOOPS = {
    "defaults": {},
    **{
        policy: {**_FOUR, "policy": policy}
        for policy in ("d3", "shuffle", "reshuffle", "d3_reversed", "gradient_norm", "balance")
    },
    **{f"d3 {name}": {**_FOUR, "estimator": name} for name in _ESTIMATORS},
    "d3 adam": {**_FOUR, "estimator": "adam", "batch_size": 1},
    "d3 lookahead": {**_FOUR, "estimator": "lookahead", "step_size": 1},
    **{
        f"d3 {name}": {**_HARD_TO_SOLVE, "solver": name}
        for name in ("rsr", "row_sum", "greedy_insertion", "search")
    },
    "d3 preconditioned": {**_FOUR, "precondition": True, "step_size": 0.003},
    "d3 probes": {**_FOUR, "probes": 2, "probed_batches": 3, "probe_share": 0.5},
    "d3 shrinkage": {**_FOUR, "shrinkage": 0.25, "curvature_decay": 0.9},
    "d3 keep_sketches": {**_FOUR, "keep_sketches": 1},
    "d3 micro-batches": {**_FOUR, "micro_batch_size": 1},
    "balance defaults": {"policy": "balance"},
    "balance settings": {**_FOUR, "policy": "balance", "candidates": 3, "decay": 0.5},
    "balance gradients": {**_FOUR, "policy": "balance", "features": "gradients"},
    "balance groups": {**_FOUR, "policy": "balance", "features": "gradients", "group_size": 1},
    **{policy: {"policy": policy, "sketch_dim": 64} for policy in _SELECTORS},
    "self_paced threshold": {**_FOUR, "policy": "self_paced", "threshold": (2.8, 3.4)},
    "greats groups": {**_FOUR, "policy": "greats", "group_size": 2},
    "oversample": {**_FOUR, "policy": "high_loss", "oversample": 3},
    **{
        "+".join(policies): {**_FOUR, "policy": policies}
        for policies in (
            ["balance", "d3"],
            ["balance", "reshuffle"],
            ["moderate_loss", "balance"],
            ["greats", "gradient_norm"],
            ["high_loss", "balance", "d3"],
        )
    },
    "shadow d3": {**_FOUR, "shadow": True},
    "shadow composed": {**_FOUR, "policy": ["high_loss", "balance", "d3"], "shadow": True},
    "max_overhead d3": {**_FOUR, "window": 3, "max_overhead": 0.9},
    "max_overhead composed": {**_FOUR, "policy": ["balance", "d3"], "max_overhead": 0.9},
    "max_overhead selector": {"policy": "high_loss", "max_overhead": 0.3},
    "replay": {"policy": "replay", "window": 5},
    "epochs d3": {**_FOUR, "epochs": 3},
    "epochs balance": {**_FOUR, "policy": "balance", "epochs": 3},
    "epochs self_paced": {"policy": "self_paced", "epochs": 2},
    "stream d3": {**_FOUR, "stream": True},
    "stream balance": {**_FOUR, "policy": "balance", "stream": True, "epochs": 2},
    "stream selector": {**_FOUR, "policy": ["high_loss", "d3"], "stream": True},
}
"""Keywords of `attach`, and two of `Loop`. Without `epochs`, one loop runs 16 steps."""

STOPPED_LOOPS = ("d3", "balance", "high_loss+balance+d3", "max_overhead d3", "stream d3")
SAVED_AT, KILLED_AT = 2, 7
"""The state of those is of the first step, inside a window. Their store is of the second."""


class Loop:
    """A user's plain PyTorch loop, over 42 samples in batches of 4. So batches span epochs."""

    def __init__(self, name, store, seed, nudge=0):
        keywords = dict(LOOPS[name])
        self.epochs, data = keywords.pop("epochs", None), samples(42)
        if keywords.get("policy") == "replay":
            keywords["replay_from"] = store.with_name("replayed.zarr")
            Loop("reshuffle", keywords["replay_from"], seed + 1).train()
        if "greats" in keywords.get("policy", ""):
            keywords["target"] = samples(9, seed=1)
        self.store, self.model = store, Bigram(nudge)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02, weight_decay=0.1)
        self.losses = []
        self.scheduler = d3ds.attach(
            self.model,
            Stream(data) if keywords.pop("stream", False) else data,
            store=store,
            seed=seed,
            steps=None if self.epochs else 16,
            optimizer=self.optimizer,
            batch_size=keywords.pop("batch_size", 4),
            loss_fn=lambda model, batch: model(batch["input_ids"]).mean(),
            sample_loss_fn=lambda model, batch: model(batch["input_ids"]),
            **keywords,
        )

    def train(self, after_step=lambda step: None):
        for _ in range(self.epochs or 1):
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


def _balanced(epoch=0, step=0, **keywords):
    sampler = d3ds.BalancedBatchSampler(samples(70), 8, **keywords)
    sampler.set_epoch(epoch, step)
    return list(sampler)


def _megatron(consumed=0, rank=0, ranks=1, **keywords):
    return list(
        d3ds.MegatronBatchSampler(
            samples(70), consumed, 2, rank, ranks, global_batch_size=8, **keywords
        )
    )


SAMPLERS = {
    "balanced": _balanced,
    "balanced windows": lambda: _balanced(window=4, seed=3, candidates=5, decay=0.8),
    "balanced drop_last": lambda: _balanced(window=4, drop_last=True),
    "balanced resumed": lambda: _balanced(epoch=2, step=5, window=4),
    "balanced rank": lambda: _balanced(epoch=1, rank=1, world_size=2, micro_batch_size=2),
    "balanced tokens_fn": lambda: _balanced(tokens_fn=lambda sample: sample["input_ids"][3:]),
    "megatron": _megatron,
    "megatron windows": lambda: _megatron(window=3, seed=3, candidates=5, decay=0.8),
    "megatron resumed": lambda: _megatron(consumed=36, rank=1, ranks=2, window=3),
    "megatron order": lambda: _megatron(consumed=4, ranks=2, order=np.arange(60) * 11 % 70),
}

_WEIGHTED = "data.train=[{path: prose.jsonl, weight: 3}, {path: sums.jsonl, weight: 1}]"
_STATIC = ("sort", "segment", "fold", "zigzag", "str", "saw")
_BY_SCORE = "order.score_field=score"
_BALANCE = "schedule={policy: balance, window: 4}"
SOURCES = {
    "shuffle": [],
    "seed": ["train.seed=7"],
    "epochs": ["train={epochs: 2.5, batch_size: 4}"],
    "balance": [_BALANCE],
    "weights": [_WEIGHTED],
    "weights balanced": [_WEIGHTED, _BALANCE],
    "mix.weights": ["mix.weights={prose: 1, sums: 2}"],
    "mix.at": ["mix={weights: {prose: 1, sums: 0}, at: {20: {prose: 1, sums: 4}}}"],
    "mix.temperature": [_WEIGHTED, "mix.temperature=3"],
    "domain_field": ["data.train=[{path: prose.jsonl, domain_field: kind}]", "mix.temperature=9"],
    **{method: [f"order.method={method}", _BY_SCORE] for method in _STATIC},
    **{  # enough samples for a jitter of 1% to move some
        method: [f"order.method={method}", _BY_SCORE, "data.seq_len=3", "train.batch_size=12"]
        for method in ("str2_jit", "saw2_jit")
    },
    "sort with noise": ["order={method: sort, gumbel: 2, jitter: 3, ascending: false}", _BY_SCORE],
    "sort weighted": [_WEIGHTED, "order.method=sort", _BY_SCORE],
    "fold balanced": ["order={method: fold, layers: 2}", _BY_SCORE, _BALANCE],
    "easy_to_hard": ["order.method=easy_to_hard", _BY_SCORE],
    "hard_to_easy": ["order={method: hard_to_easy, pacing: root}", _BY_SCORE],
    "stepwise": ["order={method: easy_to_hard, pacing: stepwise, start_share: 0.3}", _BY_SCORE],
    "score file": ["order={method: sort, score: scores.npz}"],
    "subset": ["order.subset=kept.npz"],
    "subset curriculum": ["order={method: easy_to_hard, subset: kept.npz}", _BY_SCORE],
    "unmixed batches": ["data.unmixed_batches=true"],
    "token files": ["data.train=[tokens/prose]", _BALANCE],
    "conversations": ["data={train: chats.jsonl, seq_len: 96}", _BALANCE],
    "packed": ["data={train: chats.jsonl, seq_len: 192, packing: true}", _BALANCE],
    "by length": ["data={train: chats.jsonl, seq_len: 96}", "order={method: sort, score: length}"],
}
"""Overrides of `plain.yaml`, which is recorded with its data."""
STAGES = ("prose", "sums", "talk")


def exported(config, overrides, index, stage=None):
    options = [f"--set={override}" for override in overrides]
    if stage:
        options.append(f"--stage={stage}")
    command("export", config, "--index", index, *options)
    return np.load(index).tolist()
