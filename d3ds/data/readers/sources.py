"""Resolves a path, URL, glob, token-file prefix or dataset's name to its files."""

import glob
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from d3ds.config.data import SourceConfig
from d3ds.data.prefix import SUFFIXES, member
from d3ds.data.readers.globbing import files_under, matching
from d3ds.data.readers.hf_datasets import is_hub_name, is_saved, named_files, saved_files
from d3ds.data.readers.ignored_files import some_of, without_ignored
from d3ds.data.readers.suffixes import RECORD_SUFFIXES, suffix_of
from d3ds.data.remote.url import DataPath, Url, located, map_concurrently, real_name
from d3ds.errors import D3dsError
from d3ds.files import reading

_LABEL_MASKS = ("labels_mask", "label_mask")


@dataclass(frozen=True)
class InputFiles:
    """A shard is tokenised as a unit: one file, all plain text of a folder, or a token file."""

    name: str
    origin: DataPath
    """The path of the file or folder, or the prefix of a token file that has an index."""
    files: tuple[DataPath, ...]
    """The files to tokenise. A token file has none."""
    is_flat: bool = False
    """Whether the shard is a token file with no index."""
    dtype: str | None = None
    """The type of a flat token file's ids, if the user gave it."""
    entry: str = field(default="", compare=False)
    """A key for the file, folder, glob or split that the user listed, in any form of its path."""
    is_named: bool = field(default=False, compare=False)
    """Whether the user listed this very file."""

    def size(self) -> int:
        """Return the number of bytes to tokenise."""
        return sum(path.stat().st_size for path in self.files)

    @property
    def contents(self) -> tuple[DataPath, ...]:
        """The files that hold its documents."""
        return self.files or (self.origin if self.is_flat else member(self.origin, ".bin"),)


def find_shards(
    source: SourceConfig | str, default_split: str | None = "train"
) -> list[InputFiles]:
    """Return the source's shards, in an order that depends only on the files' names."""
    if isinstance(source, str):
        source = SourceConfig.parse({"path": source})
    path = located(source.path)
    is_chosen = bool(source.config or source.split or source.revision)
    if (is_chosen and not is_saved(path)) or is_hub_name(source.path):
        shards = _as_one_source(path, named_files(source, default_split))
    else:
        with reading(path):
            shards = _shards_in(source, default_split)
    if source.dtype and not any(shard.is_flat for shard in shards):
        raise D3dsError(f"{path}: dtype is for token files with no index. Leave it out")
    first, forms = shards[0].origin, (str(path), str(path).removesuffix(path.suffix))
    is_named = len(shards) == 1 and str(first) in forms and not path.is_dir()
    entry = f"{real_name(first if is_named else path)} {source.config} {source.split}"
    listed = (replace(shard, entry=entry, is_named=is_named) for shard in shards)
    return [replace(shard, dtype=source.dtype) if shard.is_flat else shard for shard in listed]


def _as_one_source(dataset: DataPath, files: list[DataPath]) -> list[InputFiles]:
    if not files:
        raise D3dsError(f"{dataset}: the dataset is empty")
    map_concurrently(lambda path: path.exists(), files)  # a URL remembers the answer
    if missing := [path for path in files if not path.is_file()]:
        raise D3dsError(f"{dataset}: the dataset lacks {some_of(missing)}")
    return [InputFiles(_name_of(dataset.resolve()), path, (path,)) for path in files]


def _shards_in(source: SourceConfig, default_split: str | None) -> list[InputFiles]:
    pattern = source.path
    files_of: dict[DataPath, list[DataPath]] = {}
    saved = []
    for match in _matches(pattern):
        if is_saved(match):
            saved += _as_one_source(match, saved_files(match, source, default_split))
        else:
            files_of[match] = files_under(match) if match.is_dir() else [match]
    files = [path for found in files_of.values() for path in found]
    kept, shards = set(_without_links(without_ignored(pattern, files))), saved
    for match, found in files_of.items():
        inside = [_shard(path) for path in found if path in kept]
        shards += _in_folder(match, inside) if match.is_dir() else inside
    if not shards:
        raise D3dsError(f"{pattern}: the folder is empty")
    _refuse_mixed_kinds(pattern, shards)
    return list(dict.fromkeys(shards))


