"""The keywords `mix`, `order` and `exclude`, over a user's dataset or dict of datasets."""

import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.order import STEERING_KEYS, MixConfig, OrderConfig
from d3ds.config.section import local_path, unknown_key_hint
from d3ds.data.digest import digest_of, keys_of
from d3ds.data.samples.exclusions import listed_samples
from d3ds.data.samples.scores import as_selection
from d3ds.data.samples.targets import TokensFn, read_targets
from d3ds.errors import D3dsError
from d3ds.integrations.numbering import NumberedSource
from d3ds.loading.datasets import Sources, fingerprint
from d3ds.order.mixture import Mixture
from d3ds.order.source import Source
from d3ds.order.weights import weights_by_step
from d3ds.plan.position import digest

_IN_CODE = "given in code"
MIX, ORDER, EXCLUDE = "mix or order.subset", "order, its scores or steps", "exclude"
"""The keys under which a store records these keywords."""


class Ordering:
    """Checks the three keywords, and makes the mixture that they ask for.

    `mix` and `order` take the keys of the config's sections. `order`'s `score` and `subset` may
    also be an array with a value for each sample, a dict of such arrays by source, or a function of
    a sample. `exclude` is sample ids, or the file that `d3ds spikes` wrote.
    """

    def __init__(
        self,
        dataset: Any,
        mix: Any,
        order: Any,
        exclude: Any,
        tokens_fn: TokensFn | None,
        where: str,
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
        self._subset = None
        if self.order.subset is not None:
            given = self._given.get("subset", self.order.subset)
            self._subset = as_selection(self._per_sample("subset", given), f"{where}order.subset")
        is_file = isinstance(exclude, str | os.PathLike)
        self._listed = listed_samples(local_path(exclude, f"{where}exclude")) if is_file else []
        self._excluded_ids = self._as_ids([] if exclude is None or is_file else exclude)

    def resolved(self) -> dict[str, Any]:
        """Return `order` with its values read, for a view of the dataset that lacks some fields."""
        values = self.order.model_dump(exclude_unset=True) | self._given
        if self.order.score_field is not None or self.order.score == "compression":
            values |= {"score": self._scores, "score_field": None}
        if self._subset is not None:
            values["subset"] = self._subset
        return values

    def unused(self) -> list[str]:
        return [f"order.{key} has no effect: {why}" for key, _, why in self.order.uses() if why]

    def sources(self, numbered: Sequence[NumberedSource] | None = None) -> list[Source]:
        """List the sources in the order of their ids: by default as they were given."""
        if numbered is None:
            keys = keys_of(map(fingerprint, self._parts))  # as in `attach`, for the same shuffles
            triples = zip(self._names, keys, self._parts, strict=True)
            numbered = [NumberedSource(name, key, len(part), None) for name, key, part in triples]
        subsets = {} if self._subset is None else self._by_source(self._subset)
        sources, first_id = [], 0
        for name, key, size, _ in numbered:
            ids = self._excluded_ids - first_id
            indices = [index for source, index, _ in self._listed if (source or "data") == name]
            excluded = np.union1d(ids, np.array(indices, np.int64))
            excluded = excluded[(excluded >= 0) & (excluded < size)]
            is_listed, subset = name in self._names, subsets.get(name)
            sources.append(
                Source(name, key, size, None, is_listed, subset=subset, excluded=excluded)
            )
            first_id += size
        return sources

    def mixture(
        self,
        sources: Sequence[Source],
        batch_sizes: Sequence[tuple[int, int]],
        steps: int | None,
        seed: int,
        oversample: int = 1,
    ) -> Mixture:
        """Without `steps`, a static order arranges one epoch after another."""
        size = sum(source.drawable for source in sources if source.is_listed)
        if size < (needed := batch_sizes[-1][1] * oversample):
            raise D3dsError(
                f"{self._where}the dataset has {size} samples, and one batch needs {needed}"
            )
        if steps is None and self.mix.steer:
            raise D3dsError(f"{self._where}mix.steer needs steps, to spread max_epochs over")
        spans_run = self.order.is_curriculum or (
            self.order.needs_scores and self.mix != MixConfig()
        )
        if steps is None and spans_run:
            raise D3dsError(f"{self._where}order.method '{self.order.method}' needs steps to span")
        scores = cache(partial(self._scores_by_id, sources))
        return Mixture(sources, batch_sizes, steps, seed, oversample, self.mix, self.order, scores)

    def check_exclusions(self, sources: Sequence[Source]) -> None:
        """Refuse an entry that names no sample. The sources may include some that were removed."""
        sizes = {source.name: source.size for source in sources}
        if len(beyond := self._excluded_ids[self._excluded_ids >= sum(sizes.values())]):
            raise D3dsError(
                f"{self._where}exclude: there is no sample {beyond[0]}; the ids end at "
                f"{sum(sizes.values()) - 1}"
            )
        for source, index, where in self._listed:
            if (name := source or "data") not in sizes:
                hint = unknown_key_hint(name, list(sizes))
                raise D3dsError(f"{where}: there is no source '{name}'; {hint}")
            if index >= sizes[name]:
                raise D3dsError(
                    f"{where}: '{name}' has {sizes[name]} samples, and no index {index}"
                )

    def identity(self, sources: Sequence[Source], steps: int | None) -> dict[str, str | None]:
        """Hash the keywords, so that a resume notices a change. It reads the scores."""
        mix = order = None
        if self.mix != MixConfig() or self._subset is not None:
            kept = self._by_source(self._subset) if self._subset is not None else {}
            pairs = zip(self._names, self._parts, strict=True)
            sizes = [int(kept[name].sum()) if kept else len(part) for name, part in pairs]
            blocks = [
                (step, [weight if size else 0 for weight, size in zip(weights, sizes, strict=True)])
                for step, weights in weights_by_step(self.mix, self._names, sizes)
            ]
            mix = digest(digest_of(blocks[0][1], blocks[1:]), self._subset)
        if self.mix.steer:
            mix = digest(mix, self.mix.model_dump(include=set(STEERING_KEYS)))
        if self.order.needs_scores:
            settings = self.order.model_dump(exclude={"score", "score_field", "subset"})
            order = digest(digest_of(settings, steps), self._scores)
        excluded = [part for s in sources if len(s.excluded) for part in (s.key, s.excluded)]
        removed = [source.key for source in sources if not source.is_listed]
        return {
            MIX: digest(mix, removed) if removed else mix,
            ORDER: order,
            EXCLUDE: digest(*excluded) if excluded else None,
        }

    def _as_ids(self, given: Any) -> np.ndarray:
        ids = np.asarray(list(given) if isinstance(given, set | frozenset) else given)
        if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0)):
            raise D3dsError(
                f"{self._where}exclude should be a list of sample ids, or the path of a file that "
                f"`d3ds spikes` wrote, not {np.array2string(ids, threshold=8)}"
            )
        return np.unique(ids).astype(np.int64)

    def _by_source(self, values: np.ndarray) -> dict[str, np.ndarray]:
        pieces = np.split(values, np.cumsum(list(map(len, self._parts)))[:-1])
        return dict(zip(self._names, pieces, strict=True))

    def _scores_by_id(self, sources: Sequence[Source]) -> np.ndarray:
        scores = self._by_source(self._scores)
        return np.concatenate([scores.get(s.name, np.full(s.size, np.nan)) for s in sources])

    @cached_property
    def _scores(self) -> np.ndarray:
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
    """Score the sample's `text` as the trainer's score of that name does."""
    text = _field("text")(sample).encode()
    return len(zlib.compress(text, wbits=-15)) / max(len(text), 1)
