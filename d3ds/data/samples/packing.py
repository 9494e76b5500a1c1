"""Packs conversations into samples. The table of them lies in the cache, shared by all ranks."""

import json
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import IO

import numpy as np

from d3ds.data.prefix import member
from d3ds.data.tokens.cache import load_json
from d3ds.data.tokens.forks import forks_by_document, unfolded
from d3ds.data.tokens.mapped import MappedArray
from d3ds.data.tokens.token_file import Domain, TokenFile
from d3ds.files import sync, write_atomically

NEIGHBOURHOOD = 4096
"""Conversations are packed within runs of this many, so that memory stays constant."""
_ARRAYS = {  # each one's key in the counts, and how many more numbers it has
    ".members": ("documents", 0),
    ".bounds": ("samples", 1),
    ".lengths": ("branches", 0),
    ".starts": ("documents", 1),
}


def best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """Group the indices of `lengths` up to `capacity`: longest first, into the tightest gap.

    An item beyond `capacity` is a group by itself.
    """
    groups: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (room, group), sorted
    for item in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tightest = bisect_left(gaps, (lengths[item], 0))
        room, group = gaps.pop(tightest) if tightest < len(gaps) else (capacity, len(groups))
        if group == len(groups):
            groups.append([])
        groups[group].append(item)
        insort(gaps, (room - lengths[item], group))
    return sorted(map(sorted, groups))


@dataclass(frozen=True)
class SampleTable:
    """Lists the conversations of each sample of one domain."""

    counts: Counter[str]
    members: MappedArray
    """All samples' conversations end to end, numbered from the domain's first."""
    bounds: MappedArray
    """The start of each sample in `members`, and the end of the last one."""
    lengths: MappedArray
    """The tokens of each trained branch of `members`, as far as `seq_len`. Most have one branch."""
    starts: MappedArray
    """The start of each member in `lengths`, and the end of the last one."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, sample: int) -> list[int]:
        start, end = self.bounds[sample : sample + 2]
        return self.members[start:end].tolist()

    def tokens_in(self, sample: int) -> list[int]:
        """Return the tokens of each of a sample's conversations, over all its branches."""
        start, end = self.bounds[sample : sample + 2]
        return [int(self.lengths[a:b].sum()) for a, b in pairwise(self.starts[start : end + 1])]


def load_table(path: Path) -> SampleTable | None:
    if (stored := load_json(path)) is None:
        return None
    counts = Counter[str](stored)
    arrays = []
    for suffix, (key, more) in _ARRAYS.items():
        file, count = member(path, suffix), counts[key] + more
        if not file.exists() or file.stat().st_size != 8 * count:
            return None
        arrays.append(MappedArray(file, "<i8", count))
    return SampleTable(counts, *arrays)


def write_table(path: Path, file: TokenFile, domain: Domain, seq_len: int, packing: bool) -> None:
    """Write a table. Its counts go to `path` itself last, which marks the table as complete."""
    path.unlink(missing_ok=True)
    counts = Counter[str]()
    paths = [member(path, suffix) for suffix in _ARRAYS]
    with ExitStack() as stack:
        members, bounds, lengths, starts = (stack.enter_context(p.open("wb")) for p in paths)
        bounds.write(bytes(8))
        starts.write(bytes(8))
        for kept, branches in _usable(file, domain, seq_len, counts):
            tokens = list(map(sum, branches))
            groups = best_fit(tokens, seq_len) if packing else [[i] for i in range(len(kept))]
            order = [index for group in groups for index in group]
            _append(members, bounds, [[kept[index] for index in group] for group in groups])
            _append(lengths, starts, [branches[index] for index in order])
            counts["samples"] += len(groups)
    for each in paths:
        sync(each)
    write_atomically(path, json.dumps(counts))


def _append(values: IO[bytes], ends: IO[bytes], lists: list[list[int]]) -> None:
    """Write lists end to end into one file, and where each ends into another."""
    ends.write((values.tell() // 8 + np.cumsum(list(map(len, lists)))).astype("<i8").tobytes())
    values.write(np.fromiter(chain.from_iterable(lists), "<i8").tobytes())


def _usable(
    file: TokenFile, domain: Domain, seq_len: int, counts: Counter[str]
) -> Iterator[tuple[list[int], list[list[int]]]]:
    """Yield the conversations that keep a target within `seq_len`, and their branches' lengths."""
    assert file.mask is not None
    end = domain.first_token
    all_lengths = file.index.lengths[domain.first_document :][: domain.documents]
    for first in range(0, domain.documents, NEIGHBOURHOOD):
        kept, lengths, whole = [], [], all_lengths[first : first + NEIGHBOURHOOD].tolist()
        forks = forks_by_document(file.index, domain.first_document + first, len(whole))
        mask, start = file.mask[end : end + sum(whole)], 0
        end += sum(whole)
        for number, length in enumerate(whole):
            own, cuts, is_cut = mask[start : start + length], [], False
            for _, branch in unfolded(own, own, forks.get(number, ())):
                is_cut |= len(branch) > seq_len
                # Nothing comes before a first token, so it is never a target.
                if targets := int(np.count_nonzero(branch[1:seq_len])):
                    cuts.append(min(len(branch), seq_len))
                    counts["target_tokens"] += targets
            if cuts:
                kept.append(first + number)
                lengths.append(cuts)
                counts["branched"] += len(cuts) > 1
                counts["truncated"] += is_cut
            else:
                counts["dropped"] += 1
            start += length
        counts.update(
            documents=len(kept), branches=sum(map(len, lengths)), tokens=sum(map(sum, lengths))
        )
        yield kept, lengths
