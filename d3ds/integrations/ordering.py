"""The keywords `mix` and `order`, over a user's dataset or dict of datasets."""

import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.order import STEERING_KEYS, MixConfig, OrderConfig
from d3ds.data.digest import digest_of
from d3ds.data.samples.scores import as_selection
from d3ds.data.samples.targets import TokensFn, read_targets
from d3ds.errors import D3dsError
from d3ds.loading.datasets import Sources, fingerprint
from d3ds.order import build
from d3ds.order.base import Order
from d3ds.order.shuffle import Shuffle
from d3ds.plan.position import digest

_IN_CODE = "given in code"


class Ordering:
    """Checks the two keywords, and makes the order that they ask for.

    They take the keys of the config's sections. `order`'s `score` and `subset` may also be an
    array with a value for each sample, a dict of such arrays by source, or a function of a sample.
    """

    def __init__(
        self, dataset: Any, mix: Any, order: Any, tokens_fn: TokensFn | None, where: str
    ) -> None:
        self._dataset, self._tokens_fn, self._where = dataset, tokens_fn, where
        self._names = dataset.names if isinstance(dataset, Sources) else ["data"]
        self._parts: list[Any] = dataset.datasets if isinstance(dataset, Sources) else [dataset]
        values = dict(order) if isinstance(order, Mapping) else {} if order is None else order
        self._given: dict[str, Any] = {}
        for key in ("score", "subset") if isinstance(values, dict) else ():
            if not isinstance(values.get(key), str | Path | None):
                self._given[key], values[key] = values[key], _IN_CODE
            elif values.get(key) is not None:
                values[key] = str(values[key])
        self.mix = MixConfig.parse(mix or {}, f"{where}mix.")
        self.order = OrderConfig.parse(values, f"{where}order.")
        if self.mix != MixConfig() and not isinstance(dataset, Sources):
            raise D3dsError(f"{where}mix needs a dict of datasets by name")
        self._scores = cache(self._read_scores)
        self._subset = None
        if self.order.subset is not None:
            given = self._given.get("subset", self.order.subset)
            self._subset = as_selection(self._per_sample("subset", given), f"{where}order.subset")

    def sources(self) -> list[tuple[str, int]]:
        is_named = isinstance(self._dataset, Sources)
        return list(zip(self._names, map(len, self._parts), strict=True)) if is_named else []

    def resolved(self) -> dict[str, Any]:
        """`order`, for a view of the dataset that has lost some of its fields."""
        values = self.order.model_dump(exclude_unset=True) | self._given
        if self.order.score_field is not None or self.order.score == "compression":
            values |= {"score": self._scores(), "score_field": None}
        if self._subset is not None:
            values["subset"] = self._subset
        return values

    def unused(self) -> list[str]:
        return [f"order.{key} has no effect: {why}" for key, _, why in self.order.uses() if why]

    def size(self) -> int:
        """How many samples may be drawn."""
        return len(self._dataset) if self._subset is None else int(self._subset.sum())

    def drawing(self, per_step: int, seed: int) -> build.Drawing:
        if self.size() < per_step:
            raise D3dsError(
                f"{self._where}the dataset has {self.size()} samples, "
                f"and one batch needs {per_step}"
            )
        if self.mix == MixConfig() and self._subset is None:
            return Shuffle(len(self._dataset), per_step, seed)
        keys = build.keys_of(map(fingerprint, self._parts))
        sources = list(map(build.Source, self._names, keys, map(len, self._parts)))
        return build.mixture(sources, self.mix, self._subset, per_step, seed)

    def ordered(self, drawing: Any, steps: int | None) -> Order:
        """Without `steps`, a static order arranges one epoch after another."""
        if self.mix.steer:
            if steps is None:
                raise D3dsError(f"{self._where}mix.steer needs steps, to spread max_epochs over")
            return build.steered(drawing, self._names, self.mix, self.order, steps)
        if not self.order.needs_scores:
            return drawing
        if steps is None and (self.order.is_curriculum or drawing.epoch is None):
            raise D3dsError(f"{self._where}order.method '{self.order.method}' needs steps to span")
        return build.by_scores(drawing, self._scores, self.order, steps or 2**40)

    def identity(self, drawing: build.Drawing, steps: int | None) -> dict[str, str | None]:
        """What a resumed run must share with its start. It reads the scores."""
        mix = order = None
        if isinstance(drawing, build.Mixture):
            weights = [each.weight for each in drawing.components]
            mix = digest(digest_of(weights, drawing.changes), self._subset)
        if self.mix.steer:
            mix = digest(mix, self.mix.model_dump(include=set(STEERING_KEYS)))
        if self.order.needs_scores:
            settings = self.order.model_dump(exclude={"score", "score_field", "subset"})
            order = digest(digest_of(settings, steps), self._scores())
        return {"mix or order.subset": mix, "order, its scores or steps": order}

    def _read_scores(self) -> np.ndarray:
        field = self.order.score_field
        score = self._given.get("score", self.order.score) if field is None else _field(field)
        if isinstance(score, str):
            score = {"length": self._length, "compression": _compression}.get(score, score)
        scores = self._per_sample("score", score).astype(np.float64)
        drawable = scores if self._subset is None else scores[self._subset]
        if missing := np.isnan(drawable).sum():
            raise D3dsError(f"{self._where}order.score: {missing:,} samples have no score")
        return scores

    def _length(self, sample: Any) -> int:
        return len(read_targets([sample], np.array([0]), self._tokens_fn)[0])

    def _per_sample(self, key: str, given: Any) -> np.ndarray:
        where, size = f"{self._where}order.{key}", len(self._dataset)
        if callable(given):
            given = [given(self._dataset[index]) for index in range(size)]
        elif isinstance(given, Mapping):
            for name, part in zip(self._names, self._parts, strict=True):
                if len(given.get(name, ())) != len(part):
                    raise D3dsError(f"{where}: the source '{name}' needs {len(part)} values")
            given = np.concatenate([np.asarray(given[name]) for name in self._names])
        elif isinstance(given, str | Path):
            try:
                given = np.load(Path(given).expanduser(), allow_pickle=False)
            except (OSError, ValueError, EOFError) as error:
                raise D3dsError(f"{where}: cannot read {given} as a .npy file: {error}") from None
        values = np.asarray(given)
        if values.shape != (size,) or values.dtype.kind not in "biuf":
            raise D3dsError(
                f"{where} should give a number for each of the {size} samples, "
                f"and gives {values.dtype} of shape {values.shape}"
            )
        return values


def _field(name: str) -> Callable[[Any], Any]:
    def read(sample: Any) -> Any:
        if not isinstance(sample, Mapping) or name not in sample:
            raise D3dsError(f"order: a sample has no field '{name}' to take its score from")
        return sample[name]

    return read


def _compression(sample: Any) -> float:
    """As the trainer's score of that name, of the sample's `text`."""
    text = _field("text")(sample).encode()
    return len(zlib.compress(text, wbits=-15)) / max(len(text), 1)
