"""Giving the list model's settings to `d3ds train`, `attach`, Trainer's feed and the sampler.

The first three share an interface: `live` trains from the newest checkpoint until it is killed.
"""

import json
import re
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import d3ds
from d3ds.config.data import DataConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.data.samples import corpus
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.hf import TRAINER_KEYWORDS, _Feed
from d3ds.loading.datasets import Sources
from d3ds.plan.schedule import Schedule
from d3ds.rows import pieces_in, samples_of, shifts_of
from d3ds.run import manifest
from d3ds.run.rewind import rewind
from d3ds.store.contents import ledger
from tests.order.list_model import Step
from tests.support.engines import logged_messages
from tests.support.paper_runs import PaperEngine, made_up_scores, train_on_paper
from tests.support.runs import GPT2, write_records

SIZES = {"a": 48, "b": 38, "c": 33, "chat": 58}
"""Documents of 32 tokens, or conversations."""
CHECKPOINT_EVERY = 2


class EveryOther(d3ds.Policy):
    """A selector that needs no model. It also reverses the window."""

    kind = "select"

    def plan(self, window):
        steps, drawn = window.samples.shape
        selection = np.tile(np.arange(1, drawn, 2), (steps, 1))
        return d3ds.Plan(selection=selection, order=np.arange(steps)[::-1])


