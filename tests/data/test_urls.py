"""What a URL may hold, and files on a plain web server."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from d3ds.config.data import DataConfig
from d3ds.data.readers.sources import find_shards
from d3ds.data.remote import access, url
from d3ds.errors import D3dsError
from d3ds.evaluation.request import Scoring

TEXT = [{"text": f"document number {n}"} for n in range(40)]


@pytest.mark.parametrize(
    "text",
    [
        "https://me:SECRET@127.0.0.1:1/a.jsonl",
        "https://SECRET@127.0.0.1:1/a.jsonl",
        "https://me:SEC/RET+SECRET@127.0.0.1:1/a.jsonl",
        "https://127.0.0.1:1/a.jsonl?X-Amz-Signature=SECRET",
        " HTTPS://127.0.0.1:1/a.jsonl?token=SECRET",
        "https://127.0.0.1:1/a.jsonl?SECRET",
        "https://127.0.0.1:1/get?SECRET.SECRET.SECRETSECRET",
        "https://127.0.0.1:1/my file?SECRET",
        "https://127.0.0.1:1/get#SECRET",
        "https://me:SECRET?#SECRET@127.0.0.1:1/a.jsonl",
        "https://me:1234@127.0.0.1:1/SECRET",
        "s3://KEY:/SECRET@bucket/a.jsonl",
        "s3://bucket/a.jsonl?SECRET",
        "simplecache::https://me:SECRET@127.0.0.1:1/a.jsonl",
        "zip://a.jsonl::https://127.0.0.1:1/a?SECRET",
    ],
)
def test_a_url_with_a_secret_is_refused_without_being_repeated(write, parts, text):
    from d3ds.data.samples.exclusions import Exclusions

    for attempt in (
        lambda: DataConfig.parse({"train": "a", "valid": [{"path": text}]}),
        lambda: find_shards(text),
        Scoring(tasks=(f"perplexity={text}",)).check,
        lambda: Exclusions([write("list.jsonl", [{"file": text, "line": 1}])], None),
    ):
        with pytest.raises(D3dsError, match="must not hold a password or a query") as raised:
            attempt()
        assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        *("hf://datasets/a/b@v1/*.jsonl", "s3://b/year=2024/?.json", "http://[::1]:80/a@b"),
        *("s3://b/run-?/c#/a", "http://127.0.0.1:1/part-??.jsonl.gz", "http://127.0.0.1:1"),
    ],
)
def test_other_urls_are_kept_as_they_are(text):
    assert str(url.located(text)) == text


def test_what_cannot_be_a_url_says_so():
    with pytest.raises(D3dsError, match="URLs that begin with s3://"):
        find_shards("ftp://127.0.0.1:1/a")
    with pytest.raises(D3dsError, match="cache: this must be on a disk"):
        DataConfig.parse({"train": "a", "cache": "s3://bucket/cache"})


class Handler(SimpleHTTPRequestHandler):
    """Python's own server, which lists folders and sends no ranges."""

    def send_head(self):
        if self.server.faults:
            return self.send_error(self.server.faults.pop())
        return super().send_head()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.faults, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_web_server_gives_what_its_disk_gives(server, write, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(url, "BLOCK_BYTES", 256)
    for number, name in enumerate(["a.jsonl", "b/é c.jsonl", "b/z.jsonl"]):
        write(f"set/{name}", TEXT[number:])
    for end in (
        "set",
        "set/*.jsonl",
        "set/**/*.jsonl",
        "set/b/é c.jsonl",
        "set/*/é*",
        "set/?.jsonl",
    ):
        server.faults += [503] * 3
        assert texts(f"{server.url}/{end}") == texts(tmp_path / end), end
    assert texts(f"file://{tmp_path}/set") == texts(tmp_path / "set")


def test_each_fault_of_a_web_server_has_its_message(server, write, parts, monkeypatch):
    monkeypatch.setenv(access.RETRY_VARIABLE, "0")
    write("a.jsonl", TEXT)
    write("b.bin", b"a\0b\0" * 64)
    for status, message in [(404, "no such file"), (401, "is refused"), (500, "not answered")]:
        server.faults[:] = [status] * 20
        with pytest.raises(D3dsError, match=message):
            parts(f"{server.url}/a.jsonl")
    server.faults.clear()
    [part] = parts(f"{server.url}/b.bin")
    with pytest.raises(D3dsError, match="does not send parts of files"):
        part[1]
    write("b.bin", b"c\0d\0" * 65)
    with pytest.raises(D3dsError, match="changed while it was in use"):
        part[0]


def test_clients_that_are_throttled_together_come_back_apart(server, write, monkeypatch):
    """Even their first request is repeated for long, since a 429 shows the address to be right."""
    write("a.jsonl", TEXT)
    waits = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr(access, "_MISTAKE_SECONDS", 0)
    for _ in range(4):
        monkeypatch.setattr(access, "_answered", set())
        server.faults += [429] * 8
        assert url.located(f"{server.url}/a.jsonl").is_file()
    assert len(set(waits)) == len(waits) >= 16


def test_no_range_of_a_replaced_file_is_handed_out(server, write):
    write("a.bin", b"old" * 9)
    file = url.located(f"{server.url}/a.bin")
    assert access.read_range(str(file), file.entry, 0, 3) == b"old"
    write("a.bin", b"new" * 10)
    with pytest.raises(D3dsError, match="changed while it was in use"):
        access.read_range(str(file), file.entry, 0, 3)
