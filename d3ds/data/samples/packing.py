"""Packs conversations into samples. The table of them lies in the cache, shared by all ranks."""

import json
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from d3ds.data.prefix import member
from d3ds.data.tokens.cache import load_json
from d3ds.data.tokens.mapped import MappedArray
from d3ds.data.tokens.token_file import Domain, TokenFile
from d3ds.files import sync, write_atomically

NEIGHBOURHOOD = 4096
"""Conversations are packed within runs of this many, so that memory stays constant."""


def best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """Group the indices of `lengths` up to `capacity`: longest first, into the tightest gap."""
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

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, sample: int) -> list[int]:
        start, end = self.bounds[sample : sample + 2]
        return self.members[start:end].tolist()


def load_table(path: Path) -> SampleTable | None:
    if (stored := load_json(path)) is None:
        return None
    counts = Counter[str](stored)
    arrays = []
    for suffix, count in ((".members", counts["documents"]), (".bounds", counts["samples"] + 1)):
        file = member(path, suffix)
        if not file.exists() or file.stat().st_size != 8 * count:
            return None
        arrays.append(MappedArray(file, "<i8", count))
    return SampleTable(counts, *arrays)


def write_table(path: Path, file: TokenFile, domain: Domain, seq_len: int, packing: bool) -> None:
    """Write a table. Its counts go to `path` itself last, which marks the table as complete."""
    path.unlink(missing_ok=True)
    counts = Counter[str]()
    members_path, bounds_path = member(path, ".members"), member(path, ".bounds")
    with members_path.open("wb") as members, bounds_path.open("wb") as bounds:
        bounds.write(bytes(8))
        for kept, lengths in _usable(file, domain, seq_len, counts):
            groups = best_fit(lengths, seq_len) if packing else [[i] for i in range(len(kept))]
            ends = members.tell() // 8 + np.cumsum([len(group) for group in groups])
            members.write(np.array([kept[i] for group in groups for i in group], "<i8").tobytes())
            bounds.write(ends.astype("<i8").tobytes())
            counts["samples"] += len(groups)
    sync(members_path)
    sync(bounds_path)
    write_atomically(path, json.dumps(counts))


def _usable(
    file: TokenFile, domain: Domain, seq_len: int, counts: Counter[str]
) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the conversations that keep a target when cut to `seq_len`, and their cut lengths."""
    assert file.mask is not None
    end = domain.first_token
    all_lengths = file.index.lengths[domain.first_document :][: domain.documents]
    for first in range(0, domain.documents, NEIGHBOURHOOD):
        kept, lengths, whole = [], [], all_lengths[first : first + NEIGHBOURHOOD].tolist()
        mask, start = file.mask[end : end + sum(whole)], 0
        end += sum(whole)
        for number, length in enumerate(whole, first):
            cut = min(length, seq_len)
            # Nothing comes before a first token, so it is never a target.
            if targets := int(np.count_nonzero(mask[start + 1 : start + cut])):
                kept.append(number)
                lengths.append(cut)
                counts["target_tokens"] += targets
                counts["truncated"] += length > cut
            else:
                counts["dropped"] += 1
            start += length
        counts.update(documents=len(kept), tokens=sum(lengths))
        yield kept, lengths
