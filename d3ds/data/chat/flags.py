"""Reads the flags, such as `train: false`, that keep a turn or a record out of the loss."""

from typing import Any

from d3ds.data.fields import RECORD_FLAGS, WEIGHTS
from d3ds.data.readers.records import BrokenRecord, Record, plain_name

_HIDE_FLAGS = ("mask", "masked")
TURN_FLAGS = RECORD_FLAGS | {*_HIDE_FLAGS, "loss", "label"}

_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_TRUTH |= {"desirable": True, "undesirable": False}


def if_flag(name: str | None) -> str | None:
    """Return the name if a field of that name would be read as a flag, and else None."""
    return name if name and plain_name(name) in RECORD_FLAGS else None


def without_flags(record: Record, names: set[str], *, is_chat: bool) -> Record:
    """Drop the fields `names`, unless one is false or 0 and so leaves a conversation out."""
    return {
        name: value
        for name, value in record.items()
        if plain_name(name) not in names or (is_chat and _parse_flag(value) == 0)
    }


def is_trained(turn: Record) -> bool:
    """Whether the flags of a turn, or of a part of its content, let it into the loss."""
    flags = {}
    for name in turn.keys() & TURN_FLAGS:
        value = _parse_flag(turn[name])
        if name == "mask" and type(value) is float:
            raise BrokenRecord(
                f"a turn's 'mask' is {value:g}, which may mean to train on it or not to. "
                "Write 'train': true or false"
            )
        if value is not None:
            flags[name] = not value if name in _HIDE_FLAGS else value
        elif name != "label" and turn[name] != "":
            raise BrokenRecord(f"a turn's '{name}' is {repr(turn[name])[:40]}, not true or false")
    return _flag_that_is_off(flags) is None


def rejecting_flag(fields: Record, *, is_chat: bool) -> str | None:
    """Name the field, such as `train` or KTO's `label`, that keeps the record out of the loss."""
    flags = {}
    for name in fields.keys() & RECORD_FLAGS:
        if (value := _parse_flag(fields[name])) is not None:
            flags[name] = value
        elif name in WEIGHTS and isinstance(fields[name], list | dict) and fields[name]:
            raise BrokenRecord(f"'{name}' is not one number. Give each answer a 'weight' of 0 or 1")
    label = _parse_flag(fields.get("label")) if is_chat and "label" in fields else None
    # Outside KTO's own shape, a `label` that is a number more likely names a class.
    if label is False or (label is not None and "completion" in fields):
        flags["label"] = label
    return _flag_that_is_off(flags)


def _flag_that_is_off(flags: dict[str, float]) -> str | None:
    if off := [name for name, value in flags.items() if value == 0]:
        return min(off)
    for name, value in sorted(flags.items()):
        if value != 1 and not (name == "label" and value > 1):
            raise BrokenRecord(
                f"'{name}' is {value:g}, but d3ds cannot scale a record's or an answer's loss. "
                "Write 1 to train on it or 0 to leave it out, or rename the field"
            )
    return None


def _parse_flag(value: Any) -> bool | float | None:
    """Parse a truth value or a number. CSV files hold them as text, some with a decimal comma."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str) and (value := value.strip().lower().replace(",", ".")) in _TRUTH:
        return _TRUTH[value]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
