"""The files that lie among data without being data, told by their names."""

import re
from collections.abc import Sequence

from d3ds.console import log
from d3ds.data.readers import RECORD_SUFFIXES, suffix_of
from d3ds.data.readers.streams import COMPRESSED_SUFFIXES
from d3ds.data.remote.url import DataPath
from d3ds.data.tokens.token_file import SUFFIXES
from d3ds.files import PARTIAL

DESCRIPTION = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|_success", re.I)

_SYSTEM_FILES = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
_LEFTOVER = re.compile(
    r".*~|#.*#|~\$.*|.*\.(bak\d*|backup|old|orig|rej|save|sw[op]|te?mp|lock)"
    r"|.*\.(part|crdownload|download|incomplete|aria2)",
    re.I,
)
_LOG_OR_CHECKSUM = re.compile(
    r".*\.(log|err)(\.\d+)?(\.gz)?|(nohup|slurm-.*)\.out|wget-log(\.\d+)?"
    r"|.*\.(md5|sha\d+)(sum)?|((md5|sha\d+)sums?|checksums?)(\.txt)?",
    re.I,
)
_SCRIPT = re.compile(r".*\.(py|sh|ipynb|ya?ml|toml|cfg|ini|out)|makefile", re.I)
_OF_DATASETS = re.compile(r"(state|dataset_dict)\.json|cache-\w+\.arrow")
_NAMES_SHOWN = 5


def is_visible(name: str) -> bool:
    return not (name.startswith(".") or name.endswith(PARTIAL) or name in _SYSTEM_FILES)


def is_leftover(path: DataPath) -> bool:
    """A backup, a temporary file or an unfinished download."""
    return bool(_LEFTOVER.fullmatch(path.name))


def is_backup_folder(folder: DataPath) -> bool:
    if is_leftover(folder):
        log.warning("leaving out %s, which looks like a backup or unfinished", folder)
    return is_leftover(folder)


def without_clutter(pattern: str, files: list[DataPath]) -> list[DataPath]:
    """Leave out each kind of clutter, with a message, unless the files are all of that kind."""
    kinds = {
        "backups or unfinished files": is_leftover,
        "system files": lambda path: path.name in _SYSTEM_FILES,
        "logs or checksums": lambda path: bool(_LOG_OR_CHECKSUM.fullmatch(path.name)),
    }
    # With no records or tokens beside them, scripts and READMEs may be a corpus of code.
    has_records = any(suffix_of(path) in (*RECORD_SUFFIXES, *SUFFIXES, ".npy") for path in files)
    if has_records:
        kinds["scripts or settings"] = lambda path: bool(_SCRIPT.fullmatch(path.name))
    # OLMo keeps a table of each .npy file's documents beside it.
    tables = {path.with_suffix(".csv.gz") for path in files if path.suffix == ".npy"}
    kinds["OLMo's lists of documents"] = tables.__contains__
    if any(path.suffix == ".arrow" for path in files):
        kinds["the records and caches of `datasets`"] = lambda p: bool(
            _OF_DATASETS.fullmatch(p.name)
        )
    for kind, is_of_kind in kinds.items():
        found = [path for path in files if is_of_kind(path)]
        if 0 < len(found) < len(files):
            log.warning(
                "%s: leaving out what look like %s: %s. To read one, list it by its own name",
                pattern,
                kind,
                some_of(found),
            )
            files = [path for path in files if not is_of_kind(path)]
    descriptions = [path for path in files if DESCRIPTION.fullmatch(path.name)]
    if descriptions and len(descriptions) < len(files):
        if not has_records and not any(path.suffix in COMPRESSED_SUFFIXES for path in files):
            log.warning("%s: the text that is read includes %s", pattern, some_of(descriptions))
            return files
        log.info("not reading %s, which describes the data set", some_of(descriptions))
        return [path for path in files if not DESCRIPTION.fullmatch(path.name)]
    return files


def some_of(paths: Sequence[DataPath]) -> str:
    """For a message: the first few, and how many more there are."""
    more = len(paths) - _NAMES_SHOWN
    return ", ".join(map(str, paths[:_NAMES_SHOWN])) + (f" and {more:,} more" if more > 0 else "")
