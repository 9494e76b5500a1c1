"""Reads many files for one token file, and leaves out those that are copies of others."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby

from d3ds.console import no_warnings
from d3ds.data.digest import digest_of
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.url import DataPath
from d3ds.data.tokens.documents import Document, DocumentReader
from d3ds.data.tokens.token_file import TokenFile
from d3ds.errors import D3dsError


class UniqueReader(DocumentReader):
    """Skips a file whose documents are those of an earlier one.

    A file is read twice, first to see whether it is a copy, only if it begins as an earlier one
    did.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.digests: list[str] = []
        """Each file's digest goes into `Manifest.inputs`."""
        self.copies: list[DataPath] = []
        self._first_with: dict[str, DataPath] = {}
        self._beginnings: set[str] = set()
        self._has_token_files = False

    def read(self, shard: InputFiles) -> Iterator[Document]:
        digests = [""] * len(shard.files)
        for number, rest in groupby(super().read(shard), lambda document: document.location.file):
            path, first = shard.files[number], next(rest)
            beginning = _digest([first])
            if beginning in self._beginnings or self._has_token_files:
                ahead = DocumentReader(self.tokenizer, self.options)
                with no_warnings():
                    digests[number] = _digest(ahead.read(replace(shard, files=(path,))))
            if digests[number] in self._first_with:
                self.copies.append(path)
                continue
            running = hashlib.sha256()
            for document in chain([first], rest):
                running.update(_as_bytes(document))
                yield document
            digests[number] = running.hexdigest()[:32]
            self._first_with[digests[number]] = path
            self._beginnings.add(beginning)
        self.digests += digests

    def admits(self, path: DataPath, file: TokenFile) -> bool:
        """Count a token file as read, or return False if it is a copy of what was read."""
        digests = dict.fromkeys(filter(None, input_digests(file)), path)
        earlier = [self._first_with[digest] for digest in digests if digest in self._first_with]
        if len(earlier) == len(digests):
            self.copies.append(path)
            return False
        if earlier:
            raise overlap_error(path, earlier[0])
        self._first_with |= digests
        self.digests += digests
        self._has_token_files = True
        self.notes.update(file.manifest.notes if file.manifest else {})
        return True


def input_digests(file: TokenFile) -> list[str]:
    """Return the digest of each input file. A file that records none counts as its own input."""
    recorded = file.manifest and file.manifest.inputs
    return recorded or [digest_of([domain.digest for domain in file.domains])]


def overlap_error(token_file: DataPath, other: DataPath) -> D3dsError:
    return D3dsError(
        f"{token_file} was prepared from some of the same documents as {other}, which would be "
        "read twice. Leave one out, or prepare all their files together"
    )


def _digest(documents: Iterable[Document]) -> str:
    running = hashlib.sha256()
    for document in documents:
        running.update(_as_bytes(document))
    return running.hexdigest()[:32]


def _as_bytes(document: Document) -> bytes:
    branches = (*document.earlier, (document.text, document.spans))
    written = "".join(f"{len(text)} {spans} {text}" for text, spans in branches)
    return written.encode(errors="surrogatepass")
