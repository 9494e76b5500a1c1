from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from d3ds_kernels import reference
from d3ds_kernels.hashing import key_of
from d3ds_kernels.runs import Runs
from d3ds_kernels.sketch import CpuSketch, random_signs

keys = st.integers(0, 2**64 - 1)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
starts = st.integers(0, 200) | st.integers(2**40, 2**40 + 200)


def sketch(values, key, start, dim, squares=True):
    layout = np.array([key], np.uint64), np.array([start]), np.array([len(values)])
    return CpuSketch(Runs(*layout, np.array([0]), np.array([0])), dim)(
        [torch.as_tensor(values)], squares
    ).numpy()


@given(keys, starts, st.integers(0, 300), st.sampled_from([1, 7, 64, 65, 3500]), dtypes)
def test_the_kernel_matches_the_reference(key, start, count, dim, dtype):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)).to(dtype)
    exact, (linear, square) = values.double().numpy(), sketch(values, key, start, dim)
    np.testing.assert_allclose(linear, reference.sketch(exact, key, start, dim), atol=1e-4)
    np.testing.assert_allclose(square, reference.sketch(exact**2, key, start, dim), atol=1e-4)
    assert (sketch(values, key, start, dim, squares=False) == linear).all()


@given(keys, starts, st.integers(0, 200))
def test_signs_match_the_reference(key, start, count):
    wanted = [reference.sign(key, index) for index in range(start, start + count)]
    assert random_signs(key, start, count).tolist() == wanted


def test_long_shards_add_up_wherever_they_are_cut():
    values = np.random.default_rng(0).normal(size=3_000_001).astype(np.float32)
    cuts = [0, 1, 70, 1_500_003, len(values)]
    pieces = [sketch(values[a:b], 5, a, 3500)[0] for a, b in pairwise(cuts)]
    np.testing.assert_allclose(sum(pieces), sketch(values, 5, 0, 3500)[0], atol=1e-3)


def test_inner_products_are_unbiased_with_the_expected_spread():
    """Constant vectors are the worst case for a hash whose signs are correlated."""
    x = np.ones(20_000, np.float32)
    y = np.repeat(np.float32([1, 0]), 10_000)
    found = [sketch(x, key_of(n), 0, 500)[0] @ sketch(y, key_of(n), 0, 500)[0] for n in range(400)]
    spread = np.sqrt((20_000 * 10_000 + 10_000**2) / 500)
    assert np.mean(found) == pytest.approx(10_000, abs=3 * spread / 20)
    assert np.std(found) == pytest.approx(spread, rel=0.15)


def test_the_hash_is_part_of_the_stored_format():
    assert reference._splitmix(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's published first output
    key = key_of("sketch", 0, "model.embed_tokens.weight")
    assert (key, reference.bucket(key, 70, 3500), reference.sign(key, 70)) == (
        8444211294914867401,
        611,
        1,
    )
