"""Running a program that a model wrote.

The limits stop accidents, such as an endless loop. They are no defence against malice.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

SECONDS = 5.0
MEMORY_BYTES = 1 << 30
_FILE_BYTES = 1 << 20

# An exit code of 0 proves nothing, as a program may just exit. The mark shows that it finished.
_RUNNER = f"""
import resource, sys
def run(mark, program, seconds, open=open):
    limits = dict(AS={MEMORY_BYTES}, FSIZE={_FILE_BYTES}, CORE=0, NPROC=0, CPU=int(seconds) + 1)
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
    exec(compile(program, "program", "exec"), {{"__name__": "program"}})
    open(mark, "w").close()
run(sys.stdin.readline().strip(), sys.stdin.read(), float(sys.argv[1]))
"""


def runs_to_the_end(program: str, seconds: float = SECONDS) -> bool:
    """Whether `program` runs to its end, in a throwaway process group, folder and environment."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        mark = Path(folder) / secrets.token_hex()
        with subprocess.Popen(
            [sys.executable, "-I", "-X", "utf8", "-c", _RUNNER, str(seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={"HOME": folder, "TMPDIR": folder, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        ) as child:
            try:
                child.communicate(f"{mark}\n{program}".encode(errors="replace"), seconds)
            except subprocess.TimeoutExpired:
                return False
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        return mark.exists()
