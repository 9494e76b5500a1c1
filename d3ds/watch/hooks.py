"""Hooks that sketch each sample of a micro-batch, as it passes forward and backward."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from d3ds.backends.base import patched
from d3ds.backends.context import Context
from d3ds.loading.batches import MicroBatch
from d3ds.loading.sharing import without_sharing
from d3ds.watch.compiled import ticket_for, watched_in_graph
from d3ds.watch.projection import Layer, Projection

_JOINED = (
    "the collator has joined samples in a row, and position_ids do not tell where each begins. "
    "Let it give each a row, and set layout='auto' to join them; or use micro-batches of one sample"
)


class PassSketches:
    """Adds up the sketches of one micro-batch, layer by layer. Nothing here waits for the device.

    Args:
        samples: The number of samples, which is 0 for a dummy micro-batch.
        tokens: The number of positions, including padding, if it is known.
        lengths: The samples' lengths if they share one row, and None if each has a row.
        are_pairs: Whether the rows are the chosen and then the rejected answers of TRL's pairs.
            `samples` then counts the rows.
    """

    def __init__(
        self,
        samples: int,
        tokens: int | None = None,
        lengths: Sequence[int] | None = None,
        are_pairs: bool = False,
    ) -> None:
        self.samples, self._tokens, self._are_pairs = samples, tokens, are_pairs
        self._chunks = _Chunks(lengths) if lengths and samples > 1 else None
        self._sums: torch.Tensor | None = None
        self.ticket = ticket_for(self)
        self.saw_backward = False
        self.has_fp16_gradients = False
        self.problem = ""
        """The reason why sketching failed. A hook must not raise, which would end the pass."""

    @classmethod
    def of(cls, part: MicroBatch, context: Context) -> "PassSketches":
        shape, samples = part.shape, len(part.places)
        if shape[:1] == (2 * samples,) and "completion_mask" in part.inputs:
            return cls(2 * samples, math.prod(shape), are_pairs=True)
        is_joined = len(shape) == 2 and samples > 1 and shape[0] != samples
        starts = part.starts_by_position() if is_joined and not part.lengths else None
        lengths = part.lengths if starts is None else np.diff(starts, append=shape[1]).tolist()
        if context.ranks > 1:
            shape = shape[0], context.stretch(shape[1])
            lengths = lengths and context.own_lengths(lengths)
        sketches = cls(samples, math.prod(shape) if shape else None, lengths)
        sketches.problem = _JOINED if is_joined and not lengths else ""
        return sketches

    def add(self, layer: Layer, inputs: torch.Tensor, gradient: torch.Tensor) -> None:
        """Add one layer's term, from its folded inputs and the gradient at its output."""
        self.saw_backward = True
        self.has_fp16_gradients |= gradient.dtype == torch.float16
        if not self.samples or self.problem:
            return
        has_rows = self._chunks is None and inputs.ndim > 1 and len(inputs) == self.samples
        is_flat = inputs.shape[:-1] in [(self._tokens,), (1, self._tokens)]
        if not (self.samples == 1 or has_rows or is_flat):
            shape = (*inputs.shape[:-1], layer.inputs.width)
            self.problem = (
                f"the input of {layer.name} has the shape {shape}, and no row for each of "
                f"{self.samples} samples. Use micro-batches of one sample"
            )
            return
        side = layer.inputs.side
        outputs = layer.outputs(gradient.reshape(-1, layer.outputs.width))
        if self._chunks is None:
            outputs, inputs = (t.reshape(self.samples, -1, side) for t in (outputs, inputs))
        else:
            outputs, inputs = self._chunks.cut(outputs, inputs.reshape(-1, side))
        if self._sums is None:
            self._sums = torch.zeros(len(inputs), side, side, device=inputs.device)
        self._sums.baddbmm_(outputs.float().mT, inputs.float())

    def why_no_sketches(self) -> str:
        """Return the reason why the backward pass left no sketches, or "" if it left them."""
        if self.problem or self.saw_backward:
            return self.problem
        return (
            "no backward pass of a micro-batch was seen. Pass each one through the attached model, "
            "forward and backward"
        )

    def sketches(self) -> torch.Tensor:
        """Return the sketches, [samples, dim]."""
        assert self._sums is not None
        sums = self._sums.flatten(1)
        if self._are_pairs:
            return sums.unflatten(0, (2, -1)).sum(0)
        return sums if self._chunks is None else self._chunks.by_sample(sums)


