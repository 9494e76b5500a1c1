"""`d3ds export`, against the ledger of a real run and Megatron's own reader."""

import json

import numpy as np
import pytest

from d3ds.config.loading import load_config
from d3ds.data.tokens.token_file import open_token_file
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from tests.support.neighbours import run_example
from tests.support.runs import LLAMA, cli, samples_of, train_on_rank, write_chats, write_config


@pytest.mark.parametrize(
    "overrides",
    [
        ["schedule.policy=balance"],
        ["schedule.policy=shuffle", "order={method: fold, score: length}"],
    ],
    ids=["balance", "a static order"],
)
def test_a_config_exports_the_order_that_it_trains_in(ranks, tmp_path, overrides):
    config, run = write_config(tmp_path), tmp_path / "run"
    options = [f"--set={override}" for override in overrides]
    printed = cli("export", config, "--index", tmp_path / "planned.npy", *options)
    assert json.loads(printed) == {"steps": 12, "samples": 48}
    ranks[1].run(train_on_rank, config, *overrides)
    assert np.load(tmp_path / "planned.npy").tolist() == samples_of(run)
    cli("export", run / "sketches.zarr", "--index", tmp_path / "trained.txt")
    assert np.loadtxt(tmp_path / "trained.txt").reshape(12, 4).tolist() == samples_of(run)


def test_the_token_file_holds_the_samples_in_order_for_any_reader(ranks, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    config, run = write_config(tmp_path, data={"shift_cuts": False}), tmp_path / "run"
    ranks[1].run(train_on_rank, config)
    cli("export", run, "--tokens", tmp_path / "ordered")
    lines = [
        json.loads(line)["text"]
        for name in ("letters", "digits")
        for line in (tmp_path / "data" / f"{name}.train.jsonl").read_text().splitlines()
    ]
    tokenizer, file = Job(load_config(config), 1).tokenizer, IndexedDataset(f"{tmp_path}/ordered")
    wanted = tokenizer.encode([lines[index] for step in samples_of(run) for index in step])
    np.testing.assert_equal([file[n] for n in range(len(file))], wanted)
    assert (
        ranks[1].first(run_example, "any_trainer", tmp_path / "ordered.bin", 16, 4)[:8]
        == "step 12:"
    )

    with (tmp_path / "data" / "digits.train.jsonl").open("a") as changed:
        changed.write(json.dumps({"text": "0" * 15}) + "\n")
    with pytest.raises(D3dsError, match="'digits' is gone or edited"):
        cli("export", run, "--tokens", tmp_path / "other")


def test_stages_of_packed_conversations_keep_their_masks(tmp_path):
    stages = [
        {"name": name, "data": {"train": [write_chats(tmp_path / f"{name}.jsonl", 30, seed)]}}
        for seed, name in enumerate(["first", "second"])
    ]
    sections = {"data": {"seq_len": 200, "packing": True, "valid": []}, "train": {"steps": 2}}
    config = write_config(
        tmp_path, model=LLAMA, stages=stages, schedule={"policy": "balance"}, **sections
    )
    cli("export", config, "--tokens", tmp_path / "all")
    samples = []
    for stage in Job(load_config(config), 1).listed:
        cli("export", config, "--stage", stage.name, "--index", tmp_path / f"{stage.name}.npy")
        samples += [stage.corpus[i] for i in np.load(tmp_path / f"{stage.name}.npy").ravel()]
    file = open_token_file(tmp_path / "all")
    labels = np.where(file.mask[:], file.tokens[:].astype(int), -100)
    assert labels.tolist() == [label for sample in samples for label in sample.labels]
    assert len(file.index.lengths) == sum((s.position_ids == 0).sum() for s in samples) > 16
    with pytest.raises(D3dsError, match="give --stage: first, second"):
        cli("export", config, "--index", tmp_path / "both.npy")


def test_refusals_write_nothing(tmp_path):
    config = write_config(tmp_path)
    before = sorted(tmp_path.iterdir())
    for arguments, cause in [
        ([config, "--index", tmp_path / "a.npy"], r"d3 \(secant, rsr\) cannot be planned"),
        ([config, "--index", config], "config.yaml exists"),
        ([tmp_path / "data", "--index", tmp_path / "a.npy"], "is not a d3ds run"),
        ([tmp_path / "data", "--tokens", tmp_path / "a"], "--tokens needs a config or a run"),
    ]:
        with pytest.raises(D3dsError, match=cause):
            cli("export", *arguments)
    assert sorted(tmp_path.iterdir()) == before
