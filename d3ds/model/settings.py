"""Applying `model.settings` to the transformers config, and refusing those with no effect."""

from typing import Any

from d3ds.config.section import unknown_key_hint
from d3ds.errors import D3dsError

# A config keeps all of these in `rope_parameters`, and reads them nowhere else.
_ROPE_TABLES = ("rope_scaling", "rope_parameters")
_ROPE_VALUES = ("rope_theta", "partial_rotary_factor")
_ROPE_KEYS = _ROPE_TABLES + _ROPE_VALUES


def keywords_for(config: Any, settings: dict[str, Any], is_trained: bool) -> dict[str, Any]:
    """Turn `settings` into keywords for `config`. Keys that it lacks go to its text model."""
    text, keywords = config.get_text_config(decoder=True), {}
    for key, value in settings.items():
        if hasattr(config, key) or key == "attn_implementation":
            keywords[key] = value
        elif hasattr(text, key) or key in _ROPE_KEYS:
            for_text = keywords if text is config else keywords.setdefault("text_config", {})
            for_text[key] = value
        else:
            hint = unknown_key_hint(key, [*config.to_dict(), *text.to_dict(), *text.attribute_map])
            raise D3dsError(f"model.settings.{key}: unknown key; {hint}")
    for_text = keywords if text is config else keywords.get("text_config", {})
    if is_trained and getattr(text, "rope_parameters", None) and for_text.keys() & _ROPE_KEYS:
        given = {key: for_text.pop(key) for key in _ROPE_KEYS if key in for_text}
        for_text["rope_parameters"] = _changed_rope(text, given)
    return keywords


def _changed_rope(text: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Merge `given` into a pretrained model's `rope_parameters`."""
    saved, changes = text.rope_parameters, _rope_changes(given)

    def changed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        kind = new.get("rope_type", new.get("type", old["rope_type"]))
        if old["rope_type"] not in (kind, "default"):  # its factors mean nothing to another kind
            old = {key: old[key] for key in _ROPE_VALUES if key in old}
        if kind in ("yarn", "longrope", "llama3"):
            old = {"original_max_position_embeddings": text.max_position_embeddings} | old
        return old | new | {"rope_type": kind}

    if not (layer_types := text.nested_rope_parameter_keys(saved)):
        return changed(saved, changes)
    if changes.keys() - saved.keys():
        raise D3dsError(
            f"model.settings.{next(iter(given))}: this model has a RoPE for each of {layer_types}. "
            f"Name one, as in rope_parameters: {{{layer_types[0]}: {{rope_theta: 1000000}}}}"
        )
    return saved | {key: changed(saved[key], value) for key, value in changes.items()}


def _rope_changes(settings: dict[str, Any]) -> dict[str, Any]:
    changes = {key: settings[key] for key in _ROPE_VALUES if key in settings}
    for key in settings.keys() & _ROPE_TABLES:
        changes |= settings[key] or {"rope_type": "default"}
    return changes


def check_settings(config: Any, settings: dict[str, Any]) -> None:
    """Refuse a setting that the finished `config` has dropped, or that no layer would read."""
    text = config.get_text_config(decoder=True)
    for key, value in settings.items():
        found = getattr(config if hasattr(config, key) else text, key, value)
        if key in _ROPE_KEYS:
            has_effect = hasattr(text, key) and key in _ROPE_VALUES
            has_effect |= hasattr(type(text), "rope_parameters")
            problem = None if has_effect else "has no such RoPE"
        elif (
            isinstance(value, int | float)
            and isinstance(found, int | float | None)
            and found != value
        ):
            problem = f"makes it {found}"
        elif key == "sliding_window" and value and _is_all_full(text):
            problem = "has only full_attention in layer_types"
        else:
            problem = None
        if problem:
            raise D3dsError(
                f"model.settings.{key} would do nothing: this {config.model_type} model {problem}. "
                "Remove it, or also set the keys that it depends on."
            )


def _is_all_full(text: Any) -> bool:
    return set(getattr(text, "layer_types", None) or ()) == {"full_attention"}
