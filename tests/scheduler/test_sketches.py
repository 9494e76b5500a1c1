"""What the ranks measure, against plain autograd in one process and the plain-Python sketch."""

import functools

import numpy as np
import pytest
import torch
import zarr

from d3ds.order.shuffle import Shuffle
from d3ds.window import window_seed
from d3ds_kernels import reference
from d3ds_kernels.hashing import key_of
from tests.support.engines import SETUPS, Awkward, Setup, adamw, scheduled_run, token_dataset

WINDOW, DIM = 3, 400
TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 4e-2}
SETTINGS = {"window": WINDOW, "sketch_dim": DIM, "dropout": False, "shadow": True}
BATCHES = Shuffle(60, 6, seed=0).batches(0, 2 * WINDOW)


def loss_of(model, samples):
    data = token_dataset()
    return model.eval()(torch.stack([data[i]["tokens"] for i in samples]))


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def sketch(named):
    return sum(
        reference.sketch(values.flatten().tolist(), key_of("sketch", 0, name), 0, DIM)
        for name, values in named.items()
    )


@functools.cache
def true_gradients():
    model = Awkward()
    named = trainable(model)
    gradients = (
        torch.autograd.grad(loss_of(model, b), [*named.values()]) for b in BATCHES[:WINDOW]
    )
    return [dict(zip(named, gradient, strict=True)) for gradient in gradients]


@functools.cache
def expected():
    model = Awkward()
    optimizer = adamw(model)
    for samples in BATCHES[:WINDOW]:
        optimizer.zero_grad()
        loss_of(model, samples).backward()
        optimizer.step()
    moments = {name: optimizer.state[p]["exp_avg_sq"] for name, p in trainable(model).items()}
    return {
        "gradient": [sketch(g) for g in true_gradients()],
        "gradient_squared": [sketch({n: v**2 for n, v in g.items()}) for g in true_gradients()],
        "second_moment": sketch(moments),
    }


def relative_error(found, wanted):
    return np.linalg.norm(found - np.array(wanted)) / np.linalg.norm(wanted)


CASES = [(2, setup) for setup in SETUPS]
CASES += [(size, Setup(stage, micro=2)) for size in (1, 3) for stage in range(4)]


@pytest.mark.parametrize(("size", "setup"), CASES, ids=str)
def test_sketches_do_not_depend_on_the_sharding(ranks, tmp_path, size, setup):
    ranks[size].run(scheduled_run, setup, tmp_path, steps=6, estimator="adam", **SETTINGS)
    store, tolerance = zarr.open_group(tmp_path, mode="r"), TOLERANCE[setup.precision]
    for name in ("gradient", "gradient_squared"):
        assert relative_error(store[name][0], expected()[name]) < tolerance
    assert not store["second_moment"][0].any()
    # On stage 0 DeepSpeed divides by a loss scale that it never multiplied by.
    if (setup.stage, setup.precision) != (0, "fp16"):
        moment_error = relative_error(store["second_moment"][1], expected()["second_moment"])
        assert moment_error < 2 * tolerance


@functools.cache
def expected_curvature():
    """u * (H u) by double backward, for the signs that the first batch's probe uses."""
    model = Awkward()
    named, key = trainable(model), key_of("hutchinson", window_seed(0, 0), 0, 0)
    signs = [
        torch.tensor([reference.sign(key_of(key, name), i) for i in range(p.numel())]).view_as(p)
        for name, p in named.items()
    ]
    gradient = torch.autograd.grad(loss_of(model, BATCHES[0]), [*named.values()], create_graph=True)
    slope = sum((g * u).sum() for g, u in zip(gradient, signs, strict=True))
    product = torch.autograd.grad(slope, [*named.values()])
    return sketch({name: u * h for name, u, h in zip(named, signs, product, strict=True)})


@pytest.mark.parametrize(("size", "setup"), CASES, ids=str)
def test_finite_differences_match_the_exact_hessian_product(ranks, tmp_path, size, setup):
    ranks[size].run(scheduled_run, setup, tmp_path, steps=2, probe_share=1, **SETTINGS)
    found = zarr.open_group(tmp_path, mode="r")["curvature"][0, 0]
    limit = {"fp32": 0.01, "fp16": 0.06, "bf16": 0.3}[setup.precision]
    assert relative_error(found, expected_curvature()) < limit


@pytest.mark.parametrize("estimator", ["hutchinson", "secant", "lookahead", "commutator"])
def test_the_advantage_is_the_same_on_any_ranks(ranks, tmp_path, estimator):
    """A Hutchinson probe reads one sample here, so two of three ranks run a stand-in."""
    settings = {"steps": 6, "estimator": estimator, "step_size": 0.3, **SETTINGS}
    found = []
    for size, setup in [(1, Setup(0, micro=6)), (2, Setup(2)), (3, Setup(3))]:
        ranks[size].run(scheduled_run, setup, tmp_path / str(size), **settings)
        found.append(zarr.open_group(tmp_path / str(size), mode="r")["advantage"][:])
    assert relative_error(found[1], found[0]) < 5e-3
    assert relative_error(found[2], found[0]) < 5e-3


def test_inner_products_are_within_the_projections_error(ranks, tmp_path):
    ranks[2].run(scheduled_run, Setup(3), tmp_path, steps=3, estimator="fisher", **SETTINGS)
    sketches = zarr.open_group(tmp_path, mode="r")["gradient"][0]
    full = np.array(
        [torch.cat([v.flatten() for v in g.values()]).numpy() for g in true_gradients()]
    )
    products, norms = full @ full.T, (full**2).sum(axis=1)
    standard_error = np.sqrt((np.outer(norms, norms) + products**2) / DIM)
    assert (abs(sketches @ sketches.T - products) < 3 * standard_error).all()
