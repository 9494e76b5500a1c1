"""Every engine stores the sketches of plain autograd, and plans as one process does."""

import functools

import numpy as np
import pytest
import torch

from d3ds_kernels import reference
from d3ds_kernels.hashing import key_of
from tests.backends.loops import MOVE_THE_WEIGHTS, measured_run
from tests.backends.table import CASES, ESTIMATORS
from tests.backends.tasks import TASKS
from tests.support.neighbours import assert_same_measurements, relative_error, stored

TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 4e-2}
IN_FP32 = [case for case in CASES if case.engine.precision == "fp32"]
IN_16_BITS = [case for case in CASES if case.engine.precision != "fp32"]
AWKWARD = [case for case in CASES if case.engine.task == "awkward"]


@pytest.fixture(scope="module")
def stores(on, tmp_path_factory):
    """`stores(case)` is the folder of its `measured_run`, which all tests here share.

    In 16 bits an order may hang on rounding, so those runs train in the shuffled order.
    """
    folders = {}

    def run(case, unsplit=False):
        shadow = case.engine.precision != "fp32"
        size, engine = case.engine.unsplit() if unsplit else (case.ranks, case.engine)
        key = (size, str(engine), shadow)
        if key not in folders:
            estimators = set() if shadow else set(ESTIMATORS if unsplit else case.estimators)
            if engine.task == "awkward":
                estimators.add("adam")
            folder = tmp_path_factory.mktemp("stores")
            on(size, measured_run, engine, folder, sorted(estimators), shadow)
            folders[key] = folder
        return folders[key]

    return run


def first_batches(store):
    """The first window's batches in the order of its sketches."""
    batches = stored(store, "samples")[0][np.argsort(stored(store, "order")[0])]
    return tuple(map(tuple, batches.tolist()))


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def sketch(named, task):
    dim = TASKS[task].settings["sketch_dim"]
    return sum(
        reference.sketch(values.flatten().tolist(), key_of("sketch", 0, name), 0, dim)
        for name, values in named.items()
    )


@functools.cache
def gradients_by_autograd(engine, batches):
    with engine.start(dropout=0.0) as loop:
        model, rows = loop.whole_model(), []
        named = trainable(model)
        for ids in batches:
            loss = loop.task.loss(model, loop.task.batch(ids))
            found = torch.autograd.grad(loss, [*named.values()], materialize_grads=True)
            rows.append({name: value.numpy() for name, value in zip(named, found, strict=True)})
        return rows


@functools.cache
def sketches_by_autograd(engine, batches):
    rows = gradients_by_autograd(engine, batches)
    squares = [{name: value**2 for name, value in row.items()} for row in rows]
    return [sketch(row, engine.task) for row in rows], [sketch(row, engine.task) for row in squares]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradient_sketches_are_those_of_autograd_on_the_whole_model(on, stores, case):
    store, (size, engine) = stores(case) / "run", case.engine.unsplit()
    gradients, squares = on(size, sketches_by_autograd, engine, first_batches(store))[0]
    tolerance = TOLERANCE[case.engine.precision]
    for found, wanted in zip(stored(store, "gradient")[0], gradients, strict=True):
        assert relative_error(found, wanted) < tolerance
    assert relative_error(stored(store, "gradient_squared")[0], squares) < tolerance
    assert not stored(store, "moment_root")[0].any()


@pytest.mark.parametrize("case", IN_FP32, ids=str)
def test_a_run_measures_and_trains_as_one_process_does(stores, case):
    store, wanted = stores(case) / "run", stores(case, unsplit=True) / "run"
    assert_same_measurements(store, wanted, "gradient", "gradient_squared", "bend", "moment_root")
    # The last bit of an fp32 loss is 0.001 of bend here, and a window's bends lie 0.3 apart.
    assert_same_measurements(store, wanted, "advantage", tolerance=2e-2)
    np.testing.assert_array_equal(stored(store, "samples"), stored(wanted, "samples"))