class _Chunks:
    """Cuts a row of samples into chunks of one length, so that one batched product serves all.

    No chunk has tokens of two samples. At the samples' mean length, padding at most doubles them.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        ends = np.cumsum(lengths)
        size = max(-(-int(ends[-1]) // len(ends)), 1)
        firsts = [np.arange(end - n, end, size) for n, end in zip(lengths, ends, strict=True)]
        self._counts = [len(chunks) for chunks in firsts]
        tokens = np.concatenate(firsts)[:, None] + np.arange(size)
        is_padding = tokens >= np.repeat(ends, self._counts)[:, None]
        self._tokens = torch.from_numpy(np.where(is_padding, tokens[:, :1], tokens).ravel())
        self._is_padding = torch.from_numpy(is_padding[..., None])

    def cut(self, outputs: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._tokens = self._tokens.to(inputs.device, non_blocking=True)
        self._is_padding = self._is_padding.to(inputs.device, non_blocking=True)
        shape = (*self._is_padding.shape[:2], -1)
        outputs, inputs = (t.index_select(0, self._tokens).view(shape) for t in (outputs, inputs))
        return outputs, inputs.masked_fill_(self._is_padding, 0)

    def by_sample(self, sums: torch.Tensor) -> torch.Tensor:
        return torch.stack([chunks.sum(0) for chunks in sums.split(self._counts)])


class Hooks:
    """Wraps each layer's `forward`, so that a backward pass adds to the `current` of its forward.

    They only read, so the passes stay bit for bit the same. Under activation checkpointing, the
    forward pass that counts is whichever has the graph that is differentiated. A module's own hooks
    would not do: `torch.compile` overlooks those that come after it has traced the module.
    """

    def __init__(self, projection: Projection) -> None:
        self._layers = [(layer, ticket_for(layer).requires_grad_()) for layer in projection.layers]
        self._model = projection.model
        self._handles: ExitStack | None = None
        self.current: PassSketches | None = None

    def install(self) -> ExitStack:
        """Wrap the layers. Closing the result unwraps them, as `remove` does."""
        if self._handles is None:
            self._handles = ExitStack()
            self._handles.callback(setattr, self, "_handles", None)
            self._handles.enter_context(without_sharing(self._model))
            for layer, ticket in self._layers:
                forward = self._wrapped(layer.module.forward, layer, ticket)
                self._handles.enter_context(patched(layer.module, forward=forward))
        return self._handles

    def remove(self) -> None:
        if self._handles is not None:
            self._handles.close()

    @property
    def are_installed(self) -> bool:
        return self._handles is not None

    def _wrapped(self, forward: Any, layer: Layer, ticket: torch.Tensor) -> Any:
        """Return a closure. The compiler knows it by its code, and a `partial` by its identity."""

        def watched(*arguments: Any, **keywords: Any) -> torch.Tensor:
            inputs = (*arguments, *keywords.values())[0].detach()
            return self._watched(layer, ticket, inputs, forward(*arguments, **keywords))

        return watched

    def _watched(
        self, layer: Layer, ticket: torch.Tensor, inputs: torch.Tensor, output: torch.Tensor
    ) -> torch.Tensor:
        sketches = self.current
        if sketches is None or not output.requires_grad:
            return output
        if torch.compiler.is_compiling():
            return watched_in_graph(inputs, output, layer.inputs.side, ticket, sketches.ticket)
        # An operation in place on a view, such as ReLU(inplace=True), drops the view's hooks.
        base = output._base
        is_whole = base is not None and base.requires_grad and base.numel() == output.numel()
        hooked: Any = base if is_whole else output
        with torch.autocast(inputs.device.type, enabled=False):
            hooked.register_hook(partial(_backward, layer, sketches, [layer.inputs(inputs)]))
        return output


def _backward(
    layer: Layer, sketches: PassSketches, held: list[torch.Tensor], gradient: torch.Tensor | None
) -> None:
    """Add a layer's term and free its folded inputs, since the graph outlives this pass."""
    if held and gradient is not None:
        with torch.no_grad(), torch.autocast(gradient.device.type, enabled=False):
            sketches.add(layer, held.pop(), gradient)


def storages(inputs: Any) -> set[int]:
    """Return the ids of a batch's storages, which identify it even after a loop slices it."""
    leaves = tree_leaves(inputs, is_leaf=lambda x: isinstance(x, Mapping))
    found = {id(leaf.untyped_storage()) for leaf in leaves if torch.is_tensor(leaf)}
    return found.union(*(storages(list(x.values())) for x in leaves if isinstance(x, Mapping)))
