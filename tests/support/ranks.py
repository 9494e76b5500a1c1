"""Real ranks under the real launcher, kept alive so that many tests share one start-up.

`Ranks(2).run(function, ...)` calls a module-level function on every rank and returns the results.
"""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 480
MOST_THREADS = 120


def deepspeed_command(size, *arguments):
    from d3ds.train.launcher import free_port

    launcher = [str(Path(sys.executable).with_name("deepspeed")), "--hostfile", os.devnull]
    return [*launcher, "--num_gpus", str(size), "--master_port", str(free_port()), *arguments]


def cpu_environment(**more):
    return {**os.environ, "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", **more}


def on_cpu(size, address):
    return deepspeed_command(size, "--module", __name__, address), cpu_environment()


class Ranks:
    def __init__(self, size, launch=on_cpu):
        """`launch(size, address)` gives the command and environment of ranks that call `serve`."""
        self.size, self._launch = size, launch
        self._launcher = None

    def run(self, function, *arguments, **keywords):
        if self._launcher is None:
            self._start()
        for link in self._links:
            link.send((function, arguments, keywords))
        results = {}
        while len(results) < self.size:
            ready = wait([link for link in self._links if link not in results], TIMEOUT)
            for link in ready:
                succeeded, results[link] = link.recv()
                if not succeeded:  # the other ranks may be stuck in a collective
                    self.stop()
                    raise AssertionError(f"rank {self._links.index(link)}: {results[link]}")
            if not ready:
                self.stop()
                raise AssertionError(f"{function.__name__} hangs")
        return [results[link] for link in self._links]

    def first(self, function, *arguments, **keywords):
        return self.run(function, *arguments, **keywords)[0]

    def stop_if_crowded(self):
        """A process group that an engine leaves behind keeps a thread that polls, for good."""
        if self._launcher is not None:
            started = psutil.Process(self._launcher.pid).children(recursive=True)
            if max((process.num_threads() for process in started), default=0) > MOST_THREADS:
                self.stop()

    def stop(self):
        if self._launcher is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._launcher.pid, signal.SIGKILL)
            self._launcher.wait()
            self._launcher = None

    def _start(self):
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/link") as listener:
            listener._listener._socket.settimeout(1)
            command, environment = self._launch(self.size, listener.address)
            self._launcher = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                start_new_session=True,
            )
            links = []
            for _ in range(TIMEOUT):
                with suppress(TimeoutError):
                    links.append(listener.accept())
                if len(links) == self.size or self._launcher.poll() is not None:
                    break
            if len(links) < self.size:
                self.stop()  # so that the next test starts its own
                raise AssertionError(f"{len(links)} of {self.size} ranks started")
            self._links = sorted(links, key=lambda link: link.recv())


def serve(address):
    from d3ds.train.process import join_ranks

    join_ranks()
    gc.set_threshold(100_000)

    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True  # it works on any CPU, though slowly
    with Client(address) as link:
        link.send(int(os.environ["RANK"]))
        while True:
            imported = len(sys.modules)
            try:
                function, arguments, keywords = link.recv()
                link.send((True, function(*arguments, **keywords)))
            except EOFError:
                return
            except BaseException:
                link.send((False, traceback.format_exc()))
            if len(sys.modules) > imported + 20:  # as `join_ranks` does, for the same reason
                gc.collect()
                gc.freeze()


if __name__ == "__main__":
    serve(sys.argv[-1])
