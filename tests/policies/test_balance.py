import threading
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import d3ds
from d3ds.data.samples.targets import read_targets
from d3ds.policies import balance, herding, token_counts
from d3ds.window import Window
from d3ds_kernels import balance as kernels


def texts(count, seed=0, longest=24):
    """Four topics, each with its own common tokens."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(longest // 2, longest, count)
    return [(rng.zipf(1.5, length) + 7 * rng.integers(4)) % 30 for length in lengths]


def grouping(dataset, batch_size, **settings):
    samples = np.arange(len(dataset)).reshape(-1, batch_size)
    window = Window(samples, tokens=partial(read_targets, dataset))
    return balance.Balance(**settings).plan(window).grouping


def greedy(vectors, traits, slots, per_step, decay):
    """The definition, with every vector formed and every candidate tried."""
    order, residual, sums = [], np.zeros(vectors.shape[1]), [np.zeros(traits.shape[1])]
    left = list(map(list, slots))
    while left:
        prices = sums[-1] + np.sum(sums, axis=0) / 200
        scores = (vectors @ residual + traits @ prices) / np.linalg.norm(vectors, axis=1)
        order.append(min(np.ravel(left), key=scores.__getitem__))
        left = [slot for slot in left if order[-1] not in slot]
        residual = (residual + vectors[order[-1]]) * (1 if len(order) % per_step else decay)
        sums.append(sums[-1] + traits[order[-1]])
    return order


@pytest.mark.parametrize(("seed", "pool"), [(0, 1), (1, 1), (2, 3)])
def test_both_kernels_follow_the_definition(seed, pool):
    features, offsets = kernels.hash_features(*read_targets(texts(24, seed), np.arange(24)))
    counts = np.zeros((24, 2, kernels.BUCKETS))
    for row in range(24):
        for group in range(2):
            np.add.at(counts[row, group], features[group, offsets[row] : offsets[row + 1]], 1)
    moments = np.zeros((2, 2, kernels.BUCKETS))
    kernels.add_moments(features, offsets, *moments)
    np.testing.assert_equal(moments, [counts.sum(axis=0), (counts**2).sum(axis=0)])
    space = token_counts.Space.of((features, offsets))
    centred = counts - np.diff(offsets)[:, None, None] * counts.sum(axis=0) / offsets[-1]
    vectors = (centred * np.sqrt(space.metric)).reshape(24, -1)
    np.testing.assert_allclose(space.norms, np.linalg.norm(vectors, axis=1), rtol=1e-5)
    rarity = (centred * -np.log(np.maximum(counts.sum(axis=0), 1))).sum(axis=2)
    np.testing.assert_allclose(space.traits[:, 2:], rarity, atol=1e-4)

    traits = np.random.default_rng(0).normal(0, 0.5, (24, 2))
    slots, settings = np.arange(24).reshape(-1, pool), (4, 99, 0.8, np.uint64(0))
    geometry = (space.metric, space.mean, space.with_mean, 1 / space.norms)
    sparse = kernels.herd_sparse(features, offsets, *geometry, traits, slots, *settings)
    assert sparse.tolist() == greedy(vectors, traits, slots, 4, 0.8)
    dense = kernels.herd_dense(vectors, *settings)
    assert dense.tolist() == greedy(vectors, 0 * traits, slots.reshape(-1, 1), 4, 0.8)


def noise(dataset, batches, decay=0.9):
    """The mean square of the decayed sum of the batches' centred token counts."""
    counts = np.array([np.bincount(tokens[1:], minlength=30) for tokens in dataset])
    centred = counts - counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / counts.sum()
    residual, total = 0, 0
    for batch in batches:
        residual = decay * residual + centred[batch].sum(axis=0)
        total += residual @ residual
    return total / len(batches)


@pytest.mark.parametrize(
    ("resident", "cut"), [(1 << 26, 5), (15_000, 3)], ids=["whole", "stretches"]
)
def test_it_cancels_most_of_the_sampling_noise(monkeypatch, resident, cut):
    monkeypatch.setattr(herding, "_RESIDENT_TOKENS", resident)
    dataset = texts(1600)
    batches = grouping(dataset, 8)
    assert sorted(batches.ravel()) == list(range(1600))
    assert noise(dataset, batches) < noise(dataset, np.arange(1600).reshape(-1, 8)) / cut


