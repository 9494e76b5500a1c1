"""`share_prefixes`: a model of transformers computes each distinct prefix of a batch once.

Hooks on the model's backbone replace the batch with its prefix tree, and copy the hidden states
back into the batch's shape. So the head, the loss and a trainer see what they saw before.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from d3ds.backends.base import Backend, patched
from d3ds.backends.context import ALONE, CONTEXT
from d3ds.backends.ranks import from_all_ranks, rank
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.loading.prefix_tree import PrefixTree, documents_in, prefix_tree
from d3ds.loading.tree_attention import current, gathered, take_trees
from d3ds.loading.unpadded import language_model_in, trial_pass, why_padding_is_needed
from d3ds.randomness import seeded

Model = TypeVar("Model")

_SHARING = "_d3ds_sharing"
_OF_THE_ROWS = ["input_ids", "attention_mask", "position_ids", "segment_lengths", "seq_idx"]
_OF_THE_ROWS += ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]
_OF_THE_LOSS = ["labels", "shift_labels", "logits_to_keep"]
_NOISE = ["dropout", "attention_dropout", "attn_dropout", "hidden_dropout", "residual_dropout"]
_NOISE += ["activation_dropout", "resid_dropout", "layerdrop", "jitter_noise", "input_jitter_noise"]
_TRIAL_ROWS = [[9, 8, 7, 6, 5, 4, 3, 2], [9, 8, 7, 5, 1, 2, 3, 4], [9, 8, 7, 2, 6, 1, 8, 3]]


def share_prefixes(model: Model) -> Model:
    """Make a causal language model of transformers compute each distinct prefix of a batch once.

    It changes `model` in place, and returns it. `model` may be wrapped by peft, DDP, FSDP or an
    engine, before or after. It may also be a trainer, whose model and reference model then share.

    Outputs stay the same, except at padding. A call that uses a cache, as generation does, runs as
    before. So does a model that cannot share, with a warning that says why.
    """
    models = [getattr(model, name, None) for name in ("model", "ref_model")]
    models = [model] if isinstance(model, torch.nn.Module) else models
    if not isinstance(models[0], torch.nn.Module):
        raise D3dsError(f"share_prefixes takes a model or a trainer, not a {type(model).__name__}")
    for network in (_network_in(each) for each in models if each is not None):
        if reason := _why_not_shared(network):
            _say(reason)
        else:
            _sharing_of(network)
    return model


def drop_padding(model: torch.nn.Module) -> None:
    """Share prefixes, and compute no padding even in a batch that has none to share."""
    if sharing := _sharing_in(share_prefixes(model)):
        sharing.takes_every_batch = True


def prepare_sharing(backend: Backend) -> bool:
    """Make a layout's model share prefixes, if it can in training. Every rank calls this."""
    network = language_model_in(backend.module)
    if not (reason := why_training_cannot_share(network)):
        sharing, ids = _sharing_of(network), torch.ones(1, 2, dtype=torch.long)
        if sharing.trial is None:
            with trial_pass(backend):
                backend.model(input_ids=ids.to(backend.device), use_cache=False)
        return all(from_all_ranks(bool(sharing.trial)))
    log.info("shared prefixes are computed for each sample, since %s", reason)
    return False


def why_training_cannot_share(network: Any, attention: str | None = None) -> str | None:
    """Judge by the model's classes and settings alone."""
    reason = _why_not_shared(network, attention)
    return reason or _noise_in(_backbone_of(network), is_training=True)


def without_sharing(model: torch.nn.Module) -> AbstractContextManager[None]:
    """Inside, each token of a batch has activations of its own, as `watch` needs."""
    sharing = _sharing_in(model)
    return patched(sharing, is_paused=True) if sharing else nullcontext()


def _sharing_in(model: torch.nn.Module) -> "_Sharing | None":
    return next((vars(m)[_SHARING] for m in model.modules() if _SHARING in vars(m)), None)


def _network_in(model: torch.nn.Module) -> Any:
    """Look past an engine or a compiled wrapper, which lend their model's attributes."""
    names = ("get_base_model", "set_attn_implementation")
    inner = (m for m in model.modules() if any(hasattr(type(m), name) for name in names))
    return language_model_in(next(inner, model))


