"""A real S3 server on the loopback address, behind a relay that can delay and cut its answers."""

import os
import secrets
import shutil
import socket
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

from d3ds.data.remote.access import forget_connections
from d3ds.errors import D3dsError
from d3ds.train.launcher import free_port

NO_MINIO = "there is no minio on PATH; conda-forge has it as minio-server"

_HOST = "127.0.0.1"
_START_SECONDS = 60


def find_minio() -> str | None:
    """`.ci/run` installs it in the virtual environment."""
    return shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix, "minio", "bin"))


class Relay:
    """Passes connections on to a port, and counts what comes back."""

    def __init__(self, target: int) -> None:
        self.delay = 0.0
        """Seconds added to each request."""
        self.cut_every = 0
        """If set, every so many answers end halfway through their first piece."""
        self.requests = self.bytes_fetched = self.cuts = 0
        self._target, self._lock = target, threading.Lock()
        self._listener = socket.create_server((_HOST, 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        _close(self._listener)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        is_doomed = threading.Event()
        with suppress(OSError), client, socket.create_connection((_HOST, self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = server, client, is_doomed
            threading.Thread(target=self._answer, args=answers, daemon=True).start()
            while request := client.recv(2**16):  # one that only reads fits in one piece
                with self._lock:
                    self.requests += 1
                    if self.cut_every and self.requests % self.cut_every == 0:
                        is_doomed.set()
                time.sleep(self.delay)
                server.sendall(request)
            _close(server)

    def _answer(
        self, server: socket.socket, client: socket.socket, is_doomed: threading.Event
    ) -> None:
        with suppress(OSError):
            while piece := server.recv(2**20):
                with self._lock:
                    self.bytes_fetched += len(piece)
                    self.cuts += is_doomed.is_set()
                if is_doomed.is_set():
                    client.sendall(piece[: len(piece) // 2])
                    break
                client.sendall(piece)
        _close(client)


def _close(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)  # which also wakes a thread that waits on it
    end.close()


class LocalS3:
    """minio, with its files in `folder`. It can be stopped, and started again on the same port."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._port = folder, free_port()
        self._process: subprocess.Popen[bytes] | None = None
        self.relay = Relay(self._port)
        self.renew_keys()

    def renew_keys(self) -> None:
        """From the next start on, the old ones are refused."""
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
        """A file system that goes round the relay."""
        import s3fs

        keys = {"key": self.key, "secret": self.secret, "anon": False, "skip_instance_cache": True}
        return s3fs.S3FileSystem(endpoint_url=f"http://{_HOST}:{self._port}", **keys)

    def environment(self) -> dict[str, str]:
        """What leads a client through the relay, and to no other place or keys."""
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
def local_s3(folder: Path) -> Iterator[LocalS3]:
    server = LocalS3(folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()
        server.relay.close()


@contextmanager
def client_settings(environment: dict[str, str]) -> Iterator[None]:
    """Inside, `s3://` leads where `environment` says, whatever the user's own settings are."""
    import fsspec

    with patch.dict(os.environ, environment), patch.dict(fsspec.config.conf, s3={}):
        for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE"):
            os.environ.pop(name, None)
        forget_connections()
        try:
            yield
        finally:
            forget_connections()
