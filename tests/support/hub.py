"""A stand-in for the Hugging Face hub at the loopback address, with one repository: owner/name."""

import hashlib
import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's API as reading takes. The tag v1 lacks the second shard."""

    def do_GET(self):
        self.server.requests.append((self.headers.get("X-Rank"), self.command, self.path))
        if self.server.limited and "Range" in self.headers:
            self.server.limited -= 1
            return self.answer(b"", "", 429)
        route = unquote(self.path.partition("?")[0]).partition("/owner/name")[2].strip("/")
        kind, revision, name = [*route.split("/", 2), "", ""][:3]
        commit = "1" * 40 if revision in ("v1", "1" * 40) else "2" * 40
        root = self.server.root
        paths = [p for p in root.rglob("*") if commit[0] == "2" or p.name != "train-1.jsonl"]
        if kind in ("", "revision"):
            return self.answer(json.dumps({"id": "owner/name", "sha": commit}).encode(), commit)
        if kind == "tree":
            is_deep = "recursive=true" in self.path.lower()
            inside = [p for p in paths if root / name in (p.parents if is_deep else [p.parent])]
            return self.answer(json.dumps(list(map(self.describe, inside))).encode(), commit)
        if root / name not in paths:
            return self.answer(b"", commit, 404)
        content = (root / name).read_bytes()
        if wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self.answer(content[first : last + 1], commit, 206)
        return self.answer(content, commit)

    do_HEAD = do_GET

    def describe(self, path):
        content = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": str(path.relative_to(self.server.root)),
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }

    def answer(self, content, commit, status=200):
        self.send_response(status)
        headers = {"Content-Length": len(content), "X-Repo-Commit": commit}
        headers["ETag"] = hashlib.sha1(content).hexdigest()
        more = {404: {"X-Error-Code": "EntryNotFound"}, 429: {"Retry-After": 300}}
        for header in (headers | more.get(status, {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *arguments):
        pass


@contextmanager
def local_hub(root):
    """Serves the folder. `limited` is the number of coming reads that get a rate limit's 429."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.root, hub.requests, hub.limited = root, [], 0
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def hub_client(port, cache, rank=0):
    """Sends every request of the hub's client in this process to the stand-in instead."""
    import httpx2
    import huggingface_hub
    from huggingface_hub.utils._http import default_client_factory

    from d3ds.data.remote import access, hub

    class Loopback(httpx2.HTTPTransport):
        def handle_request(self, request):
            request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=port)
            request.headers["X-Rank"] = str(rank)
            return super().handle_request(request)

    settings = {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(huggingface_hub.constants, **settings))
        stack.callback(huggingface_hub.set_client_factory, default_client_factory)
        huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=Loopback()))
        access.forget_connections()
        hub._commit.cache_clear()
        yield
