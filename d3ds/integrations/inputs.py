"""What `attach` makes of a dataset and the keywords about it: an order, and samples by id."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from d3ds.backends.ranks import on_rank_zero
from d3ds.config.train import RampConfig
from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.targets import TokensFn
from d3ds.errors import D3dsError
from d3ds.integrations.numbering import (
    NumberedSource,
    Renumbered,
    continued,
    data_identity,
    list_sources,
)
from d3ds.integrations.ordering import Ordering
from d3ds.loading.datasets import Sizes, Sources, is_map_style, sizes_of
from d3ds.order.base import FixedOrder, Order
from d3ds.order.iterable import IterableSource
from d3ds.order.mixture import Mixture
from d3ds.order.segments import Segments, ramped_sizes
from d3ds.plan.position import digest
from d3ds.plan.tokens import TRIAL_SAMPLES


@dataclass(frozen=True)
class Inputs:
    """The data of a scheduler."""

    dataset: Any
    """Gives the sample of each id."""
    order: Order
    identity: dict[str, Any]
    """What a store records of the data and its order."""
    size: int | None = None
    """The number of samples in an epoch. None for a stream."""
    sizes: Sizes | None = None
    """Gives the samples' lengths, if a layout needs them."""
    numbered: Sequence[NumberedSource] = ()
    """For a user's map-style datasets: which ids each has."""
    sources: Sequence[tuple[str, int]] = ()
    """The name and size of each source, unless there is only a dataset without a name."""

    @property
    def stream(self) -> IterableSource | None:
        return self.dataset if isinstance(self.dataset, IterableSource) else None

    def trial_ids(self) -> np.ndarray:
        """Return some ids that can be read before training."""
        if isinstance(self.order, Mixture):
            return self.order.spaced_ids(TRIAL_SAMPLES)
        return np.linspace(0, len(self.dataset) - 1, TRIAL_SAMPLES).astype(np.int64)


@dataclass
class DataKeywords:
    """The dataset, and the arguments of `attach` that decide which samples are drawn from it."""

    dataset: Any
    mix: Any
    order: Any
    exclude: Any
    batch_ramp: Any
    tokens_fn: TokensFn | None
    lengths: Any
    batch_size: int
    oversample: int
    steps: int | None
    seed: int

    def __post_init__(self) -> None:
        self._is_fixed = hasattr(self.order, "batches")
        self._given: list[NumberedSource] = []
        self._ordering: Ordering | None = None
        if not is_map_style(self.dataset):
            self._check_stream()
        elif not isinstance(self.order, Mixture):
            if self._is_fixed and (self.mix or self.exclude is not None):
                raise D3dsError(
                    "attach: an order of your own names its samples; leave out mix and exclude"
                )
            order = None if self._is_fixed else self.order
            keywords = self.mix, order, self.exclude, self.tokens_fn
            self._ordering = Ordering(self.dataset, *keywords, "attach: ")
            self._given = list_sources(self.dataset)

    def open(self, recorded: Sequence[NumberedSource] = ()) -> Inputs:
        """Number the sources as a checkpoint has `recorded` them. Every rank calls this."""
        if isinstance(self.order, Mixture):  # `d3ds train` has numbered its sources itself
            assert isinstance(self.dataset, Corpus)
            identity = {"samples": len(self.dataset), "data": self.dataset.fingerprint}
            inputs = Inputs(self.dataset, self.order, identity, self.order.size)
            return replace(inputs, sizes=self.dataset.lengths, sources=self.dataset.sources)
        sizes = self._batch_sizes()
        ramp: dict[str, Any] = {"batch_ramp": digest(sizes) if len(sizes) > 1 else None}
        if self._ordering is None:
            stream = IterableSource(self.dataset, Segments(sizes), self.oversample, self.seed)
            order = FixedOrder(stream.batches, stream.segments, self.steps, self.oversample)
            identity = {"samples": None, "data": "a stream"} | ramp
            return Inputs(
                stream, order, identity, sizes=sizes_of(stream, self.lengths, self.tokens_fn)
            )
        inputs = self._open_map_style(self._ordering, continued(recorded, self._given), sizes)
        return replace(inputs, identity=inputs.identity | ramp)

    def unused(self) -> list[str]:
        """Return a sentence for each key that has no effect."""
        return self._ordering.unused() if self._ordering else []

    def check(self, inputs: Inputs) -> None:
        """Make the checks that must wait until any checkpoint has told how sources are numbered."""
        if self._ordering is not None and isinstance(inputs.order, Mixture):
            self._ordering.check_exclusions(inputs.order.sources)

    def _open_map_style(
        self, ordering: Ordering, numbered: list[NumberedSource], batch_sizes: list[tuple[int, int]]
    ) -> Inputs:
        sources = ordering.sources(numbered)
        mixture = ordering.mixture(sources, batch_sizes, self.steps, self.seed, self.oversample)
        order: Order = mixture
        if self._is_fixed:
            epoch = getattr(self.order, "epoch", None)
            order = FixedOrder(
                self.order.batches, order.segments, self.steps, self.oversample, epoch
            )
        identity = data_identity(self.dataset, numbered)
        identity |= on_rank_zero(lambda: ordering.identity(sources, self.steps))
        dataset, sizes = self.dataset, sizes_of(self.dataset, self.lengths, self.tokens_fn)
        if numbered != self._given:
            dataset = Renumbered(self.dataset, self._given, numbered)
            sizes = _by_id(sizes, dataset)
        has_names = isinstance(self.dataset, Sources) or len(numbered) > 1
        names = [(source.name, source.samples) for source in numbered if has_names]
        return Inputs(dataset, order, identity, mixture.size, sizes, numbered, names)

    def _batch_sizes(self) -> list[tuple[int, int]]:
        if self.batch_ramp is None:
            return [(0, self.batch_size)]
        ramp, mean = RampConfig.parse(self.batch_ramp, "attach: batch_ramp."), Fraction(1)
        if ramp.tokens and not is_map_style(self.dataset):
            raise D3dsError("attach: batch_ramp: give an iterable dataset's ramp in steps")
        if ramp.tokens:
            ids = np.linspace(0, len(self.dataset) - 1, 8 * TRIAL_SAMPLES).astype(np.int64)
            lengths = sizes_of(self.dataset, self.lengths, self.tokens_fn)(ids)[:, 0]
            mean = Fraction(int(lengths.sum()), len(lengths))
        return ramped_sizes(ramp, self.batch_size, mean, "attach: batch_ramp")

    def _check_stream(self) -> None:
        dataset = self.dataset
        if not isinstance(dataset, Iterable):
            raise D3dsError(
                f"attach needs a map-style or an iterable dataset, not a {type(dataset).__name__}"
            )
        if isinstance(dataset, torch.utils.data.DataLoader) and dataset.batch_sampler is not None:
            raise D3dsError(
                "attach needs samples, and this DataLoader gives batches; pass its dataset"
            )
        if self.mix is not None or self.order is not None:
            raise D3dsError("attach: mix and order need map-style datasets")
        if self.exclude is not None:
            raise D3dsError("attach: exclude needs a map-style dataset; filter a stream yourself")


def _by_id(sizes: Sizes, dataset: Renumbered) -> Sizes:
    return lambda ids: sizes(dataset.indices(ids))
