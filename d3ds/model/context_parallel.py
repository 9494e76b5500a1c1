"""Whether a model can take `train.context_parallel`, found in one process on a CPU."""

from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

from d3ds.backends.context import Context, share_rows
from d3ds.config.train import ModelConfig
from d3ds.errors import D3dsError
from d3ds.loading.positions import row_limit
from d3ds.loading.unpadded import has_router_loss
from d3ds.model.meta_model import VOCABULARY, build_meta_model

_TRIAL, _LENGTH = "d3ds_context_trial", 23
_MIXES = "its layers need the whole sequence outside transformers' attention function"


def check_context_parallel(ranks: int, model: ModelConfig, architecture: Any) -> None:
    """Refuse a model whose sequences this many ranks cannot share."""
    if ranks == 1:
        return
    trial = _Trial()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network = build_meta_model(model, architecture).network
        reason = _why_not_shared(network, architecture) or trial.why_it_fails(network)
    if reason:
        raise D3dsError(
            "train.context_parallel: ranks cannot share the sequences of this "
            f"{architecture.model_type} model, since {reason}. Leave the key out"
        )
    if not trial.divides(ranks):
        queries, keys = max(trial.heads)
        fitting = ", ".join(map(str, filter(trial.divides, range(1, queries + 1))))
        raise D3dsError(
            f"train.context_parallel: {ranks} ranks cannot share {queries} attention heads, "
            f"with {keys} for keys and values. Choose from {fitting}"
        )


def _why_not_shared(network: Any, architecture: Any) -> str | None:
    attention = architecture._attn_implementation or network.config._attn_implementation
    if attention != "sdpa" and "flash" not in attention:
        return f"its attention is '{attention}', and not SDPA or FlashAttention"
    if row_limit(architecture):
        return "its attention depends on a token's place in the row"
    if has_router_loss(architecture):
        return "its routers' loss needs all the tokens of a micro-batch"
    return None


class _Trial:
    """Stands in for Ulysses, with an attention that mixes no tokens.

    Then nothing else may, so a stretch alone must give the logits that it has in the whole row.
    """

    def __init__(self) -> None:
        self.heads: set[tuple[int, int]] = set()
        """How many heads the layers have for queries, and for keys."""

    def why_it_fails(self, network: Any) -> str | None:
        transformers.AttentionInterface.register(_TRIAL, _unshared_attention)
        network.eval().requires_grad_(False).config._attn_implementation = _TRIAL
        share_rows(network, Context())
        try:
            return self._compare(network)
        except D3dsError as error:
            return str(error)
        except Exception:  # it has passed the dry run, so it is the stretch that it cannot take
            return _MIXES

    def _compare(self, network: Any) -> str | None:
        ids = torch.randint(VOCABULARY, [1, _LENGTH])
        batch = {"input_ids": ids, "labels": ids, "use_cache": False}
        nudges = torch.zeros(_LENGTH, 1, requires_grad=True)  # a gradient shows the weakest leak
        network.get_input_embeddings().register_forward_hook(
            lambda _, __, output: output + nudges * torch.randn_like(output)
        )
        whole, last = (
            network(**batch | context.keywords(batch))
            for context in (Context(0, 1, self.attend), Context(1, 2, self.attend))
        )
        start = last.logits.shape[1]
        wanted = whole.logits[0, start:]
        loss = cross_entropy(wanted[:-1], ids[0, start + 1 :], reduction="sum") / (_LENGTH - 1)
        errors = (last.logits[0, :-1] - wanted).norm(dim=1) / wanted.norm(dim=1)
        if torch.autograd.grad(loss, nudges)[0][:start].any() or not errors.max() < 1e-4:
            return _MIXES
        if not torch.isclose(last.loss, loss, rtol=1e-4):
            return "it cannot compute the loss of a part of a sequence"
        return None

    def attend(self, attention: Any, length: int, module: Any, *given: Any, **keywords: Any) -> Any:
        query, key, value, *others = *given, *keywords.values()
        if not query.shape[2:] == key.shape[2:] == value.shape[2:]:
            raise D3dsError("its queries, keys and values differ in size")
        if any(torch.is_tensor(t) and (t.is_floating_point() or t.ndim > 2) for t in others):
            raise D3dsError("its attention takes a mask, a bias or sinks of its own")
        self.heads.add((query.shape[1], key.shape[1]))
        mixed = query + (key + value).mean(dim=1, keepdim=True)
        return mixed.transpose(1, 2).contiguous(), None

    def divides(self, ranks: int) -> bool:
        """Ulysses copies the heads of keys and values where they are fewer than the ranks."""
        return all(q % ranks == 0 and 0 in (k % ranks, ranks % k) for q, k in self.heads)


def _unshared_attention(*arguments: Any, **keywords: Any) -> Any:
    raise D3dsError("its layers do not pass keywords on to attention")
