"""`mix` and `order` over a dict of datasets: in attach, the sampler, Trainer and TRL."""

from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

import d3ds
from tests.integrations.test_hf import make_trainer, samples
from tests.support.loops import Loop, numbered
from tests.support.neighbours import isolated

MIX = {"weights": {"web": 3, "code": 1}}


def sources():
    """A sample's number is its id."""
    return {"web": numbered(20), "code": numbered(28, first=20)}


def web_share(batches):
    return (np.array(batches) < 20).mean()


@pytest.mark.parametrize("policy", ["shuffle", "balance", "d3"])
def test_attach_mixes_by_weight_and_resumes(tmp_path, policy):
    settings = {"mix": MIX, "steps": 20, "window": 5, "policy": policy}
    trained = Loop(sources(), store=tmp_path, **settings).train()
    counts = Counter(np.ravel(trained).tolist())
    assert [counts[n] for n in range(20)] == [3] * 20
    assert max(counts[n] for n in range(20, 48)) == 1
    run = d3ds.open_run(tmp_path)
    assert (run.sources, run.ledger.tolist()) == (["web", "code"], trained)
    assert (run.ledger_sources == (run.ledger >= 20)).all()
    first = Loop(sources(), **settings)
    begun = first.train(until=7)
    assert begun + Loop(sources(), **settings).load(first.save()).train() == trained
    with pytest.raises(d3ds.D3dsError, match=r"mix or order\.subset has changed"):
        Loop(sources(), **settings | {"mix": {"temperature": 2}}).load(first.save())


def test_weights_change_over_the_steps():
    mix = {"weights": {"web": 1, "code": 0}, "at": {10: {"web": 0, "code": 1}}}
    trained = Loop(sources(), mix=mix, steps=15, policy="shuffle").train()
    assert (web_share(trained[:1]), web_share(trained[:10]), web_share(trained[10:])) == (1, 0.5, 0)


def test_without_mix_an_epoch_holds_every_sample_once():
    assert sorted(np.ravel(Loop(sources(), policy="balance").train())) == list(range(48))


@pytest.mark.parametrize("form", ["array", "dict", "function", "field", "file"])
def test_a_static_order_follows_scores_in_any_form(tmp_path, form):
    np.save(tmp_path / "scores.npy", np.arange(48))
    order = {
        "array": {"score": np.arange(48)},
        "dict": {"score": {"code": range(20, 48), "web": range(20)}},
        "function": {"score": lambda sample: sample["number"]},
        "field": {"score_field": "number"},
        "file": {"score": tmp_path / "scores.npy"},
    }[form]
    loop = Loop(sources(), order={"method": "sort", **order}, policy="shuffle")
    assert np.ravel(loop.train() + loop.train()).tolist() == 2 * list(range(48))


def test_a_curriculum_and_a_subset_on_one_dataset():
    order = {"method": "easy_to_hard", "score_field": "number", "start_share": 0.25}
    order["subset"] = lambda sample: sample["number"] % 2 == 0
    trained = np.array(Loop(numbered(64), order=order, steps=30, policy="shuffle").train())
    assert (trained % 2 == 0).all()
    assert trained[0].max() < 16 < 48 < trained[20:].max()


def test_an_order_of_your_own():
    class Countdown:
        def batches(self, start, stop):
            return 47 - np.arange(4 * start, 4 * stop).reshape(-1, 4)

    assert Loop(sources(), order=Countdown(), steps=2, policy="shuffle").train()[1][0] == 43


