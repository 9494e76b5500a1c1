"""Opens token files: Megatron's `.bin` and `.idx`, and the `.manifest` and `.mask` of d3ds."""

import json
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from d3ds import migrations
from d3ds.console import counted, log
from d3ds.data.prefix import P, member
from d3ds.data.readers.records import EmptyShard
from d3ds.data.remote.url import DataPath, Url
from d3ds.data.tokens.hashing import QUICK, WHOLE, Checksum, Hasher, hash_files
from d3ds.data.tokens.mapped import Array, array_in
from d3ds.data.tokens.megatron import Index, read_index
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.files import reading

VERSION = 3
LOCATIONS = ".places"
"""A token file in the cache also has this table of each document's `Location`."""


class Domain(BaseModel, frozen=True):
    """The documents that share a value of `domain_field`. They lie together in a token file."""

    name: str | None = None
    first_document: int = 0
    documents: int
    first_token: int = 0
    tokens: int
    highest_id: int
    digest: str
    dropped: int = 0
    """The number of records that had no text."""
    skipped: int = 0
    """The number of broken records. Their domain is unknown, so the first one counts them all."""


class Manifest(BaseModel, frozen=True):
    """The `.manifest` of a token file that d3ds wrote."""

    version: int = VERSION
    tokenizer: str
    vocabulary: str
    template: str | None
    """Conversations have their chat template's fingerprint here, and come with a `.mask`."""
    checksum: str
    quick_checksum: str | None = None
    """A copy on a server is checked against this checksum of a few blocks."""
    domains: list[Domain]
    forks: int = 0
    """The number of rows in the table of forks that ends the index."""
    warnings: list[str] = []
    """The warnings that reading the input gave."""
    inputs: list[str] = []
    """Each input file has a digest of its documents here, which is empty if it had none."""
    notes: dict[str, int] = {}
    """For each warning about conversations, this counts how many it applies to."""


@dataclass(frozen=True)
class TokenFile:
    """An open token file, whose parts have been checked against each other."""

    origin: str
    """The path that messages give: the user's token file, or the input that it was made from."""
    index: Index
    tokens: Array
    mask: Array | None
    """Conversations have one byte for each token, which is 1 if the token is trained on."""
    domains: list[Domain]
    manifest: Manifest | None
    checksum: Checksum
    """Call it to notice any edit. The digest of another tool's file covers a few blocks only."""

    @property
    def is_remote(self) -> bool:
        return isinstance(self.tokens.path, Url)

    def summary(self) -> dict[str, Any]:
        counts = ("documents", "tokens", "dropped", "skipped")
        return {
            "kind": "text" if self.mask is None else "conversations",
            **{key: sum(getattr(domain, key) for domain in self.domains) for key in counts},
            "domains": {domain.name: domain.tokens for domain in self.domains if domain.name},
        }

    def check_made_by(self, tokenizer: Tokenizer) -> None:
        if self.manifest is None:
            return
        if self.manifest.vocabulary != tokenizer.vocabulary_fingerprint:
            differs = "vocabulary"
        elif self.manifest.template not in (None, tokenizer.template_fingerprint):
            differs = "chat template"
        else:
            return
        raise D3dsError(
            f"{self.origin} was prepared with the tokenizer {self.manifest.tokenizer}, whose "
            f"{differs} is not that of {tokenizer.name}. Use that tokenizer, or prepare it again"
        )

    def check_masks(self, eos: int) -> bool:
        """Refuse conversations in which an earlier release marked other turns as answers."""
        is_old = self.manifest and self.manifest.version < VERSION and self.mask is not None
        if is_old and migrations.trains_past_an_answer(self.tokens, self.mask, eos):
            raise D3dsError(
                f"{self.origin}: an earlier d3ds prepared these conversations, and marked more "
                "than the answers for training. Prepare them again; a run takes that with --amend"
            )
        return True

    def check_ids(self, lowest: int, highest: int, vocab_size: int) -> None:
        if lowest < 0 or highest >= vocab_size:
            raise D3dsError(
                f"{self.origin}: token id {lowest if lowest < 0 else highest} is beyond the "
                f"vocabulary of {vocab_size}. Do the model, the tokenizer and the data match?"
            )


def checksums_of(files: Iterable[TokenFile]) -> list[str]:
    with ThreadPoolExecutor() as threads:  # hashing and reading leave the GIL free
        return list(threads.map(lambda file: file.checksum(), files))


def warn_of_notes(label: str, files: Iterable[TokenFile]) -> None:
    notes = sum((Counter(file.manifest.notes) for file in files if file.manifest), Counter[str]())
    for note, count in notes.items():
        log.warning("%s: in %s, %s", label, counted(count, "conversation"), note)


def hashed_files(prefix: P, *, masked: bool) -> list[P]:
    suffixes = (".bin", ".idx", ".mask") if masked else (".bin", ".idx")
    return [member(prefix, suffix) for suffix in suffixes]


def open_token_file(prefix: DataPath, hasher: Hasher = hash_files) -> TokenFile:
    """Open the files of a prefix, and check that they belong together."""
    with reading(prefix):
        manifest = _read_manifest(prefix)
        index = read_index(member(prefix, ".idx"), manifest.forks if manifest else 0)
        count = index.first_token(len(index.lengths))
        tokens = _open_array(member(prefix, ".bin"), index.dtype, count)
        masked = bool(manifest and manifest.template)
        mask = _open_array(member(prefix, ".mask"), np.dtype(bool), count) if masked else None
        checksum = Checksum(hashed_files(prefix, masked=masked), index.dtype, hasher)
        if manifest is None:
            digest, highest = hasher(checksum.files, index.dtype, QUICK)
            documents = len(index.documents) - 1
            domains = [Domain(documents=documents, tokens=count, highest_id=highest, digest=digest)]
        elif _is_intact(manifest, checksum):
            domains = manifest.domains
        else:
            raise D3dsError(
                f"{prefix}: its files have changed since it was prepared. Prepare it again"
            )
    return TokenFile(str(prefix), index, tokens, mask, domains, manifest, checksum)


def _is_intact(manifest: Manifest, checksum: Checksum) -> bool:
    if isinstance(checksum.files[0], Url):
        quick = checksum.hasher(checksum.files, checksum.dtype, QUICK)
        return manifest.quick_checksum in (None, quick.digest)
    return manifest.checksum == checksum(migrations.checksum_blocks(manifest.version, WHOLE))


def _open_array(path: DataPath, dtype: np.dtype, count: int) -> Array:
    size, expected = path.stat().st_size, count * dtype.itemsize
    if size != expected:
        raise D3dsError(f"{path}: it has {size:,} bytes, but its index describes {expected:,}")
    if not size:
        raise EmptyShard(f"{path}: the file is empty")
    return array_in(path, dtype, count)


def _read_manifest(prefix: DataPath) -> Manifest | None:
    path = member(prefix, ".manifest")
    if not path.exists():
        if member(prefix, ".mask").exists():  # as plain text, the prompts would be trained on
            raise D3dsError(f"{path} is missing. Copy it along with the .bin, .idx and .mask")
        return None
    try:
        values = json.loads(path.read_bytes())
        if values["version"] > VERSION:
            raise D3dsError(
                f"{path} has format version {values['version']}, and this d3ds reads up to "
                f"{VERSION}. Upgrade d3ds"
            )
        return Manifest.model_validate(migrations.token_manifest(values))
    except (ValueError, LookupError, TypeError) as error:
        raise D3dsError(f"{path}: the manifest is damaged. Prepare the data again") from error
