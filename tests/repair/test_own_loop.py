"""`exclude`, `amend` and `batch_ramp` in `attach` and Trainer, and rewinding their stores."""

import copy
import json
from collections import Counter

import numpy as np
import pytest
import torch

import d3ds
from d3ds.errors import D3dsError
from tests.integrations.test_hf import collate, make_trainer, model
from tests.support.neighbours import isolated
from tests.support.runs import cli, samples_of, snapshot

RAMP = {"start": 4, "steps": 6}
RAMPED = [4, 4, 8, 8, 12, 12, 16, 16]


def numbers(first, count):
    return [{"input_ids": [n % 17, n % 5, 3], "value": n} for n in range(first, first + count)]


A, B, C = numbers(0, 40), numbers(100, 24), numbers(200, 16)


def values_of(samples):
    return torch.tensor([[sample["value"] / 100] for sample in samples])


def network():
    torch.manual_seed(0)
    return torch.nn.Linear(1, 2)


def loop(store, dataset, stop=None, state=None, amend=False, **keywords):
    """Returns each step's values, and the state after each step."""
    module = network()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    keywords = {"batch_size": 4, "window": 5, "collate_fn": list, "steps": 30} | keywords
    scheduler = d3ds.attach(module, dataset, optimizer=optimizer, store=store, **keywords)
    if state:
        scheduler.load_state_dict(state, amend=amend)
    steps, states = [], {}
    for batches in scheduler.by_step():
        steps.append([sample["value"] for batch in batches for sample in batch])
        optimizer.step()
        states[scheduler.step] = json.loads(json.dumps(scheduler.state_dict()))
        if scheduler.step == stop:
            break
    return steps, states


def flat(steps):
    return [value for step in steps for value in step]


@pytest.mark.parametrize("schedule", [{"policy": "shuffle"}, {}, {"pool": 2}], ids=str)
def test_excluded_samples_take_no_place(tmp_path, schedule):
    file = tmp_path / "exclude.jsonl"
    listed = [("a", 3), ("a", 9), ("b", 0), ("b", 23)]
    file.write_text("".join(json.dumps({"source": s, "index": n}) + "\n" for s, n in listed))
    by_ids, _ = loop(None, {"a": A, "b": B}, exclude=[3, 9, 40, 63], steps=None, **schedule)
    by_file, _ = loop(None, {"a": A, "b": B}, exclude=file, steps=None, **schedule)
    assert by_ids == by_file
    assert sorted(flat(by_ids)) == sorted({s["value"] for s in A + B} - {3, 9, 100, 123})


@pytest.mark.parametrize(
    ("exclude", "message"),
    [([40], "no sample 40"), ([-1], "list of sample ids"), ("missing.jsonl", "missing.jsonl")],
)
def test_a_bad_exclusion_is_refused(exclude, message):
    with pytest.raises(D3dsError, match=message):
        loop(None, A, exclude=exclude)


AMENDMENTS = {
    "added": ({"a": A, "b": B, "c": C}, {}),
    "removed": ({"b": B}, {}),
    "reordered and added": ({"c": C, "b": B, "a": A}, {}),
    "weights": ({"a": A, "b": B}, {"mix": {"weights": {"a": 1, "b": 3}}}),
    "batch size": ({"a": A, "b": B}, {"batch_size": 6}),
    "exclude": ({"a": A, "b": B}, {"exclude": range(0, 64, 5)}),
}


