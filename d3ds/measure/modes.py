"""Decides which modules stay in training mode during a probe.

A probe runs in evaluation mode, so that it has no dropout and updates no running statistics. But
two ways of saving memory work in training mode only, and a model that needs them to train needs
them to be probed: activation checkpointing, and a fused loss that never builds the logits.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from d3ds import randomness
from d3ds.backends.base import Backend, LossFn, patched
from d3ds.backends.ranks import from_all_ranks


class ProbeModes:
    """Sets the model's modes for a probe, and calls the user's loss function under them."""

    def __init__(self, backend: Backend, loss_fn: LossFn) -> None:
        self._backend, self._loss_fn = backend, loss_fn
        self._fused: list[Module] | None = None
        self._in_training: list[Module] = []

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Enter evaluation mode, but leave activation checkpointing on."""
        self._in_training = [m for m in self._backend.module.modules() if m.training]
        with ExitStack() as stack:
            for module in self._in_training:
                if self._backend.recomputes(module):
                    stack.enter_context(patched(module, **_dropout_switches(module)))
                else:
                    stack.enter_context(patched(module, training=False))
            yield

    def loss(self, model: Any, inputs: Any) -> torch.Tensor:
        """Call the user's loss, with the modules that fuse it in training mode."""
        if self._fused is None:
            self._fused = self._find_fused(model, inputs)
        with _training(self._fused):
            return self._loss_fn(model, inputs)

    def _find_fused(self, model: Any, inputs: Any) -> list[Module]:
        """Find by a trial pass the modules whose training mode fuses the loss, with no side effect.

        A fused loss, such as Liger's, reads the output layer's weight and does not call the layer.
        Most models have no candidate, and then there is no trial. All ranks must agree, since
        ZeRO-3 gathers the weights of the layers that are called.
        """
        root = self._backend.module
        candidates = [m for m in self._in_training if _may_fuse_loss(m, is_root=m is root)]
        if not candidates:
            return []
        layers = {c for m in candidates for c in m.children() if isinstance(c, torch.nn.Linear)}
        with ExitStack() as stack, _training(candidates), torch.no_grad():
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(lambda m, *_: layers.discard(m)))
            is_harmless = _changes_nothing(partial(self._loss_fn, model, inputs), candidates)
        return candidates if all(from_all_ranks(is_harmless and bool(layers))) else []


def _may_fuse_loss(module: Module, is_root: bool) -> bool:
    """Tell whether a module has an output layer, computes a loss, and reads `training`."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return (
        code is not None
        and "training" in code.co_names
        and (is_root or "labels" in code.co_varnames)
        and any(isinstance(child, torch.nn.Linear) for child in module.children())
    )


def _changes_nothing(run: Callable[[], object], modules: list[Module]) -> bool:
    """Tell whether `run` spares the generators, buffers and attributes. Undo what it changes."""
    random_state = randomness.capture()
    buffers = [(m, n, b, b.clone()) for m in modules for n, b in m.named_buffers(recurse=False)]
    attributes = [(vars(module), dict(vars(module))) for module in modules]
    try:
        run()
        return (
            randomness.capture() == random_state
            and all(torch.equal(getattr(m, name), before) for m, name, _, before in buffers)
            and all(now[name] is value for now, old in attributes for name, value in old.items())
        )
    finally:
        randomness.restore(random_state)
        for module, name, buffer, before in buffers:
            setattr(module, name, buffer.copy_(before))
        for now, old in attributes:
            now.update(old)


def _dropout_switches(module: Module) -> dict[str, Any]:
    """Return the attributes that turn off dropout in a module that stays in training mode."""
    attributes = vars(module)
    switches: dict[str, Any] = {
        n: 0.0 for n in attributes if "drop" in n and isinstance(attributes[n], float)
    }
    if "_gradient_checkpointing_func" in attributes:  # transformers' name
        checkpoint = attributes["_gradient_checkpointing_func"]

        def evaluate(forward: Any, *args: Any, **kwargs: Any) -> Any:
            with patched(module, training=False):
                return forward(*args, **kwargs)

        switches["_gradient_checkpointing_func"] = lambda forward, *args, **kwargs: checkpoint(
            partial(evaluate, forward), *args, **kwargs
        )
        switches["_compiled_call_impl"] = None  # `module.compile()` could not trace `evaluate`
    return switches


@contextmanager
def _training(modules: Iterable[Module]) -> Iterator[None]:
    """Put these modules, but not their children, in training mode."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(patched(module, training=True))
        yield
