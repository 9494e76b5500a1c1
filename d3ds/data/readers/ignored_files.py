"""Recognises, by their names, the files that lie among data without being data."""

import logging
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from d3ds.console import log
from d3ds.data.prefix import SUFFIXES
from d3ds.data.readers.suffixes import RECORD_SUFFIXES, suffix_of
from d3ds.data.remote.url import DataPath
from d3ds.errors import D3dsError
from d3ds.files import PARTIAL

_SYSTEM_FILES = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "lost+found")
_LEFTOVER = re.compile(
    r".*~|#.*#|~\$.*|backups?|.*\.(bak\d*|backup)(\.\w+)*"
    r"|.*\.(old|orig|rej|save|sw[op]|te?mp|lock|part|crdownload|download|incomplete|aria2)",
    re.I,
)
_DESCRIPTION = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|_success", re.I)
_LOG_OR_CHECKSUM = re.compile(
    r".*\.(log|err)(\.\d+)?(\.gz)?|(nohup|slurm-.*)\.out|wget-log(\.\d+)?"
    r"|.*\.(md5|sha\d+)(sum)?|((md5|sha\d+)sums?|checksums?)(\.txt)?",
    re.I,
)
_SCRIPT = re.compile(r".*\.(py|sh|ipynb|ya?ml|toml|cfg|ini|out)|makefile", re.I)
_DATASETS_CACHE = re.compile(r"(state|dataset_dict)\.json|cache-\w+\.arrow")
_NAMES_SHOWN = 5


def is_visible(name: str) -> bool:
    return not (name.startswith(".") or name.endswith(PARTIAL) or name in _SYSTEM_FILES)


def is_backup_folder(folder: DataPath) -> bool:
    if is_backup := bool(_LEFTOVER.fullmatch(folder.name)):
        log.warning("leaving out %s, which looks like a backup or unfinished", folder)
    return is_backup


def without_ignored(pattern: str, files: list[DataPath]) -> list[DataPath]:
    """Return the files that are data.

    Logs count as data if there is nothing else. Backups and READMEs count only if `pattern` asks
    for nothing else.
    """

    def without(kind: re.Pattern[str], paths: list[DataPath]) -> list[DataPath]:
        return [path for path in paths if not kind.fullmatch(path.name)]

    finished = without(_LEFTOVER, files)
    kept = without(_DESCRIPTION, finished)
    if files and not kept:
        wanted = pattern.rpartition("/")[2]  # a file's own name, or such as `*.part`
        if wanted.strip("*") and (wanted == files[0].name or fnmatchcase(files[0].name, wanted)):
            return files
        raise D3dsError(f"{pattern} has no data, only {some_of(files)}. To read one, list it")
    suffixes, kinds = set(map(suffix_of, kept)), [_LOG_OR_CHECKSUM]
    # With no records or tokens beside them, scripts may be a corpus of code.
    if has_records := bool(suffixes & {*RECORD_SUFFIXES, *SUFFIXES, ".npy"}):
        kinds += [_SCRIPT, _DATASETS_CACHE] if ".arrow" in suffixes else [_SCRIPT]
    for kind in kinds:
        kept = without(kind, kept) or kept
    # OLMo keeps a table of each .npy file's documents beside it.
    data = set(kept) - {path.with_suffix(".csv.gz") for path in kept if path.suffix == ".npy"}
    if ignored := [path for path in files if path not in data]:
        log.log(
            logging.INFO if has_records and finished == files else logging.WARNING,
            "%s: leaving out what does not look like data: %s. To read one, list it by its name",
            pattern,
            some_of(ignored),
        )
    return [path for path in files if path in data]


def some_of(paths: Sequence[DataPath]) -> str:
    """Name the first few paths for a message, and count the rest."""
    more = len(paths) - _NAMES_SHOWN
    return ", ".join(map(str, paths[:_NAMES_SHOWN])) + (f" and {more:,} more" if more > 0 else "")
