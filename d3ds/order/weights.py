"""The `mix:` section as numbers, and the files that `d3ds mix` writes."""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from d3ds.config.deepspeed import unquoted
from d3ds.config.json_file import read_json_settings
from d3ds.config.limits import RECORD
from d3ds.config.order import MixConfig, Weights
from d3ds.config.section import unknown_key_hint
from d3ds.errors import D3dsError
from d3ds.files import check_version, write_atomically, writing_to
from d3ds.order.segments import linear_blocks
from d3ds.order.source import Source

FORMAT_VERSION = 1


def source_weights(
    mix: MixConfig, sources: Sequence[Source], unit: int
) -> list[tuple[int, np.ndarray]]:
    """Return the weights of all sources by step. By default one weighs its whole `unit`s."""
    numbers = [number for number, source in enumerate(sources) if source.is_listed]
    listed = [sources[number] for number in numbers]
    sizes = np.array([max(s.drawable // unit, min(s.drawable, 1)) for s in listed])
    default = [n if s.weight is None else s.weight for s, n in zip(listed, sizes, strict=True)]
    by_step = []
    for step, given in weights_by_step(mix, [source.name for source in listed], default):
        weights = np.zeros(len(sources))
        weights[numbers] = np.where(sizes > 0, given, 0)
        if not weights.any():
            raise D3dsError(
                "order.subset and exclude leave no sample of the sources that have weight"
            )
        by_step.append((step, weights))
    return by_step


def weights_by_step(
    mix: MixConfig, names: Sequence[str], default: Sequence[float]
) -> list[tuple[int, list[float]]]:
    """Return the weights of the named sources by step, counted from 0.

    The change between two entries of `mix.at` is cut into blocks with constant weights.
    """
    given = {0: mix.weights, **dict(sorted(mix.at.items()))}
    if mix == MixConfig():
        return [(0, list(default))]
    knots = []
    for step, weights in given.items():
        values = np.array(default if weights is None else _by_name(weights, names), float)
        values = (values / values.max()) ** (1 / mix.temperature)
        knots.append((step, values / values.sum()))
    blocks = []
    for (start, before), (stop, after) in pairwise(knots):
        for step, way in linear_blocks(start, stop):
            blocks.append((step, ((1 - float(way)) * before + float(way) * after).tolist()))
    return [*blocks, (knots[-1][0], knots[-1][1].tolist())]


def _by_name(weights: Weights, names: Sequence[str]) -> list[float]:
    where = str(weights) if isinstance(weights, Path) else "mix"
    given = _read(weights) if isinstance(weights, Path) else weights
    # A source is named after its file, and a Mac spells the accents of file names apart.
    spelled = {normalize("NFC", name): name for name in names if name not in given}
    by_name = {
        name if name in names else spelled.get(normalize("NFC", name), name): weight
        for name, weight in given.items()
    }
    for name in by_name:
        if name not in names:
            raise D3dsError(
                f"{where}: there is no source '{name}'; {unknown_key_hint(name, list(names))}"
            )
    for name in names:
        if name not in by_name:
            raise D3dsError(f"{where}: the source '{name}' has no weight; 0 leaves it out")
    if not any(by_name.values()):
        raise D3dsError(f"{where}: all weights are 0")
    return [by_name[name] for name in names]


def _read(path: Path) -> dict[str, float]:
    """Read a file of `d3ds mix`, or a plain object with a weight for each source's name."""
    weights = record = read_json_settings(path, RECORD)
    if isinstance(record, dict) and "format_version" in record:
        version = unquoted(record["format_version"])  # other tools rewrite 1 as 1.0 or "1"
        check_version(path, {"format_version": 1 if version == 1 else version}, FORMAT_VERSION)
        weights = record.get("weights")
    elif isinstance(record, dict) and isinstance(record.get("weights"), dict):
        weights = record["weights"]
    if not isinstance(weights, dict):
        raise D3dsError(f'{path}: give each source a weight, as in {{"law": 1, "wiki": 3}}')
    for name, weight in weights.items():
        if isinstance(weight, bool):
            raise D3dsError(f"{path}: weights.{name}: should be a number, not {json.dumps(weight)}")
    checked = MixConfig.parse({"weights": weights}, where=f"{path}: ").weights
    assert isinstance(checked, dict)
    return checked


def write_weights(path: Path, weights: dict[str, float], **notes: Any) -> None:
    record = {"format_version": FORMAT_VERSION, "weights": weights, **notes}
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(record, indent=2) + "\n")
