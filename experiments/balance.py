"""What `balance` gains over a shuffle whose rate is tuned: the figures of docs/results.md.

python experiments/balance.py SETTING [--data ../shared/data/pretrain] [--output runs/balance]

A plain PyTorch loop on `d3ds.attach`. It tunes the shuffle's rate on seeds of its own, then trains
each arm on paired seeds. Finished runs are kept in SETTING.jsonl, so it resumes.
"""

import argparse
import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import d3ds
from d3ds.compare.statistics import Curve, interval
from d3ds.compare.tuning import next_rate
from d3ds.data.tokens.tokenizer import load_tokenizer

PYTHIA, HEAD = "EleutherAI/pythia-14m", 2048
TUNING_SEED, BASE_SEED = 100, 1000
ARMS: dict[str, dict[str, Any]] = {
    "shuffle": {"policy": "shuffle"},
    "balance": {"policy": "balance"},
    "pool 8": {"policy": "balance", "pool": 8},
    "8 lanes": {"policy": "balance", "lane_tokens": 250},
    "window 16": {"policy": "balance", "window": 16},
    "window 60": {"policy": "balance", "window": 60},
}


@dataclass(frozen=True)
class Setting:
    steps: int = 480
    batch: int = 16
    length: int = 64
    width: int = 64
    layers: int = 2
    rate: float = 4e-3
    """Where tuning starts."""
    on_bytes: bool = False
    is_pretrained: bool = False
    is_continued: bool = False
    """All seeds start from one model, which has trained on 1.2 million shuffled tokens."""
    has_muon: bool = False
    is_averaged: bool = False
    """A constant rate, and a moving average of the weights in place of its decay."""
    seeds: int = 4
    tuning_seeds: int = 1
    arms: tuple[str, ...] = ("pool 8",)
    longer: tuple[float, ...] = (0.3,)
    valid_tokens: int = 8192
    """Of each source."""


_BOTH = ("balance", "pool 8")
_PYTHIA = Setting(64, 16, 128, rate=2e-4, is_pretrained=True, valid_tokens=4096)
_SHORT = Setting(steps=100, batch=4, rate=3e-3, valid_tokens=2048)
_MORE_ARMS = (*_BOTH, "pool 8, higher rate")
_WINDOWS = ("window 16", "window 60", "balance")
_CONTINUED = Setting(150, 32, rate=9e-4, is_continued=True, seeds=3, arms=_BOTH)
SETTINGS = {
    "scratch": Setting(seeds=6, tuning_seeds=2, arms=_MORE_ARMS),
    "continued": replace(_CONTINUED, rate=3e-3, seeds=4, arms=(*_MORE_ARMS, "8 lanes")),
    "windows": Setting(600, 32, rate=2e-3, on_bytes=True, seeds=6, arms=_WINDOWS, longer=(0.15,)),
    "pythia": replace(_PYTHIA, seeds=5, arms=(*_BOTH, "pool 8, higher rate")),
    "pythia-512": replace(_PYTHIA, steps=48, batch=8, length=512, rate=9e-5, seeds=3, arms=_BOTH),
    "batch-8": replace(_CONTINUED, batch=8, rate=4e-4, seeds=4),
    "batch-96": replace(_CONTINUED, batch=96, rate=1.3e-3, arms=("pool 8",)),
    "length-512": replace(_CONTINUED, batch=4, length=512),
    "length-2048": replace(_CONTINUED, batch=1, length=2048),
    "muon": replace(_CONTINUED, has_muon=True),
    "averaged": replace(_CONTINUED, is_averaged=True),
    "short": replace(_SHORT, seeds=8, tuning_seeds=2),
    "short-1m": replace(_SHORT, width=128, layers=4, rate=2e-3),
    "short-5m": replace(_SHORT, width=256, layers=6, rate=1e-3, seeds=3),
    "short-30m": replace(_SHORT, width=512, layers=9, rate=4e-4, seeds=3),
    "short-16": replace(_SHORT, batch=16, rate=4e-3, seeds=6, arms=_MORE_ARMS),
    "short-muon": replace(_SHORT, batch=16, rate=6e-3, has_muon=True),
    "short-averaged": replace(_SHORT, batch=16, rate=4e-3, is_averaged=True),
}


