"""Finds the files of a Hugging Face dataset: on the hub, in a folder, or from `save_to_disk`.

`datasets` says which files a config, split and revision stand for. d3ds reads those as it reads any
others, so they are streamed, shared among ranks, and give the same tokens as copies of them would.
"""

import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from d3ds.config.data import SourceConfig
from d3ds.config.section import unknown_key_hint
from d3ds.console import log
from d3ds.data.readers.suffixes import RECORD_SUFFIXES, suffix_of
from d3ds.data.remote.answers import ask_once
from d3ds.data.remote.url import DataPath, Url, located
from d3ds.errors import D3dsError
from d3ds.extras import require
from d3ds.files import read_text

_STATE, _SPLITS = "state.json", "dataset_dict.json"
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{1,8}")
_COMMON_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "features")


def is_saved(path: DataPath) -> bool:
    """Whether `path` is a folder that `save_to_disk` wrote."""
    if not path.is_dir():
        return False
    if isinstance(path, Url):
        path.iterdir()  # one request then answers for all its files
    has_state = (path / _STATE).is_file() and (path / "dataset_info.json").is_file()
    return has_state or (path / _SPLITS).is_file()


def is_hub_name(text: str) -> bool:
    """Whether `text` has the form `owner/name`, and is not more likely a mistyped path."""
    if not _HUB_NAME.fullmatch(text):
        return False
    return not Path(text).parent.exists() and not _FILE_SUFFIX.fullmatch(Path(text).suffix)


def saved_files(folder: DataPath, source: SourceConfig, default: str | None) -> list[DataPath]:
    """Return a saved dataset's files in row order, without the caches that `map` leaves there."""
    if source.config or source.revision:
        raise D3dsError(f"{folder}: what `save_to_disk` wrote has no config or revision to choose")
    if (folder / _SPLITS).is_file():
        folder /= _split(source, _names_in(folder / _SPLITS, "splits"), default)
    elif source.split:
        raise D3dsError(f"{folder} holds a single dataset, with no splits. Leave out split")
    return [folder / name for name in _names_in(folder / _STATE, "_data_files")]


def named_files(source: SourceConfig, default: str | None) -> list[DataPath]:
    """Return the files of a dataset on the hub, or of a folder that is laid out as one."""
    path = located(source.path)
    if isinstance(path, Url) and not source.path.startswith("hf://datasets/"):
        raise D3dsError(f"{path}: config, split and revision are for a Hugging Face dataset")
    if isinstance(path, Path) and path.exists() and (source.revision or path.is_file()):
        key = "config, split and revision are" if path.is_file() else "revision is"
        raise D3dsError(f"{path}: {key} for a dataset on the Hugging Face hub")
    is_local = isinstance(path, Path) and path.exists()
    failure = f"{path}: " + ("" if is_local else "there is no such file, and ")
    require("datasets", f"{failure}a Hugging Face dataset")
    import datasets

    try:
        builder = ask_once(
            datasets.load_dataset_builder, str(path), source.config, revision=source.revision
        )
        by_split = {str(name): files for name, files in builder.config.data_files.items()}
        split = _split(source, list(by_split), default)
        files = [located(str(file)) for file in by_split[split]]
        if _can_be_streamed(builder.config, files):
            return files
        builder.download_and_prepare()
        return [Path(file["filename"]) for file in builder.as_dataset(split).cache_files]
    except D3dsError:
        raise
    except Exception as error:  # `datasets`, the hub's client and Arrow share no base class
        problem = re.sub(r"\?\S*=\S*|Bearer \S+", "", " ".join(str(error).split()))[:400]
        raise D3dsError(f"{failure}`datasets` cannot load it: {problem}") from None


def _can_be_streamed(config: Any, files: list[DataPath]) -> bool:
    """Whether d3ds reads the files as `datasets` would: they hold records, and no option is set."""
    plain = type(config)()
    options = (field.name for field in fields(config) if field.name not in _COMMON_OPTIONS)
    has_defaults = all(getattr(config, name) == getattr(plain, name) for name in options)
    return has_defaults and all(suffix_of(file) in RECORD_SUFFIXES for file in files)


def _split(source: SourceConfig, splits: list[str], default: str | None) -> str:
    if source.split is None and len(splits) == 1:
        return splits[0]
    if source.split is None and default in splits:
        log.info("%s: of the splits %s, reading %s", source.path, ", ".join(splits), default)
        return str(default)
    if source.split is None:
        raise D3dsError(f"{source.path} has the splits {', '.join(splits)}. Choose one with split")
    if source.split not in splits:
        hint = unknown_key_hint(source.split, splits)
        raise D3dsError(f"{source.path} has no split '{source.split}'; {hint}")
    return source.split


def _names_in(path: DataPath, key: str) -> list[str]:
    try:
        listed = json.loads(read_text(path))[key]
        return [item if isinstance(item, str) else item["filename"] for item in listed]
    except (ValueError, LookupError, TypeError):
        raise D3dsError(f"{path} is damaged. Write the dataset again with save_to_disk") from None
