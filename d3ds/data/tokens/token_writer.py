"""Writes a token file in flat memory, with the documents of each source together."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from d3ds.data.digest import digest_of
from d3ds.data.tokens.documents import PLACE, Place
from d3ds.data.tokens.megatron import write_index
from d3ds.data.tokens.survey import QUICK, survey
from d3ds.data.tokens.token_file import (
    PLACES,
    SUFFIXES,
    Domain,
    Manifest,
    member,
    surveyed_files,
)
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.files import lock, partial_name, publish, sync, writing_to

_LENGTHS = ".lengths"


@dataclass(frozen=True)
class Encoded:
    """Some documents, each with its source, its ids and, for a conversation, its mask."""

    domains: list[str | None]
    ids: list[np.ndarray]
    masks: list[np.ndarray] | None
    places: list[Place] | None = None


class _Spill:
    """One source's documents so far. No file stays open, as there can be many sources."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self.documents = self.tokens = self.highest_id = 0
        self._hashes = {suffix: hashlib.sha256() for suffix in (".bin", ".mask", _LENGTHS)}

    def append(self, suffix: str, values: np.ndarray) -> None:
        if suffix in self._hashes:
            self._hashes[suffix].update(values.data)
        with member(self.prefix, suffix).open("ab") as file:
            file.write(values.data)

    def digest(self) -> str:
        return digest_of([running.hexdigest() for running in self._hashes.values()])


class TokenWriter:
    """Collects documents by source in `folder`, and joins them into one token file there."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<i4")
        self._spills: dict[str | None, _Spill] = {}
        self._masked = self._placed = False
        self.prefix = folder / "all"

    def add(self, batch: Encoded) -> None:
        self._masked, self._placed = batch.masks is not None, batch.places is not None
        rows_of: dict[str | None, list[int]] = {}
        for row, domain in enumerate(batch.domains):
            rows_of.setdefault(domain, []).append(row)
        for domain, rows in rows_of.items():
            if domain not in self._spills:
                self._spills[domain] = _Spill(self._folder / str(len(self._spills)))
            spill = self._spills[domain]
            ids = np.concatenate([batch.ids[row] for row in rows])
            if ids.max(initial=0) > np.iinfo(self._dtype).max:
                raise D3dsError(f"token id {ids.max()} is not one of {self._tokenizer.name}'s")
            spill.append(".bin", ids.astype(self._dtype))
            spill.append(_LENGTHS, np.array([len(batch.ids[row]) for row in rows], "<i4"))
            if batch.masks is not None:
                spill.append(".mask", np.concatenate([batch.masks[row] for row in rows]))
            if batch.places is not None:
                spill.append(PLACES, np.array([batch.places[row] for row in rows], PLACE))
            spill.documents += len(rows)
            spill.tokens += len(ids)
            spill.highest_id = max(spill.highest_id, int(ids.max(initial=0)))

    def finish(
        self,
        *,
        dropped: int,
        skipped: int,
        warnings: Sequence[str] = (),
        notes: Mapping[str, int] | None = None,
        inputs: Sequence[str] = (),
    ) -> None:
        self._spills = dict(sorted(self._spills.items(), key=lambda item: item[0] or ""))
        self._join(".bin")
        self._join(_LENGTHS)
        if self._masked:
            self._join(".mask")
        if self._placed:
            self._join(PLACES)
        count = sum(spill.documents for spill in self._spills.values())
        write_index(member(self.prefix, ".idx"), self._dtype, count, self._lengths)
        first, *others = self._domains()
        files = surveyed_files(self.prefix, masked=self._masked)
        manifest = Manifest(
            notes=dict(notes or {}),
            warnings=list(warnings),
            inputs=list(inputs),
            tokenizer=self._tokenizer.name,
            vocabulary=self._tokenizer.vocabulary_fingerprint,
            template=self._tokenizer.template_fingerprint if self._masked else None,
            checksum=survey(files, self._dtype)[0],
            quick_checksum=survey(files, self._dtype, QUICK)[0],
            domains=[first.model_copy(update={"dropped": dropped, "skipped": skipped}), *others],
        )
        member(self.prefix, ".manifest").write_text(manifest.model_dump_json(indent=1), "utf-8")

    def _join(self, suffix: str) -> None:
        first, *others = (member(spill.prefix, suffix) for spill in self._spills.values())
        with first.rename(member(self.prefix, suffix)).open("ab") as joined:
            for path in others:
                with path.open("rb") as file:
                    shutil.copyfileobj(file, joined)
                path.unlink()

    def _lengths(self) -> Iterator[np.ndarray]:
        with member(self.prefix, _LENGTHS).open("rb") as file:
            while block := file.read(2**20):
                yield np.frombuffer(block, "<i4")

    def _domains(self) -> Iterator[Domain]:
        first_document = first_token = 0
        for name, spill in self._spills.items():
            yield Domain(
                name=name,
                first_document=first_document,
                documents=spill.documents,
                first_token=first_token,
                tokens=spill.tokens,
                highest_id=spill.highest_id,
                digest=spill.digest(),
            )
            first_document += spill.documents
            first_token += spill.tokens


@contextmanager
def writing_tokens(prefix: Path, tokenizer: Tokenizer) -> Iterator[TokenWriter]:
    """What is at `prefix` stays until the block has finished the writer without an error."""
    with writing_to(prefix), _scratch_folder(partial_name(prefix)) as folder:
        writer = TokenWriter(folder, tokenizer)
        yield writer
        written = [s for s in (PLACES, *SUFFIXES) if member(writer.prefix, s).exists()]
        for suffix in written:
            sync(member(writer.prefix, suffix))
        for suffix in reversed(SUFFIXES):
            member(prefix, suffix).unlink(missing_ok=True)
        for suffix in written:
            publish(member(writer.prefix, suffix), member(prefix, suffix))


@contextmanager
def _scratch_folder(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    holder = lock(folder / "lock", wait=False)
    if holder is None:
        raise D3dsError(f"another process is writing {folder.with_suffix('')}")
    try:
        shutil.rmtree(folder / "files", ignore_errors=True)  # left by a process that was killed
        (folder / "files").mkdir()
        yield folder / "files"
    finally:
        with holder:
            shutil.rmtree(folder / "files", ignore_errors=True)
            (folder / "lock").unlink()
        with suppress(OSError):  # the next writer may be in it already
            folder.rmdir()
