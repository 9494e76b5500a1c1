"""Times training on a token file in a bucket with 50 ms of latency, against the file on a disk."""

import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from d3ds.backends.ranks import from_all_ranks, on_rank_zero, rank, world_size
from d3ds.bench.figures import Figure, Options, figure
from d3ds.bench.local_s3 import NO_MINIO, client_settings, find_minio, local_s3
from d3ds.bench.workload import Workload, llama, workload
from d3ds.config.data import SourceConfig
from d3ds.console import log
from d3ds.data.samples.corpus import Corpus

_DELAY_SECONDS = 0.05
_URL = "s3://bench/tokens.bin"


def run(options: Options) -> list[Figure]:
    if find_minio() is None or find_spec("s3fs") is None:
        reason = "it needs the extra 's3'" if find_minio() else NO_MINIO
        log.warning("leaving out the benchmark 'bucket': %s", reason)
        return []
    built_in = {
        "model": llama(16, 1, 16) if options.quick else llama(256, 4, 688),
        "data": {"seq_len": 64 if options.quick else 1024},
        "train": {"batch_size": 2 * world_size()},
    }
    rounds, steps = (1, 2) if options.quick else (10, 6)
    with workload(options, built_in) as load, ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory()))
        tokens = np.random.default_rng(0).integers(
            257, size=2**20 if options.quick else 2**26, dtype="<u2"
        )
        tokens.tofile(scratch / "tokens.bin")
        server = held.enter_context(local_s3(scratch)) if rank() == 0 else None
        environment = on_rank_zero(lambda: server.environment() if server else {})
        held.enter_context(client_settings(environment))
        if server:
            server.uploader().mkdir("bench")
            server.uploader().put(str(scratch / "tokens.bin"), _URL)
            server.relay.delay = _DELAY_SECONDS

        def fetched() -> int:
            from_all_ranks(None)  # all have finished reading
            return on_rank_zero(lambda: server.relay.bytes_fetched if server else 0)

        corpora = {"disk": _open(load, str(scratch / "tokens.bin"), scratch)}
        fetched()
        corpora["bucket"] = _open(load, _URL, scratch)
        at_start = fetched()
        for corpus in corpora.values():  # opens connections, and gives Adam its state
            _train(load, corpus, 2, seed=rounds)
        before, seconds = fetched(), {name: list[float]() for name in corpora}
        for seed in range(rounds):  # each goes first in turn
            for name in sorted(corpora, reverse=seed % 2 == 0):
                seconds[name].append(_train(load, corpora[name], steps, seed))
        phase = load.stage.config
        trained = rounds * steps * phase.train.batch_size * phase.data.seq_len * tokens.itemsize
        in_training = fetched() - before
    where = f"{load.label}, {phase.data.seq_len} tokens"
    return [
        figure(f"{where}: seconds for a step from disk", np.divide(seconds["disk"], steps)),
        figure("bucket: speed over disk", np.divide(seconds["disk"], seconds["bucket"])),
        figure("bytes fetched for each byte trained, with headers", in_training / trained),
        figure(f"MB fetched to open a file of {tokens.nbytes / 1e6:.0f} MB", at_start / 1e6),
    ]


def _open(load: Workload, path: str, scratch: Path) -> Corpus:
    """All ranks share a cache, as those of a job do."""
    changed = {"train": [SourceConfig(path=path)], "cache": from_all_ranks(scratch)[0] / "cache"}
    return Corpus(load.job.data.train(load.stage.config.data.model_copy(update=changed)))


def _train(load: Workload, corpus: Corpus, steps: int, seed: int) -> float:
    """Time one window, which begins with nothing fetched and leaves nothing under way."""
    scheduler = load.train(steps, seed, dataset=corpus, policy="shuffle")
    return max(from_all_ranks(scheduler._planner.runner.stopwatch.seconds["all"]))
