"""Reading a JSON file of settings: DeepSpeed's config, or the weights of sources."""

import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from d3ds.config.limits import Limits, too_deep
from d3ds.errors import D3dsError
from d3ds.files import read_text

_COMMENT_KEY = re.compile(r"_|#|//|comment$")  # JSON has no comments, so people use such keys


def read_json_settings(path: Path, limits: Limits) -> Any:
    """Refuses a key that is given two values, of which `json` would keep the last."""

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        for key, value in pairs:
            if value is not last[key] and value != last[key] and not _COMMENT_KEY.match(key):
                raise D3dsError(
                    f"{path}: the key '{key}' is given twice, as {reprlib.repr(value)} and as "
                    f"{reprlib.repr(last[key])}. Keep one; for a run that has begun, the last."
                )
        return last

    try:
        content = json.loads(limits.read(path), object_pairs_hook=as_dict)
    except json.JSONDecodeError as error:
        raise _syntax_error(path, error) from None
    except RecursionError:
        raise too_deep(str(path)) from None
    except ValueError:  # Python's limit on the digits of an integer
        raise D3dsError(f"{path}: a number has too many digits") from None
    level, values, depth = [content], 0, 0
    while level:
        values += len(level)
        limits.check(str(path), values=values, depth=depth)
        level, depth = [inner for value in level for inner in _inside(value)], depth + 1
    return content


def read_json_entries(path: Path) -> Iterator[tuple[Any, str]]:
    """Of a file with one to a line, or with one array of them. Each comes with its place."""
    text = re.sub(r"\r\n?", "\n", read_text(path))
    if re.match(r"\s*\[\s*[{\]]", text):
        for number, entry in enumerate(_parsed(path, text, 0), 1):
            yield entry, f"{path}, entry {number}"
        return
    # Not `splitlines`, which also splits at characters that a quoted text may hold.
    for before, line in enumerate(text.split("\n")):
        if line.strip():
            yield _parsed(path, line, before), f"{path}, line {before + 1}"


def _parsed(path: Path, text: str, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _syntax_error(path, error, lines_before) from None
    except (ValueError, RecursionError) as error:  # Python's limits on digits and on depth
        raise D3dsError(f"{path}, line {lines_before + 1}: {error}") from None


def _syntax_error(path: Path, error: json.JSONDecodeError, lines_before: int = 0) -> D3dsError:
    if not error.doc.strip():
        return D3dsError(f"{path} is empty")
    found = error.doc[error.pos :].partition("\n")[0][:40]
    where = repr(found) if found else "the end"
    return D3dsError(
        f"{path}, line {lines_before + error.lineno}: {error.msg}, at {where}. "
        "JSON allows no comments, and no comma after the last entry."
    )


def _inside(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, list) else []
