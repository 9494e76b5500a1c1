import threading
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import d3ds
from d3ds.data.targets import read_targets
from d3ds.policies import balance, cells, herding, token_counts
from d3ds.window import Window
from d3ds_kernels import balance as kernels
from d3ds_kernels.cells import CELLS, assign_cells, new_table


def texts(count, seed=0, longest=24):
    """Four topics, each with its own common tokens."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(longest // 2, longest, count)
    return [(rng.zipf(1.5, length) + 7 * rng.integers(4)) % 30 for length in lengths]


def grouping(dataset, batch_size, version=2, **settings):
    samples = np.arange(len(dataset)).reshape(-1, batch_size)
    window = Window(samples, tokens=partial(read_targets, dataset))
    policy = balance.Balance(**settings)
    policy._version = version
    return policy.plan(window).grouping


def greedy(vectors, per_step, decay):
    """The definition, with every vector formed and every candidate tried."""
    order, residual = [], np.zeros(vectors.shape[1])
    while len(order) < len(vectors):
        scores = vectors @ residual / np.linalg.norm(vectors, axis=1)
        scores[order] = np.inf
        order.append(int(np.argmin(scores)))
        residual = (residual + vectors[order[-1]]) * (1 if len(order) % per_step else decay)
    return order


@pytest.mark.parametrize("seed", range(3))
def test_both_kernels_follow_the_definition(seed):
    features, offsets = kernels.hash_features(*read_targets(texts(24, seed), np.arange(24)))
    counts = np.zeros((24, 2, kernels.BUCKETS))
    for row in range(24):
        for group in range(2):
            np.add.at(counts[row, group], features[group, offsets[row] : offsets[row + 1]], 1)
    moments = np.zeros((2, 2, kernels.BUCKETS))
    kernels.add_moments(features, offsets, *moments)
    np.testing.assert_equal(moments, [counts.sum(axis=0), (counts**2).sum(axis=0)])
    metric = np.random.default_rng(0).uniform(0.5, 2, counts.shape[1:]).astype(np.float32)
    mean = counts.sum(axis=0) / offsets[-1]
    vectors = ((counts - np.diff(offsets)[:, None, None] * mean) * np.sqrt(metric)).reshape(24, -1)
    settings = (4, 99, 0.8, np.uint64(0))
    sparse = kernels.herd_sparse(features, offsets, metric, mean, 0 * metric, 6, *settings)
    assert (
        sparse.tolist()
        == kernels.herd_dense(vectors, *settings).tolist()
        == greedy(vectors, 4, 0.8)
    )


def noise(dataset, batches, decay=0.9):
    """The mean square of the decayed sum of the batches' centred token counts."""
    counts = np.array([np.bincount(tokens[1:], minlength=30) for tokens in dataset])
    centred = counts - counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / counts.sum()
    residual, total = 0, 0
    for batch in batches:
        residual = decay * residual + centred[batch].sum(axis=0)
        total += residual @ residual
    return total / len(batches)


@pytest.mark.parametrize("resident", [1 << 25, 3000], ids=["in memory", "streamed"])
def test_version_1_cancels_most_of_the_sampling_noise(monkeypatch, resident):
    monkeypatch.setattr(herding, "_RESIDENT_TOKENS", resident)
    monkeypatch.setattr(token_counts, "_SAMPLES_PER_READ", 50)
    dataset = texts(1600)
    batches = grouping(dataset, 8, version=1)
    assert sorted(batches.ravel()) == list(range(1600))
    assert noise(dataset, batches) < noise(dataset, np.arange(1600).reshape(-1, 8)) / 5


@pytest.mark.parametrize("resident", [1 << 26, 15_000], ids=["at once", "in stretches"])
def test_cells_cancel_most_of_the_sampling_noise(monkeypatch, resident):
    monkeypatch.setattr(cells, "_RESIDENT_TOKENS", resident)
    dataset = texts(1600)
    batches = grouping(dataset, 8)
    assert sorted(batches.ravel()) == list(range(1600))
    assert noise(dataset, batches) < noise(dataset, np.arange(1600).reshape(-1, 8)) / 3


@pytest.mark.parametrize("pool", [1, 3])
def test_no_swap_within_a_round_of_cells_lowers_the_noise(pool):
    """Against the definition, with every vector formed."""
    count, generator = 3 * CELLS * pool, np.random.default_rng(0)
    features, offsets = kernels.hash_features(*read_targets(texts(count), np.arange(count)))
    moments = token_counts.no_moments()
    kernels.add_moments(features, offsets, *moments)
    metric, mean = token_counts.metric_of(moments, count, offsets[-1])
    used = mean > 0
    vectors = np.array(
        [
            (
                np.array([np.bincount(own, minlength=1 << 16) for own in features[:, a:b]])
                - (b - a) * mean
            )[used]
            for a, b in pairwise(offsets)
        ]
    ) * np.sqrt(metric[used])
    nearness = generator.random((CELLS, CELLS), np.float32)
    choices, table = np.arange(count).reshape(-1, pool), new_table(metric.shape)
    geometry = kernels.geometry(features, offsets, metric, mean)
    excess = generator.normal(0, 0.1, count)
    counts = (features, offsets, metric, (metric * mean**2).sum(), *geometry, excess)
    kept, found = assign_cells(*counts, choices, nearness, table)

    norms, vectors = np.linalg.norm(vectors, axis=1), np.column_stack([vectors, excess])
    sums = np.zeros((CELLS, vectors.shape[1]))
    for rows in np.arange(len(choices)).reshape(-1, CELLS):
        members = choices[rows]
        scaled = (
            vectors[members] * (norms[members].mean(1, keepdims=True) / norms[members])[..., None]
        )
        scores = scaled @ sums.T @ nearness  # [rows, members, cells]
        costs = scores.min(axis=1)[:, found[rows]]
        own = np.diag(costs)
        assert sorted(found[rows]) == list(range(CELLS))
        np.testing.assert_allclose(
            scores[np.arange(CELLS), kept[rows] % pool, found[rows]], own, atol=1e-5
        )
        assert (costs + costs.T > own + own[:, None] - 1e-5).all()
        sums[found[rows]] += vectors[kept[rows]]


def test_odd_samples_no_longer_gather_at_a_windows_end():
    """A tenth have rare tokens, so they cancel nothing and a greedy choice passes them over."""
    generator, last = np.random.default_rng(0), {1: [], 2: []}
    for seed in range(8):
        dataset = texts(800, seed)
        dataset[::10] = generator.integers(100, 60_000, (80, 18))
        for version, found in last.items():
            found.extend(grouping(dataset, 8, version)[-3:].ravel() % 10 == 0)
    deviation = np.sqrt(0.1 * 0.9 / len(last[2]))
    assert abs(np.mean(last[2]) - 0.1) < 2 * deviation < (np.mean(last[1]) - 0.1) / 2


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
    assert np.stack(shares, axis=1).reshape(12, 8).tolist() == list(sampler())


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
