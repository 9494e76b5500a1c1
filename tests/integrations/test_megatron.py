"""`MegatronBatchSampler`, which resumes from `consumed_samples`."""

import inspect
import re
import textwrap
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import d3ds
from tests.support.engines import error_of, token_dataset
from tests.support.ranks import ROOT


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


@pytest.fixture(params=["index_split", "split"])
def splits(request):
    """Training, validation and test data, marked as by `GPTDataset` or `BlendedDataset`."""
    pytest.importorskip("megatron.core")
    from megatron.core.datasets.utils import Split

    rows = [{"tokens": row["tokens"], "id": n} for n, row in enumerate(token_dataset(48))]
    return [type("Rows", (list,), {request.param: split})(rows) for split in Split]


@pytest.mark.slow
@pytest.mark.parametrize("order", [None, np.arange(96) % 48])
def test_validation_and_test_data_keep_megatrons_order(splits, order):
    """Their micro-batch may be another, which does not divide the global batch."""
    for dataset in splits[1:]:
        sampler = d3ds.MegatronBatchSampler(dataset, 30, 4, 1, 2, global_batch_size=6, order=order)
        assert list(sampler) == [[34, 35, 36, 37], [42, 43, 44, 45]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_recipe_in_megatron_lms_own_builder(splits, monkeypatch):
    module = pytest.importorskip(
        "megatron.training.datasets.data_samplers",
        reason="this megatron-core comes without Megatron-LM's training code",
    )
    # Up to 0.20 the settings are flat, and later they are in sections.
    args = mock.Mock(dataloader_type="single", num_workers=0, pin_memory=False)
    args.configure_mock(micro_batch_size=3, eval_micro_batch_size=4, full_validation=False)
    args.hybrid_context_parallel = args.dynamic_context_parallel = False
    args.yields_unpacked_samples.return_value = args.sequence_packing_scheduler = None
    args.data = args.dataloader = args.train = args.validation = args.model = args
    args.transformer = args
    for getter in ("get_args", "get_run_config"):
        monkeypatch.setattr(module, getter, lambda: args, raising=False)
    monkeypatch.setattr(module.mpu, "get_data_parallel_world_size", lambda **_: 2)
    manual = (ROOT / "docs" / "integrations.md").read_text()
    recipe = re.search(r"batch_sampler = d3ds.MegatronBatchSampler\(.*?\n\)\n", manual, re.S)[0]
    source, count = re.subn(
        r"( +)batch_sampler = MegatronPretrainingSampler\(.*?\)\)\n",
        lambda call: textwrap.indent(recipe.replace("256", "6"), call[1]),
        inspect.getsource(module.build_pretraining_data_loader),
        flags=re.S,
    )
    assert count == 1
    exec(source, edited := vars(module) | {"d3ds": d3ds})

    def steps(namespace, dataset, consumed):
        by_rank = []
        for rank in range(2):
            monkeypatch.setattr(module.mpu, "get_data_parallel_rank", lambda rank=rank, **_: rank)
            loader = namespace["build_pretraining_data_loader"](dataset, consumed)
            by_rank.append([batch["id"].tolist() for batch in loader])
        return [first + second for first, second in zip(*by_rank, strict=True)]

    train, *held_out = splits
    ours, theirs = steps(edited, train, 0), steps(vars(module), train, 0)
    assert ours != theirs and sorted(np.ravel(ours)) == np.ravel(theirs).tolist()
    assert steps(edited, train, 18) == ours[3:]
    for dataset in held_out:
        assert steps(edited, dataset, 8) == steps(vars(module), dataset, 8) != []
