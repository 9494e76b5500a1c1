"""`watch` on each kind of engine: true sketches, and training that stays bit for bit the same."""

import numpy as np
import pytest

import d3ds
from tests.backends.deepspeed_engines import Split, Zero
from tests.backends.fsdp_engine import Fsdp
from tests.backends.loops import DROPOUT
from tests.backends.tasks import TASKS
from tests.backends.torch_engines import Ddp, OneProcess
from tests.support.engines import FP32_SUMS, OFFLOAD, Setup, error_of
from tests.watch.reference import assert_close, direction_of, sketch_of

CASES = [
    (0, OneProcess()),
    (2, Ddp({"static_graph": True}, recompute=True)),
    (2, Fsdp()),
    (2, Fsdp(precision="bf16")),
    (2, Fsdp("llama", variant="columns")),
    *((2, Zero(Setup(stage, micro=3))) for stage in (0, 3)),
    *((2, Zero(Setup(stage, "fp16"))) for stage in range(4)),
    (2, Zero(Setup(1, "bf16", more=FP32_SUMS))),
    (2, Zero(Setup(2, zero=OFFLOAD))),
    (2, Zero(Setup(3, recompute=True))),
]
SETTINGS = {"policy": "shuffle", "steps": 2}
WATCH = {"watch": True, "watch_dim": 1024}
TARGET = range(50, 53)


def trained(engine, dropout, store=None, **keywords):
    """This rank's losses and weights; and with `watch`, the target's direction after step 1."""
    with engine.start(dropout) as loop:
        target, directions = [loop.task.data[n] for n in TARGET], []
        scheduler = loop.attach(store=store, target=target, **SETTINGS, **keywords)
        if keywords:
            watcher = scheduler._watching.watcher
            watcher.listeners.append(lambda _: directions.append(watcher.target_direction(3, 0)))
        loop.train(scheduler)
        return (loop.losses, loop.weights()), [each.numpy() for each in directions]


@pytest.mark.parametrize(("size", "engine"), CASES, ids=str)
def test_sketches_are_of_each_samples_gradient(on, size, engine, tmp_path):
    found = on(size, trained, engine, 0.0, tmp_path, **WATCH)
    run, task = d3ds.open_run(tmp_path), TASKS[engine.task]
    model = task.build(0.0)
    optimizer, tolerance = task.optimizer(model), 2e-3 if engine.precision == "fp32" else 0.1
    for step, ids in enumerate(run.ledger[: 2 if engine.precision == "fp32" else 1]):
        wanted = [sketch_of(model, task.loss(model, task.batch([n]))) for n in ids]
        assert_close(run.watched().sketches(step), np.array(wanted), tolerance)
        optimizer.zero_grad()
        task.loss(model, task.batch(ids)).backward()
        optimizer.step()
        direction = direction_of(model, optimizer, task.loss(model, task.batch(TARGET)))
        for _, directions in found if engine.keeps_true_moments else ():
            assert_close(directions[step], direction, tolerance)


@pytest.mark.parametrize(("size", "engine"), CASES, ids=str)
def test_training_is_bit_for_bit_the_same(on, size, engine, tmp_path):
    plain, watched = on(size, trained, engine, DROPOUT), on(size, trained, engine, DROPOUT, **WATCH)
    np.testing.assert_equal(*([own[0] for own in each] for each in (plain, watched)))


BATCHED = [CASES[n] for n in (0, 1, 2, 4, 5, 6, 8, 12, 13)]
GREATS = {"policy": "greats", "batched": True, "window": 1, "steps": 2, "sketch_dim": 1030}


def selecting(engine, dropout, store, **keywords):
    with engine.start(dropout) as loop:
        target = [loop.task.data[n] for n in TARGET]
        loop.train(loop.attach(store=store, target=target, **GREATS | keywords))
        return loop.losses, loop.weights()


@pytest.mark.parametrize(("size", "engine"), BATCHED, ids=str)
def test_batched_sketches_are_true_and_leave_no_trace(on, size, engine, tmp_path):
    shadowed = on(size, selecting, engine, DROPOUT, tmp_path / "a", shadow=True)
    first_drawn = on(size, selecting, engine, DROPOUT, None, max_overhead=1e-9)
    np.testing.assert_equal(shadowed, first_drawn)

    on(size, selecting, engine, 0.0, tmp_path / "b", top_k=True, steps=1)
    run, task = d3ds.open_run(tmp_path / "a"), TASKS[engine.task]
    drawn = np.append(run.array("samples", 0), run.array("left_out", 0))
    model, tolerance = task.build(0.0), 2e-3 if engine.precision == "fp32" else 0.1
    wanted = np.array([sketch_of(model, task.loss(model, task.batch([n]))) for n in drawn])
    target = sketch_of(model, task.loss(model, task.batch(TARGET)))
    assert_close(run.array("candidate_gradient", 0)[0, :, :1024], wanted, tolerance)
    assert_close(run.array("target_gradient", 0)[:1024], target, tolerance)
    scores = d3ds.open_run(tmp_path / "b").array("candidate_score", 0)
    assert_close(scores, wanted @ target, tolerance)


def refusal(engine):
    with engine.start(0.0) as loop:
        return error_of(loop.attach, **SETTINGS, **WATCH)


@pytest.mark.parametrize("engine", [Split("pipeline", 2, 1), Split("llama", 2, 1)], ids=str)
def test_model_parallelism_is_refused_by_attach(on, engine):
    assert all("no rank sees a sample's whole pass" in error for error in on(2, refusal, engine))


def test_samples_that_an_expert_layer_regroups_are_never_stored_wrongly(on, tmp_path):
    on(2, trained, Split("experts", 2, 2), 0.0, tmp_path, **WATCH)
    run, task = d3ds.open_run(tmp_path), TASKS["experts"]
    model = task.build(0.0)
    wanted = [sketch_of(model, task.loss(model, task.batch([n]))) for n in run.ledger[0]]
    assert_close(run.watched().sketches(0), np.array(wanted))
