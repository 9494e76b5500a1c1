"""Gives each sample a score: from its text, from a field of its records, or from a file.

A file holds one array for each source, under the source's fingerprint. So it stays valid when data
is moved, mixed or staged, and is never taken for that of other data.
"""

import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from d3ds import migrations
from d3ds.config.order import OrderConfig
from d3ds.data.digest import digest_of
from d3ds.data.samples.conversations import ChatDataset
from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.parts import Extent, SourceDataset, TextDataset
from d3ds.data.samples.prefetch import fetching_ahead
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.data.tokens.unique import UniqueReader
from d3ds.errors import D3dsError
from d3ds.files import check_version, write_atomically, writing_to

FORMAT_VERSION = 2
TEXT_SCORES = ("length", "compression")
_CHECKSUM = "checksum-"


def scored_tokens(part: SourceDataset, index: int) -> np.ndarray:
    """Return a sample's tokens. The history that its branches repeat counts once."""
    return part.stored_tokens(index) if isinstance(part, ChatDataset) else part[index].input_ids


def text_score(method: str, part: SourceDataset, index: int, tokenizer: Tokenizer) -> float:
    """Return a sample's length, or its compressed size over its size (higher if more complex)."""
    ids = scored_tokens(part, index)
    if method == "length":
        return len(ids)
    text = tokenizer.decode(ids).encode()
    return len(zlib.compress(text, wbits=-15)) / max(len(text), 1)


def scores_for(
    parts: Sequence[SourceDataset], settings: OrderConfig, tokenizer: Tokenizer, cache: Cache
) -> np.ndarray:
    """Return the scores of all sources' samples end to end, with NaN for an unscored one."""
    name = settings.score or ""
    if settings.score_field is None and name not in TEXT_SCORES:
        return read_per_sample(Path(name), "scores", parts)

    def compute(part: SourceDataset) -> np.ndarray:
        if settings.score_field is None:
            ids = fetching_ahead(part, range(len(part)))
            return np.array([text_score(name, part, index, tokenizer) for index in ids], float)
        by_document = [_field_scores(s, settings.score_field, tokenizer) for s in part.extents]
        return part.per_sample(by_document)

    def cached(part: SourceDataset) -> np.ndarray:
        files = [cache.content_of(s.shard) for s in part.extents if settings.score_field]
        key = digest_of(part.fingerprint, name, settings.score_field, files)

        def load(path: Path) -> np.ndarray | None:
            try:
                return read_per_sample(path, "scores", [part])
            except D3dsError:
                return None

        return cache.once(
            f"scores/{key}",
            load,
            lambda path: write_per_sample(path, "scores", [part], compute(part)),
        )

    return np.concatenate([cached(part) for part in parts])


def _field_scores(extent: Extent, field: str, tokenizer: Tokenizer) -> np.ndarray:
    if not extent.shard.files:
        raise D3dsError(f"order.score_field: {extent.shard.origin} is a token file, with no fields")
    documents = UniqueReader(tokenizer, extent.options, score_field=field).read(extent.shard)
    return np.array([d.score for d in documents if d.domain == extent.domain.name])


def write_per_sample(
    path: Path, kind: str, parts: Sequence[SourceDataset], values: np.ndarray
) -> None:
    pieces = Corpus(parts).by_part(values)
    arrays: dict[str, Any] = {
        part.fingerprint: piece for part, piece in zip(parts, pieces, strict=True)
    }
    arrays |= {
        _CHECKSUM + part.fingerprint: checksum for part in parts if (checksum := part.checksum())
    }
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, format_version=FORMAT_VERSION, kind=kind, **arrays)
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.getvalue())


def read_per_sample(path: Path, kind: str, parts: Sequence[SourceDataset]) -> np.ndarray:
    """Read `scores` or a `selection`. A bare `.npy` must cover exactly these sources."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            with loaded:
                loaded = _from_archive(path, kind, parts, loaded)
    except OSError as error:
        raise D3dsError(f"cannot read the {kind} in {path}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise D3dsError(f"{path} is damaged, or is no .npz or .npy file") from None
    size = sum(map(len, parts))
    if loaded.shape != (size,) or loaded.dtype.kind not in "biuf":
        raise D3dsError(f"{path} holds {loaded.dtype} of shape {loaded.shape}, not {size} numbers")
    return as_selection(loaded, str(path)) if kind == "selection" else loaded.astype(np.float64)


def as_selection(values: np.ndarray, origin: str) -> np.ndarray:
    """Convert 0 and 1 to booleans. Scores or ids are refused: they would keep every sample."""
    if values.dtype != bool and not np.isin(values, (0, 1)).all():
        raise D3dsError(
            f"{origin} holds other numbers than 0 and 1, so it is no selection. Give true or false "
            "for each sample; `d3ds select --scores` makes that of scores"
        )
    return values.astype(bool)


def _from_archive(
    path: Path, kind: str, parts: Sequence[SourceDataset], archive: np.lib.npyio.NpzFile
) -> np.ndarray:
    header = {key: archive[key].item() for key in ("format_version", "kind") if key in archive}
    check_version(path, header, FORMAT_VERSION)
    if header.get("kind") != kind:
        raise D3dsError(f"{path} holds {header.get('kind')}, not {kind}")
    return np.concatenate([_of_part(path, part, archive) for part in parts])


def _of_part(path: Path, part: SourceDataset, archive: np.lib.npyio.NpzFile) -> np.ndarray:
    name = next((name for name in _fingerprints_of(part) if name in archive), None)
    if name is None:
        raise D3dsError(
            f"{path} has nothing for the source '{part.name}': it was made for other data, "
            "another tokenizer or another seq_len, or by an earlier d3ds whose tokens differ"
        )
    recorded = archive.get(_CHECKSUM + name)
    if recorded is not None and part.checksum() not in (None, recorded.item()):
        raise D3dsError(f"the source '{part.name}' has been edited since {path} was made")
    return np.asarray(archive[name])


def _fingerprints_of(part: SourceDataset) -> Iterator[str]:
    """Yield each fingerprint that a file may use for the source, also the first release's."""
    yield part.fingerprint
    if isinstance(part, TextDataset):
        yield part.fingerprint_of([extent.domain.digest for extent in part.extents])
        yield migrations.sampled_fingerprint(part)
