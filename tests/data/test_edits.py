"""An edit is noticed wherever it lies: in a token file, or in a user's dataset."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import d3ds
from d3ds.config.data import DataConfig
from d3ds.data.samples import scores
from d3ds.data.tokens import cache, hashing
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from d3ds.incident.samples import checksum_share, record_sources
from d3ds.loading import checksums

datasets = pytest.importorskip("datasets")


def checksum(dataset):
    return checksums.checksums([dataset])[0]


def write_ids(path, blocks, seed=0):
    np.random.default_rng(seed).integers(0, 256, blocks * 2**9).astype("<u2").tofile(path)
    return path


def edit(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        old = file.read(1)
        file.seek(at)
        file.write(bytes([old[0] ^ 1]))


def test_one_token_of_a_file_of_many_blocks(parts, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_BLOCK_BYTES", 2**10)
    path, store = write_ids(tmp_path / "ids.bin", 10_000), tmp_path / "store"
    (store / "log").mkdir(parents=True)
    opened = parts(path, seq_len=512)
    settings = DataConfig.parse({"train": str(path)}), load_tokenizer("bytes")
    record_sources(store, opened, *settings)
    scores.write_per_sample(tmp_path / "scores.npz", "scores", opened, np.zeros(10_000))
    (tmp_path / "moved").mkdir()
    path = path.rename(tmp_path / "moved" / path.name)
    record_sources(store, parts(path, seq_len=512), *settings)  # a move is no edit

    edit(path, 2 * random.Random(0).randrange(2**9 * 10_000))
    edited = parts(path, seq_len=512)
    assert edited[0].fingerprint == opened[0].fingerprint
    with pytest.raises(D3dsError, match=r"ids\.bin has changed"):
        record_sources(store, edited, *settings)
    with pytest.raises(D3dsError, match="'ids' has been edited since"):
        scores.read_per_sample(tmp_path / "scores.npz", "scores", edited)


def test_each_file_is_read_whole_by_one_rank_and_only_once(parts, tmp_path, monkeypatch):
    def counting(files, dtype, blocks):
        read.extend(files if blocks == hashing.WHOLE else ())
        return hashing.hash_files(files, dtype, blocks)

    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    monkeypatch.setattr(cache, "hash_files", counting)
    read, paths = [], [write_ids(tmp_path / f"{n}.bin", 2, n) for n in range(4)]
    opened = parts(*paths)
    assert not read
    checksum_share(opened, 1, 2)
    assert sorted(read) == paths[1::2]
    checksum_share(parts(*paths), 0, 1)
    assert sorted(read) == paths


def random_rows(generator):
    def row():
        ids = [generator.randrange(50) for _ in range(generator.randint(1, 5))]
        turns = [{"role": "user", "content": generator.choice(["a", "é", None])} for _ in ids]
        return {"input_ids": ids, "turns": turns, "kept": generator.choice([True, False, None])}

    return [row() for _ in range(generator.randint(30, 90))]


@pytest.mark.parametrize("seed", range(4))
def test_a_hugging_face_dataset_counts_by_its_values_alone(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_ROWS", 7)
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    generator, make = random.Random(seed), datasets.Dataset.from_list
    rows = random_rows(generator)
    expected, cut = checksum(whole := make(rows)), generator.randrange(9, 20)
    whole.save_to_disk(tmp_path / "saved", num_shards=3)
    alike = [
        whole.with_format("torch"),
        datasets.concatenate_datasets([whole.take(cut), whole.skip(cut)]),
        make(rows[::-1]).select(range(len(rows) - 1, -1, -1)),
        *(datasets.load_from_disk(tmp_path / "saved") for _ in range(2)),
    ]
    assert {checksum(dataset) for dataset in alike} == {expected}

    row, found = generator.choice(rows), {expected, checksum(alike[-1].shuffle(seed=0))}
    for change in (
        lambda: row["input_ids"].append(1),
        lambda: row["turns"][0].update(content="b"),
        lambda: row.update(kept=None if row["kept"] is False else False),
        lambda: rows[1]["input_ids"].insert(0, rows[0]["input_ids"].pop()),
    ):
        change()
        found.add(checksum(make(rows)))
    assert len(found) == 6


KINDS = {
    "hugging face": lambda rows: datasets.Dataset.from_dict({"input_ids": rows.tolist()}),
    "list": lambda rows: [{"input_ids": row} for row in rows.tolist()],
    "tensors": lambda rows: TensorDataset(torch.tensor(rows)),
    "subset": lambda rows: Subset(KINDS["hugging face"](rows), range(50, 900)),
    "joined": lambda rows: ConcatDataset([KINDS["list"](rows[:5]), KINDS["list"](rows)]),
    "sources": lambda rows: {"a": KINDS["list"](rows[:5]), "b": KINDS["hugging face"](rows)},
}


def attach(dataset, **keywords):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    keywords |= {"optimizer": optimizer, "batch_size": 4, "policy": "shuffle"}
    return d3ds.attach(model, dataset, **keywords)


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_attach_refuses_the_state_of_an_edited_dataset(make):
    rows = np.random.default_rng(0).integers(0, 50, (1000, 8))
    state = attach(make(rows)).state_dict()
    attach(make(rows)).load_state_dict(state)
    rows[111, 3] += 1
    with pytest.raises(D3dsError, match=r"the dataset '\w+' has changed"):
        attach(make(rows)).load_state_dict(state)


def checksum_on_rank():
    return checksum([[n, n + 1] for n in range(5000)])


def test_any_number_of_ranks_gives_the_same_checksum(ranks):
    assert ranks[2].run(checksum_on_rank) == [checksum_on_rank()] * 2


@pytest.mark.parametrize("values", [np.linspace(0, 1, 8), np.arange(8), np.full(8, np.nan)])
def test_a_selection_is_no_list_of_scores_or_ids(values, parts, write, tmp_path):
    opened = parts(write("a.txt", "x" * 31), seq_len=4)
    np.save(tmp_path / "kept.npy", values)
    with pytest.raises(D3dsError, match=r"kept\.npy holds other numbers than 0 and 1"):
        scores.read_per_sample(tmp_path / "kept.npy", "selection", opened)
    with pytest.raises(D3dsError, match=r"order\.subset holds other numbers than 0 and 1"):
        attach(list(range(8)), order={"subset": values})
    np.save(tmp_path / "kept.npy", np.arange(8) % 2)
    assert scores.read_per_sample(tmp_path / "kept.npy", "selection", opened).sum() == 4