@pytest.mark.parametrize("schedule", [{}, {"pool": 2}], ids=str)
@pytest.mark.parametrize("name", AMENDMENTS)
def test_an_amendment_goes_on_where_each_source_was(tmp_path, name, schedule):
    store, (sources, keywords) = tmp_path / "sketches.zarr", AMENDMENTS[name]
    before, states = loop(store, {"a": A, "b": B}, stop=12, **schedule)
    ledger, files, keywords = samples_of(store), snapshot(store), keywords | schedule
    with pytest.raises(D3dsError, match="amend=True"):
        loop(store, sources, state=states[7], **keywords)
    assert snapshot(store) == files

    after, later = loop(store, sources, state=states[7], amend=True, **keywords)

    excluded = {(A + B)[index]["value"] for index in keywords.get("exclude", ())}
    assert not excluded & set(flat(after))
    assert {value // 100 for value in flat(after)} == {
        s[0]["value"] // 100 for s in sources.values()
    }
    for source in sources.values():
        own = {sample["value"] for sample in source} - excluded
        seen = [[value for value in step if value in own] for step in before[:7] + after]
        by_window = [sorted(flat(seen[:end])) for end in (7, 12, 17, 30)]
        assert len(set(by_window[-1])) == min(len(own), len(by_window[-1]))
        for values in by_window:
            counts = Counter(values)
            assert max(counts.values(), default=0) - min(counts[value] for value in own) <= 1
    assert {len(step) for step in after} == {keywords.get("batch_size", 4)}
    if name == "weights":
        assert sum(value >= 100 for value in flat(after)) == pytest.approx(69, abs=1)
    by_id = [sample["value"] for sample in A + B + C]
    assert [[by_id[n] for n in ids] for ids in samples_of(store)] == before[:7] + after
    shown = cli("show", tmp_path / "rewound" / "1", "--step", 11).splitlines()
    assert [json.loads(line)["sample"] for line in shown] == ledger[10]
    assert loop(store, sources, state=later[13], **keywords)[0] == after[6:]
    cli("store", "verify", store)


def test_resuming_an_unamended_checkpoint_undoes_the_amendment(tmp_path):
    store = tmp_path / "sketches.zarr"
    before, states = loop(store, {"a": A, "b": B})
    loop(store, {"a": A, "b": B, "c": C}, state=states[7], amend=True, batch_size=8)
    assert loop(store, {"a": A, "b": B}, state=states[4])[0] == before[4:]
    assert d3ds.open_run(store).sources == ["a", "b"]
    assert len(cli("show", tmp_path / "rewound" / "2", "--step", 30).splitlines()) == 8


def test_reordered_datasets_need_no_amendment(tmp_path):
    before, states = loop(tmp_path / "store", {"a": A, "b": B})
    assert loop(tmp_path / "store", {"b": B, "a": A}, state=states[7])[0] == before[7:]


def test_an_edited_dataset_is_no_amendment():
    _, states = loop(None, {"a": A, "b": B}, stop=3)
    with pytest.raises(D3dsError, match="the dataset 'a' has changed"):
        loop(None, {"a": A[1:], "b": B}, state=states[3], amend=True)


