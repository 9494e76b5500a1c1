"""Opens a job on many ranks, with as many requests to the hub's API as one process would make."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from d3ds.backends.ranks import on_all_ranks, on_rank_zero, world_size
from d3ds.config.run import RunConfig
from d3ds.console import no_warnings
from d3ds.data.readers.sources import find_shards
from d3ds.data.remote.answers import Answers, sharing
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.job.job import Job
from d3ds.model.build import load_architecture
from d3ds.model.checkpoint import refuse_as_name
from d3ds.model.weights import download


def open_job(config: RunConfig) -> Job:
    """Every rank calls this."""
    with answers_of_rank_zero(config):
        return on_all_ranks(lambda: Job(config, world_size()))


@contextmanager
def answers_of_rank_zero(config: RunConfig) -> Iterator[None]:
    """Inside, all ranks get rank 0's tokenizer, model config and listings of remote files."""

    def ask() -> Answers:
        with sharing({}) as answers, no_warnings():
            if config.model.name is not None:
                refuse_as_name(config.model.name)
            tokenizer = load_tokenizer(config.tokenizer_name)
            load_architecture(config.model, tokenizer, 1)
            for data in (phase.data for phase in config.phases):
                for source in data.train:
                    find_shards(source)
                for source in (*data.valid, *data.target):
                    find_shards(source, default_split=None)
        return answers

    with sharing(on_rank_zero(ask) if world_size() > 1 else {}):
        yield


def weights_folder(name: str | None) -> str | None:
    """Return `model.name` as a folder on this node, downloaded if need be. Every rank calls this.

    Rank 0 goes first, and then one rank of each node, which on a shared cache finds all there.
    """
    if name is None or Path(name).is_dir():
        return name
    commit = on_rank_zero(lambda: download(name).name)
    on_all_ranks(lambda: os.environ.get("LOCAL_RANK") == "0" and download(name, commit))
    return str(on_all_ranks(lambda: download(name, commit)))
