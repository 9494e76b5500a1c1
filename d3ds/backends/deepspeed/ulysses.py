"""DeepSpeed's Ulysses, for micro-batches of any shape and attention of any kind.

Only the two exchanges of `UlyssesSPAttentionHF` are used. Its wrapper drops the attention mask, and
with it sliding windows and, under SDPA, the bounds of packed documents. Its `forward` takes one
number of rows, and gathers positions that every rank has already.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.sequence.layer import register_all_to_all_group

from d3ds.backends.context import Context
from d3ds.backends.shards import Group


def ulysses_context(ranks: int) -> Context:
    """Put this rank in a group of consecutive `ranks`. Every rank calls this."""
    return _context(dist.group.WORLD, ranks)


@cache
def _context(world: Group, ranks: int) -> Context:
    grid = torch.arange(dist.get_world_size(world)).view(-1, ranks)
    group, data_group = (dist.new_subgroups_by_enumeration(g.tolist())[0] for g in (grid, grid.T))
    register_all_to_all_group(group)
    return Context(dist.get_rank(group), ranks, partial(_attend, group), group, data_group)


def _attend(
    group: Group, attention: Any, length: int, module: Any, *tensors: Any, **keywords: Any
) -> tuple[torch.Tensor, None]:
    """Run `attention` on whole rows, given this rank's [rows, heads, stretch, size]."""
    exchange = _Exchange(group, *tensors[:2])
    if exchange.kv_replication_factor > 1:
        module = _WithOneKeyHead(module, exchange.local_q_head_count)
    whole = exchange.to_whole_rows(*(tensor.permute(2, 0, 1, 3) for tensor in tensors[:3]))
    # Masks and documents' bounds know nothing of the padding that evens out the stretches.
    unpadded = (tensor[:length].permute(1, 2, 0, 3) for tensor in whole)
    output = attention(module, *unpadded, *tensors[3:], **keywords)[0].flatten(2)
    padded = torch.nn.functional.pad(output, (0, 0, 0, exchange.global_seq_length - length))
    own = exchange.to_stretches(padded.transpose(0, 1)).transpose(0, 1)
    return own.unflatten(2, (exchange.attn_head_count, -1)).contiguous(), None


class _Exchange:
    """DeepSpeed's two exchanges, with the sizes that they read taken from one call's tensors."""

    to_whole_rows = UlyssesSPAttentionHF._combine_local_sequences
    to_stretches = UlyssesSPAttentionHF._partition_global_sequence

    def __init__(self, group: Group, query: torch.Tensor, key: torch.Tensor) -> None:
        ranks, key_heads = group.size(), key.shape[1]
        self.process_group, self.world_size = group, ranks
        self.batch_size, heads, stretch, self.attn_head_size = query.shape
        self.local_seq_length, self.global_seq_length = stretch, stretch * ranks
        self.attn_head_count, self.local_q_head_count = heads, heads // ranks
        self.local_kv_head_count = max(key_heads // ranks, 1)
        self.kv_replication_factor = ranks // key_heads


class _WithOneKeyHead:
    """An attention module, as seen on a rank whose queries all share one copied head of keys."""

    def __init__(self, module: Any, heads: int) -> None:
        self._module, self.num_key_value_groups = module, heads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
