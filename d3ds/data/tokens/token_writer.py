"""Writes a token file in constant memory, with the documents of each domain together.

Documents are appended to temporary files of their domain, which are concatenated at the end.
"""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.data.digest import digest_of
from d3ds.data.prefix import SUFFIXES, member
from d3ds.data.tokens.documents import LOCATION, Location
from d3ds.data.tokens.forks import Forks
from d3ds.data.tokens.hashing import QUICK, hash_files
from d3ds.data.tokens.megatron import FORK, write_index
from d3ds.data.tokens.token_file import LOCATIONS, Domain, Manifest, hashed_files
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.files import lock, partial_name, publish, sync, writing_to

_LENGTHS, _FORKS = ".lengths", ".forks"


@dataclass(frozen=True)
class Encoded:
    """A batch of tokenised documents. Only conversations have masks."""

    domains: list[str | None]
    ids: list[np.ndarray]
    masks: list[np.ndarray] | None
    locations: list[Location] | None = None
    forks: dict[int, Forks] = field(default_factory=dict)
    """The forks of each conversation that has several branches, by its row."""


class _DomainFiles:
    """The temporary files of one domain. None stays open, as there can be many domains."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        self.documents = self.tokens = self.highest_id = 0
        self._hashes = {suffix: hashlib.sha256() for suffix in (".bin", ".mask", _LENGTHS)}

    def append(self, suffix: str, values: np.ndarray) -> None:
        if suffix == _FORKS:  # the digest of a domain without forks has no part for them
            self._hashes.setdefault(suffix, hashlib.sha256())
        if suffix in self._hashes:
            self._hashes[suffix].update(values.data)
        with member(self.prefix, suffix).open("ab") as file:
            file.write(values.data)

    def digest(self) -> str:
        return digest_of([running.hexdigest() for running in self._hashes.values()])


class TokenWriter:
    """Collects documents by domain in `folder`, and joins them into one token file there."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<i4")
        self._by_domain: dict[str | None, _DomainFiles] = {}
        self._suffixes: list[str] = []
        self.prefix = folder / "all"

    def add(self, batch: Encoded) -> None:
        rows_of: dict[str | None, list[int]] = {}
        for row, domain in enumerate(batch.domains):
            rows_of.setdefault(domain, []).append(row)
        for domain, rows in rows_of.items():
            ids = np.concatenate([batch.ids[row] for row in rows])
            if (highest := int(ids.max(initial=0))) > np.iinfo(self._dtype).max:
                raise D3dsError(f"token id {highest} is not one of {self._tokenizer.name}'s")
            lengths = np.array([len(batch.ids[row]) for row in rows], "<i4")
            columns = {".bin": ids.astype(self._dtype), _LENGTHS: lengths}
            if batch.masks is not None:
                columns[".mask"] = np.concatenate([batch.masks[row] for row in rows])
            if batch.locations is not None:
                columns[LOCATIONS] = np.array([batch.locations[row] for row in rows], LOCATION)
            if domain not in self._by_domain:
                self._by_domain[domain] = _DomainFiles(self._folder / str(len(self._by_domain)))
            files, self._suffixes = self._by_domain[domain], list(columns)
            for suffix, values in columns.items():
                files.append(suffix, values)
            if forks := [
                (number, *fork)
                for number, row in enumerate(rows, files.documents)
                for fork in batch.forks.get(row, ())
            ]:
                files.append(_FORKS, np.array(forks, FORK))
            files.documents += len(rows)
            files.tokens += len(ids)
            files.highest_id = max(files.highest_id, highest)

    def finish(self, *, dropped: int, skipped: int, **manifest_fields: Any) -> None:
        """Join the domains in the order of their names, and write the index and the manifest."""
        self._by_domain = dict(sorted(self._by_domain.items(), key=lambda item: item[0] or ""))
        first, *others = self._domains()
        for suffix in self._suffixes:
            self._join(suffix)
        count = sum(files.documents for files in self._by_domain.values())
        write_index(member(self.prefix, ".idx"), self._dtype, count, self._lengths)
        forks = self._append_forks([first, *others])
        masked = ".mask" in self._suffixes
        hashed = hashed_files(self.prefix, masked=masked)
        manifest = Manifest(
            tokenizer=self._tokenizer.name,
            vocabulary=self._tokenizer.vocabulary_fingerprint,
            template=self._tokenizer.template_fingerprint if masked else None,
            checksum=hash_files(hashed, self._dtype).digest,
            quick_checksum=hash_files(hashed, self._dtype, QUICK).digest,
            domains=[first.model_copy(update={"dropped": dropped, "skipped": skipped}), *others],
            forks=forks,
            **manifest_fields,
        )
        member(self.prefix, ".manifest").write_text(manifest.model_dump_json(indent=1), "utf-8")

    def _join(self, suffix: str) -> None:
        first, *others = (member(files.prefix, suffix) for files in self._by_domain.values())
        with first.rename(member(self.prefix, suffix)).open("ab") as joined:
            for path in others:
                with path.open("rb") as file:
                    shutil.copyfileobj(file, joined)
                path.unlink()

    def _append_forks(self, domains: list[Domain]) -> int:
        """Append all domains' forks to the index, and count them."""
        count = 0
        with member(self.prefix, ".idx").open("ab") as index:
            for domain, files in zip(domains, self._by_domain.values(), strict=True):
                if (path := member(files.prefix, _FORKS)).exists():
                    forks = np.memmap(path, FORK)
                    forks["document"] += domain.first_document
                    index.write(forks.data)
                    count += len(forks)
        return count

    def _lengths(self) -> Iterator[np.ndarray]:
        with member(self.prefix, _LENGTHS).open("rb") as file:
            while block := file.read(2**20):
                yield np.frombuffer(block, "<i4")

    def _domains(self) -> Iterator[Domain]:
        first_document = first_token = 0
        for name, files in self._by_domain.items():
            yield Domain(
                name=name,
                first_document=first_document,
                documents=files.documents,
                first_token=first_token,
                tokens=files.tokens,
                highest_id=files.highest_id,
                digest=files.digest(),
            )
            first_document += files.documents
            first_token += files.tokens


@contextmanager
def writing_tokens(prefix: Path, tokenizer: Tokenizer) -> Iterator[TokenWriter]:
    """Yield a writer, and replace the files at `prefix` only if the block ends without an error."""
    with writing_to(prefix), _scratch_folder(partial_name(prefix)) as folder:
        writer = TokenWriter(folder, tokenizer)
        yield writer
        written = [s for s in (LOCATIONS, *SUFFIXES) if member(writer.prefix, s).exists()]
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
