"""Sources whose files give other tokens today than the d3ds that began the run gave them.

An amendment retires such a source, which keeps its ids so that the ledger stays true, and adds the
corrected one. If both have as many samples, sample i of one is taken for sample i of the other, and
the new one goes on with those that its epoch still lacks. Otherwise it is read from its start.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from d3ds.data.tokens.cache import VERSION as TOKENS_VERSION
from d3ds.incident.unrecorded import UNKNOWN
from d3ds.job.stages import Stage
from d3ds.run.terms import Place, Terms
from d3ds.store.reader import Store
from d3ds_kernels.hashing import key_of

_MOST_SAMPLES = 2**22  # `run.json` lists those that are due


@dataclass(frozen=True)
class Correction:
    """The keys of a retired source and of the one that takes its place."""

    old: str
    new: str
    due: list[int] | None
    """The samples that the current epoch lacks. None if the source is read from its start."""


class Corrections:
    """Finds them in one stage after another, as a source's epochs run on through the stages."""

    def __init__(self, stores: Mapping[str, Store]) -> None:
        self._stores = stores
        self._turns: dict[str, np.ndarray] = {}
        self.findings: dict[str, str] = {}
        """A sentence for each source that has changed, and one on what an amendment does then."""

    @property
    def notes(self) -> list[str]:
        return [". ".join(filter(None, pair)) for pair in self.findings.items()]

    def find(self, stage: Stage, before: Terms, step: int) -> list[Correction]:
        """`stage` is as the config lists it, and has trained `step` steps under `before`."""
        if not is_read_otherwise(before):
            return []
        found, (added, gone) = [], added_and_gone(before, stage.history[-1])
        for old in (source for source in gone if source.drawable):
            new = next((new for new in added if is_same_source(old, new)), None)
            if new is None:
                self.findings[f"The source '{old.name}' is no longer read"] = ""
                continue
            added.remove(new)
            due, outcome = None, f"is read from its start, as {new.samples:,} new samples"
            is_alike = old.drawable == old.samples == new.samples == new.drawable
            if is_alike and new.samples <= _MOST_SAMPLES and stage.schedule.pool == 1:
                due, outcome = self._due(stage, before, old, step), "goes on where it was"
            gives = "may give" if old.key.startswith(UNKNOWN) and is_alike else "gives"
            finding = f"The source '{old.name}' {gives} other tokens than an earlier d3ds read"
            self.findings[finding] = f"With today's tokens it {outcome}"
            found.append(Correction(old.key, new.key, due))
        return found

    def _due(self, stage: Stage, before: Terms, source: Place, step: int) -> list[int]:
        """In a random order, the samples that have had fewer turns than the others."""
        store = self._stores[stage.name]
        first = sum(each.samples for each in before.sources[: before.sources.index(source)])
        turns = self._turns.setdefault(source.key, np.zeros(source.samples, np.int64))
        for ids in store.ids(0, step, store.drawn_arrays):
            np.add.at(turns, ids[(first <= ids) & (ids < first + source.samples)] - first, 1)
        generator = np.random.default_rng(key_of("due", stage.config.train.seed, source.key))
        lacking = (np.flatnonzero(turns <= level) for level in range(turns.min(), turns.max()))
        return [sample for own in lacking for sample in generator.permutation(own).tolist()]


def with_corrections(
    sources: list[Place], before: Terms, corrections: list[Correction]
) -> list[Place]:
    """Retire the old sources. A new one that goes on stands in its predecessor's slot so far."""
    sources, keys = sources.copy(), [source.key for source in before.sources]
    for correction in corrections:
        slot = keys.index(correction.old)
        old, used = before.sources[slot], sources[slot].used
        if correction.due is not None:
            sources.append(replace(sources[slot], waiting=correction.due))
            used = 0  # its successor counts them
        retired = replace(old, name=f"{old.name} (uncorrected)", corrected_by=correction.new)
        sources[slot] = replace(retired, drawable=0, is_own=False, used=used, waiting=[], left=0)
    return sources


def is_read_otherwise(terms: Terms) -> bool:
    """Whether a d3ds that read files differently recorded these terms."""
    return terms.tokens_version < TOKENS_VERSION


def added_and_gone(before: Terms, listed: Terms) -> tuple[list[Place], list[Place]]:
    known, keys = {s.key for s in before.sources}, {s.key for s in listed.sources}
    added = [source for source in listed.sources if source.key not in known]
    return added, [source for source in before.sources if source.key not in keys]


def is_same_source(old: Place, new: Place) -> bool:
    return new.name == old.name or bool(set(new.files) & set(old.files))
