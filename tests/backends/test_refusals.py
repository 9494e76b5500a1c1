"""What an engine cannot do is refused by name."""

import pytest

import d3ds
from tests.backends.deepspeed_engines import Split
from tests.backends.megatron_engine import Megatron
from tests.support.engines import error_of


def pipeline_errors():
    with Split("pipeline").start(dropout=0.0) as loop:
        return [
            error_of(loop.attach, policy="high_loss"),
            error_of(loop.attach, loss_fn=loop.task.loss),
            error_of(next, iter(loop.attach())),
        ]


def test_what_cannot_work_in_a_pipeline(ranks):
    for selection, own_loss, loop in ranks[2].run(pipeline_errors):
        assert "'high_loss' cannot work here: a pipeline's loss" in selection
        assert "leave out loss_fn" in own_loss
        assert "scheduler.by_step()" in loop


def megatron_errors():
    with Megatron().start(dropout=0.0) as loop:
        keywords = {"optimizer": loop.optimizer, "batch_size": 8}
        bare = error_of(d3ds.attach, loop.model.module, loop.task.data, **keywords)
        loop.model.config.context_parallel_size = 2
        return bare, error_of(loop.attach)


def test_what_megatron_cannot_do(ranks):
    bare, context = ranks[1].first(megatron_errors)
    assert "not a bare GPTModel" in bare
    assert "'d3' cannot work here: d3ds does not support Megatron's context parallelism" in context


def save(engine, folder):
    with engine.start(dropout=0.0) as loop:
        loop.save(folder, {})


def load(engine, folder):
    with engine.start(dropout=0.0) as loop:
        loop.load(folder)


@pytest.mark.variant
@pytest.mark.parametrize(
    "engine", [Split("pipeline", 2, 1), Split("llama", 2, 1), Split("experts", 2, 2)], ids=str
)
def test_a_split_model_resumes_on_the_same_ranks_only(ranks, tmp_path, engine):
    ranks[2].run(save, engine, tmp_path)
    assert "must stay 2" in ranks[4].first(error_of, load, engine, tmp_path)
