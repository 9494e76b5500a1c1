"""The loop of `d3ds train` with no model. Its folder, amendments, scheduler and store are real.

A checkpoint holds only the loop's state, so hundreds of lives take seconds.
"""

import json
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch

from d3ds.backends.base import patched
from d3ds.backends.choose import backend_for
from d3ds.backends.deepspeed import client_state
from d3ds.config.run import RunConfig
from d3ds.integrations import assembly
from d3ds.integrations.watching import Watching
from d3ds.job.job import Job
from d3ds.run import manifest
from d3ds.train import loop, state
from d3ds.train.stopping import StopRequest
from d3ds.train.totals import StepTotals
from d3ds.watch.steering import Scorer

_STATE = "state-on-paper.json"


class KilledError(Exception):
    """Ends a life between two steps, with no checkpoint."""


def _nothing(*arguments, **keywords):
    return None


def train_on_paper(values, until=10**9, amend=False, ranks=1, on_step=_nothing):
    """Train up to step `until` of the run, as if it were killed there. Returns the step reached.

    `on_step(step, stage, scheduler)` sees each step of the run, counted from 0. One process does
    the passes of all `ranks`.
    """
    engine = PaperEngine()

    class PaperJob(Job):
        check = _nothing  # of the model

    class PaperRun(loop._Run):
        finish = close = _nothing

        def _take_step(self, stage, step, scheduler, *_):
            if engine.global_steps >= until:
                raise KilledError
            on_step(engine.global_steps, stage, scheduler)
            assert scheduler.micro_batches
            engine.step()
            return StepTotals(), None

    stand_ins = {
        loop: {
            "Job": lambda config, _: PaperJob(config, ranks),
            "_Run": PaperRun,
            "Metrics": _Metrics,
            "build_engine": lambda job, resumes: engine,
            "backend_for": lambda _: engine.backend,
            "stage_progress": lambda *_: nullcontext(_nothing),
        },
        state: {"load_checkpoint": _load, "save_checkpoint": _save},
        import_module("d3ds.integrations.attach"): {"backend_for": lambda *_: engine.backend},
    }
    with ExitStack() as stack, made_up_scores(), suppress(KilledError):
        for module, attributes in stand_ins.items():
            stack.enter_context(patched(module, **attributes))
        loop.train(RunConfig.parse(values), StopRequest(), amend=amend)
    return engine.global_steps


class PaperEngine(torch.nn.Module):
    """One weight, which no step changes."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        self.backend = backend_for(self, self.optimizer, batch_size=1)
        self.global_steps, self.lr_scheduler = 0, None

    def step(self):
        self.optimizer.step()
        self.global_steps += 1


@contextmanager
def made_up_scores():
    """Inside, `mix.steer` needs no gradients: a sample's score follows from its source and id."""
    with patched(assembly, Watching=_Watching):
        yield


class _Watching(Watching):
    def __init__(self, engine, prober, schedule, sources, store, seed, grad_scaler, steering):
        ends = np.cumsum([size for _, size in sources])

        def begin(step, parts):
            ids = np.sort(np.concatenate([part.ids for part in parts]))
            numbers = np.searchsorted(ends, ids, side="right")
            steering.sums += np.bincount(numbers, np.cos(2 * numbers) + np.sin(ids), len(ends))
            steering.counts += np.bincount(numbers, minlength=len(ends))

        idle = dict.fromkeys(("hand_out", "finish", "pause", "forget"), _nothing)
        self.watcher = SimpleNamespace(begin=begin, projection=SimpleNamespace(dim=1), **idle)
        self.scorer = Scorer(self.watcher, steering, "", 1, seed)
        self._writer = self._recent = None


class _Metrics:
    validate_at_start = start_clock = _nothing

    def __init__(self, engine, job, folder, state):
        self._state = state

    def record(self, stage, *_):
        self._state.stages[stage.name] += 1
        return {}, False


def _save(engine, folder, values, **_):
    own, files = client_state.split(values)
    checkpoint = folder / manifest.checkpoint_name(engine.global_steps)
    checkpoint.mkdir(parents=True)
    for name, content in (files | {_STATE: json.dumps(own).encode()}).items():
        (checkpoint / name).write_bytes(content)
    checksums = {path.name: manifest.file_checksum(path) for path in checkpoint.iterdir()}
    manifest.write_manifest(checkpoint, {"files": checksums})


def _load(engine, folder):
    if not (saved := manifest.checkpoints_in(folder)):
        return None
    engine.global_steps = manifest.checkpoint_step(saved[0])
    return client_state.join(json.loads((saved[0] / _STATE).read_text()), saved[0])
