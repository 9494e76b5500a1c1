"""The arithmetic that training a model takes, as MFU counts it: without any recomputation."""

from dataclasses import dataclass
from typing import Any

import torch

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True)
class Flops:
    """A weight costs 6 operations for each token that it multiplies, or 4 if it is frozen.

    Attention costs 12 times its width for each pair of tokens in a document. As in PaLM's and
    torchtitan's figures, that is not halved for being causal.
    """

    per_token: float
    per_target: float
    """The head's, which only trained tokens need."""
    per_pair: float
    windows: list[int | None]
    """For each layer with attention, the most tokens that one sees, if it has a limit."""

    @classmethod
    def of(cls, network: Any) -> "Flops":
        """`network` must have its whole shapes, as a meta model does."""
        text, head = network.config.get_text_config(), network.get_output_embeddings()
        of_head = set(head.parameters()) if head is not None else set()
        tables = {m.weight for m in network.modules() if isinstance(m, torch.nn.Embedding)}
        experts = next(filter(None, (getattr(text, key, None) for key in _EXPERT_COUNTS)), 1)
        active = (getattr(text, "num_experts_per_tok", None) or experts) / experts

        def cost(name: str, weight: torch.Tensor) -> float:
            share = active if ".experts." in name else 1
            return (6 if weight.requires_grad else 4) * share * weight.numel()

        costs = {p: cost(name, p) for name, p in network.named_parameters() if p.ndim > 1}
        heads = getattr(text, "num_attention_heads", 0)
        width = heads and heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
        return cls(
            sum(flops for p, flops in costs.items() if p not in of_head and p not in tables),
            sum(costs.get(p, 0) for p in of_head),
            12 * width,
            _windows(text),
        )

    def total(self, tokens: float, targets: float, pairs: float) -> float:
        """`pairs` is the sum of the documents' squared lengths."""
        seen = sum(min(pairs, tokens * window) if window else pairs for window in self.windows)
        return self.per_token * tokens + self.per_target * targets + self.per_pair * seen


def _windows(text: Any) -> list[int | None]:
    window = getattr(text, "sliding_window", None)
    if not (kinds := getattr(text, "layer_types", None)):
        return [window] * getattr(text, "num_hidden_layers", 0)
    attending = (kind for kind in kinds if "attention" in kind and "linear" not in kind)
    return [window if "sliding" in kind else None for kind in attending]