@pytest.mark.parametrize("case", [c for c in IN_16_BITS if c.engine.keeps_true_moments], ids=str)
def test_in_16_bits_adams_moment_is_close_to_that_of_one_process(stores, case):
    wanted = stores(case, unsplit=True) / "run"
    assert_same_measurements(stores(case) / "run", wanted, "moment_root", tolerance=0.1)


@pytest.mark.parametrize(
    ("case", "estimator"), [(case, name) for case in IN_FP32 for name in case.estimators], ids=str
)
def test_every_estimator_agrees_with_one_process(stores, case, estimator):
    tolerance = TASKS[case.engine.task].tolerance
    for when in ("before", "after") if estimator in MOVE_THE_WEIGHTS else ("after",):
        store, wanted = (stores(case, unsplit) / f"{estimator}-{when}" for unsplit in (False, True))
        assert_same_measurements(store, wanted, "gradient", "advantage", tolerance=tolerance)
        np.testing.assert_array_equal(stored(store, "order"), stored(wanted, "order"))


@functools.cache
def moment_after(batches):
    task = TASKS["awkward"]
    model = task.build(dropout=0.0)
    optimizer = task.optimizer(model)
    for ids in batches:
        optimizer.zero_grad()
        task.loss(model, task.batch(ids)).backward()
        optimizer.step()
    moments = {name: optimizer.state[p]["exp_avg_sq"] for name, p in trainable(model).items()}
    return sketch(moments, "awkward")


@pytest.mark.parametrize("case", [c for c in AWKWARD if c.engine.keeps_true_moments], ids=str)
def test_the_second_moment_is_that_of_torchs_adam(stores, case):
    trained = tuple(map(tuple, stored(stores(case) / "run", "samples")[0].tolist()))
    found = stored(stores(case) / "adam-after", "second_moment")[0]
    assert relative_error(found, moment_after(trained)) < 2 * TOLERANCE[case.engine.precision]


@functools.cache
def exact_curvature(ids):
    """u * (H u) by double backward, for the signs that the first batch's probe uses."""
    task = TASKS["awkward"]
    model = task.build(dropout=0.0)
    named, key = trainable(model), key_of("hutchinson", key_of("window", 0, 0), 0, 0)
    signs = [
        torch.tensor([reference.sign(key_of(key, name), i) for i in range(p.numel())]).view_as(p)
        for name, p in named.items()
    ]
    loss = task.loss(model, task.batch(ids))
    gradient = torch.autograd.grad(loss, [*named.values()], create_graph=True)
    slope = sum((g * u).sum() for g, u in zip(gradient, signs, strict=True))
    product = torch.autograd.grad(slope, [*named.values()])
    diagonal = {name: u * h for name, u, h in zip(named, signs, product, strict=True)}
    return sketch(diagonal, "awkward")


@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_finite_differences_match_the_exact_hessian_product(stores, case):
    wanted = exact_curvature(first_batches(stores(case) / "run")[0])
    found = stored(stores(case) / "whole", "curvature")[0, 0]
    limit = {"fp32": 0.01, "fp16": 0.06, "bf16": 0.3}[case.engine.precision]
    assert relative_error(found, wanted) < limit


def test_inner_products_are_within_the_projections_error(stores):
    case = next(case for case in CASES if str(case) == "zero3-fp32-micro1-on-2")
    store = stores(case) / "run"
    sketches = stored(store, "gradient")[0]
    rows = gradients_by_autograd(case.engine.unsplit()[1], first_batches(store))
    full = np.array([np.concatenate([value.ravel() for value in row.values()]) for row in rows])
    products, norms = full @ full.T, (full**2).sum(axis=1)
    standard_error = np.sqrt((np.outer(norms, norms) + products**2) / sketches.shape[1])
    assert (abs(sketches @ sketches.T - products) < 3 * standard_error).all()
