"""Data in a bucket, on a real minio server at the loopback address."""

import gc
import gzip
import json
import os
import shlex
import shutil
import threading
import time
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from d3ds.bench.figures import Options
from d3ds.bench.local_s3 import NO_MINIO, Relay, client_settings, find_minio, local_s3
from d3ds.bench.suite import run_here
from d3ds.config.loading import load_config
from d3ds.data.readers.sources import find_shards
from d3ds.data.remote import access, ranges, url
from d3ds.data.samples import prefetch
from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.prefetch import read_samples
from d3ds.data.samples.targets import read_targets
from d3ds.errors import D3dsError
from d3ds.order.context import spread
from d3ds.rows import codes_of, samples_of
from tests.support.chats import reasoned, source, with_tokens
from tests.support.runs import assert_identical, cli, train_on_rank, write_config

pytestmark = pytest.mark.skipif(find_minio() is None, reason=NO_MINIO)

TEXT = [{"text": f"document number {n}"} for n in range(40)]
CHAT = [{"question": "Q?" * n, "answer": "A" * n} for n in range(1, 20)]


class CuttingRelay(Relay):
    """Counts requests. With `cut_every`, every so many answers end halfway through a piece."""

    cut_every = requests = cuts = 0
    connection = threading.local()

    def ask(self, server, request):
        with self._lock:
            self.requests += 1
            self.connection.is_doomed = self.cut_every and self.requests % self.cut_every == 0
        super().ask(server, request)

    def answer(self, client, piece):
        if not self.connection.is_doomed:
            return super().answer(client, piece)
        with self._lock:
            self.cuts += 1
        client.sendall(piece[: len(piece) // 2])
        raise ConnectionAbortedError


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with local_s3(tmp_path_factory.mktemp("minio"), CuttingRelay) as server:
        with client_settings(server.environment()):
            server.uploader().mkdir("data")
        yield server


@pytest.fixture(autouse=True)
def _client(server):
    with client_settings(server.environment()):
        yield
    server.relay.delay = server.relay.cut_every = 0
    ranges.ranges.reset()


@pytest.fixture
def upload(server, tmp_path):
    """Copies the files of a folder to the bucket, and gives its URL there."""
    uploader = server.uploader()

    def upload(folder):
        there = f"data/{tmp_path.name}/{folder.name}"
        files = (path for path in folder.rglob("*") if path.is_file())
        uploader.pipe({f"{there}/{p.relative_to(folder)}": p.read_bytes() for p in files})
        return f"s3://{there}"

    return upload


def view(parts):
    def sample(one):
        return [np.asarray(field).tolist() for field in vars(one).values()]

    return [
        (p.name, p.fingerprint, p.stats, list(map(sample, read_samples(p, range(len(p))))))
        for p in parts
    ]


def random_tokens(write, name, count, seed=0):
    tokens = np.random.default_rng(seed).integers(257, size=count, dtype="<u2")
    return write(name, tokens.tobytes()), tokens


def test_globs_and_folders_give_what_they_give_on_a_disk(write, parts, upload, tmp_path):
    for name in (
        "a.jsonl",
        "a-b/c.jsonl",
        "a/b.jsonl",
        "a/z/é x.jsonl",
        "a.bak/a.jsonl",
        ".h/a.jsonl",
    ):
        write(f"set/{name}", [{"text": f"this is {name}"}])
    write("set/b.jsonl.gz", gzip.compress(b'{"text": "compressed"}\n'))
    write("set/b.jsonl~", TEXT)
    write("set/empty.jsonl", "")
    write("set/notes/1.txt", "plain text")
    write("set/notes/2.txt", "more of it")
    pa.parquet.write_table(pa.Table.from_pylist(TEXT), tmp_path / "set/c.parquet")
    there = upload(tmp_path / "set")
    for end in (
        "",
        "/",
        "/*",
        "/**",
        "/**/*.jsonl",
        "/a*/?.jsonl",
        "/[bc].*",
        "/notes",
        "/a.jsonl",
    ):
        assert view(parts(there + end)) == view(parts(f"{tmp_path}/set{end}")), end
    for end, message in [("/x.jsonl", "there is no such file"), ("/x/*", "no file matches")]:
        with pytest.raises(D3dsError, match=message):
            parts(there + end)
    with pytest.raises(D3dsError, match=r"s3://absent/a\.jsonl: there is no such file"):
        parts("s3://absent/a.jsonl")


def test_text_is_fetched_once_and_a_change_is_seen_without_fetching(
    server, write, texts, upload, monkeypatch
):
    monkeypatch.setattr(url, "BLOCK_BYTES", 2**16)
    records = [{"text": f"{n:0200}"} for n in range(2000)]
    path = write("set/a.jsonl", records)
    there, size = upload(path.parent), path.stat().st_size
    for least, most in [(size, 1.05 * size), (0, 0.02 * size)]:
        before = server.relay.bytes_fetched
        assert texts(there) == [record["text"] for record in records]
        assert least <= server.relay.bytes_fetched - before < most
    upload(write("set/a.jsonl", records[::-1]).parent)
    assert texts(there)[0] == records[-1]["text"]


@pytest.mark.parametrize(
    ("records", "settings"),
    [(TEXT, {}), (TEXT, {"separate_documents": True}), (CHAT, {"packing": True})],
)
def test_a_prefix_is_read_in_place(write, parts, upload, tmp_path, records, settings):
    there = upload(write("text/a.jsonl", records).parent)
    cli("prepare", f"{there}/*", "--output", tmp_path / "set/out", "--tokenizer", "bytes")
    expected = view(parts(tmp_path / "set/out", seq_len=128, **settings))
    shutil.rmtree(tmp_path / ".cache", ignore_errors=True)
    there = upload(tmp_path / "set")
    for end in ("/out", "/out.idx", "/o*", "/ou?", ""):
        assert view(parts(there + end, seq_len=128, **settings)) == expected
    assert not list(tmp_path.glob(".cache/**/*.bin"))
    tokens = tmp_path / "set/out.bin"
    tokens.write_bytes(b"x" + tokens.read_bytes()[1:])
    with pytest.raises(D3dsError, match="changed since it was prepared"):
        parts(upload(tmp_path / "set"))


def test_branches_are_read_in_place_and_merged_from_a_bucket(write, parts, upload, tmp_path):
    qwen = with_tokens(tmp_path / "qwen", source("qwen3"))
    path = write("a.jsonl", [{"messages": reasoned(seed)} for seed in range(6)])
    cli("prepare", path, "--output", tmp_path / "set/out", "--tokenizer", qwen.name)
    there = upload(tmp_path / "set") + "/out"
    cli("prepare", there, "--output", tmp_path / "merged/out", "--tokenizer", qwen.name)
    local, remote, merged = (
        view(parts(prefix, tokenizer=qwen, seq_len=600))
        for prefix in (tmp_path / "set/out", there, tmp_path / "merged/out")
    )
    assert remote == local == merged
    assert local[0][2].branched == 4


def test_a_large_megatron_file_has_one_fingerprint_in_both_places(write, parts, upload, tmp_path):
    random_tokens(write, "a.bin", 2**20)
    cli("prepare", tmp_path / "a.bin", "--output", tmp_path / "set/a", "--tokenizer", "bytes")
    (tmp_path / "set/a.manifest").unlink()
    [here], [there] = parts(tmp_path / "set/a"), parts(upload(tmp_path / "set") + "/a")
    assert (here.fingerprint, here.stats) == (there.fingerprint, there.stats)
    np.testing.assert_equal(here[-1].input_ids, there[-1].input_ids)


def test_only_the_samples_are_fetched_into_a_bounded_cache(
    server, write, parts, upload, monkeypatch
):
    monkeypatch.setattr(ranges, "CACHE_BYTES", 2**20)
    ranges.ranges.reset()
    monkeypatch.setattr(prefetch, "SAMPLES_AHEAD", 16)
    path, tokens = random_tokens(write, "set/a.npy", 2**23)
    there, before = upload(path.parent), server.relay.bytes_fetched
    corpus = Corpus(parts(there, seq_len=4096))
    assert server.relay.bytes_fetched - before < 1.2 * 2**20
    ids, before = (
        np.random.default_rng(0).permutation(len(corpus))[:150],
        server.relay.bytes_fetched,
    )
    found, _, _ = read_targets(corpus, ids)
    np.testing.assert_equal(found, tokens.reshape(-1, 4096)[ids].ravel())
    assert 1 < (server.relay.bytes_fetched - before) / (2 * found.size) < 1.15
    assert 2**19 < ranges.ranges.fetches.currsize <= 2**20


def test_the_pieces_of_a_context_ramp_cost_what_their_samples_do(server, write, parts, upload):
    path, tokens = random_tokens(write, "set/a.npy", 2**20)
    corpus = Corpus(parts(upload(path.parent), seq_len=2048))
    samples = np.random.default_rng(0).permutation(len(corpus))[:24].reshape(12, 2)
    pieces, before = spread(samples, 256, key=0).ravel(), server.relay.bytes_fetched
    found, _, _ = read_targets(corpus, pieces)
    wanted = tokens.reshape(-1, 256, 8)[samples_of(pieces), codes_of(pieces) - 256]
    np.testing.assert_equal(found, wanted.ravel())
    assert 1 < (server.relay.bytes_fetched - before) / (2 * found.size) < 1.3


def test_samples_are_asked_for_before_they_are_needed(write, parts, upload, monkeypatch):
    [part] = parts(upload(random_tokens(write, "set/a.bin", 64)[0].parent))
    together, read_range = threading.Barrier(8, timeout=30), ranges.read_range

    def once_all_have_asked(*arguments, **keywords):
        together.wait()
        return read_range(*arguments, **keywords)

    monkeypatch.setattr(ranges, "read_range", once_all_have_asked)
    assert len(list(read_samples(part, range(8)))) == 8


def test_an_object_that_is_replaced_or_deleted_in_use_is_not_misread(server, write, parts, upload):
    there = upload(random_tokens(write, "set/a.bin", 64)[0].parent)
    [part] = parts(there)
    upload(random_tokens(write, "set/a.bin", 64, seed=1)[0].parent)
    with pytest.raises(D3dsError, match=r"a\.bin: the file has changed while it was in use"):
        list(read_samples(part, range(8)))
    server.uploader().rm(f"{there}/a.bin")
    with pytest.raises(D3dsError, match=r"a\.bin: there is no such file"):
        part[9]


def test_cut_connections_lose_no_file_and_no_byte(server, write, parts, upload, tmp_path):
    for number in range(3):
        write(f"text/{number}/a.jsonl", TEXT[number:])
    random_tokens(write, "tokens/a.bin", 2**14)
    here = [f"{tmp_path}/text/*/*.jsonl", tmp_path / "tokens"]
    there = [upload(tmp_path / "text") + "/*/*.jsonl", upload(tmp_path / "tokens")]
    server.relay.cut_every, before = 4, server.relay.cuts
    for local, remote in zip(here, there, strict=True):
        assert view(parts(remote, seq_len=1024)) == view(parts(local, seq_len=1024))
    assert server.relay.cuts - before > 5


def test_over_a_thousand_objects_take_a_few_requests(server, tmp_path):
    names = [f"data/many/{number:04}.bin" for number in range(1010)]
    server.uploader().pipe(dict.fromkeys(names, b"a\0"), batch_size=16)
    before = server.relay.requests
    shards = find_shards("s3://data/many/*.bin")
    assert [str(shard.origin) for shard in shards] == [f"s3://{name}" for name in names]
    assert server.relay.requests - before < 10


def test_a_saved_dataset_and_a_file_to_order_can_lie_in_a_bucket(write, texts, upload, tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": TEXT, "test": TEXT[:1]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(tmp_path / "set")
    assert texts(upload(tmp_path / "set")) == [record["text"] for record in TEXT]
    there = upload(write("lines/a.jsonl", [{"s": 2}, {"s": 1}]).parent)
    cli("order", f"{there}/a.jsonl", tmp_path / "out", "--method=sort", "--score-field=s")
    assert (tmp_path / "out").read_text() == '{"s": 1}\n{"s": 2}\n'


def test_expired_keys_give_one_message_and_renewed_ones_are_taken_up(
    server, write, parts, upload, monkeypatch, warned
):
    def write_keys():
        keys = f"aws_access_key_id={server.key}\naws_secret_access_key={server.secret}"
        return write("keys", f"[default]\n{keys}\n")

    path, tokens = random_tokens(write, "set/a.bin", 64)
    there, old = upload(path.parent), (server.key, server.secret)
    with monkeypatch.context() as patched:
        patched.setenv("AWS_SHARED_CREDENTIALS_FILE", str(write_keys()))
        patched.delenv("AWS_ACCESS_KEY_ID")
        patched.setattr(access, "_MISTAKE_SECONDS", 0)
        [part] = parts(there)
        server.stop()
        server.key, server.secret = "renewedkey", "renewedsecret"
        restart = threading.Timer(0.2, server.start)  # the read waits out the stop
        restart.start()
        with pytest.raises(D3dsError, match=r"a\.bin: access is refused \(HTTP 403\)") as raised:
            part[0]
        restart.join()
        assert not any(secret in f"{raised.value} {warned()}" for secret in old)
        assert raised.value.__context__ is None
        write_keys()
        assert part[0].input_ids.tolist() == tokens[:4].tolist()


@pytest.mark.parametrize("lookup", ["fails", "finds nothing"])
def test_a_throttled_lookup_of_credentials_is_repeated(
    server, write, parts, upload, monkeypatch, tmp_path, lookup
):
    """Local files stand in for a role's lookup, which ends in one of these two errors."""
    path, tokens = random_tokens(write, "set/a.bin", 64)
    there, waits = upload(path.parent), []
    keys = {"Version": 1, "AccessKeyId": server.key, "SecretAccessKey": server.secret}
    profile = f"[default]\ncredential_process=cat {shlex.quote(str(tmp_path / 'keys'))}\n"

    def wait(seconds):
        waits.append(seconds)
        if len(waits) == 3:
            write("config", profile)
            write("keys", json.dumps(keys))

    with monkeypatch.context() as patched:
        for name in list(os.environ):
            if name.startswith(("AWS_ACCESS", "AWS_CONTAINER", "AWS_WEB_IDENTITY")):
                patched.delenv(name)
        assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
        patched.setenv("AWS_CONFIG_FILE", str(write("config", profile * (lookup == "fails"))))
        patched.setenv("WORLD_SIZE", "512")
        patched.setattr(access, "_MISTAKE_SECONDS", 0)
        patched.setattr(access, "_answered", set())
        patched.setattr("tenacity.nap.time", SimpleNamespace(sleep=wait))
        [part] = parts(there)
    assert len(waits) == 3
    assert part[0].input_ids.tolist() == tokens[:4].tolist()


def train_from(environment, config, *overrides, **keywords):
    with client_settings(environment | {access.RETRY_VARIABLE: "0.2"}):
        ranges.ranges.reset()
        gc.collect()  # frees the lock of an attempt that failed, as the end of its process would
        return train_on_rank(config, *overrides, **keywords)


def train_until_the_server_stops(environment, config, overrides, folder):
    """After some steps, it waits for the test to stop the server."""
    import torch

    def wait(module, inputs):
        if getattr(module, "global_steps", 0) == 3 and not (folder / "stopped").exists():
            (folder / "waiting").touch()
            while not (folder / "stopped").exists():
                time.sleep(0.01)

    with torch.nn.modules.module.register_module_forward_pre_hook(wait):
        return train_from(environment, config, *overrides)


def test_a_run_moves_to_a_bucket_and_outlives_its_server(ranks, server, write, upload, tmp_path):
    random_tokens(write, "data/web.bin", 2**20)
    config = write_config(tmp_path, schedule={"policy": "balance"}, deepspeed="zero0")
    run, here, there = tmp_path / "run", tmp_path / "data", upload(tmp_path / "data")

    def data_in(folder):
        train = [{"path": f"{folder}/{name}", "weight": 1} for name in ("web.bin", "l*.train.*")]
        return f"data.train={json.dumps(train)}", f"data.valid={folder}/*.valid.jsonl"

    environment, launch = server.environment(), ranks[1]
    launch.run(train_from, environment, config, *data_in(here), f"output={tmp_path}/whole")
    launch.run(train_from, environment, config, *data_in(here), stop_at=2)

    def stop_server():
        while not (tmp_path / "waiting").exists() and not is_over.wait(0.01):
            pass
        server.stop()
        (tmp_path / "stopped").touch()

    is_over, stopper = threading.Event(), threading.Thread(target=stop_server)
    stopper.start()
    try:
        log = launch.first(
            train_until_the_server_stops, environment, config, data_in(there), tmp_path
        )
    finally:
        is_over.set()
        stopper.join()
        server.start()
    assert f"D3dsError: cannot read {there}/web.bin: the server has not answered" in log

    original = (here / "web.bin").read_bytes()
    write("data/web.bin", original[:70000] + b"\1\1" + original[70002:])  # between surveyed blocks
    upload(here)
    log += launch.first(train_from, environment, config, *data_in(there))
    assert f"{there}/web.bin has changed since this run began" in log
    upload(write("data/web.bin", original).parent)
    log += launch.first(train_from, environment, config, *data_in(there))
    assert "finished 12 steps" in log
    assert_identical(run, tmp_path / "whole")

    shown = [json.loads(line) for line in cli("show", run, "--step", 9).splitlines()]
    expected = cli("show", tmp_path / "whole", "--step", 9).replace(str(here), there)
    assert shown == [json.loads(line) for line in expected.splitlines()]
    files = {document["file"] for sample in shown for document in sample["documents"]}
    assert files == {f"{there}/web.bin", f"{there}/letters.train.jsonl"}
    scores = [
        json.loads(cli("eval", run, f"--task=perplexity={folder}/*.valid.jsonl"))
        for folder in (here, there)
    ]
    assert scores[0] == scores[1]
    written = log.encode() + b"".join(p.read_bytes() for p in run.rglob("*") if p.is_file())
    assert server.key.encode() not in written and server.secret.encode() not in written

    from d3ds.job.job import Job

    listed = write("exclude.jsonl", [d for sample in shown for d in sample["documents"]])
    job = Job(load_config(config, [*data_in(there), f"data.exclude={listed}"]), 1)
    assert all((job.listed[0].corpus[s["sample"]].labels == -100).all() for s in shown)


def test_the_benchmark(ranks):
    figures = ranks[1].first(run_here, "bucket", Options(quick=True))
    assert 1 < figures[2]["median"] < 10  # headers outweigh a sample of 128 bytes
