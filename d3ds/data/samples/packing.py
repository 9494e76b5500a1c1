"""Packs conversations into samples. The table of them lies in the cache, shared by all ranks."""

import json
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from d3ds.data.prefix import member
from d3ds.data.tokens.cache import load_json
from d3ds.data.tokens.forks import forks_by_document, unfolded
from d3ds.data.tokens.mapped import MappedArray
from d3ds.data.tokens.token_file import Domain, TokenFile
from d3ds.files import sync, write_atomically

NEIGHBOURHOOD = 4096
"""Conversations are packed within runs of this many, so that memory stays constant."""
SIZE = np.dtype([("tokens", "<i8"), ("squares", "<i8"), ("branches", "<i4"), ("longest", "<i4")])
"""Of a conversation's trained branches: their lengths' sum, sum of squares, count and maximum."""
_ARRAYS = {".members": np.dtype("<i8"), ".bounds": np.dtype("<i8"), ".sizes": SIZE}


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
    sizes: MappedArray
    """The `SIZE` of each of `members`."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, sample: int) -> list[int]:
        return self.members[self.span(sample)].tolist()

    def span(self, sample: int) -> slice:
        return slice(*self.bounds[sample : sample + 2])


def load_table(path: Path) -> SampleTable | None:
    if (stored := load_json(path)) is None:
        return None
    counts = Counter[str](stored)
    arrays = []
    for suffix, dtype in _ARRAYS.items():
        count = counts["samples"] + 1 if suffix == ".bounds" else counts["documents"]
        file = member(path, suffix)
        if not file.exists() or file.stat().st_size != dtype.itemsize * count:
            return None
        arrays.append(MappedArray(file, dtype, count))
    return SampleTable(counts, *arrays)


def write_table(path: Path, file: TokenFile, domain: Domain, seq_len: int, packing: bool) -> None:
    """Write a table. Its counts go to `path` itself last, which marks the table as complete."""
    path.unlink(missing_ok=True)
    counts = Counter[str]()
    paths = [member(path, suffix) for suffix in _ARRAYS]
    with ExitStack() as stack:
        members, bounds, sizes = (stack.enter_context(each.open("wb")) for each in paths)
        bounds.write(bytes(8))
        for kept, own_sizes in _usable(file, domain, seq_len, counts):
            lengths = own_sizes["tokens"].tolist()
            groups = best_fit(lengths, seq_len) if packing else [[i] for i in range(len(kept))]
            ends = members.tell() // 8 + np.cumsum([len(group) for group in groups])
            order = [index for group in groups for index in group]
            members.write(kept[order].tobytes())
            sizes.write(own_sizes[order].tobytes())
            bounds.write(ends.astype("<i8").tobytes())
            counts["samples"] += len(groups)
    for each in paths:
        sync(each)
    write_atomically(path, json.dumps(counts))


def _usable(
    file: TokenFile, domain: Domain, seq_len: int, counts: Counter[str]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the conversations that keep a target within `seq_len` of a branch, and their sizes."""
    assert file.mask is not None
    end = domain.first_token
    all_lengths = file.index.lengths[domain.first_document :][: domain.documents]
    for first in range(0, domain.documents, NEIGHBOURHOOD):
        kept, sizes, whole = [], [], all_lengths[first : first + NEIGHBOURHOOD].tolist()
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
                sizes.append((sum(cuts), sum(cut * cut for cut in cuts), len(cuts), max(cuts)))
                counts["truncated"] += is_cut
            else:
                counts["dropped"] += 1
            start += length
        table = np.array(sizes, SIZE)
        counts.update(documents=len(kept), tokens=int(table["tokens"].sum()))
        counts["branched"] += int((table["branches"] > 1).sum())
        yield np.array(kept, "<i8"), table