@contextmanager
def shortcuts():
    """Leave out slow work with no say in the order: threads, YAML, random states, opening again."""
    open_extents, opened = corpus.open_extents, {}

    def opened_once(sources, *arguments):
        key = tuple(source.path for source in sources)
        if key not in opened:
            opened[key] = open_extents(sources, *arguments)
        return opened[key]

    def at_once(work):
        future = Future()
        future.set_result(work())
        return future

    stand_ins = {
        "backends.waiting.Wait.run": lambda self, work: work(),
        "loading.batches.read_ahead": lambda collate, requests, *_: map(collate, requests),
        "plan.runner.in_background": at_once,
        "data.samples.corpus.open_extents": opened_once,
        "plan.schedule.code_digest": lambda objects: "",
        "config.loading.parse_yaml": lambda text, *_, **__: json.loads(text),
        "config.loading.dump_yaml": json.dumps,
        "run.branch.dump_yaml": json.dumps,
        "randomness.capture": dict,
        "randomness.restore": lambda state: None,
        "randomness.seed_all": lambda seed: None,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            patch.setattr(f"d3ds.{name}", stand_in)
        yield


class Files:
    """The sources as files, which all examples share."""

    def __init__(self, folder):
        self.folder, self.paths = folder, {}
        for name, size in SIZES.items():
            records = [{"text": f"{name}{n * n % 97:0{3 + n % 9}}".ljust(31)} for n in range(size)]
            if name == "chat":
                records = [{"question": f"#{n}", "answer": "x" * (1 + n % 7)} for n in range(size)]
            self.paths[name] = write_records(folder / f"{name}.jsonl", records)
        self.target = write_records(folder / "target.jsonl", [{"text": "t" * 300}])
        self._cut = cache(self._cut)

    def cut(self, name, stage):
        return self._cut(name, stage.seq_len, stage.packing)

    def spans_of(self, name, document):
        return {document} if name == "chat" else {2 * document, 2 * document + 1}

    def _cut(self, name, seq_len, packing):
        if name != "chat":
            length = seq_len // 16
            firsts = range(0, 2 * SIZES[name] - length + 1, length)
            return [set(range(first, first + length)) for first in firsts]
        values = {"train": self.paths[name], "seq_len": seq_len, "packing": packing}
        data, tokenizer = DataConfig.parse(values), load_tokenizer("bytes")
        [part] = corpus.open_parts(data.train, data, tokenizer, vocab_size=tokenizer.vocab_size)
        texts = (tokenizer.decode(part[n].input_ids) for n in range(len(part)))
        return [set(map(int, re.findall(r"#(\d+)", text))) for text in texts]


class Lists:
    """The sources as a user's datasets. A document is a sample."""

    def __init__(self):
        self.datasets = {
            name: [
                {"input_ids": np.array([ord(name[-1]), n, n * n % 7, 0] * 2), "sample": (name, n)}
                for n in range(size)
            ]
            for name, size in SIZES.items()
        }

    def cut(self, name, stage):
        return [{n} for n in range(SIZES[name])]

    def spans_of(self, name, document):
        return {document}


class Train:
    """`d3ds train`. `parent` is its `model.checkpoint`."""

    def __init__(self, files, folder, parent=None):
        self.data, self.folder, self._parent = files, folder, parent
        self.run, self.log = folder / "run", []
        folder.mkdir(exist_ok=True)

    def live(self, settings, until, amend, ranks):
        steps = []

        def note(step, stage, scheduler):
            def sample(index):
                part, number = stage.corpus.locate(index)
                return part.name, number

            steps.append(_step(scheduler, int(stage.name or 0), settings, sample))

        with logged_messages() as messages:
            train_on_paper(self.config(settings), until, amend, ranks, note)
        self.log += messages
        return steps

    def saved_steps(self):
        saved = manifest.checkpoints_in(self.run / "checkpoints")
        return sorted(map(manifest.checkpoint_step, saved))

    def rewind(self, step):
        assert rewind(self.run, step)[0] == step

    def ledger(self):
        return [entry["samples"] for entry in ledger(self.run)]

    def config(self, settings):
        stages = [self._stage(settings, index) for index in range(len(settings.stages))]
        whole = {"train": {"seed": settings.seed, "checkpoint_every": CHECKPOINT_EVERY}, "data": {}}
        listed = {name for stage in settings.stages for name in stage.sources}
        if excluded := sorted(entry for entry in settings.exclude if entry[0] in listed):
            entries = [{"file": self.data.paths[name], "line": n + 1} for name, n in excluded]
            whole["data"]["exclude"] = write_records(self.folder / "exclude.jsonl", entries)
        if len(stages) == 1:
            keys = ("data", "train", "order", "mix", "schedule")
            whole = {key: whole.get(key, {}) | stages[0][key] for key in keys}
        else:
            whole["stages"] = stages
        model = GPT2 | {"settings": GPT2["settings"] | {"n_positions": 128}}
        model |= {"checkpoint": str(self._parent)} if self._parent else {}
        return {"model": model, "output": str(self.run), **whole}

    def _stage(self, settings, index):
        stage, order = settings.stages[index], {}
        if stage.method != "shuffle":
            order = {"method": stage.method, "score": "compression"}
        if stage.subset is not None:
            names = dict.fromkeys([*stage.sources, *settings.replayed(index)])
            sizes = (len(self.data.cut(name, stage)) for name in names)
            order["subset"] = str(self.folder / f"subset-{index}.npy")
            np.save(order["subset"], [stage.keeps(n) for size in sizes for n in range(size)])
        data = {
            "train": [self.data.paths[name] for name in stage.sources],
            "target": [self.data.target] * stage.steer,
            "seq_len": stage.seq_len,
            "packing": stage.packing,
            "shift_cuts": stage.shift_cuts,
            "unmixed_batches": stage.unmixed,
        }
        train = {"steps": stage.steps, "batch_size": stage.batch_size, "batch_ramp": _ramp(stage)}
        if stage.context_ramp:
            train["context_ramp"] = {"start": 16, "steps": stage.context_ramp}
        return {
            "name": str(index),
            "data": data,
            "train": train,
            "order": order,
            "mix": _mix(stage),
            "schedule": _schedule(stage, f"{__name__}:EveryOther"),
            "replay": stage.replay,
            "blend_steps": stage.blend,
        }


class Attach:
    """A user's loop, which keeps each checkpoint's state as JSON."""

    def __init__(self, lists, folder, has_store=True):
        self.data, self.folder, self._states = lists, folder, {}
        self._store = folder / "store" if has_store else None
        folder.mkdir(exist_ok=True)

    def live(self, settings, until, amend, ranks):
        [stage], steps, engine = settings.stages, [], PaperEngine()
        keywords = keywords_for(settings, self.folder) | _schedule(stage, EveryOther())
        keywords |= {"store": self._store, "batch_ramp": _ramp(stage)}
        if stage.context_ramp:
            keywords["context_ramp"] = {"start": 2, "steps": stage.context_ramp}
        keywords |= {"target": self.data.datasets["a"]} if stage.steer else {}
        datasets = {name: self.data.datasets[name] for name in stage.sources}
        saved = json.loads(self._states[max(self._states)]) if self._states else None
        started = self._steps(engine, datasets, keywords, stage, ranks, saved, amend)
        with made_up_scores(), closing(started):
            for scheduler, fed in started:
                if scheduler.step >= until:
                    break
                sources = scheduler._assembly.inputs.sources
                by_id = [(name, n) for name, size in sources for n in range(size)]
                steps.append(_step(scheduler, 0, settings, by_id.__getitem__))
                assert fed == steps[-1].samples
                engine.step()
                if scheduler.step % CHECKPOINT_EVERY == 0:
                    self._states[scheduler.step] = json.dumps(scheduler.state_dict())
        return steps

    def saved_steps(self):
        return sorted(self._states)

    def rewind(self, step):
        self._states = {saved: state for saved, state in self._states.items() if saved <= step}

    def ledger(self):
        return self._store and [entry["samples"] for entry in ledger(self._store)]

    def _steps(self, engine, datasets, keywords, stage, ranks, saved, amend):
        """Yield the scheduler and the samples that it feeds. A rank's share is a micro-batch."""
        sizes = {"batch_size": stage.batch_size, "micro_batch_size": stage.batch_size // ranks}
        loop = {"optimizer": engine.optimizer, "steps": stage.steps, "collate_fn": _collate}
        scheduler = d3ds.attach(engine, datasets, **sizes, **loop, **keywords)
        if saved:
            scheduler.load_state_dict(saved, amend)
        with closing(scheduler.by_step()) as steps:
            for batches in steps:
                yield scheduler, [sample for batch in batches for sample in batch.samples]


class Feed(Attach):
    """What Trainer reads from, an epoch at a time, in a fixed number of micro-batches a step."""

    def _steps(self, engine, datasets, keywords, stage, ranks, saved, amend):
        arguments = SimpleNamespace(
            max_steps=stage.steps,
            gradient_accumulation_steps=ranks,
            output_dir=self.folder,
            seed=0,
            data_seed=None,
            dataloader_drop_last=False,
            dataloader_num_workers=0,
            dataloader_prefetch_factor=None,
            dataloader_pin_memory=False,
        )
        trainer = SimpleNamespace(
            args=arguments,
            state=arguments,
            train_dataset=Sources(datasets),
            model_wrapped=engine,
            data_collator=_collate,
            processing_class=None,
            optimizer=engine.optimizer,
            accelerator=SimpleNamespace(scaler=None),
            loss_is_scaled_for_ga=False,
            get_total_train_batch_size=lambda _: stage.batch_size,
            _train_batch_size=stage.batch_size // ranks,
        )
        own = {key: value for key, value in keywords.items() if key not in TRAINER_KEYWORDS}
        with closing(_Feed(Schedule(ScheduleConfig.parse(own, ""), ""), keywords, amend)) as feed:
            feed.saved, step = saved, saved["position"]["step"] if saved else 0
            feed.begin(trainer, SimpleNamespace(collate_fn=_collate, dataset=trainer.train_dataset))
            while step < stage.steps:
                batches = iter(feed)
                for _ in range(min(len(feed) // ranks, stage.steps - step)):
                    fed = [sample for _ in range(ranks) for sample in next(batches).samples]
                    yield feed.scheduler, fed
                    step += 1


def sampled(lists, folder, settings, ranks, epochs, first_step=0):
    """Return the batches of each of these epochs, joined from new samplers of all ranks."""
    [stage], by_rank = settings.stages, []
    datasets = {name: lists.datasets[name] for name in stage.sources}
    keywords = keywords_for(settings, folder) | {"window": stage.window, "pool": stage.pool}
    for rank in range(ranks):
        sampler = d3ds.BalancedBatchSampler(
            datasets, stage.batch_size, rank=rank, world_size=ranks, lane_tokens=16, **keywords
        )
        by_rank.append([])
        for epoch in epochs:
            sampler.set_epoch(epoch, first_step if epoch == epochs[0] else 0)
            by_rank[-1].append([[sampler.dataset[n]["sample"] for n in ids] for ids in sampler])
            assert len(by_rank[-1][-1]) == len(sampler)
    return [
        [[sample for share in shares for sample in share] for shares in zip(*epoch, strict=True)]
        for epoch in zip(*by_rank, strict=True)
    ]


def keywords_for(settings, folder):
    """The keywords that `attach`, Trainer and the sampler share."""
    [stage], order = settings.stages, {}
    if stage.method != "shuffle":
        order = {"method": stage.method, "score": lambda sample: sample["sample"][1] ** 2 % 13}
    if stage.subset is not None:
        order["subset"] = lambda sample: stage.keeps(sample["sample"][1])
    excluded = sorted(entry for entry in settings.exclude if entry[0] in stage.sources)
    entries = [{"source": name, "index": number} for name, number in excluded]
    exclude = write_records(folder / "exclude.jsonl", entries) if entries else None
    keywords = {"mix": _mix(stage) or None, "order": order or None}
    return keywords | {"exclude": exclude, "seed": settings.seed}


def _collate(samples):
    return SimpleNamespace(samples=[sample["sample"] for sample in samples])


def _step(scheduler, stage, settings, sample):
    window, step = scheduler._planner.position.window, scheduler.step
    ids, pieces = window.samples[step - window.first_step].tolist(), pieces_in(window.samples)

    def drawn_by(step):
        rows = window.rows(step, step + 1).tolist()
        return [(row, sample(samples_of(row)), shifts_of(row)) for row in rows]

    (_, drawn, shifts), span = zip(*drawn_by(step), strict=True), (window.first_step, window.end)
    planned = [drawn_by(each) for each in range(*span) if pieces > 1]
    samples, left_out = list(drawn[: len(ids)]), list(drawn[len(ids) :])
    ids = list(map(samples_of, ids))
    return Step(stage, step, samples, left_out, span, settings, ids, pieces, planned, shifts)


def _ramp(stage):
    return {"start": 2, "steps": stage.ramp} if stage.ramp else None


def _mix(stage):
    mix = {"weights": stage.weights} if stage.weights else {}
    mix |= {"at": dict([stage.at])} if stage.at else {}
    return mix | (
        {"steer": True, "ceiling": stage.ceiling, "max_epochs": 50} if stage.steer else {}
    )


def _schedule(stage, selector):
    if stage.policy == "select":
        return {"policy": selector, "window": stage.window, "oversample": 2}
    return {"policy": stage.policy, "window": stage.window, "pool": stage.pool}
