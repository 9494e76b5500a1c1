"""What computing shared prefixes once saves, against unpadded rows that compute every copy.

Both run the same steps on one engine whose weights do not move, so their gradients must agree.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from deepspeed.utils import safe_get_full_grad

from d3ds.backends.ranks import on_rank_zero, world_size
from d3ds.bench.figures import Figure, Options, figure, seconds_of
from d3ds.bench.layout import draw, planning_time
from d3ds.bench.workload import Workload, llama, workload
from d3ds.data.samples.sample import IGNORED, Sample
from d3ds.errors import D3dsError
from d3ds.loading.sharing import without_sharing
from d3ds.model.loss import language_loss

_ANSWERS = 8


def run(options: Options) -> Iterator[Figure]:
    rounds, answer_length = (1, 16) if options.quick else (9, 128)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        config = {
            "model": llama(16, 1, 16) if options.quick else llama(256, 4, 688),
            "data": {"train": on_rank_zero(partial(_write_dialogues, Path(scratch)))},
            "train": {"batch_size": _ANSWERS * world_size(), "micro_batch_size": _ANSWERS},
        }
        config["data"]["seq_len"] = 16 * answer_length
        with workload(options, config, "train.lr=1e-30", "data.packing=false") as load:
            if load.job.has_even_samples:
                raise D3dsError("bench prefixes needs conversations in data.train")
            corpus, size = load.stage.corpus, load.stage.config.train.batch_size
            chats = [corpus[index] for index in draw(corpus, (rounds + 1) * size, 0).tolist()]
            made_up = partial(_answers_to_prompts, size, answer_length)
            cases = {
                "each answer with its history": (list(map(_branch_at_each_answer, chats)), rounds),
                f"{_ANSWERS} answers to a prompt": (made_up(_ANSWERS), rounds),
                "no shared prefix": (made_up(1), 2 * rounds),
            }
            for name, (samples, steps) in cases.items():
                yield from _compare(name, load, samples, steps)
            yield planning_time(corpus, options.quick, shares_prefixes=True)


def _write_dialogues(folder: Path) -> str:
    """Write synthetic dialogues of one to four answers, under a few system prompts."""
    generator, lines = np.random.default_rng(0), []

    def turn(role: str, usual_length: int) -> dict[str, str]:
        length = 1 + int(usual_length * generator.lognormal(0, 0.5))
        return {"role": role, "content": generator.bytes(length).hex()[:length]}

    systems = [turn("system", 40) for _ in range(8)]
    for number in range(1000):
        messages = [systems[number % len(systems)]]
        for _ in range(generator.integers(1, 5)):
            messages += [turn("user", 30), turn("assistant", 60)]
        lines.append(json.dumps({"messages": messages}) + "\n")
    (path := folder / "made_up.jsonl").write_text("".join(lines))
    return str(path)


def _branch_at_each_answer(chat: Sample) -> Sample:
    """Give each answer its own copy of the history, as a template that drops reasoning does."""
    ids, labels = [], []
    for row in chat.rows():
        edges = np.flatnonzero(np.diff(row.labels != IGNORED, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            ids.append(row.input_ids[:stop])
            labels.append(np.append(np.full(start, IGNORED), row.labels[start:stop]))
    positions = np.concatenate([np.arange(len(branch)) for branch in ids])
    return Sample(np.concatenate(ids), np.concatenate(labels), positions, is_branched=len(ids) > 1)


def _answers_to_prompts(count: int, answer_length: int, answers_each: int) -> list[Sample]:
    """Make one step of random samples, in which a prompt is twice as long as the usual answer."""
    generator, samples = np.random.default_rng(0), []
    for number in range(count):
        if number % answers_each == 0:
            prompt = generator.integers(256, size=2 * answer_length)
        length = answer_length + (number % _ANSWERS - _ANSWERS // 2)
        answer = generator.integers(256, size=length)
        labels = np.append(np.full(len(prompt), IGNORED), answer)
        samples.append(Sample(np.append(prompt, answer), labels))
    return samples


class _Arm:
    """Trains on the samples under one layout, a step at a time."""

    def __init__(self, load: Workload, samples: list[Sample], steps: int, layout: str) -> None:
        self._engine, self._shares = load.engine, layout == "auto"
        self.scheduler = load.attach(steps, dataset=samples, policy="shuffle", layout=layout)
        self._steps = self.scheduler.by_step()

    def step(self, keeps_gradient: bool = False) -> list[torch.Tensor]:
        engine, batches, gradient = self._engine, next(self._steps), []
        with nullcontext() if self._shares else without_sharing(engine.module):
            for batch, weight in zip(batches, self.scheduler.loss_weights, strict=True):
                engine.backward(language_loss(engine, batch) * weight)
                if keeps_gradient and batch is batches[-1]:
                    trained = (p for p in engine.module.parameters() if p.requires_grad)
                    gradient = [safe_get_full_grad(p).flatten().clone() for p in trained]
                engine.step()
        self.scheduler.record_step()
        return gradient


def _compare(name: str, load: Workload, samples: list[Sample], rounds: int) -> Iterator[Figure]:
    shared, plain = (_Arm(load, samples, rounds + 1, layout) for layout in ("auto", "unpadded"))
    found, wanted = (torch.cat(arm.step(keeps_gradient=True)) for arm in (shared, plain))
    speeds, savings = [], []
    for _ in range(rounds):
        speeds.append(seconds_of(plain.step) / seconds_of(shared.step))
        savings.append(1 / shared.scheduler.work.ratios().get("computed", 1))
    yield figure(f"{name}: speed", speeds)
    yield figure(f"{name}: predicted tokens over those computed", savings)
    error = (found - wanted).norm() / wanted.norm()
    yield figure(f"{name}: relative difference of the gradient", float(error))
