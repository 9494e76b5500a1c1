"""`data.exclude`: from a list of documents to the tokens that they fill in each source."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from d3ds.config.json_file import read_json_entries
from d3ds.config.section import expand_home
from d3ds.config.urls import scheme_of, without_credentials
from d3ds.data.origins import Origin, Origins
from d3ds.data.parts import Part
from d3ds.data.tokenizer import Tokenizer
from d3ds.errors import D3dsError


class Exclusions:
    """The documents that some JSONL files list, looked up in each source that it is shown."""

    def __init__(self, files: Iterable[Path], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._where = {origin: where for file in files for origin, where in _entries(file)}
        self._spans: dict[Part, set[tuple[int, int, int]]] = {}
        self._found: set[Origin] = set()
        self._read: set[str] = set()

    def spans(self, parts: Sequence[Part]) -> dict[str, list[tuple[int, int, int]]]:
        """As `Masks.excluded` holds them."""
        found: dict[str, set[tuple[int, int, int]]] = {}
        for part in parts if self._where else ():
            if part not in self._spans:
                self._spans[part] = set(self._look_up(part))
            found.setdefault(part.fingerprint, set()).update(self._spans[part])
        return {fingerprint: sorted(spans) for fingerprint, spans in found.items() if spans}

    def check(self) -> list[str]:
        """Once all sources were shown: refuse what names no document, and return warnings."""
        unread: dict[str, str] = {}
        for origin, where in self._where.items():
            if origin in self._found:
                continue
            if origin.file in self._read:
                raise D3dsError(
                    f"{where}: no document that is trained on begins at line {origin.line} of "
                    f"{origin.file}. Lines count from 1; `d3ds show` prints those of a step."
                )
            if not scheme_of(origin.file) and not Path(origin.file).exists():
                raise D3dsError(f"{where}: there is no file {origin.file}; mend or drop the entry")
            unread.setdefault(origin.file, where)
        return [
            f"{where}: data.train does not read {file}, so its entries exclude nothing"
            for file, where in unread.items()
        ]

    def _look_up(self, part: Part) -> Iterator[tuple[int, int, int]]:
        origins = Origins(part, lambda: self._tokenizer)
        files = set(filter(origins.reads, {origin.file for origin in self._where}))
        self._read |= files
        for origin in self._where:
            pieces = origins.of_document(origin) if origin.file in files else None
            if pieces is not None:
                self._found.add(origin)
                yield from ((int(p.sample), int(p.start), int(p.stop)) for p in pieces)


def _entries(path: Path) -> Iterator[tuple[Origin, str]]:
    for entry, where in read_json_entries(path):
        fields = entry if isinstance(entry, dict) else {}
        file = fields.get("file")
        line, item = _from_1(fields.get("line")), _from_1(fields.get("item") or 1)
        if not (isinstance(file, str) and file and "\0" not in file and line and item):
            raise D3dsError(
                f'{where}: write one document to a line, as {{"file": "web.jsonl", "line": 7}}. '
                "Lines count from 1."
            )
        try:
            yield Origin(expand_home(without_credentials(file)), line, item), where
        except ValueError as error:
            raise D3dsError(f"{where}: {error}") from None


def _from_1(value: Any) -> int | None:
    """A whole number, also as a table's export writes it: `"7"` or `7.0`."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 19 else None
