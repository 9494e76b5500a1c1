"""Keeps a file's documents from being trained on twice, or at all if they are held out.

Two files are copies if they give the same documents in the same order, whatever their names,
formats and compression. A token file's manifest has a digest of each file that it was made from.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from d3ds.console import log
from d3ds.data.readers.ignored_files import some_of
from d3ds.data.readers.records import EmptyShard
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.url import DataPath, real_name
from d3ds.data.samples.parts import Extent
from d3ds.data.tokens.cache_workers import ShardRequest
from d3ds.data.tokens.token_file import TokenFile
from d3ds.data.tokens.unique import input_digests, overlap_error
from d3ds.errors import D3dsError

Opened = Mapping[ShardRequest, TokenFile | EmptyShard]


class HeldOut:
    """The files of `data.valid` and `data.target` in any stage, which training must not read."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self._found: dict[str, dict[str, DataPath]] = defaultdict(dict)
        """This maps a file's real name or digest to the entries that hold it out, and its path."""
        for shard, file in {(s.shard.entry, s.shard): (s.shard, s.file) for s in extents}.values():
            for path, digests in _digests_by_file(shard, file):
                for key in (real_name(path), *digests):
                    self._found[key][shard.entry] = path

    def removed_from(
        self, entry: list[ShardRequest], opened: Opened | None = None
    ) -> list[ShardRequest]:
        """Drop the held-out files. They match by path or, once `opened`, by their documents."""
        unwanted = {}
        for shard, options in entry if self._found else ():
            for path, keys in (
                _digests_by_file(shard, opened[shard, options])
                if opened
                else ((path, {real_name(path)}) for path in shard.contents)
            ):
                owners = [self._found[key] for key in keys if key in self._found]
                # An entry that is listed as both training and held-out data is meant to be both.
                held = [next(iter(paths.values())) for paths in owners if shard.entry not in paths]
                if 0 < len(held) < len(keys):
                    raise D3dsError(
                        f"{shard.origin} was prepared from {held[0]} too, which is in data.valid "
                        "or data.target. Prepare it again without that file"
                    )
                if held:
                    unwanted[path] = held[0]
        return _without(entry, unwanted, "are held out, in data.valid or data.target, as")


def without_copies(entries: list[list[ShardRequest]], opened: Opened) -> list[list[ShardRequest]]:
    """Keep one copy of each file, and also every file that the user listed by its own name.

    The kept copy is the one in the smallest entry, so that a subfolder can have its own weight.
    Among those it has the shortest name, which is likeliest to be the original.
    """
    candidates = []
    for number, entry in enumerate(entries):
        size = sum(len(shard.contents) for shard, _ in entry)
        for shard, options in entry:
            for path, digests in _digests_by_file(shard, opened[shard, options]):
                rank = (not shard.is_named, size, number, -len(digests), len(path.name))
                candidates.append((rank, number, shard, path, digests))
    first_with: dict[str, tuple[InputFiles, DataPath]] = {}
    unwanted: list[dict[DataPath, DataPath]] = [{} for _ in entries]
    for _, number, shard, path, digests in sorted(candidates, key=lambda item: item[0]):
        earlier = [first_with[digest] for digest in digests if digest in first_with]
        if not earlier:
            first_with |= dict.fromkeys(digests, (shard, path))
        elif shard.is_named:
            log.warning("%s repeats %s. As both are listed, both are read", path, earlier[0][1])
        elif len(earlier) < len(digests):
            raise overlap_error(path, earlier[0][1])
        elif earlier[0][0] is not shard:  # the copies within a shard were never tokenised
            unwanted[number][path] = earlier[0][1]
    return [_without(*pair, "are read from") for pair in zip(entries, unwanted, strict=True)]


def _digests_by_file(
    shard: InputFiles, file: TokenFile | EmptyShard
) -> Iterator[tuple[DataPath, set[str]]]:
    """Yield each file with its digests: one for records or text, many for a prepared file."""
    if isinstance(file, EmptyShard):
        return
    digests = input_digests(file)
    groups = [[digest] for digest in digests] if shard.files else [digests]
    for path, group in zip(shard.contents, groups, strict=True):
        if any(group):
            yield path, set(filter(None, group))


def _without(
    entry: list[ShardRequest], unwanted: dict[DataPath, DataPath], why: str
) -> list[ShardRequest]:
    """Drop the keys of `unwanted` from the entry. Its values are the files that they duplicate."""
    if not unwanted:
        return entry
    kept = [
        (replace(shard, files=tuple(path for path in shard.files if path not in unwanted)), options)
        for shard, options in entry
        if not all(path in unwanted for path in shard.contents)
    ]
    reason = f"{some_of(list(unwanted))}, whose documents {why} {some_of(list(unwanted.values()))}"
    if not kept:
        raise D3dsError(
            f"an entry has nothing but {reason}. Remove it or, if that is meant, list the very "
            "same file in both places"
        )
    log.info("leaving out %s", reason)
    return kept
