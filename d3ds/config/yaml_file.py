"""Reads and writes YAML with PyYAML, without the surprises of YAML 1.1.

`3e-4` is a number, `0100` is a hundred, and `1:30` and `2024-01-01` are text. Where the schema
wants text, as for a name or a path, `no`, `007` and `1.10` stay as they were typed. A key given
twice is an error. A parser of YAML 1.2 would not do: it too reads the name `007` as 7, and it reads
`use_cache: no` as a text, which is true.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel

from d3ds.config.limits import CONFIG, Limits, too_deep
from d3ds.config.urls import NO_SECRETS, before_url, has_secret
from d3ds.errors import D3dsError

_TAG = "tag:yaml.org,2002:"
_NUMBERS = {
    "int": r"[-+]?([0-9][0-9_]*|0x[0-9a-fA-F_]{1,32}|0b[01_]{1,128})$",
    "float": r"[-+]?(([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?"
    r"|\.(inf|Inf|INF|nan|NaN|NAN))$",
}
_ODD_SPACE = re.compile(r"(^ *|[:,-])[\xa0\u2000-\u200b\u202f\u3000]")
_KEY = object()
"""At the end of a path of keys, this stands for the mapping's keys rather than a value."""


class _Loader(yaml.SafeLoader):
    """Reads one document within `limits`, and takes the kind of each scalar from `schema`."""

    yaml_implicit_resolvers = {
        first: [entry for entry in entries if entry[0].endswith(("bool", "null", "merge"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if not str(tag).endswith(("binary", "timestamp", "set", "omap", "pairs"))
    }

    def __init__(self, text: str, origin: str, schema: Any, limits: Limits) -> None:
        super().__init__(text)
        self._origin, self._schema, self._limits = origin, schema, limits
        self._copied = self._characters = 0

    def typed(self, node: yaml.Node, keys: tuple[Any, ...], depth: int) -> yaml.Node:
        """Copy the node with its aliases expanded, and tag the scalars that must be text."""
        self._copied += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        self._limits.check(self._origin, size=self._characters, values=self._copied, depth=depth)
        if isinstance(node, yaml.SequenceNode):
            items = [self.typed(item, keys, depth + 1) for item in node.value]
            return yaml.SequenceNode(node.tag, items, node.start_mark)
        if isinstance(node, yaml.MappingNode):
            return yaml.MappingNode(node.tag, self._pairs(node, keys, depth + 1), node.start_mark)
        kind = node.tag.removeprefix(_TAG)
        may_be_text = kind in ("bool", "int", "float") or (kind == "null" and _KEY in keys)
        tag = f"{_TAG}str" if may_be_text and _wants_text(self._schema, keys) else node.tag
        return yaml.ScalarNode(tag, node.value, node.start_mark)

    def _pairs(self, node: yaml.Node, keys: tuple[Any, ...], depth: int) -> list[Any]:
        pairs, seen = [], set()
        for key, value in node.value:
            key = self.typed(key, (*keys, _KEY), depth)
            if key.tag == f"{_TAG}merge" or not isinstance(key, yaml.ScalarNode):
                pairs.append((key, self.typed(value, keys, depth)))
                continue
            if (name := self.construct_object(key)) in seen:
                problem = f"the key '{key.value}' is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
            pairs.append((key, self.typed(value, (*keys, name), depth)))
        return pairs

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        digits = node.value.replace("_", "")
        return int(digits, 10 if digits.lstrip("+-").isdecimal() else 0)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader`, or any reader of YAML 1.1, would take for something else."""


_Loader.add_constructor(f"{_TAG}int", _Loader.construct_integer)
for _side in (_Loader, _Dumper):
    for _kind, _pattern in _NUMBERS.items():
        _side.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), list("-+.0123456789"))


def parse_yaml(
    text: str, origin: str, schema: Any = Any, keys: Sequence[str] = (), limits: Limits = CONFIG
) -> Any:
    """Parse `text` as the value that `schema` has under `keys`. Errors call it `origin`."""
    limits.check(origin, size=len(text))
    try:
        loader = _Loader(text, origin, schema, limits)
        root = loader.get_single_node()
        return root and loader.construct_document(loader.typed(root, tuple(keys), len(keys)))
    except RecursionError:
        raise too_deep(origin) from None
    except yaml.MarkedYAMLError as error:
        raise D3dsError(origin + _describe(error, text)) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as `!!bool 5`
        raise D3dsError(f"{origin}: this is not YAML ({str(error).splitlines()[0]})") from None


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    """Name and quote the faulty line. `repr` shows a tab or a no-break space in it."""
    lines = [*text.splitlines(), ""][: error.problem_mark.line + 1 if error.problem_mark else 1]
    number, problem = len(lines), error.problem
    # The parser fails only below a no-break space, as text from a web page has.
    if odd := [n for n, line in enumerate(lines, 1) if _ODD_SPACE.search(line.partition("#")[0])]:
        number, problem = odd[0], "YAML needs plain spaces, and here is another kind"
    line = lines[number - 1]
    if has_secret(line.partition(" #")[0]):  # as in `[...]`, where YAML stops at a `?`
        return f", line {number}: {NO_SECRETS}"
    return f", line {number}: {problem}" + (f", in {before_url(line)[:80]!r}" if line else "")


def _wants_text(kind: Any, keys: tuple[Any, ...]) -> bool:
    """Whether the type `kind` holds text under `keys`. A list stands for its entries."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is dict:
        return bool(keys) and _wants_text(inner[0] if keys[0] is _KEY else inner[1], keys[1:])
    if origin is Literal:
        return not keys and isinstance(inner[0], str)
    if origin is not None:
        return any(_wants_text(choice, keys) for choice in inner)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        if not keys or keys[0] is _KEY:  # a source may be given as its path alone
            return True
        field = kind.model_fields.get(keys[0])
        return field is not None and _wants_text(field.annotation, keys[1:])
    return kind in (str, Path) and not keys