@cache
def corpus(data: Path, tokenizer: str, split: str, length: int) -> dict[str, torch.Tensor]:
    """Each source's samples: [samples, length]."""
    encoder, sources = load_tokenizer(tokenizer), {}
    for file in sorted(data.glob(f"*.{split}.jsonl")):
        documents = encoder.encode([json.loads(line)["text"] for line in file.open()])
        tokens = np.concatenate(documents).astype(np.int64)
        whole = tokens[: len(tokens) // length * length]
        sources[file.name.partition(".")[0]] = torch.from_numpy(whole).view(-1, length)
    return sources


class Bed:
    """One setting's data and models."""

    def __init__(self, setting: Setting, data: Path, tokenizer: str) -> None:
        self.setting, tokenizer = setting, PYTHIA if setting.is_pretrained else tokenizer
        tokenizer = "bytes" if setting.on_bytes else tokenizer
        self.sources = corpus(data, tokenizer, "train", setting.length)
        count = max(setting.valid_tokens // setting.length, 1)
        self.valid = {
            name: rows[torch.linspace(0, len(rows) - 1, count).long()]
            for name, rows in corpus(data, tokenizer, "valid", setting.length).items()
        }
        self.samples = torch.cat(list(self.sources.values()))
        self.labels = torch.arange(int(self.samples.max()) + 1)
        self.start = self._cut_pythia() if setting.is_pretrained else None
        if setting.is_continued:
            before = Setting(steps=600, batch=2048 // setting.length, length=setting.length)
            self.start, _ = Bed(before, data, tokenizer).fit("shuffle", BASE_SEED, before.rate, 0)

    def _cut_pythia(self) -> Any:
        """For speed: a head of the commonest tokens, and an embedding that is not trained."""
        pythia = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
        counts = torch.bincount(self.samples.ravel(), minlength=pythia.config.vocab_size)
        common, head = counts.topk(HEAD).indices, pythia.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.data[common])
        pythia.get_input_embeddings().requires_grad_(False)
        self.labels = torch.full_like(counts, -100).index_put_((common,), torch.arange(HEAD))
        return pythia

    def model(self, seed: int) -> Any:
        if self.start is not None:
            return copy.deepcopy(self.start)
        torch.manual_seed(seed)
        width, layers = self.setting.width, self.setting.layers
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
        sizes["vocab_size"] = len(self.labels) if self.setting.on_bytes else 1024
        return LlamaForCausalLM(LlamaConfig(num_attention_heads=4, **sizes))

    def loss(self, model: Any, tokens: torch.Tensor) -> torch.Tensor:
        logits = model(tokens, use_cache=False).logits[:, :-1].flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, self.labels[tokens[:, 1:]].ravel())

    @torch.no_grad()
    def validate(self, model: Any) -> dict[str, float]:
        return {name: float(self.loss(model, rows)) for name, rows in self.valid.items()}

    def optimizers(self, model: Any, rate: float) -> list[torch.optim.Optimizer]:
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        inner = [p for name, p in trained if self.setting.has_muon and "proj" in name]
        rest = [p for _, p in trained if not any(p is other for other in inner)]
        adam = torch.optim.AdamW(rest, rate, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        muon = [torch.optim.Muon(inner, rate, adjust_lr_fn="match_rms_adamw")] if inner else []
        return [adam, *muon]

    def fit(self, arm: str, seed: int, rate: float, longer: float) -> tuple[Any, list[float]]:
        """Warm up for a twentieth of the steps, and decay to 0 over the last third."""
        steps, model = round(self.setting.steps * (1 + longer)), self.model(seed)
        optimizers, losses = self.optimizers(model, rate), []
        average = get_ema_multi_avg_fn(1 - 20 / steps)
        averaged = AveragedModel(model, multi_avg_fn=average) if self.setting.is_averaged else None
        scheduler = d3ds.attach(
            model,
            self.sources,
            steps=steps,
            seed=seed,
            optimizer=optimizers,
            batch_size=self.setting.batch,
            tokens_fn=lambda tokens: {"input_ids": tokens, "labels": self.labels[tokens]},
            **ARMS[arm],
        )
        for step, tokens in enumerate(scheduler):
            loss = self.loss(model, tokens)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            share = min((step + 1) * 20 / steps, 1, 1 if averaged else 3 * (1 - step / steps))
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate * share
                optimizer.step()
                optimizer.zero_grad()
            if averaged:
                averaged.update_parameters(model)
            losses.append(round(loss.item(), 3))
        return averaged or model, losses

    def train(self, arm: str, seed: int, rate: float, longer: float) -> dict[str, Any]:
        model, losses = self.fit(arm, seed, rate, longer)
        valid = self.validate(model)
        return {"loss": np.mean(list(valid.values())), "valid": valid, "train": losses}


def tuned_rate(setting: Setting, run: Callable[..., dict[str, Any]]) -> float:
    losses: dict[float, float] = {}
    seeds = range(TUNING_SEED, TUNING_SEED + setting.tuning_seeds)
    while (rate := next_rate(setting.rate, losses)) is not None:
        losses[rate] = float(np.mean([run("shuffle", seed, rate)["loss"] for seed in seeds]))
    print("shuffle by rate:", {rate: round(losses[rate], 4) for rate in sorted(losses)})
    return min(losses, key=losses.__getitem__)


def describe(runs: dict[Any, list[dict[str, Any]]], setting: Setting) -> None:
    def column(arm: Any, key: str) -> np.ndarray:
        return np.array([run[key] for run in runs[arm]])

    def difference(values: np.ndarray) -> str:
        return f"{values.mean():+.4f} ± {np.ptp(interval(values)) / 2:.4f}"

    lengths = np.array([1, *np.add(setting.longer, 1)])
    curve = Curve(lengths, np.array([column(arm, "loss") for arm in ("shuffle", *setting.longer)]))
    print(f"shuffle: {curve.losses.mean(axis=1).round(4)} at lengths {lengths}")
    for arm in setting.arms:
        losses = column(arm, "loss")
        print(f"{arm}: {difference(losses - curve.losses[0])}, worth {curve.gain(losses)}")
    for arm in setting.arms:
        pairs = list(zip(runs[arm], runs["shuffle"], strict=True))
        for name in pairs[0][0]["valid"]:
            own = np.array([one["valid"][name] - other["valid"][name] for one, other in pairs])
            print(f"{arm}, {name}: {difference(own)}")
    for arm in ("shuffle", *setting.arms):
        train = column(arm, "train")
        rise = train[:, -3:].mean(axis=1) - train[:, -40:-10].mean(axis=1)
        print(f"{arm}: the last 3 steps lie {rise.mean():+.3f} higher; deviation {rise.std():.3f}")


def main(name: str, data: Path, output: Path, tokenizer: str) -> None:
    setting, path = SETTINGS[name], output / f"{name}.jsonl"
    output.mkdir(parents=True, exist_ok=True)
    path.touch()
    done = {tuple(line["run"]): line for line in map(json.loads, path.read_text().splitlines())}
    bed = cache(lambda: Bed(setting, data, tokenizer))

    def run(arm: str, seed: int, rate: float, longer: float = 0) -> dict[str, Any]:
        key = (arm, seed, rate, longer)
        if key not in done:
            done[key] = {"run": key, **bed().train(*key)}
            with path.open("a") as file:
                file.write(json.dumps(done[key]) + "\n")
        return done[key]

    rate = tuned_rate(setting, run)
    runs: dict[Any, list[dict[str, Any]]] = {}
    for seed in range(setting.seeds):
        for arm in ("shuffle", *setting.arms):
            policy, _, is_higher = arm.partition(", ")
            runs.setdefault(arm, []).append(run(policy, seed, rate * (1.5 if is_higher else 1)))
        for share in setting.longer:
            runs.setdefault(share, []).append(run("shuffle", seed, rate, share))
    describe(runs, setting)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SETTINGS)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/pretrain"))
    parser.add_argument("--output", type=Path, default=Path("runs/balance"))
    parser.add_argument("--tokenizer", default="runs/bpe-1024", help="experiments/tokenizer.py's")
    main(**vars(parser.parse_args()))