def _backbone_of(network: Any) -> Any:
    """Return the module that the head's model calls. OPT and BART call their decoder directly."""
    return getattr(network.base_model, "decoder", network.base_model)


def _why_not_shared(network: Any, attention: str | None = None) -> str | None:
    if reason := why_padding_is_needed(network, attention):
        return reason
    if _backbone_of(network) is network:
        return "it names no backbone apart from its head"
    if any(rope.get("rope_type") in ("longrope", "dynamic") for rope in _ropes_of(network)):
        return "its rotary angles depend on a sample's length"
    return None


def _ropes_of(network: Any) -> list[Mapping[str, Any]]:
    """Return the settings of the rotary embeddings, which may differ by the type of layer."""
    rope = getattr(network.config.get_text_config(), "rope_parameters", None) or {}
    return [rope] if "rope_theta" in rope else list(filter(None, rope.values()))


def _noise_in(backbone: torch.nn.Module, is_training: bool = False) -> str | None:
    """Name a dropout that is on. It would draw another mask for each copy of a prefix."""
    for name, module in backbone.named_modules():
        if is_training or module.training:
            keys = ["p"] if isinstance(module, torch.nn.Dropout) else _NOISE
            if key := next((key for key in keys if vars(module).get(key)), None):
                setting = ".".join(filter(None, [name, key]))
                return f"dropout would make the copies differ ({setting} is {vars(module)[key]})"
    return None


def _say(reason: str) -> None:
    if rank() == 0:
        log.warning("prefixes are not shared, since %s", reason)


def _sharing_of(network: Any) -> "_Sharing":
    backbone = _backbone_of(network)
    if _SHARING not in vars(backbone):
        ropes = _ropes_of(network)
        is_relative = bool(ropes) and not any(rope.get("llama_4_scaling_beta") for rope in ropes)
        vars(backbone)[_SHARING] = sharing = _Sharing(is_relative)
        backbone.register_forward_pre_hook(sharing.before, with_kwargs=True)
        backbone.register_forward_hook(sharing.after, with_kwargs=True, always_call=True)
    return vars(backbone)[_SHARING]


