"""What `run.json` records of each stage's data: its sources, batch sizes and masks.

A stage begins with one `StageSettings`, and each amendment adds another. All are kept, so that any
step's sample ids can be read as they were trained. Ids never change: an added source takes the next
free ones, and a removed source keeps its range. A source that is cut anew counts as both.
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
from d3ds.data.digest import digest_of, keys_of
from d3ds.data.samples.masking import Masks
from d3ds.data.samples.parts import SourceDataset, Stats
from d3ds.data.samples.sample import IGNORED, Sample
from d3ds.errors import D3dsError
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError


class SourceRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """One source of a stage, under one cut."""

    name: str
    key: str
    """Its fingerprint, a slash, and its number among copies."""
    samples: int
    files: list[str]
    """A hash of each file's tokens, to know that file again in another source."""
    drawable: int
    """How many of its samples may be drawn: 0 once it is removed."""
    is_own: bool = True
    """False if only an earlier stage lists it."""
    used: int = 0
    """The samples that the stage had drawn from it by `StageSettings.drawn_from`."""
    tokens: int = 0
    """The tokens of all its samples, without padding."""
    seq_len: int = 0
    packed: bool = False
    content: str = ""
    """Like `key`, but the same under any cut. Earlier releases did not record it."""
    corrected_by: str = ""
    """If an earlier d3ds gave its files other tokens: the key of the source that took its place."""

    @classmethod
    def of(
        cls, key: str, part: SourceDataset, drawable: int, is_own: bool, content: str
    ) -> "SourceRecord":
        sizes = len(part), part.files, drawable, is_own
        return cls(part.name, key, *sizes, 0, part.sample_tokens, *part.cut, content)

    @property
    def fingerprint(self) -> str:
        return self.key.partition("/")[0]

    @property
    def cursor_key(self) -> str:
        return self.content or self.key


class StageSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What holds in a stage from `first_step` until the next amendment."""

    first_step: int
    """Counted from 0, within the stage."""
    steps: int
    """The stage's length when it was last started."""
    batch_sizes: list[tuple[int, int]]
    """Each step of the stage at which a size begins, with that size. The last is the full one."""
    sources: list[SourceRecord]
    """The sources, in the order of their ids."""
    data: list[dict[str, Any]]
    """The `data:` sections that name their files. The stage's own comes first."""
    masks: Masks
    skip_steps: list[tuple[int, int]]
    by_size: bool
    """Whether the sources have no weights, so that each epoch draws each sample once."""
    drawn_from: int = 0
    """The step of the last change to which samples are drawn; 0 if there was none."""
    progress: int = 0
    """The samples up to there that count toward `train.epochs`."""
    is_closed: bool = False
    """Whether the stage had ended by then, so that no new setting lengthens it."""
    tokens_version: int = 0
    """The token cache's version, and so how files were read. 0 if a release left it unrecorded."""

    @property
    def seq_len(self) -> int:
        return int(self.data[0]["seq_len"])

    @property
    def size(self) -> int:
        """The number of samples in an epoch of the stage's own sources."""
        return sum(source.drawable for source in self.sources if source.is_own)

    def excluded_in(self, sample: int) -> list[slice]:
        """Return the tokens of the sample with this id that `data.exclude` covers."""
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
            "batch_size": self.batch_sizes[-1][1],
        }


def batch_sizes_of(history: Sequence[StageSettings]) -> list[tuple[int, int]]:
    """Return each step at which a batch size begins, through all amendments, with that size."""
    sizes: list[tuple[int, int]] = []
    for settings in history:
        first = settings.first_step
        size = next(size for step, size in reversed(settings.batch_sizes) if step <= first)
        sizes = [*(entry for entry in sizes if entry[0] < first), (first, size)]
        sizes += [entry for entry in settings.batch_sizes if entry[0] > first]
    return sizes


def by_key(parts: Sequence[SourceDataset]) -> dict[str, SourceDataset]:
    """Give each source the `key` of its record."""
    return dict(zip(keys_of(part.fingerprint for part in parts), parts, strict=True))


def data_section(data: DataConfig) -> dict[str, Any]:
    """Return what it takes to open a section's training sources again."""
    unread = {"valid", "target", "exclude", "mask_repeats", "shift_cuts"}
    section = data.model_dump(mode="json", exclude=unread, exclude_defaults=True)
    return section | {"seq_len": data.seq_len}


def settings_in(record: Mapping[str, Any]) -> dict[str, list[StageSettings]]:
    """Return each stage's settings, oldest first. Version 1 of `run.json` has none."""
    try:
        return msgspec.convert(record.get("settings", {}), dict[str, list[StageSettings]])
    except msgspec.ValidationError as error:
        raise DamageError(f"{RUN_RECORD} is damaged: {error}") from None


def read_settings(run: Path) -> dict[str, list[StageSettings]]:
    path = run / RUN_RECORD
    return settings_in(migrations.run_record(read_json(path))) if path.is_file() else {}


class AbsentPart(SourceDataset):
    """Holds the ids of a source whose files are not open. Its samples are blank."""

    def __init__(self, name: str, fingerprint: str, samples: int, seq_len: int) -> None:
        self.name, self.fingerprint, self._samples = name, fingerprint, samples
        self.seq_len, self.content = seq_len, fingerprint
        self.stats, self.extents = Stats(0, 0, 0, 0, 0, 0), []

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Sample:
        return Sample(np.zeros(2, np.int64), np.full(2, IGNORED))

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return np.tile([2, 4], (len(ids), 1))

    def per_sample(self, by_document: list[np.ndarray]) -> np.ndarray:
        return np.full(len(self), np.nan)


def open_sources(
    history: Sequence[StageSettings],
    open_data: Callable[[DataConfig], list[SourceDataset]] | None,
    at_hand: Sequence[SourceDataset] = (),
) -> list[SourceDataset]:
    """Open all sources that the stage has had, in the order of their ids.

    Those not `at_hand` are opened from the recorded settings, or else are an `AbsentPart`.
    """
    sources, found = history[-1].sources, list(at_hand)
    for data in (data for settings in reversed(history) for data in settings.data):
        if open_data and {s.fingerprint for s in sources} - {part.fingerprint for part in found}:
            with suppress(D3dsError):
                found += open_data(DataConfig.parse(data))
    by_content = {part.fingerprint: part for part in found}
    by_name = {(part.fingerprint, part.name): part for part in found}  # copies share their content
    return [
        by_name.get((s.fingerprint, s.name))
        or by_content.get(s.fingerprint)
        or AbsentPart(s.name, s.fingerprint, s.samples, s.seq_len)
        for s in sources
    ]


def require_files(parts: Sequence[SourceDataset], refusal: str) -> None:
    for part in parts:
        if isinstance(part, AbsentPart):
            raise D3dsError(
                f"{refusal}: the data has changed. The source '{part.name}' is gone or edited; "
                "bring its files back. If an earlier d3ds gave them other tokens, only that can."
            )
