"""What `attach` makes of a dataset and the keywords about it: an order, and samples by id."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np
import torch

from d3ds.backends.ranks import on_rank_zero
from d3ds.config.train import ContextRampConfig, RampConfig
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
from d3ds.loading.cutting import CutDataset, row_length, with_pieces
from d3ds.loading.datasets import Sizes, Sources, is_map_style, sizes_of
from d3ds.order.base import FixedOrder, Order
from d3ds.order.context import ramp_steps, ramped_pieces
from d3ds.order.iterable import IterableSource
from d3ds.order.mixture import Mixture
from d3ds.order.segments import ByStep, Segments, ramped_sizes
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
    sizes: Sizes
    """Gives the samples' lengths, for a layout."""
    size: int | None = None
    """The number of samples in an epoch. None for a stream."""
    numbered: Sequence[NumberedSource] = ()
    """The range of ids that each of a user's map-style datasets has."""
    sources: Sequence[tuple[str, int]] = ()
    """The name and size of each source, unless there is only a dataset without a name."""
    stream: IterableSource | None = None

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
    context_ramp: Any
    is_replay: bool
    tokens_fn: TokensFn | None
    lengths: Any
    batch_size: int
    oversample: int
    steps: int | None
    seed: int
    signed: bool = False
    """Whether the layout wants the signatures of the samples' prefixes."""
    ramp_steps: int | None = None
    """The length of a `context_ramp` that names none, if a checkpoint has recorded it."""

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
            lengths = sizes_of(self.dataset, signed=self.signed)
            inputs = Inputs(self.dataset, self.order, identity, lengths, self.order.size)
            return replace(inputs, sources=self.dataset.sources)
        sizes = self._batch_sizes()
        seq_len, pieces = self._context(sizes)
        if self._ordering is None:
            segments = Segments(sizes, pieces=pieces)
            stream = IterableSource(self.dataset, segments, self.oversample, self.seed)
            order = FixedOrder(stream.batches, segments, self.steps, self.oversample)
            lengths = sizes_of(stream, self.lengths, self.tokens_fn, self.signed)
            identity = {"samples": None, "data": "a stream"}
            inputs = Inputs(stream, order, identity, sizes=lengths, stream=stream)
        else:
            numbered = continued(recorded, self._given)
            inputs = self._open_map_style(self._ordering, numbered, sizes, pieces)
        ramps = {
            "batch_ramp": digest(sizes) if len(sizes) > 1 else None,
            "context_ramp": [pieces[0][1], pieces[-1][0]] if len(pieces) > 1 else None,
        }
        if len(pieces) > 1 or self.is_replay:  # the run that it follows may have had a ramp
            cut = CutDataset(inputs.dataset, seq_len)
            inputs = replace(inputs, dataset=cut, sizes=with_pieces(inputs.sizes))
        return replace(inputs, identity=inputs.identity | ramps)

    def unused(self) -> list[str]:
        """Return a sentence for each key that has no effect."""
        return self._ordering.unused() if self._ordering else []

    def check(self, inputs: Inputs) -> None:
        """Make the checks that must wait until any checkpoint has told how sources are numbered."""
        if self._ordering is not None and isinstance(inputs.order, Mixture):
            self._ordering.check_exclusions(inputs.order.sources)

    def _open_map_style(
        self,
        ordering: Ordering,
        numbered: list[NumberedSource],
        batch_sizes: ByStep[int],
        pieces: ByStep[int],
    ) -> Inputs:
        sources = ordering.sources(numbered)
        mixture = ordering.mixture(sources, batch_sizes, self.steps, self.seed, self.oversample)
        order: Order = replace(mixture, pieces=pieces)
        if self._is_fixed:
            epoch = getattr(self.order, "epoch", None)
            order = FixedOrder(
                self.order.batches, order.segments, self.steps, self.oversample, epoch
            )
        identity = data_identity(self.dataset, numbered)
        identity |= on_rank_zero(lambda: ordering.identity(sources, self.steps))
        dataset = self.dataset
        sizes = sizes_of(dataset, self.lengths, self.tokens_fn, self.signed)
        if numbered != self._given:
            dataset = Renumbered(self.dataset, self._given, numbered)
            sizes = _by_id(sizes, dataset)
        has_names = isinstance(self.dataset, Sources) or len(numbered) > 1
        names = [(source.name, source.samples) for source in numbered if has_names]
        return Inputs(dataset, order, identity, sizes, mixture.size, numbered, names)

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

    def _context(self, batch_sizes: ByStep[int]) -> tuple[int | None, ByStep[int]]:
        """Return the rows' length, if they are to be cut, and the pieces to a row by step."""
        if self.context_ramp is None:
            return None, [(0, 1)]
        ramp = ContextRampConfig.parse(self.context_ramp, "attach: context_ramp.")
        if not (ramp.steps or ramp.tokens or self.steps):
            raise D3dsError("attach: context_ramp needs its steps or tokens, or attach needs steps")
        if not (ramp.steps or ramp.tokens):
            ramp = ramp.model_copy(update={"steps": self.ramp_steps})
        if is_map_style(self.dataset):
            ids = np.linspace(0, len(self.dataset) - 1, TRIAL_SAMPLES).astype(int).tolist()
            seq_len = row_length(self.dataset[index] for index in ids)
        elif isinstance(self.dataset, Iterator):
            raise D3dsError("attach: context_ramp needs a dataset that can be read more than once")
        else:
            seq_len = row_length(islice(self.dataset, TRIAL_SAMPLES))
        steps = ramp_steps(ramp, batch_sizes, seq_len, self.steps or 0)
        if len(pieces := ramped_pieces(ramp.shortest(seq_len), seq_len, steps)) == 1:
            raise D3dsError(
                f"attach: context_ramp: rows of {seq_len} tokens do not halve into pieces of at "
                f"least {ramp.shortest(seq_len)}. Lower its start, or leave it out"
            )
        return seq_len, pieces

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
