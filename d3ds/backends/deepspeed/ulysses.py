"""DeepSpeed's Ulysses, for micro-batches of any shape and attention of any kind.

Only the two exchanges of `UlyssesSPAttentionHF` are used. Its wrapper drops the attention mask, and
with it sliding windows and, under SDPA, the bounds of packed documents. Its `forward` takes one
number of rows, and sets attributes, which a compiled block may not do under checkpointing.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.sequence.layer import register_all_to_all_group

from d3ds.backends.context import Context
from d3ds.backends.shards import Group

_to_whole_rows = UlyssesSPAttentionHF._combine_local_sequences
_to_stretches = UlyssesSPAttentionHF._partition_global_sequence


def ulysses_context(ranks: int) -> Context:
    """Put this rank in a group of consecutive `ranks`. Every rank calls this."""
    return _context(dist.group.WORLD, ranks)


@cache
def _context(world: Group, ranks: int) -> Context:
    grid = torch.arange(dist.get_world_size(world)).view(-1, ranks)
    group, data_group = (dist.new_subgroups_by_enumeration(g.tolist())[0] for g in (grid, grid.T))
    register_all_to_all_group(group)
    return Context(dist.get_rank(group), ranks, Ulysses(group), group, data_group)


class Ulysses:
    """The exchanges of one group."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def attend(
        self, attention: Any, length: int, module: Any, *tensors: Any, **keywords: Any
    ) -> tuple[torch.Tensor, None]:
        """Run `attention` on whole rows, given this rank's [rows, heads, stretch, size]."""
        (rows, heads, stretch, size), key_heads = tensors[0].shape, tensors[1].shape[1]
        ranks = self._group.size()
        sizes = SimpleNamespace(
            process_group=self._group,
            world_size=ranks,
            batch_size=rows,
            local_seq_length=stretch,
            global_seq_length=stretch * ranks,
            attn_head_count=heads,
            attn_head_size=size,
            local_q_head_count=heads // ranks,
            local_kv_head_count=max(key_heads // ranks, 1),
            kv_replication_factor=ranks // key_heads,
        )
        if ranks > key_heads:
            module = _WithOneKeyHead(module, heads // ranks)
        whole = _to_whole_rows(sizes, *(tensor.permute(2, 0, 1, 3) for tensor in tensors[:3]))
        # Masks and documents' bounds know nothing of the padding that evens out the stretches.
        unpadded = (tensor[:length].permute(1, 2, 0, 3) for tensor in whole)
        output = attention(module, *unpadded, *tensors[3:], **keywords)[0].flatten(2)
        padded = torch.nn.functional.pad(output, (0, 0, 0, stretch * ranks - length))
        own = _to_stretches(sizes, padded.transpose(0, 1))
        return own.transpose(0, 1).unflatten(2, (heads, size)).contiguous(), None


class _WithOneKeyHead:
    """An attention module, as seen on a rank whose queries all share one copied head of keys."""

    def __init__(self, module: Any, heads: int) -> None:
        self._module, self.num_key_value_groups = module, heads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
