"""The fields by which data sets say that a turn or a record is not to be trained on."""

from typing import Any

from d3ds.data.records import BrokenRecord, Record

_TRAIN_FLAGS = ("train", "training", "trainable", "loss", "label", "kto_tag")
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_HIDE_FLAGS = ("mask", "masked")
RECORD_FLAGS = ("label", "kto_tag", "train", "weight")

_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_TRUTH |= {"desirable": True, "undesirable": False}


def turn_weight(turn: Record) -> float | None:
    """0 if a flag keeps the turn out of the loss, else its weight if it has one."""
    weight = None
    for name in turn.keys() & {*_TRAIN_FLAGS, *_WEIGHTS, *_HIDE_FLAGS}:
        value = _flag(turn[name])
        if name == "mask" and type(value) is float:
            raise BrokenRecord(
                f"a turn's 'mask' is {value:g}, which may mean to train on it or not to. "
                "Write 'train': true or false"
            )
        if value is None:
            if name != "label" and name not in _WEIGHTS and turn[name] != "":
                raise BrokenRecord(
                    f"a turn's '{name}' is {repr(turn[name])[:40]}, not true or false"
                )
        elif bool(value) == (name in _HIDE_FLAGS):
            weight = 0.0
        elif name in _WEIGHTS and weight != 0 and value != 1:
            weight = float(value)
    blocks = turn.get("content")
    for block in blocks if isinstance(blocks, list) and weight != 0 else ():
        if isinstance(block, dict) and turn_weight(block) == 0:
            raise BrokenRecord("a part of a turn is marked as not trained; only whole turns can be")
    return weight


def rejecting_flag(fields: Record) -> str | None:
    """The field that marks the whole record as a bad example, as KTO's `label: false` does."""
    for name in sorted(fields.keys() & RECORD_FLAGS):
        value = _flag(fields[name])
        # Outside KTO's own shape, a `label` of 0 is more likely the number of a class.
        is_class = name == "label" and "completion" not in fields
        if value is False or (value == 0 and not is_class):
            return name
    return None


def _flag(value: Any) -> bool | float | None:
    """CSV files hold truth values and numbers as text."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _TRUTH:
        return _TRUTH[value.strip().lower()]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
