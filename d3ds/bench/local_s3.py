"""Runs a real S3 server on the loopback address, behind a relay that can delay its answers."""

import os
import secrets
import selectors
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fsspec

from d3ds.data.remote.access import forget_connections
from d3ds.errors import D3dsError
from d3ds.train.launcher import free_port

NO_MINIO = "there is no minio on PATH; conda-forge has it as minio-server"

_HOST = "127.0.0.1"
_START_SECONDS = 60


def find_minio() -> str | None:
    """`.ci/run` installs it in the virtual environment."""
    return shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio", "bin"))


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port, and counts what comes back."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, target: int) -> None:
        super().__init__((_HOST, 0), socketserver.BaseRequestHandler)
        self.delay = 0.0
        """Each request is held back for this many seconds."""
        self.bytes_fetched = 0
        self.port, self._target, self._lock = self.server_address[1], target, threading.Lock()

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Serve one connection, in a thread of its own, until either end closes it."""
        with (
            suppress(OSError),
            socket.create_connection((_HOST, self._target)) as server,
            selectors.DefaultSelector() as ends,
        ):
            for end, way in {request: (self.ask, server), server: (self.answer, request)}.items():
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                ends.register(end, selectors.EVENT_READ, (end, *way))
            while True:
                end, pass_on, other = ends.select()[0][0].data
                if not (piece := end.recv(2**20)):
                    return
                pass_on(other, piece)

    def ask(self, server: socket.socket, request: bytes) -> None:
        time.sleep(self.delay)  # a request that only reads fits in one piece
        server.sendall(request)

    def answer(self, client: socket.socket, piece: bytes) -> None:
        with self._lock:
            self.bytes_fetched += len(piece)
        client.sendall(piece)


class LocalS3:
    """Runs minio on `folder`. It can be stopped, and started again on the same port."""

    def __init__(self, folder: Path, relay: type[Relay]) -> None:
        self._folder, self._port = folder, free_port()
        self._process: subprocess.Popen[bytes] | None = None
        self.relay = relay(self._port)
        self.key, self.secret = f"key{secrets.token_hex(8)}", secrets.token_hex(16)

    def start(self) -> None:
        if (program := find_minio()) is None:
            raise D3dsError(NO_MINIO)
        settings = {"ROOT_USER": self.key, "ROOT_PASSWORD": self.secret}
        settings |= dict.fromkeys(("UPDATE", "BROWSER", "CALLHOME_ENABLE"), "off")
        environment = {f"MINIO_{name}": value for name, value in settings.items()}
        self._process = subprocess.Popen(
            [program, "server", "--address", f"{_HOST}:{self._port}", self._folder / "objects"],
            env=environment | {"HOME": str(self._folder)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise D3dsError(f"{program} did not start")
            time.sleep(0.05)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def uploader(self) -> Any:
        """Return a file system that bypasses the relay."""
        import s3fs

        keys = {"key": self.key, "secret": self.secret, "anon": False, "skip_instance_cache": True}
        return s3fs.S3FileSystem(endpoint_url=f"http://{_HOST}:{self._port}", **keys)

    def environment(self) -> dict[str, str]:
        """Return the variables that send a client through the relay, and hide all other keys."""
        return {
            "AWS_ENDPOINT_URL_S3": f"http://{_HOST}:{self.relay.port}",
            "AWS_ENDPOINT_URL": f"http://{_HOST}:{self.relay.port}",
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_SESSION_TOKEN": "",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": _HOST,
        }

    def _is_ready(self) -> bool:
        connection = HTTPConnection(_HOST, self._port, timeout=5)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()


@contextmanager
def local_s3(folder: Path, relay: type[Relay] = Relay) -> Iterator[LocalS3]:
    server = LocalS3(folder, relay)
    threading.Thread(target=server.relay.serve_forever, daemon=True).start()
    try:
        server.start()
        yield server
    finally:
        server.stop()
        server.relay.shutdown()
        server.relay.server_close()


@contextmanager
def client_settings(environment: dict[str, str]) -> Iterator[None]:
    """Point `s3://` where `environment` says, whatever the user's own settings are."""
    with patch.dict(os.environ, environment), patch.dict(fsspec.config.conf, s3={}):
        for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE"):
            os.environ.pop(name, None)
        forget_connections()
        try:
            yield
        finally:
            forget_connections()
