"""The real `datasets` on local folders, and on a stand-in for the hub at the loopback address."""

import os
import subprocess
import sys

import pyarrow as pa
import pytest

from d3ds.data.tokens.token_file import open_token_file
from d3ds.errors import D3dsError
from tests.support.hub import local_hub

datasets = pytest.importorskip("datasets")

TEXT = [{"text": f"document number {n}"} for n in range(12)]
WORDS = [record["text"] for record in TEXT]
CARD = """---
configs:
- config_name: web
  default: true
  data_files:
  - {split: train, path: "web/train-*"}
  - {split: test, path: web/test.jsonl}
- config_name: more
  data_files: more/a.jsonl
---
"""


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def repository(write):
    write("repo/web/train-0.jsonl", TEXT[:4])
    write("repo/web/train-1.jsonl", TEXT[4:8])
    write("repo/web/test.jsonl", TEXT[8:10])
    write("repo/more/a.jsonl", TEXT[10:])
    return write("repo/README.md", CARD).parent


def test_a_saved_dataset_gives_its_rows_and_no_cached_ones(parts, texts, tmp_path):
    datasets.Dataset.from_list(TEXT).save_to_disk("all/set", num_shards=3)
    datasets.load_from_disk("all/set").map(lambda row: {"text": "mapped"})
    assert list(tmp_path.glob("all/set/cache-*.arrow"))
    for source in ("all/set", "all/*", "all", "all/set/*"):
        assert texts(source) == WORDS
    assert [part.name for part in parts("all/set")] == ["set"]
    shard = tmp_path / "all/set/data-00001-of-00003.arrow"
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(D3dsError, match=r"00003\.arrow: this Arrow file is cut short"):
        texts("all/set")
    shard.unlink()
    with pytest.raises(D3dsError, match=r"the dataset lacks .*00001-of"):
        texts("all/set")


def test_a_split_is_chosen_and_never_guessed_for_validation(texts):
    from d3ds.config.data import DataConfig
    from d3ds.data.samples.corpus import open_parts

    splits = {"train": TEXT[:9], "test": TEXT[9:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk("set")
    assert texts("set") == WORDS[:9]
    assert texts({"path": "set", "split": "test"}) == texts("set/test") == WORDS[9:]
    with pytest.raises(D3dsError, match="has no split 'tset'; did you mean 'test'"):
        texts({"path": "set", "split": "tset"})
    data = DataConfig.parse({"train": "set", "valid": "set"})
    with pytest.raises(D3dsError, match="has the splits train, test"):
        open_parts(data.valid, data, None, vocab_size=257)


def test_conversations_have_the_same_tokens_in_any_container(write, parts):
    turns = [{"role": "user", "content": "Q?", "name": "me"}, {"role": "assistant", "content": "A"}]
    records = [{"messages": turns}, {"messages": turns * 2}]
    datasets.Dataset.from_list(records).save_to_disk("set")
    as_json = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(records, as_json).save_to_disk("mixed")
    table = pa.Table.from_pylist(records)
    with pa.ipc.new_file("file.arrow", table.schema) as file:
        file.write(table)
    sources = ("set", "mixed", "file.arrow", write("a.jsonl", records))
    assert len({parts(source, seq_len=200)[0].fingerprint for source in sources}) == 1


def test_a_folder_with_a_card_gives_what_load_dataset_gives(repository, write, texts):
    write("lines/train.txt", "one line\nanother\n")
    for path, config, split in [
        ("repo", None, "test"),
        ("repo", "web", "train"),
        ("repo", "more", "train"),
        ("lines", None, "train"),
    ]:
        expected = list(datasets.load_dataset(path, config, split=split)["text"])
        assert texts({"path": path, "config": config, "split": split}) == expected
    with pytest.raises(D3dsError, match=r"BuilderConfig 'wbe' not found. Available: \['web'"):
        texts({"path": "repo", "config": "wbe"})


def test_only_what_cannot_be_a_path_is_looked_for_on_the_hub(repository, texts):
    with pytest.raises(
        D3dsError, match=r"there is no such file, and .*Couldn't reach 'owner/name'"
    ):
        texts("owner/name")
    for typo in ("repo/wbe", "rpeo/a.jsonl", "rpeo"):
        with pytest.raises(D3dsError, match=r"there is no such file$"):
            texts(typo)


CLIENT = """
import sys
import datasets
from d3ds.cli import d3ds

def only_loopback(event, details):
    assert event != "socket.getaddrinfo" or details[0] == "127.0.0.1", details

sys.addaudithook(only_loopback)
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
for number, words in enumerate(sys.argv[1:]):
    arguments = ["prepare", *words.split(), f"--output={number}", "--tokenizer=bytes"]
    d3ds(arguments, standalone_mode=False)
"""


def test_a_name_and_a_url_on_a_hub(repository, tmp_path):
    expected = {
        "owner/name": WORDS[:8],
        "owner/name --revision v1": WORDS[:4],
        "owner/name --split test": WORDS[8:10],
        "owner/name --config more": WORDS[10:],
        "hf://datasets/owner/name/web/train-*.jsonl": WORDS[:8],
        "hf://datasets/owner/name@v1/**/train-*": WORDS[:4],
    }
    with local_hub(repository) as hub:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": "home"}
        environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
        subprocess.run([sys.executable, "-c", CLIENT, *expected], env=environment, check=True)
    for number, words in enumerate(expected.values()):
        tokens = open_token_file(tmp_path / str(number)).tokens[:].tolist()
        assert tokens == [token for word in words for token in (*word.encode(), 256)]