@pytest.mark.parametrize("steps", [16, 60])
def test_short_windows_leave_little_but_the_noise_of_their_own_means(steps):
    """No order can cancel that part, which is what remains if each step is its window's mean."""
    dataset, size = texts(7680), 32 * steps
    windows = [dataset[start : start + size] for start in range(0, 7680, size)]
    batches = np.concatenate([size * n + grouping(own, 32) for n, own in enumerate(windows)])
    means = np.arange(7680).reshape(-1, size).repeat(steps, axis=0)
    least = noise(dataset, means) / steps**2
    shuffled = noise(dataset, np.arange(7680).reshape(-1, 32))
    assert noise(dataset, batches) - least < (shuffled - least) / 10


def test_odd_samples_do_not_gather_at_a_windows_end():
    """A tenth have rare tokens, so they cancel nothing and plain herding would pass them over."""
    generator, ends = np.random.default_rng(0), []
    for seed in range(8):
        dataset = texts(800, seed)
        dataset[::10] = generator.integers(100, 60_000, (80, 18))
        ends.extend(grouping(dataset, 8)[-3:].ravel() % 10 == 0)
    assert abs(np.mean(ends) - 0.1) < 2 * np.sqrt(0.1 * 0.9 / len(ends))


@given(
    st.lists(st.lists(st.integers(0, 10**6), max_size=4), min_size=6, max_size=6), st.integers(1, 3)
)
def test_any_samples_come_out_once_each(dataset, batch_size):
    assert sorted(grouping(dataset, batch_size).ravel()) == list(range(6))


def test_tokens_that_the_loss_ignores_do_not_count():
    def with_prompts(prompts):
        return [
            {"input_ids": [*prompt, 1, *answer], "labels": [-100] * (len(prompt) + 1) + [*answer]}
            for prompt, answer in zip(prompts, texts(64), strict=True)
        ]

    first = grouping(with_prompts(texts(64, seed=1)), 4)
    assert (first == grouping(with_prompts(texts(64, seed=2)), 4)).all()
    assert (
        first != grouping([sample["input_ids"] for sample in with_prompts(texts(64, 1))], 4)
    ).any()


def test_the_sampler_in_a_plain_loader():
    dataset = [{"input_ids": torch.tensor(t), "id": n} for n, t in enumerate(texts(403))]
    sampler = d3ds.BalancedBatchSampler(dataset, 8, window=20)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=lambda b: [s["id"] for s in b])
    batches = list(loader)
    assert len(loader) == len(batches) == 51
    assert set(np.ravel(batches)) == set(range(403))
    assert noise(texts(403), batches, 0) < noise(texts(403), np.arange(400).reshape(-1, 8), 0) / 2
    sampler.set_epoch(0, step=27)
    assert (len(sampler), list(sampler)) == (24, batches[27:])
    sampler.set_epoch(1)
    assert next(iter(sampler)) != batches[0]


def test_the_samplers_steps_are_the_same_on_any_ranks():
    sampler = partial(d3ds.BalancedBatchSampler, texts(100), 8, window=5, drop_last=True)
    shares = [list(sampler(micro_batch_size=2, rank=rank, world_size=2)) for rank in range(2)]
    assert np.hstack(np.reshape(shares, (2, 12, 4))).tolist() == list(sampler())


def test_the_sampler_must_be_told_its_share_on_several_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(d3ds.D3dsError, match="2 ranks were launched"):
        d3ds.BalancedBatchSampler(texts(8), 4)
    assert len(d3ds.BalancedBatchSampler(texts(8), 4, world_size=1)) == 2


def test_the_next_window_is_read_in_another_thread_unless_that_could_harm():
    def readers(draw=lambda: None, fail=False):
        threads = set()

        def tokens_fn(sample):
            threads.add(threading.current_thread())
            draw()
            if fail and threading.current_thread() is not threading.main_thread():
                raise RuntimeError("this dataset belongs to one thread")
            return sample

        assert (
            len(list(d3ds.BalancedBatchSampler(texts(40), 4, window=5, tokens_fn=tokens_fn))) == 10
        )
        return len(threads)

    assert readers() == readers(fail=True) == 2
    assert readers(draw=lambda: torch.rand(1)) == 1


@pytest.mark.parametrize(
    ("dataset", "keywords", "message"),
    [
        ([{"text": "words"}] * 8, {}, "finds no tokens"),
        ([torch.zeros(3)] * 8, {}, "finds no tokens"),
        (texts(3), {}, "too few"),
        (texts(8), {"world_size": 3}, "does not divide"),
        (texts(8), {"rank": 1}, "rank 1 is not one of 1"),
        (texts(8), {"windw": 1}, "windw: unknown"),
    ],
)
def test_the_samplers_refusals(dataset, keywords, message):
    with pytest.raises(d3ds.D3dsError, match=message):
        d3ds.BalancedBatchSampler(dataset, 4, **keywords)
