"""Reads a JSON file of settings: DeepSpeed's config, or the weights of sources."""

import json
import re
import reprlib
from pathlib import Path
from typing import Any

from d3ds.config.limits import MAX_DEPTH, Limits, is_deeper_than, too_deep
from d3ds.errors import D3dsError

_COMMENT_KEY = re.compile(r"_|#|//|comment$")  # JSON has no comments, so people use such keys


def read_json_settings(path: Path, limits: Limits) -> Any:
    """Parse the file. A key with two values is refused, where `json` would keep the last."""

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
    if is_deeper_than(content, MAX_DEPTH):
        raise too_deep(str(path))
    return content


def _syntax_error(path: Path, error: json.JSONDecodeError) -> D3dsError:
    if not error.doc.strip():
        return D3dsError(f"{path} is empty")
    found = error.doc[error.pos :].partition("\n")[0][:40]
    where = repr(found) if found else "the end"
    return D3dsError(
        f"{path}, line {error.lineno}: {error.msg}, at {where}. "
        "JSON allows no comments, and no comma after the last entry."
    )