def plain_weights(ledger, module, loss_of):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for ids in ledger:
        loss_of(module, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().numpy()


def assert_ramped(store, weights):
    ledger = samples_of(store)
    assert list(map(len, ledger)) == RAMPED
    expected = plain_weights(
        ledger, network(), lambda module, ids: module(values_of(A[n] for n in ids)).square().mean()
    )
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


@pytest.mark.parametrize("style", ["for", "by_step"])
def test_a_ramp_in_plain_torch(tmp_path, style):
    module = network()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    sizes = {"batch_size": 16, "micro_batch_size": 4, "batch_ramp": RAMP, "steps": 8}
    scheduler = d3ds.attach(
        module, A, optimizer=optimizer, store=tmp_path, collate_fn=values_of, **sizes
    )
    steps = scheduler.by_step() if style == "by_step" else zip(*[iter(scheduler)] * 4, strict=True)
    for batches in steps:
        for batch in batches:
            (module(batch).square().mean() / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_ramped(tmp_path, torch.nn.utils.parameters_to_vector(module.parameters()).detach())


@isolated
def ramp_on_deepspeed(store, stage):
    import deepspeed

    module = network()
    config = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}
    config |= {"zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 400}
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    for batch in d3ds.attach(
        engine, A, store=store, collate_fn=values_of, batch_ramp=RAMP, steps=8
    ):
        engine.backward(engine(batch).square().mean())
        engine.step()
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().numpy()


@pytest.mark.parametrize("stage", [0, 2])
def test_a_ramp_on_deepspeed(ranks, tmp_path, stage):
    assert_ramped(tmp_path, ranks[2].first(ramp_on_deepspeed, tmp_path, stage))


def rows(first, count):
    return [{"input_ids": [1 + n // 19, 1 + n % 19, 3][: 2 + n % 2]} for n in range(first, count)]


@isolated
def trainer_run(folder, schedule, resume=None, **keywords):
    args = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    args |= {"max_grad_norm": 0, "save_strategy": "steps", "save_steps": 3} | keywords.pop("args")
    trainer = make_trainer(folder, copy.deepcopy(schedule), args=args, **keywords)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().numpy()


def assert_trained_as_the_ledger_says(folder, weights, data):
    def loss_of(module, ids):
        return module(**collate([data[n] for n in ids])).loss

    np.testing.assert_allclose(
        weights, plain_weights(samples_of(folder), model(), loss_of), atol=1e-5
    )


def test_a_ramp_in_trainer(ranks, tmp_path):
    keywords = {"args": {"max_steps": 8, "per_device_train_batch_size": 4}}
    schedule, keywords["train_dataset"] = {"policy": "balance", "batch_ramp": RAMP}, rows(0, 50)
    weights = ranks[2].first(trainer_run, tmp_path, schedule, **keywords)
    assert list(map(len, samples_of(tmp_path))) == RAMPED
    assert_trained_as_the_ledger_says(tmp_path, weights, rows(0, 50))
    resumed = ranks[2].first(trainer_run, tmp_path, schedule, 3, **keywords)
    np.testing.assert_equal(resumed, weights)


@pytest.mark.parametrize("change", ["exclude", "added", "batch size"])
def test_an_amendment_in_trainer_ends_with_the_epoch(ranks, tmp_path, change):
    length = {"max_steps": -1, "num_train_epochs": 1}
    sources, schedule = {"a": rows(0, 48), "b": rows(48, 96)}, {"policy": "balance"}
    ranks[2].run(trainer_run, tmp_path, schedule, args=length, train_dataset=sources)
    before, expected, args = samples_of(tmp_path), set(range(96)), dict(length)
    if change == "exclude":  # both samples that were trained, and some that were not
        schedule["exclude"] = before[1] + before[7]
        expected -= set(before[7])
    elif change == "added":
        sources, expected = {"c": rows(96, 112)} | sources, set(range(112))
    else:
        args["per_device_train_batch_size"] = 6

    weights = ranks[2].first(
        trainer_run, tmp_path, schedule | {"amend": True}, 3, args=args, train_dataset=sources
    )

    ledger = samples_of(tmp_path)
    assert ledger[:3] == before[:3]
    assert sorted(flat(ledger)) == sorted(expected)
    assert_trained_as_the_ledger_says(tmp_path, weights, rows(0, 112))
    shown = cli("show", tmp_path / "rewound" / "1", "--step", 12).splitlines()
    assert [json.loads(line)["sample"] for line in shown] == before[11]
    if change == "exclude":  # a later resume needs no flag, and ends at the same step
        ranks[2].run(trainer_run, tmp_path, schedule, 9, args=args, train_dataset=sources)
        assert samples_of(tmp_path) == ledger


def test_trainer_gives_the_text_of_each_piece_of_a_context_ramp(ranks, tmp_path):
    from datasets import Dataset

    data = [[1 + (start + n) % 10 for n in range(16)] for start in range(200)]
    data[37] = [19, 3, 15, 1, 12, 17, 7, 18, 2, 11, 16, 5, 14, 13, 19, 4]
    args = {"max_steps": 50, "learning_rate": 0.03, "optim": "adamw_torch", "save_strategy": "no"}
    schedule = {"policy": "shuffle", "context_ramp": {"start": 8, "steps": 50}}
    dataset = Dataset.from_dict({"input_ids": data})
    ranks[1].run(trainer_run, tmp_path, schedule, args=args, kind="trl", train_dataset=dataset)

    def expected(entry):
        return " ".join(map(str, data[entry["index"]][8 * entry["piece"] :][:8]))

    shown = [json.loads(line) for line in cli("show", tmp_path, "--step", 2).splitlines()]
    assert len(shown) == 8
    assert [entry["text"] for entry in shown] == list(map(expected, shown))
    [blamed] = map(json.loads, cli("spikes", tmp_path).splitlines())
    assert (blamed["index"], blamed["text"]) == (37, expected(blamed))