@pytest.mark.parametrize(
    ("dataset", "keywords", "words"),
    [
        (sources(), {"mix": {"weights": {"web": 1, "cod": 1}}}, "did you mean 'code'"),
        (sources(), {"mix": {"web": 1, "code": 1}}, "mix.web: unknown key"),
        (numbered(8), {"mix": MIX}, "mix needs a dict of datasets"),
        ({"web": iter(numbered(8))}, {}, "'web' should be a map-style dataset"),
        ({"web": numbered(8), "code": []}, {}, "'code' is empty"),
        (iter(numbered(8)), {"order": {"method": "sort"}}, "need map-style datasets"),
        (sources(), {"order": {"method": "sort", "score": [1]}}, "each of the 48 samples"),
        (sources(), {"order": {"method": "sort", "score": {"web": [1]}}}, "'web' needs 20"),
        (sources(), {"order": {"method": "sort", "score": [np.nan] * 48}}, "48 samples have no"),
        (sources(), {"order": {"method": "sort", "score_field": "edu"}}, "no field 'edu'"),
        (sources(), {"order": {"method": "easy_to_hard", "score": "length"}}, "needs steps"),
    ],
    ids=range(11),
)
def test_mistakes_are_named(dataset, keywords, words):
    with pytest.raises(d3ds.D3dsError, match=words):
        Loop(dataset, policy="shuffle", **keywords)


def test_the_sampler_gives_the_order_of_attach_and_goes_on_in_later_epochs():
    sampler = d3ds.BalancedBatchSampler(sources(), 4, mix=MIX, window=4)
    loader, epochs = DataLoader(sampler.dataset, batch_sampler=sampler), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        epochs.append([batch["number"].tolist() for batch in loader])
    attached = Loop(sources(), mix=MIX, steps=24, window=4, policy="balance").train()
    assert epochs[0] == attached[:12]
    assert sorted(np.ravel(epochs[1])) == sorted(np.ravel(attached[12:]))
    sampler.set_epoch(1, step=5)
    assert list(sampler) == epochs[1][5:]


@pytest.mark.parametrize("epoch", [0, 1])
def test_the_sampler_balances_within_the_windows_of_a_static_order(epoch):
    order = {"method": "sort", "score_field": "number"}
    sampler = d3ds.BalancedBatchSampler(sources(), 4, order=order, window=3)
    sampler.set_epoch(epoch)
    assert np.sort(np.reshape(list(sampler), (4, 12))).ravel().tolist() == list(range(48))


@isolated
def train_on_sources(folder, kind):
    import datasets

    rows = [sample | {"rank": -n} for n, sample in enumerate(samples())]
    data = {"web": rows[:8], "code": rows[8:]}
    data = {name: datasets.Dataset.from_list(own) for name, own in data.items()}
    schedule = {"policy": "shuffle", "mix": MIX, "order": {"method": "sort", "score_field": "rank"}}
    make_trainer(folder, schedule, kind, train_dataset=data).train()


@pytest.mark.parametrize("kind", ["scheduled", "trl"])
def test_trainer_and_trl_take_a_dict_of_datasets(ranks, tmp_path, kind):
    ranks[2].run(train_on_sources, tmp_path, kind)
    run = d3ds.open_run(tmp_path)
    assert (run.sources, run.ledger.shape) == (["web", "code"], (6, 8))
    assert (run.ledger_sources == 0).mean() == 0.75
    # Each source is sorted by itself within each of its epochs, so every batch has the shares.
    web, code = (run.ledger[run.ledger_sources == source] for source in (0, 1))
    assert web[:32].tolist() == 4 * [7, 6, 5, 4, 3, 2, 1, 0]
    assert (np.diff(web[32:]) < 0).all() and (np.diff(code) < 0).all()


@isolated
def train_on_one_dataset(folder):
    import datasets

    data = datasets.Dataset.from_list([s | {"rank": -n} for n, s in enumerate(samples())])
    schedule = {"policy": "shuffle", "order": {"method": "sort", "score_field": "rank"}}
    make_trainer(folder, schedule, train_dataset=data, args={"max_steps": 7}).train()


def test_trainer_orders_by_a_column_that_it_removes(ranks, tmp_path):
    ranks[1].run(train_on_one_dataset, tmp_path)
    assert d3ds.open_run(tmp_path).ledger.ravel().tolist() == list(range(28))[::-1]
