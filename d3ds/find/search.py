"""What `d3ds find` prints: a line for each document that it finds, and then a summary."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from d3ds.console import counted, log
from d3ds.data.readers.sources import find_shards
from d3ds.data.samples.origins import Origin
from d3ds.errors import D3dsError
from d3ds.find.benchmark import read_benchmark
from d3ds.find.duplicates import Duplicates
from d3ds.find.matches import Match, find_matches
from d3ds.find.query import FEWEST_WORDS, benchmark_query, passage_query
from d3ds.find.request import FindOptions
from d3ds.find.sources import Sources, open_sources
from d3ds.find.steps import steps_of
from d3ds.run.outputs import check_output

Entries = Iterator[dict[str, Any]]

_MATCHES_AT_ONCE = 2**16  # for each pass through a run's ledger


@dataclass
class Tally:
    """Counts the documents and the records of matches, which come in the order of the documents."""

    documents: int = 0
    records: dict[int, float] = field(default_factory=dict)
    """Each record's greatest overlap with a document."""
    _last: tuple[int, int] | None = None

    def add(self, match: Match) -> None:
        self.documents += (match.file, match.number) != self._last
        self._last = match.file, match.number
        self.records[match.record] = max(self.records.get(match.record, 0), match.overlap)

    def count(self, origins: list[list[Origin]], least: float = 0) -> int:
        """Count a benchmark's records, copies too, that overlap a document by at least `least`."""
        return sum(len(origins[record]) for record, own in self.records.items() if own >= least)

    def share(self, origins: list[list[Origin]]) -> str:
        count, total = self.count(origins), sum(map(len, origins))
        return f"{count:,} of {counted(total, 'record')} ({count / total:.1%})"


def search(options: FindOptions, shared: bool = False) -> Entries:
    """Scan the files now, and return the lines to print.

    If the work is `shared`, every rank of the process group calls this, and rank 0 reads on.
    """
    shards = [] if options.query is None else find_shards(options.query, "test")  # a typo is quick
    sources = open_sources(options.path, options.overrides)
    if options.output is not None:
        config = [] if sources.is_run else [options.path]
        read = [*shards, *(file.extent.shard for file in sources.files)]
        check_output(options.output, [*config, *(p for own in read for p in own.contents)])
    if options.duplicates:
        return Duplicates(sources, shared).entries()
    if options.text is not None:
        query = passage_query(options.text, sources.vocabulary)
        return _of_passage(sources, find_matches(sources, query, shared))
    benchmark = read_benchmark(shards, sources)
    if not benchmark:
        raise D3dsError(f"{options.query}: it has no records")
    query, origins = benchmark_query(list(benchmark), sources.vocabulary), list(benchmark.values())
    if not query.counts.any():
        raise D3dsError(
            f"{options.query}: there is nothing to look for. No record has a question of "
            f"{FEWEST_WORDS} words or a longer text, beyond the phrases that most records share"
        )
    if lost := sum(len(own) for own, n in zip(origins, query.counts, strict=True) if not n):
        log.info(
            "%s: %s cannot be looked for, with under %d words of their own",
            *(options.query, counted(lost, "record"), FEWEST_WORDS),
        )
    return _of_benchmark(sources, find_matches(sources, query, shared), origins)


def _of_passage(sources: Sources, matches: Iterator[Match]) -> Entries:
    found, trained = Tally(), Tally()
    yield from _entries(sources, matches, lambda _: [{"query_line": 1}], found, trained)
    more = f", and the run has trained on it in {trained.documents:,} of them" * sources.is_run
    log.info("the text is in %s%s", counted(found.documents, "document"), more)


def _of_benchmark(
    sources: Sources, matches: Iterator[Match], origins: list[list[Origin]]
) -> Entries:
    has_many_files = len({origin.file for own in origins for origin in own}) > 1

    def described(record: int) -> list[dict[str, Any]]:
        places = (origin.as_json().items() for origin in origins[record])
        return [
            {f"query_{k}": v for k, v in own if has_many_files or k != "file"} for own in places
        ]

    found, trained = Tally(), Tally()
    yield from _entries(sources, matches, described, found, trained)
    if sources.is_run:
        log.info("the run has trained on text of %s", trained.share(origins))
    log.info("%s overlap %s", found.share(origins), counted(found.documents, "document"))


def _entries(
    sources: Sources,
    matches: Iterator[Match],
    described: Callable[[int], list[dict[str, Any]]],
    found: Tally,
    trained: Tally,
) -> Entries:
    """Yield the lines of the matches, and count them. `described` gives a record's places."""
    files = sources.files
    matches = matches if sources.is_run else not_excluded(sources, matches)
    while chunk := list(islice(matches, _MATCHES_AT_ONCE)):
        for match, steps in zip(chunk, steps_of(sources, chunk), strict=True):
            found.add(match)
            if steps:
                trained.add(match)
            entry = files[match.file].documents.origin(match.number).as_json()
            entry |= {"source": files[match.file].source, "text": match.text}
            figures: dict[str, Any] = {"overlap": float(f"{match.overlap:.3g}")}
            figures |= {"steps": steps} if sources.is_run else {}
            yield from (entry | record | figures for record in described(match.record))


def not_excluded(sources: Sources, matches: Iterator[Match]) -> Iterator[Match]:
    """Leave out the documents that a config's `data.exclude` lists already."""
    files, excluded = sources.files, Tally()
    for match in matches:
        if match.number in files[match.file].excluded:
            excluded.add(match)
        else:
            yield match
    if excluded.documents:
        log.info("not counting %s in data.exclude", counted(excluded.documents, "document"))
