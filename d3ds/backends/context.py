"""Context parallelism: the ranks of a group share each row of a micro-batch.

All of them read the whole micro-batch, so the model builds its masks and positions as one rank
would. From the first block on, each rank computes one stretch of every row. Around attention,
Ulysses trades that stretch of all heads for the whole row of some heads. The losses are gathered
at the end, so each rank has the whole loss, as under tensor parallelism.

The engine is not told. It averages over all ranks, so each rank's part of the gradient is
multiplied by the size of its group.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import pad

from d3ds.backends.shards import Group
from d3ds.data.samples.sample import IGNORED

CONTEXT = "d3ds_context"
"""The model's attribute, and the keyword that makes one call of the model a shared one."""


@dataclass(frozen=True)
class Context:
    """This rank's place among those that share its rows. By default it shares with none."""

    rank: int = 0
    ranks: int = 1
    attend: Any = None
    """Takes an attention function, the rows' length and that function's arguments."""
    group: Group = None
    data_group: Group = None
    """The ranks that have this place in their groups, among which a batch is divided."""

    def keywords(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return what makes the model compute only this rank's stretch, and that one's loss."""
        if self.attend is None:
            return {}
        keywords: dict[str, Any] = {CONTEXT: (self, batch["input_ids"].shape[1])}
        if (labels := batch.get("labels")) is not None:
            keywords["labels"] = keywords["shift_labels"] = self.targets(labels)
            keywords["num_items_in_batch"] = (labels[:, 1:] != IGNORED).sum().clamp(min=1)
        return keywords

    def targets(self, labels: torch.Tensor) -> torch.Tensor:
        """Return the next token's label at each position of this rank's stretch."""
        return self.own(pad(labels[:, 1:], (0, 1), value=IGNORED), IGNORED)

    def stretch(self, length: int) -> int:
        """Return the length of each rank's stretch. Those at the row's end are padded to it."""
        return -(-length // self.ranks)

    def own(self, rows: torch.Tensor, padding: int = 0) -> torch.Tensor:
        """Cut this rank's stretch out of [rows, length, ...]."""
        if self.ranks == 1:
            return rows
        size = self.stretch(rows.shape[1])
        part = rows[:, self.rank * size : (self.rank + 1) * size]
        rest = rows.new_full((len(rows), size - part.shape[1], *rows.shape[2:]), padding)
        return torch.cat([part, rest], dim=1)

    def own_lengths(self, lengths: Sequence[int]) -> list[int]:
        """Count each sample's tokens in this rank's stretch of a row. The last has the padding."""
        size = self.stretch(sum(lengths))
        ends = np.clip(np.cumsum(lengths[:-1], dtype=int) - self.rank * size, 0, size)
        return np.diff(ends, prepend=0, append=size).tolist()

    def whole(self, own: torch.Tensor, length: int) -> torch.Tensor:
        """Join the ranks' [rows, stretch] to [rows, length]."""
        if self.ranks == 1:
            return own
        parts = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(parts, own.detach().contiguous(), group=self.group)
        parts[self.rank] = _WithGradientOf.apply(parts[self.rank], own, self.ranks)
        return torch.cat(parts, dim=1)[:, :length]

    def from_all(self, own: torch.Tensor) -> torch.Tensor:
        """Join the ranks' [rows, stretch, ...], where each rank will use another part of them."""
        return own if self.ranks == 1 else _Gathered.apply(own, self)

    def summed(self, own: torch.Tensor) -> torch.Tensor:
        """Add up the ranks' parts."""
        if self.ranks == 1:
            return own
        total = own.detach().clone()
        dist.all_reduce(total, group=self.group)
        return _WithGradientOf.apply(total, own, self.ranks)


ALONE = Context()


class _WithGradientOf(torch.autograd.Function):
    """Passes the gradient of a result that all ranks share to this rank's part, times the ranks."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, own: torch.Tensor, ranks: int) -> torch.Tensor:
        ctx.ranks = ranks
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        return None, gradient * ctx.ranks, None


class _Gathered(torch.autograd.Function):
    """Joins the ranks' stretches, and gives each the sum of all ranks' gradients for it."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, context: Context) -> torch.Tensor:
        ctx.context, parts = context, [torch.empty_like(own) for _ in range(context.ranks)]
        dist.all_gather(parts, own.contiguous(), group=context.group)
        return torch.cat(parts, dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.context.group)
        return ctx.context.own(total), None


def context_of(model: Any) -> Context:
    """Return the context of a model, or of an engine's."""
    return getattr(getattr(model, "module", model), CONTEXT, ALONE)


def share_rows(model: torch.nn.Module, context: Context) -> None:
    """Make a model of transformers take `Context.keywords`. Calls without them stay as they are."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    setattr(model, CONTEXT, context)
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.register_forward_pre_hook(_cut_inputs, with_kwargs=True)
    model.register_forward_pre_hook(_wrap_attention)


def _cut_inputs(block: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Cut what has a vector for each token: rotary angles, and the first block's hidden states."""
    if CONTEXT not in keywords:
        return None
    context, length = keywords[CONTEXT]

    def cut(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(cut, value))
        has_vectors = torch.is_tensor(value) and value.is_floating_point() and value.ndim == 3
        return context.own(value) if has_vectors and value.shape[1] == length else value

    return cut(arguments), {key: cut(value) for key, value in keywords.items()}


def _wrap_attention(model: Any, arguments: Any) -> None:
    """Wrap the model's attention under its own name, by which transformers picks masks and kernels.

    A layout may switch the attention at any time, so this looks before each pass.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = model.config.get_text_config()._attn_implementation
    attention = ALL_ATTENTION_FUNCTIONS[name]
    if getattr(attention, "func", None) is not _attention:
        ALL_ATTENTION_FUNCTIONS[name] = partial(_attention, attention)


def _attention(attention: Any, *arguments: Any, **keywords: Any) -> Any:
    if CONTEXT not in keywords:
        return attention(*arguments, **keywords)
    context, length = keywords.pop(CONTEXT)
    return context.attend(attention, length, *arguments, **keywords)
