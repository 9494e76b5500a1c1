"""`MegatronBatchSampler`, which resumes from `consumed_samples`."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import d3ds
from tests.support.engines import error_of, token_dataset


def sequence(consumed, micro, ranks, **keywords):
    """What all ranks read, pass by pass."""
    data = token_dataset(53)
    samplers = [
        d3ds.MegatronBatchSampler(data, consumed, micro, rank, ranks, **keywords)
        for rank in range(ranks)
    ]
    return [index for passes in zip(*samplers, strict=True) for ids in passes for index in ids]


@given(st.integers(0, 52), st.sampled_from([(1, 1), (3, 2), (1, 3)]))
def test_the_sampler_depends_on_consumed_samples_alone(consumed, split):
    """As Megatron's: it goes on from any count, and drops what does not fill a pass."""
    settings = {"global_batch_size": 6, "window": 3}
    whole = sequence(0, 1, 1, **settings)
    assert whole != sorted(whole) == list(range(53))
    assert all(place // 18 == index // 18 for place, index in enumerate(whole))
    left = whole[consumed:]
    assert sequence(consumed, *split, **settings) == left[: len(left) - len(left) % np.prod(split)]


def test_the_sampler_follows_an_exported_order():
    order = np.random.default_rng(0).integers(53, size=(20, 6))
    assert sequence(12, 3, 2, global_batch_size=6, order=order) == order[2:].ravel().tolist()
    assert "ids from 1 to 53" in error_of(sequence, 0, 3, 2, global_batch_size=6, order=[1, 53])
    assert "no samples are left" in error_of(sequence, 53, 3, 2, global_batch_size=6)
