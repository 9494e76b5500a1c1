"""Looks for `data.valid` in the training data, as `d3ds find --query` would, if that is quick."""

import shlex
from collections.abc import Sequence

from d3ds.console import counted, no_warnings
from d3ds.data.samples.origins import Origins
from d3ds.data.samples.parts import SourceDataset
from d3ds.errors import D3dsError
from d3ds.find.benchmark import read_benchmark
from d3ds.find.matches import find_matches
from d3ds.find.query import benchmark_query
from d3ds.find.search import Tally, not_excluded
from d3ds.find.sources import Sources
from d3ds.job.job import Job

_MOST_TRAINING_TOKENS, _MOST_VALID_TOKENS = 250_000_000, 4_000_000  # each takes a core about 4 s
_LEAKED = 0.5  # of a record; unrelated documents of one kind often share a few runs of words
_HARMFUL = 0.01  # of the records; real corpora leak a few, which hardly move a loss
_MOST_COMMANDS = 3


def valid_in_training(job: Job, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return lines for the preview, and warnings. `arguments` name the config in a command."""
    valid = list(dict.fromkeys(part for parts in job.valid.values() for part in parts))
    if not valid:
        return [], []
    parts = list(dict.fromkeys(part for stage in job.listed for part in stage.corpus.parts))
    command, unchecked = _command(job, arguments), "not checked: whether data.train has data.valid"
    is_large = _tokens(parts) > _MOST_TRAINING_TOKENS or _tokens(valid) > _MOST_VALID_TOKENS
    if is_large or any(part.is_remote for part in parts):
        return [f"{unchecked}. To search it, run {command}"], []
    extents = [extent for part in valid for extent in part.extents]
    try:
        sources = Sources.of(job.tokenizer)
        for part in parts:
            sources.add(part, Origins(part), job.data.exclusions.origins_in(part))
        shards = dict.fromkeys(extent.shard for extent in extents)
        fields = (extent.options.text_field for extent in extents)
        benchmark = read_benchmark(shards, sources, fields, skip_broken=True)
    except D3dsError as error:  # training needs no tokenizer that can spell its token files
        return [f"{unchecked}, since {error}"], []
    query, origins = benchmark_query(list(benchmark), sources.vocabulary), list(benchmark.values())
    if not query.counts.any():
        return [f"{unchecked}, since its records have too few words of their own"], []
    found = Tally()
    with no_warnings():  # nor a progress bar
        for match in not_excluded(sources, find_matches(sources, query)):
            found.add(match)
    line = f"data.valid: {found.share(origins)} overlap the training data"
    if not found.records:
        return [line], []
    leaked, documents = found.count(origins, _LEAKED), counted(found.documents, "document")
    line += (
        f", {leaked:,} of them by at least half of their text. To list the {documents} for "
        f"data.exclude, run {command}"
    )
    return ([], [line]) if leaked >= _HARMFUL * sum(map(len, origins)) else ([line], [])


def _tokens(parts: list[SourceDataset]) -> int:
    return sum(own.tokens for own in {extent.domain for part in parts for extent in part.extents})


def _command(job: Job, arguments: Sequence[str]) -> str:
    """Give a command for each entry of `data.valid`, or for each file of a dataset's split."""
    entries = [source for phase in job.phases.values() for source in phase.data.valid]
    paths = [source.path for source in entries]
    if any(source.split or source.config or source.revision for source in entries):
        parts = (part for own in job.valid.values() for part in own)
        paths = [str(extent.shard.origin) for part in parts for extent in part.extents]
    paths = list(dict.fromkeys(paths))
    commands = [f"`{shlex.join(['d3ds', 'find', *arguments, '--query', p])}`" for p in paths]
    if len(commands) > _MOST_COMMANDS:
        return f"{commands[0]}, and the same for its {len(paths) - 1:,} other entries"
    return " and ".join(commands)
