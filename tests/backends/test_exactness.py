"""On every engine, with dropout on, a probe or a restart changes no bit of the training."""

import numpy as np
import pytest

from tests.backends.deepspeed_engines import Zero
from tests.backends.loops import (
    MOVE_THE_WEIGHTS,
    dropout_run,
    resumed_run,
    run_with_a_failed_probe,
    saving_run,
)
from tests.backends.table import FAILED_PROBE, RESUME, TRACE, Case, cases
from tests.backends.tasks import TASKS
from tests.support.engines import Setup
from tests.support.runs import cli


@pytest.fixture(scope="module")
def shuffled(on):
    """Each rank's losses and weights from the run without probes, trained once for each case."""
    runs = {}

    def run(case):
        if str(case) not in runs:
            runs[str(case)] = on(case.ranks, dropout_run, case.engine, policy="shuffle")
        return runs[str(case)]

    return run


@pytest.mark.parametrize("case", cases(TRACE), ids=str)
def test_probes_leave_no_trace(on, shuffled, case):
    """The estimators that move no weights measure a part of what `hutchinson` does."""
    estimators = [name for name in case.estimators if name in MOVE_THE_WEIGHTS]
    probed = on(case.ranks, dropout_run, case.engine, estimators, shadow=True)
    np.testing.assert_equal(probed, shuffled(case))


@pytest.mark.parametrize("stage", [1, 3])
def test_a_shadow_of_composed_policies_leaves_no_trace(on, shuffled, stage):
    case = Case(2, Zero(Setup(stage, micro=3)))
    settings = {"policy": ["balance", "d3"], "features": "gradients", "group_size": 3}
    settings |= {"estimator": "secant", "precondition": True, "shadow": True}
    np.testing.assert_equal(on(2, dropout_run, case.engine, **settings), shuffled(case))


def test_the_comparison_notices_another_order(on, shuffled):
    case = Case(2, Zero(Setup(3, micro=3)))
    losses, _ = on(2, dropout_run, case.engine, window=5)[0]
    assert losses != shuffled(case)[0][0]


@pytest.mark.parametrize("case", cases(FAILED_PROBE), ids=str)
@pytest.mark.parametrize("moved", [False, True], ids=["accumulating", "with moved weights"])
def test_a_probe_that_is_cut_short_leaves_no_trace(on, shuffled, case, moved):
    window, (losses, _) = TASKS[case.engine.task].window, shuffled(case)[0]
    passes_per_batch = len(losses) // (window + 2)
    batches_done = window if moved else 1  # curvature probes follow the batches' gradients
    failing_pass = batches_done * passes_per_batch + 2
    cut_short = on(case.ranks, run_with_a_failed_probe, case.engine, failing_pass)
    np.testing.assert_equal(cut_short, shuffled(case))


@pytest.mark.parametrize("case", cases(RESUME), ids=str)
def test_a_resume_inside_a_window_is_exact(on, case, tmp_path):
    whole = on(case.ranks, saving_run, case.engine, tmp_path)
    np.testing.assert_equal(on(case.ranks, resumed_run, case.engine, tmp_path), whole)
    assert cli("ledger", tmp_path / "resumed") == cli("ledger", tmp_path / "whole") != ""
