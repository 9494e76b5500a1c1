"""A job's requests to the hub do not grow with its ranks, and no rank sleeps out a rate limit."""

import os
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from d3ds.data.digest import digest_of, sampled_hash
from d3ds.data.remote.url import located
from d3ds.data.tokens.tokenizer import load_tokenizer
from tests.support.hub import hub_client, local_hub
from tests.support.runs import LLAMA, train_on_rank, write_config, write_text


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "repository").mkdir()
    with local_hub(tmp_path / "repository") as hub:
        yield hub


def train_from_hub(port, folder, config, is_own_node):
    import datasets

    rank = int(os.environ["RANK"])
    cache = folder / f"hub-{rank * is_own_node}"
    quiet = {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
    quiet |= {"HF_HUB_OFFLINE": False, "HF_DATASETS_CACHE": cache}
    with (
        hub_client(port, cache, rank),
        mock.patch.multiple(datasets.config, **quiet),
        mock.patch.dict(os.environ, {"LOCAL_RANK": "0"} if is_own_node else {}),
    ):
        return train_on_rank(config)


@pytest.mark.parametrize("is_own_node", [False, pytest.param(True, marks=pytest.mark.variant)])
def test_only_rank_0_calls_the_api_and_each_node_downloads_once(ranks, hub, tmp_path, is_own_node):
    import transformers

    pytest.importorskip("datasets")
    architecture = transformers.LlamaConfig(vocab_size=257, **LLAMA["settings"])
    transformers.LlamaForCausalLM(architecture).save_pretrained(hub.root, max_shard_size="20KB")
    load_tokenizer("bytes").save(hub.root)
    write_text(hub.root / "data" / "train.jsonl", "abc ", 9)
    write_text(hub.root / "held" / "a.jsonl", "abc ", 3)
    data = {"train": "owner/name", "valid": "hf://datasets/owner/name/held/*.jsonl"}
    sections = {"train": {"steps": 1}, "schedule": {"policy": "shuffle"}, "data": data}
    config = write_config(tmp_path, model={"name": "owner/name"}, **sections)
    log = ranks[2].first(train_from_hub, hub.server_port, tmp_path, config, is_own_node)
    assert "finished 1 steps" in log
    others = [path for rank, _, path in hub.requests if rank == "1"]
    assert not [path for path in others if path.startswith("/api/")]
    assert is_own_node or all(path.endswith(".jsonl") for path in others)
    shards = [path for _, kind, path in hub.requests if kind == "GET" and "-of-" in path]
    assert len(shards) == (1 + is_own_node) * len(list(hub.root.glob("*-of-*"))) > 1


def test_a_range_takes_one_request_at_the_listed_commit(hub, tmp_path, monkeypatch):
    content, waits = np.random.default_rng(0).bytes(99), []
    (hub.root / "a.bin").write_bytes(content)
    with hub_client(hub.server_port, tmp_path / "cache"):
        file = located("hf://datasets/owner/name/a.bin")
        # As runs of earlier releases have stored it.
        assert sampled_hash(file) == digest_of(str(file), [99, file.entry.version, False])
        hub.requests.clear()
        hub.limited = 2
        monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=waits.append))
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(time=time.time))
        assert list(file.read_blocks([7], 5)) == [content[7:12]]
    wanted = ("0", "GET", f"/datasets/owner/name/resolve/{'2' * 40}/a.bin")
    assert hub.requests == [wanted] * 3
    assert max(waits) < 1