def _refuse_mixed_kinds(pattern: str, shards: list[InputFiles]) -> None:
    """Token files may repeat the other files, and text near records may only describe them."""
    records = [shard.origin for shard in shards if shard.files and not _is_plain_text(shard)]
    texts = [path for shard in shards if _is_plain_text(shard) for path in shard.files]
    tokens = [shard.contents[0] for shard in shards if not shard.files]
    if tokens and (others := records or texts):
        mixed = f"token files ({tokens[0]}) and other files ({others[0]})"
    else:
        above = {path.parts[:depth] for path in records for depth in range(len(path.parts))}
        if not (notes := [path for path in texts if path.parts[:-1] in above]):
            return
        mixed = f"records ({records[0]}) and plain text ({some_of(notes)})"
    raise D3dsError(f"{pattern} mixes {mixed}. List each kind to read, as in *.jsonl")


def _matches(pattern: str) -> list[DataPath]:
    def globbed() -> list[DataPath]:
        found = matching(path) or matching(member(path, ".idx"))
        # `**` has matched a folder's files too.
        return [match for match in found if "**" not in pattern or not match.is_dir()]

    path = located(pattern)
    # A file's own name comes before a glob, except where looking for it would take requests.
    if isinstance(path, Url) and (matches := globbed()):
        return matches
    if path.exists() or _token_prefix(path):
        if path.is_dir() and not pattern.endswith("/") and _token_prefix(path):
            raise D3dsError(
                f"{pattern} is both a folder and a token file's prefix; "
                f"write {pattern}/ or {pattern}.bin"
            )
        return [path]
    if isinstance(path, Path) and (matches := globbed()):
        return matches
    problem = "no file matches" if glob.has_magic(pattern) else "there is no such file"
    raise D3dsError(f"{pattern}: {problem}")


def _without_links(files: list[DataPath]) -> list[DataPath]:
    """Keep one path to each file: the one through the fewest links."""
    paths_to: dict[str, list[DataPath]] = {}
    for path in files:
        paths_to.setdefault(real_name(path), []).append(path)

    def links(path: DataPath) -> int:
        return sum(p.is_symlink() for p in (path, *path.parents)) if isinstance(path, Path) else 0

    return [min(paths, key=links) if paths[1:] else paths[0] for paths in paths_to.values()]


def _token_prefix(path: DataPath) -> DataPath | None:
    """Return the prefix of the token file that `path` names or belongs to, if any."""
    if not path.name:
        return None
    if not path.is_file() and any(member(path, s).is_file() for s in (".bin", ".idx")):
        return path
    prefix = path.with_suffix("")
    if path.suffix in (".bin", ".idx") and path.is_file():
        return prefix
    return prefix if path.suffix in SUFFIXES and member(prefix, ".bin").is_file() else None


def _is_flat(path: DataPath) -> bool:
    """Whether the file holds bare token ids. A `.bin` beside a manifest has lost its index."""
    if path.suffix == ".bin":
        return not any(path.with_suffix(suffix).exists() for suffix in SUFFIXES[1:])
    return path.suffix == ".npy"


def _shard(path: DataPath) -> InputFiles:
    if path.is_file() and _is_flat(path):
        names = {re.sub("(token|input)_ids", mask, path.name) for mask in _LABEL_MASKS}
        for mask in (path.with_name(name) for name in names if re.search("labels?_mask", name)):
            if mask.exists():
                raise D3dsError(
                    f"{mask} is a label mask of OLMo's, which d3ds cannot apply. List the "
                    "conversations that it was made from or, to train on every token, move it away"
                )
        return InputFiles(_name_of(path), path, (), is_flat=True)
    prefix = _token_prefix(path)
    if prefix is None and not path.is_file():
        raise D3dsError(f"{path}: this is not a regular file")
    return InputFiles(_name_of(path), prefix or path, () if prefix else (path,))


def _name_of(path: DataPath) -> str:
    return path.name.lstrip(".").partition(".")[0] or "data"


def _in_folder(folder: DataPath, shards: list[InputFiles]) -> list[InputFiles]:
    """Join the folder's plain-text files into one shard, which comes last."""
    texts = tuple(shard.origin for shard in shards if _is_plain_text(shard))
    others = [shard for shard in shards if not _is_plain_text(shard)]
    return [*others, InputFiles(_name_of(folder.resolve()), folder, texts)] if texts else others


def _is_plain_text(shard: InputFiles) -> bool:
    return bool(shard.files) and suffix_of(shard.files[0]) not in RECORD_SUFFIXES
