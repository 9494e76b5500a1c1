"""Running a micro-batch of a transformers model as one row, with no padding.

The batch carries the bounds of its documents. FlashAttention takes them as they are, and a model
with SDPA gets the function of `attention.py`.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from d3ds.backends.base import Backend
from d3ds.backends.ranks import from_all_ranks
from d3ds.console import log
from d3ds.data.samples.sample import IGNORED
from d3ds.loading.attention import ATTENTION, registered_attention
from d3ds.loading.positions import row_limit
from d3ds.randomness import seeded

SAMPLE_LENGTHS = "sample_lengths"
"""The field that `unpad` adds for the loader. The model does not get it."""
_VERDICT = "_d3ds_why_padded"
_MIXES_TOKENS = re.compile(
    r"Conv[1-3]d|Conv$|Mamba|Recurrent|RNN|Rwkv|Delta|LinearAtt|Lightning|Indexer$"
)


def unpad(batch: Any, lengths: list[int], flash_attention: bool) -> Any:
    """Join a collated batch's samples in one row, and add `SAMPLE_LENGTHS`."""
    rows, width = batch["input_ids"].shape
    fields = dict(batch)
    is_token = mask_of(fields, lengths)
    fields.pop("attention_mask", None)
    fields.setdefault("position_ids", is_token.cumsum(dim=1) - 1)
    for key, value in fields.items():
        if torch.is_tensor(value) and value.shape[:2] == (rows, width):
            fields[key] = value[is_token][None]
    kept_lengths = is_token.sum(dim=1).numpy()
    firsts = np.cumsum(kept_lengths) - kept_lengths
    starts = np.union1d(firsts, np.flatnonzero(fields["position_ids"][0].numpy() == 0))
    if "labels" in fields:  # or a sample's last token would have to predict the next sample
        fields["labels"][0, firsts] = IGNORED
    bounds = np.append(starts, kept_lengths.sum())
    fields["cu_seq_lens_q"] = fields["cu_seq_lens_k"] = torch.from_numpy(bounds).int()
    fields["max_length_q"] = fields["max_length_k"] = int(np.diff(bounds).max())
    if not flash_attention:  # on the host, for the loop over the documents
        fields["segment_lengths"] = tuple(np.diff(bounds).tolist())
    return fields | {"use_cache": False, SAMPLE_LENGTHS: tuple(kept_lengths.tolist())}


def mask_of(batch: Any, lengths: list[int]) -> torch.Tensor:
    """Return the mask of a padded batch's tokens. Without one, padding is on the right."""
    if batch.get("attention_mask") is not None:
        return batch["attention_mask"].bool()
    return torch.arange(batch["input_ids"].shape[1]) < torch.tensor(lengths)[:, None]


def language_model_in(module: torch.nn.Module) -> Any:
    """Return the transformers model that `module` is or wraps, or None."""
    found: Any = next((m for m in module.modules() if hasattr(m, "set_attn_implementation")), None)
    # PEFT's wrapper passes for its model. One that adds a prompt to each row cannot be looked past.
    if hasattr(type(found), "get_base_model") and not found.active_peft_config.is_prompt_learning:
        return found.get_base_model()
    return found


def has_router_loss(architecture: Any) -> bool:
    """Tell whether a mixture of experts adds a load-balancing term to its loss."""
    return bool(getattr(architecture.get_text_config(), "output_router_logits", False))


def why_padding_is_needed(network: Any, attention: str | None = None) -> str | None:
    """Return the reason why samples cannot share a row, judged by the model's classes alone."""
    if network is None or not network.can_generate() or network.config.is_encoder_decoder:
        return "the model is no causal language model of transformers"
    attention = attention or network.config._attn_implementation
    if attention not in ("sdpa", ATTENTION) and "flash" not in attention:
        return f"its attention is '{attention}', and not SDPA or FlashAttention"
    takes_positions = "position_ids" in inspect.signature(type(network).forward).parameters
    if not (network._supports_attention_backend and takes_positions):
        return "it cannot be told where a sample ends"
    if row_limit(network.config):
        return "its attention depends on a token's place in the row"
    kinds = {kind.__name__ for module in network.modules() for kind in type(module).__mro__}
    mixer = min(filter(_MIXES_TOKENS.search, kinds), default=None)
    return mixer and f"its {mixer} would carry one sample over into the next"


def prepare_model(backend: Backend) -> str | None:
    """Make the model take unpadded rows. If that fails, say why. Every rank calls this."""
    network = language_model_in(backend.module)
    if network is None:
        return why_padding_is_needed(network)
    if _VERDICT not in vars(network):
        reason = why_padding_is_needed(network) or _switch_attention(backend, network)
        vars(network)[_VERDICT] = reason
        if reason:
            log.info("samples cannot share a row, since %s", reason)
    return vars(network)[_VERDICT]


def _switch_attention(backend: Backend, network: Any) -> str | None:
    before = network.config._attn_implementation
    if "flash" not in before:
        network.config._attn_implementation = registered_attention()
    if all(from_all_ranks(_keeps_samples_apart(backend, network, "flash" in before))):
        return None
    network.config._attn_implementation = before
    return "a trial showed that its samples would not stay apart"


@contextmanager
def trial_pass(backend: Backend) -> Iterator[None]:
    """Run forward passes in evaluation mode, unseen by the engine's counters."""
    with ExitStack() as stack:
        for module in backend.module.modules():
            stack.callback(setattr, module, "training", module.training)
        backend.module.eval()
        with backend.probing(), torch.no_grad():
            yield


def _keeps_samples_apart(backend: Backend, network: Any, flash_attention: bool) -> bool:
    """Test that a sample's logits ignore the sample before it, and match its logits alone."""
    size = min(network.config.get_text_config().vocab_size, 64)
    ids = torch.stack([torch.arange(6) + first for first in (0, 3, 9)]) % (size - 1) + 1

    def last_logits(batch: dict[str, Any]) -> torch.Tensor:
        batch.pop(SAMPLE_LENGTHS, None)
        inputs = {k: v.to(backend.device) if torch.is_tensor(v) else v for k, v in batch.items()}
        return backend.model(**inputs).logits[0, -6:].float()

    try:
        with seeded(0), trial_pass(backend):
            rows = (unpad({"input_ids": ids[[n, 2]]}, [5, 6], flash_attention) for n in (0, 1))
            one, other = map(last_logits, rows)
            alone = last_logits({"input_ids": ids[2:], "use_cache": False})
    except (TypeError, ValueError, AttributeError):  # it does not take these arguments
        return False
    is_rough = backend.dtype_of(next(network.parameters())).itemsize < 4
    rounding = (0.05 if is_rough else 1e-3) * one.norm()
    # An expert's products round differently when the neighbour sends it more or fewer tokens.
    has_experts = any("Experts" in type(module).__name__ for module in network.modules())
    leak = (0.01 if is_rough else 1e-5) * one.norm() if has_experts else 0
    return bool(((one - other).norm() <= leak) & ((one - alone).norm() <= rounding))