class _Sharing:
    """The hooks of one backbone.

    Args:
        is_relative: Whether only the distances between positions matter, so that rows with unlike
            padding on the left can share.
    """

    def __init__(self, is_relative: bool) -> None:
        self._is_relative, self._said = is_relative, set[str]()
        self.is_paused = self.takes_every_batch = False
        self.trial: bool | None = None
        """Whether the trial succeeded. It waits for a pass, as ZeRO-3 has no weights before."""

    @torch.compiler.disable
    def before(self, backbone: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        given = keywords | dict(zip(["input_ids"], arguments, strict=False))
        if self.is_paused or len(arguments) > 1 or _uses_cache(backbone, given):
            return None
        attention = backbone.config.get_text_config()._attn_implementation
        if "sdpa" not in attention and "flash" not in attention:
            return self._decline(f"its attention is now '{attention}'")
        take_trees(attention)
        if self.trial is None:  # whatever the batch holds, so that sharded ranks stay in step
            inputs = next(value for value in given.values() if torch.is_tensor(value))
            self.trial = self._passes_trial(backbone, inputs.device)
        if not self.trial:
            return self._decline("a trial showed that its output would change")
        if reason := _unknown_input(given):
            return self._decline(reason)
        tree = self._tree_of(given)
        if tree is None or not (tree.is_worthwhile or self.takes_every_batch):
            return None
        if reason := _noise_in(backbone):
            return self._decline(reason)
        current.tree = tree
        return (), _inputs_for(tree, given)

    @torch.compiler.disable
    def after(self, backbone: Any, arguments: Any, keywords: dict[str, Any], output: Any) -> Any:
        tree, current.tree = current.tree, None
        if tree is None or output is None:
            return None
        context, size = keywords.get(CONTEXT, (ALONE, len(tree.tokens)))
        places = context.own(torch.from_numpy(tree.places))

        def in_rows(states: torch.Tensor) -> torch.Tensor:
            if states.shape[:2] == (1, context.stretch(size)) and states.ndim > 2:
                return gathered(context.from_all(states)[0], places.to(states.device))
            if states.ndim == 2 and len(states) == size:  # a router's logits are flat
                return gathered(states, places.to(states.device).ravel())
            return states

        return tree_map_only(torch.Tensor, in_rows, output)

    def _decline(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            _say(reason)

    def _tree_of(self, given: Mapping[str, Any]) -> PrefixTree | None:
        ids, mask, positions, bounds = (
            None if given.get(name) is None else given[name].cpu().numpy()
            for name in ("input_ids", "attention_mask", "position_ids", "cu_seq_lens_q")
        )
        assert ids is not None
        positions = np.arange(ids.shape[1]) if positions is None else positions
        positions = np.broadcast_to(positions, ids.shape).astype(np.int64)
        documents = documents_in(positions, None if mask is None else mask != 0, bounds)
        return prefix_tree(ids, positions, documents, self._is_relative) if documents else None

    def _passes_trial(self, backbone: Any, device: torch.device) -> bool:
        """Test that branches give what their rows give, and that one ignores the one before it."""
        ids = torch.tensor(_TRIAL_ROWS, device=device)
        other = torch.cat([ids[:, :4], ids[[0, 0, 2], 4:]], dim=1)

        def states_of(rows: torch.Tensor, is_shared: bool) -> torch.Tensor:
            given = {"input_ids": rows, "use_cache": False}
            tree = current.tree = self._tree_of(given) if is_shared else None
            try:
                states = backbone.forward(**_inputs_for(tree, given) if tree else given)[0]
            finally:
                current.tree = None
            return states[0, tree.places] if tree else states

        with ExitStack() as stack, seeded(0), torch.no_grad():
            stack.callback(torch.clear_autocast_cache)  # weights cast now would get no gradient
            for module in backbone.modules():
                stack.enter_context(patched(module, training=False))
            try:
                plain, shared = states_of(ids, False), states_of(ids, True)
                beside_another = states_of(other, True)
            except (TypeError, ValueError, AttributeError, IndexError):
                return False
        is_rough = plain.dtype.itemsize < 4 or torch.is_autocast_enabled(device.type)
        bound = (0.05 if is_rough else 0.002) * plain[2].float().norm()
        errors = [(each[2] - shared[2]).float().norm() for each in (plain, beside_another)]
        return bool(errors[0] <= bound and errors[1] <= bound / 5)


def _uses_cache(backbone: Any, given: Mapping[str, Any]) -> bool:
    """Tell whether the caller has a cache, or may read one. Training makes one only by default."""
    if any(given.get(name) is not None for name in ("cache", "past_key_values")):
        return True
    if given.get("use_cache") is not None:
        return bool(given["use_cache"])
    is_training = backbone.training and torch.is_grad_enabled()
    return getattr(backbone.config.get_text_config(), "use_cache", False) and not is_training


def _unknown_input(given: Mapping[str, Any]) -> str | None:
    """Name an argument that a tree has no place for, such as an image or a mask of four axes."""
    if given.get("output_attentions") or given.get("is_causal") is False:
        return "a call wants attention weights, or attention both ways"
    for name, value in given.items():
        if name in ("input_ids", "attention_mask", "position_ids") and value is not None:
            is_known = torch.is_tensor(value) and value.ndim == 2
        else:
            is_known = name in _OF_THE_ROWS + _OF_THE_LOSS or not getattr(value, "ndim", 0)
        if not is_known:
            return f"a call has {name} that are no plain rows of tokens"
    return None


def _inputs_for(tree: PrefixTree, given: Mapping[str, Any]) -> dict[str, Any]:
    inputs = {name: value for name, value in given.items() if name not in _OF_THE_ROWS}
    for name, row in [("input_ids", tree.tokens), ("position_ids", tree.positions)]:
        inputs[name] = torch.from_numpy(row)[None].to(given["input_ids"].device)
    if CONTEXT in inputs:
        inputs[CONTEXT] = inputs[CONTEXT][0], len(tree.tokens)
    return inputs | {"use_cache": False}
