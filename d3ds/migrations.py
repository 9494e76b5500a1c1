"""What d3ds knows of the formats of its earlier releases.

Readers pass what they have read through these functions, and then deal only with today's formats.
Nothing here writes. `docs/store.md` lists the formats and their versions.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.safe_text import without_secrets

_SAMPLED_BLOCKS = 2**12
"""Older checksums of token files cover this many evenly spaced blocks: 256 MiB of each file."""
_PRUNABLE_IN_STORE_1 = (
    *("gradient", "gradient_squared", "second_moment", "curvature", "curvature_repeat"),
    *("window_curvature", "moment_root", "group_gradient", "candidate_gradient"),
    *("target_gradient", "hessian_product", "scaled_gradient"),
)
_SQUARE_IN_STORE_1 = ("advantage", "loss_change")
_SCANNED_TOKENS = 2**24
_DIGEST_LENGTH = 32
_FIRST_SEQ_LEN = 128  # the default, which `run.json` 2 left out


def run_config(values: dict[str, Any]) -> dict[str, Any]:
    """A run's own `config.yaml`, which has no version, less the settings that no longer exist."""
    stages = values.get("stages")
    for section in [values, *(stages if isinstance(stages, list) else ())]:
        if isinstance(section, dict) and isinstance(schedule := section.get("schedule"), dict):
            schedule.pop("version", None)
            is_own_policy = ":" in str(schedule.get("policy"))  # whose keys mean something else
            if schedule.get("features") != "gradients" and not is_own_policy:
                schedule.pop("candidates", None)
            if schedule.get("estimator") == "blend" and not is_own_policy:
                schedule["estimator"] = "secant"
    if values.get("stage_estimator") == "blend":
        values["stage_estimator"] = "secant"
    return dict(_without_secrets(values))


def run_record(record: dict[str, Any]) -> dict[str, Any]:
    """`run.json`. Version 1, and version 2 under `rules` 1, named Megatron files differently."""
    if record.get("format_version") not in (1, 2):
        return record
    if record["format_version"] == 1 or record.pop("rules", None) == 1:
        record["sampled_fingerprints"] = True
    for version in [record, *(amendment["before"] for amendment in record.get("amendments", []))]:
        if "terms" in version:
            version["settings"] = version.pop("terms")
        whole = (
            version["identity"].get("run", {}) if isinstance(version.get("identity"), dict) else {}
        )
        if "model" in whole:  # its fingerprint had that of `model.checkpoint` appended
            model, start = whole["model"][:_DIGEST_LENGTH], whole["model"][_DIGEST_LENGTH:]
            whole |= {"model": model, "model.checkpoint": start or None}
    for settings in (each for history in record.get("settings", {}).values() for each in history):
        ends, sizes = zip(
            *settings.pop("ramp", []), (None, settings.pop("batch_size")), strict=True
        )
        settings["batch_sizes"] = list(zip([0, *ends], sizes, strict=False))
        settings["data"] = [{"seq_len": _FIRST_SEQ_LEN} | data for data in settings["data"]]
        data = settings["data"][0]
        for source in settings["sources"]:  # text that was cut to length has whole samples
            is_text = source.get("tokens") == source["samples"] * data["seq_len"]
            source |= {
                "seq_len": data["seq_len"],
                "packed": data.get("packing", False) and not is_text,
            }
    return dict(_without_secrets(record))


def planner_state(position: dict[str, Any], order_state: dict[str, Any]) -> dict[str, Any]:
    """The `position` of a scheduler's state before version 3, with cursors that were rebuilt."""
    window = dict(position["window"])
    window["cache_key"], window["left_out"] = window.pop("basis"), None
    steering = ("mix_weights", "mix_log_weights", "mix_due", "mix_drawn", "mix_since")
    window["memory"] = {k: value for k, value in window["memory"].items() if k not in steering}
    return position | {"window": window, "order": order_state}


def _without_secrets(value: Any) -> Any:
    """Earlier releases recorded some URLs with their query string or fragment."""
    if isinstance(value, dict):
        return {key: _without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return without_secrets(value) if isinstance(value, str) else value


def sampled_fingerprint(part: Any) -> str:
    """What the first release called a source of `d3ds train`, if that reads Megatron files."""
    is_megatron = [not s.file.manifest and not s.shard.is_flat for s in part.extents]
    if not any(is_megatron):
        return str(part.fingerprint)
    digests = [
        segment.file.checksum(_SAMPLED_BLOCKS) if sampled else segment.domain.digest
        for segment, sampled in zip(part.extents, is_megatron, strict=True)
    ]
    return str(part.fingerprint_of(digests))


def first_token_digests(cache: Path) -> set[str]:
    """Of all that the first release tokenised into this cache. Its runs do not list their own."""
    digests: set[str] = set()
    for path in cache.glob("v1/tokens/*.manifest"):
        with suppress(OSError, ValueError, LookupError):
            digests.update(domain["digest"] for domain in json.loads(path.read_bytes())["domains"])
    return digests


def sources_record(record: dict[str, Any]) -> dict[str, Any]:
    """A store's `log/sources.json`. Version 1 has one `seq_len`, sampled checksums and `rules`."""
    if record["format_version"] > 1:
        return record
    for source in record["sources"]:
        source["seq_len"] = record["seq_len"]
    for segment in (own for source in record["sources"] for own in source["segments"]):
        segment["options"].pop("rules", None)
        segment["seal_blocks"] = _SAMPLED_BLOCKS
    return record | {"sources": _without_secrets(record["sources"])}


def checksum_blocks(manifest_version: int, whole: int) -> int:
    """How many blocks of each file the checksum in a token file's manifest covers."""
    return _SAMPLED_BLOCKS if manifest_version < 3 else whole


def token_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """A token file's `.manifest`. Before version 3, a conversation had only its last branch."""
    advice = "an earlier d3ds left out earlier turns' reasoning. Prepare them again to train on it"
    notes = {
        advice if note.startswith("the chat template drops reasoning") else note: count
        for note, count in dict(values.get("notes", {})).items()
    }
    return values | {"notes": notes}


def trains_past_an_answer(tokens: Any, mask: Any, eos: int) -> bool:
    """Whether one stretch of trained tokens holds two end tokens, and so the turn between them.

    Manifests before version 3 can have such masks: the first release searched for an answer's text
    and could find it in a later turn, and both made an end token of that text in a message.
    """
    for start in range(0, len(tokens), _SCANNED_TOKENS // 2):  # overlapping, to cut no stretch
        span = slice(start, min(start + _SCANNED_TOKENS, len(tokens)))
        is_trained = mask[span]
        stretches = np.cumsum(~is_trained, dtype=np.int32)[is_trained & (tokens[span] == eos)]
        if (np.diff(stretches) == 0).any():
            return True
    return False


def is_unrecorded(key: str, identity: Mapping[str, Any]) -> bool:
    """Stores and scheduler states before version 3 have no checksum of the whole dataset."""
    return key == "the content of the data" and key not in identity


def chunk_shape(array: str, recorded: list[int]) -> list[int]:
    """From a store's commit. Version 1 has only the first axis, which fills both of a square."""
    return recorded * 2 if array in _SQUARE_IN_STORE_1 and len(recorded) == 1 else recorded


def is_prunable(array: str, attributes: Mapping[str, Any]) -> bool:
    """Version 1 of the store did not mark the arrays that `keep_sketches` deletes."""
    return bool(attributes.get("prunable", array in _PRUNABLE_IN_STORE_1))
