"""The terms that a stage trains under: its sources, batch size and masks, from some step on.

A stage begins with one `Terms`, and each amendment adds another. `run.json` keeps them all, so that
any step's sample ids can be read as they were trained. Ids never change: an added source takes the
next free ones, and a removed source keeps its range.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from d3ds import migrations
from d3ds.config.data import DataConfig
from d3ds.config.run import RUN_RECORD
from d3ds.data.digest import digest_of
from d3ds.data.samples.masking import Masks
from d3ds.data.samples.parts import Part, Stats
from d3ds.data.samples.sample import IGNORED, Sample
from d3ds.errors import D3dsError
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError


class Place(msgspec.Struct, frozen=True, omit_defaults=True):
    """One source of a stage, and how far the stage had read it at `Terms.drawn_from`."""

    name: str
    key: str
    """Its fingerprint, a slash, and its number among copies."""
    samples: int
    files: list[str]
    """A hash of each file's tokens, to know it again in another source."""
    drawable: int
    """Those of its samples that may be drawn: 0 once it is removed."""
    is_own: bool = True
    """False if only an earlier stage lists it."""
    used: int = 0
    """Draws that were trained on, or that a selector left out."""
    waiting: list[int] = []
    """Samples, numbered within the source, that were drawn and not used. They come first."""
    left: int = 0
    """Where sources are mixed by size: its draws until the end of the epoch."""
    tokens: int = 0
    """In all its samples, without padding."""
    corrected_by: str = ""
    """If an earlier d3ds gave its files other tokens: the key of the source that took its place."""

    @property
    def fingerprint(self) -> str:
        return self.key.partition("/")[0]


class Terms(msgspec.Struct, frozen=True, omit_defaults=True):
    """What holds in a stage from `first_step` until the next amendment."""

    first_step: int
    """Counted from 0, within the stage."""
    steps: int
    """The stage's length when it was last started."""
    batch_size: int
    """The full size, after any `ramp`."""
    sources: list[Place]
    """In the order of their ids."""
    data: list[dict[str, Any]]
    """The `data:` sections that name their files."""
    masks: Masks
    skip_steps: list[tuple[int, int]]
    by_size: bool
    """Whether each epoch draws each sample once, with no weights."""
    is_shuffle: bool = False
    """Whether all sources are drawn as one shuffle."""
    drawn_from: int = 0
    """The step of the last change to which samples are drawn; 0 if there was none."""
    progress: int = 0
    """The samples up to there that count toward `train.epochs`."""
    shuffled: list[int] = []
    """If the stage began as one shuffle: how many samples that drew of each of its sources."""
    is_closed: bool = False
    """Whether the stage had ended by then, so that no new setting lengthens it."""
    ramp: list[tuple[int, int]] = []
    """Each smaller batch size, after the step of the stage at which it ends."""
    tokens_version: int = 0
    """The token cache's version, and so how files were read. 0 if a release left it unrecorded."""

    def excluded_in(self, sample: int) -> list[slice]:
        """The tokens of the sample with this id that `data.exclude` covers."""
        for source in self.sources:
            if sample < source.samples:
                spans = self.masks.excluded.get(source.fingerprint, [])
                first, end = (bisect_left(spans, (number,)) for number in (sample, sample + 1))
                return [slice(start, stop) for _, start, stop in spans[first:end]]
            sample -= source.samples
        return []

    def store_identity(self) -> dict[str, Any]:
        return {
            "samples": sum(source.samples for source in self.sources),
            "data": digest_of([source.fingerprint for source in self.sources]),
            "batch_size": self.batch_size,
        }


def terms_in(record: Mapping[str, Any]) -> dict[str, list[Terms]]:
    """Each stage's terms, oldest first. Version 1 of `run.json` has none."""
    try:
        return msgspec.convert(record.get("terms", {}), dict[str, list[Terms]])
    except msgspec.ValidationError as error:
        raise DamageError(f"{RUN_RECORD} is damaged: {error}") from None


def read_terms(run: Path) -> dict[str, list[Terms]]:
    path = run / RUN_RECORD
    return terms_in(migrations.run_record(read_json(path))) if path.is_file() else {}


class AbsentPart(Part):
    """Holds the ids of a source whose files are not open. Its samples are blank."""

    def __init__(self, name: str, fingerprint: str, samples: int, seq_len: int) -> None:
        self.name, self.fingerprint, self._samples = name, fingerprint, samples
        self.seq_len = seq_len
        self.stats, self.segments = Stats(0, 0, 0, 0, 0, 0), []

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Sample:
        return Sample(np.zeros(2, np.int64), np.full(2, IGNORED))

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return np.tile([2, 4], (len(ids), 1))

    def per_sample(self, by_document: list[np.ndarray]) -> np.ndarray:
        return np.full(len(self), np.nan)


def open_sources(
    history: Sequence[Terms],
    open_data: Callable[[DataConfig], list[Part]] | None,
    at_hand: Sequence[Part] = (),
) -> list[Part]:
    """All sources that the stage has had, in the order of their ids.

    Those not `at_hand` are opened from the recorded settings, or else are an `AbsentPart`.
    """
    sources, found = history[-1].sources, list(at_hand)
    for data in (data for terms in reversed(history) for data in terms.data):
        if open_data and {s.fingerprint for s in sources} - {part.fingerprint for part in found}:
            with suppress(D3dsError):
                found += open_data(DataConfig.parse(data))
    seq_len = DataConfig.parse(history[-1].data[0]).seq_len
    by_content = {part.fingerprint: part for part in found}
    by_name = {(part.fingerprint, part.name): part for part in found}  # copies share their content
    return [
        by_name.get(
            (s.fingerprint, s.name),
            by_content.get(s.fingerprint, AbsentPart(s.name, s.fingerprint, s.samples, seq_len)),
        )
        for s in sources
    ]


def require_files(parts: Sequence[Part], refusal: str) -> None:
    for part in parts:
        if isinstance(part, AbsentPart):
            raise D3dsError(
                f"{refusal}: the data has changed. The source '{part.name}' is gone or edited; "
                "bring its files back. If an earlier d3ds gave them other tokens, only that can."
            )
