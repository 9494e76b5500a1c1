"""A probe must leave training exactly as it would have been."""

import numpy as np
import pytest
import torch

import d3ds
from tests.support.engines import (
    SETUPS,
    Setup,
    scheduled_run,
    token_dataset,
    train,
    weights_of,
)

SETTINGS = {"steps": 6, "window": 3, "sketch_dim": 50}


@pytest.fixture(scope="module")
def shuffled(ranks):
    """The run without probes, trained once for each setup."""
    runs = {}

    def run(setup):
        key = repr(setup)  # a setup holds dicts, so it has no hash
        if key not in runs:
            runs[key] = ranks[2].run(scheduled_run, setup, policy="shuffle", **SETTINGS)
        return runs[key]

    return run


def assert_same_training(first, second):
    for (losses, weights), (other_losses, other_weights) in zip(first, second, strict=True):
        assert losses == other_losses
        np.testing.assert_equal(weights, other_weights)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_shadow_equals_shuffle_bit_for_bit_with_dropout(ranks, shuffled, setup):
    shadow = ranks[2].run(scheduled_run, setup, shadow=True, **SETTINGS)
    assert_same_training(shuffled(setup), shadow)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("estimator", ["secant", "lookahead", "commutator"])
def test_no_estimator_leaves_a_trace(ranks, shuffled, stage, estimator):
    setup = Setup(stage, micro=3)
    shadow = ranks[2].run(scheduled_run, setup, shadow=True, estimator=estimator, **SETTINGS)
    assert_same_training(shuffled(setup), shadow)


def test_the_comparison_notices_another_order(ranks):
    settings = SETTINGS | {"window": 6}
    shuffled = ranks[2].first(scheduled_run, Setup(3), policy="shuffle", **settings)
    assert shuffled[0] != ranks[2].first(scheduled_run, Setup(3), **settings)[0]


def run_with_a_failed_probe(setup, failing_pass):
    engine, passes = setup.engine(), []

    def loss_fn(engine, batch):
        passes.append(None)
        if len(passes) == failing_pass:
            raise TimeoutError
        return engine(**batch)

    torch.manual_seed(100 + torch.distributed.get_rank())
    scheduler = d3ds.attach(engine, token_dataset(), loss_fn=loss_fn, shadow=True, **SETTINGS)
    with pytest.raises(TimeoutError):
        train(engine, scheduler)
    return train(engine, scheduler), weights_of(engine)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("failing_pass", [5, 11], ids=["accumulating", "with moved weights"])
def test_a_probe_that_is_cut_short_leaves_no_trace(ranks, shuffled, stage, failing_pass):
    setup = Setup(stage)
    cut_short = ranks[2].run(run_with_a_failed_probe, setup, failing_pass)
    assert_same_training(shuffled(setup), cut_short)
