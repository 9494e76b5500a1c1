"""Runs a causal language model of transformers without its whole logits.

The head is called once, as ever, so ZeRO-3 and FSDP gather it on all ranks alike, however many
tokens each one trains. But it returns `LazyLogits`, whose cross-entropy is computed in tiles.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch.nn import Linear, Module
from torch.utils._pytree import tree_map_only

from d3ds.backends.base import patched
from d3ds.loading.logits import LazyLogits

FEWEST_TOKENS = 2048
"""With a smaller vocabulary, the logits are no larger than a layer's activations."""
_WRAPPERS = ("torch.", "deepspeed.", "peft.")
_IGNORE_LOGITS = ("torch.distributed.", "deepspeed.", "d3ds.integrations.")  # with their hooks


@contextmanager
def without_logits(model: Any) -> Iterator[None]:
    """Inside, a model of transformers computes its loss in tiles, and returns no logits.

    `model` may be an engine, or be wrapped by DDP, FSDP or peft. Any other model is left as it is,
    as is one with a small vocabulary, a quantized head, or a hook that could read its logits.
    """
    with replacing_logits(model, lambda logits: None):
        yield


@contextmanager
def replacing_logits(model: Any, replace: Callable[[torch.Tensor], Any]) -> Iterator[None]:
    """As `without_logits`, but the output's logits are `replace(logits)` if they are still lazy."""
    with ExitStack() as stack:
        if (network := tiled_network(model)) is not None:
            head, forward = network.get_output_embeddings(), network.forward
            layers = _last_layers(head)
            for layer in layers:
                stack.enter_context(patched(layer, forward=partial(_lazy_forward, layer)))
            for module in dict.fromkeys([head, *layers]):
                stack.enter_context(_factors_through_hooks(module))

            @wraps(forward)
            def forward_and_replace(*args: Any, **kwargs: Any) -> Any:
                output = forward(*args, **kwargs)
                return tree_map_only(LazyLogits, partial(_replaced, replace), output)

            stack.enter_context(patched(network, forward=forward_and_replace))
        yield


def tiled_network(model: Any) -> Any:
    """Return the model of transformers inside `model` if its head can be tiled, and else None."""
    modules: Iterable[Any] = model.modules() if isinstance(model, Module) else ()
    for module in modules:
        is_compiled = hasattr(module, "_orig_mod") or module._compiled_call_impl
        if is_compiled or _has_other_hooks(module):
            return None
        if hasattr(type(module), "get_output_embeddings"):
            is_stock = _home_of(inspect.unwrap(module.forward)).startswith("transformers.")
            return module if is_stock and _last_layers(module.get_output_embeddings()) else None
        if not _home_of(type(module).forward).startswith(_WRAPPERS):
            return None
    return None


def _last_layers(head: Any) -> list[Any]:
    """Return the layers whose outputs add up to the logits: the head's own, and any adapter's."""
    if not (
        isinstance(head, Linear) or _home_of(getattr(head, "forward", None)).startswith("peft.")
    ):
        return []
    modules = list(head.modules())
    if any(_has_other_hooks(module) or "forward" in vars(module) for module in modules):
        return []
    layers = [module for module in modules if isinstance(module, Linear)]
    vocabulary = max((layer.out_features for layer in layers), default=0)
    layers = [layer for layer in layers if layer.out_features == vocabulary]
    if vocabulary < FEWEST_TOKENS or any(type(m).forward is not Linear.forward for m in layers):
        return []
    return layers + [m for m in modules if _trains_rows(m)]


def _trains_rows(module: Any) -> bool:
    """Tell whether this is peft's layer that replaces a few rows of the weight."""
    is_such = hasattr(type(module), "get_merged_weights")
    return is_such and not (module.disable_adapters or module.merged)


def _lazy_forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    if isinstance(layer, Linear):
        factors = [inputs, layer.weight, layer.bias]
    else:
        factors = [inputs, layer.get_merged_weights(layer.active_adapters), layer.base_layer.bias]
    is_plain = all(type(f) in (torch.Tensor, torch.nn.Parameter, type(None)) for f in factors)
    dtype, device = factors[1].dtype, inputs.device.type
    if not is_plain or dtype == torch.float64:
        return torch.nn.functional.linear(*factors)
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    is_freed = getattr(layer, "_is_fsdp_managed_module", False)  # ZeRO-3 only lets go of it
    return LazyLogits.of_layer(
        *(None if f is None else f.to(dtype, copy=is_freed).view_as(f) for f in factors)
    )


@contextmanager
def _factors_through_hooks(module: Module) -> Iterator[None]:
    """Show the factors to the hooks of ZeRO-3 and FSDP, which prepare their backward pass."""
    calls = []

    def unpack(module: Module, inputs: Any, output: Any) -> Any:
        if not isinstance(output, LazyLogits) or output.call.result is not None:
            return None
        calls.append(output.call)
        return tuple(output.call.factors)

    def repack(module: Module, inputs: Any, output: Any) -> Any:
        return calls.pop().with_factors(output) if calls else None

    with module.register_forward_hook(unpack, prepend=True), module.register_forward_hook(repack):
        yield


def _replaced(replace: Callable[[torch.Tensor], Any], logits: LazyLogits) -> Any:
    return replace(logits) if logits.call.result is None else logits.call.result


def _has_other_hooks(module: Module) -> bool:
    hooks = module._forward_hooks, module._backward_hooks, module._backward_pre_hooks
    homes = (_home_of(hook) for kind in hooks for hook in kind.values())
    return not all(home.startswith(_IGNORE_LOGITS) for home in homes)


def _home_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__module__", None) or ""
