"""Logits that are computed only if something other than a cross-entropy asks for them.

A model scales, caps and reshapes its logits in its own code. `LazyLogits` records those calls, and
repeats them on each tile of the cross-entropy. Any other call gets the whole logits, so that no
model needs a rule of its own, and none gets a wrong result.
"""

import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeGuard

import torch
from torch.nn.functional import cross_entropy, linear
from torch.utils._pytree import tree_leaves, tree_map_only

from d3ds.loading.tiles import Combine, Factors, by_layer, gradients_of, tiled_cross_entropy

_METADATA = {"shape", "size", "ndim", "dim", "dtype", "device"}
_BY_ELEMENT = {"add", "mul", "div", "tanh", "float", "to", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten"}
_PLAIN_LOSS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


class LazyLogits(torch.Tensor):
    """The result of a call that has been put off. Its own storage is one NaN."""

    call: "_Call"

    @classmethod
    def of_layer(cls, inputs: torch.Tensor, weight: torch.Tensor, bias: Any) -> "LazyLogits":
        """Stand for `linear(inputs, weight, bias)`. Nothing else may use these three tensors."""
        return _put_off(linear, (inputs, weight, bias), (*inputs.shape[:-1], len(weight)), inputs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)

        def run(replace: Callable[[Any], Any]) -> Any:
            positional, keywords = tree_map_only(LazyLogits, replace, (args, kwargs))
            return func(*positional, **keywords)

        first, *others = (each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each))
        if func is cross_entropy and _can_wait(first) and _is_plain_loss(*args, **kwargs):
            return first.call.loss(args[1], kwargs["ignore_index"], kwargs["reduction"])
        if not kwargs and all(_can_wait(t) and t.shape == first.shape for t in (first, *others)):
            if name in _BY_ELEMENT:
                like = run(lambda lazy: _nan((0,), lazy))
                if like.device == first.device:
                    return _put_off(func, args, first.shape, like)
            if name in _RESHAPES:
                like = run(lambda lazy: _nan(lazy.shape, lazy))
                if (like.shape[-1], like.dtype) == (first.shape[-1], first.dtype):
                    return _put_off(func, args, like.shape, like)
        return run(lambda lazy: lazy.call.whole())


class _Call:
    """A call that has been put off. Its arguments are such calls too, except a linear layer's."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._function, self.has_graph = function, torch.is_grad_enabled()
        self._arguments = [a.call if isinstance(a, LazyLogits) else a for a in arguments]
        self._sources = [a for a in self._arguments if isinstance(a, _Call)]
        self._users: weakref.WeakSet[_Call] = weakref.WeakSet()
        for source in self._sources:
            source._users.add(self)
        self.result: torch.Tensor | None = None

    @property
    def factors(self) -> list[Any]:
        return [factor for layer in self._layers() for factor in layer._arguments]

    def with_factors(self, factors: Factors) -> Any:
        """Return the lazy logits that the same calls make of other factors."""
        outputs = [LazyLogits.of_layer(*layer) for layer in by_layer(factors)]
        return self._repeated(self._layers(), reshapes=True)(outputs)

    def whole(self) -> torch.Tensor:
        """Make the call. Those that use it are made too, before anything can change it in place."""
        arguments = [a.whole() if isinstance(a, _Call) else a for a in self._arguments]
        if self.result is None:
            without_autocast = torch.autocast(self.factors[0].device.type, enabled=False)
            with torch.set_grad_enabled(self.has_graph), without_autocast:
                self.result = self._function(*arguments)
            for user in list(self._users):
                user.whole()
        assert self.result is not None
        return self.result

    def loss(self, targets: torch.Tensor, ignore_index: int, reduction: str) -> torch.Tensor:
        factors, combine = self.factors, self._repeated(self._layers(), reshapes=False)
        factors[::3] = [inputs.flatten(0, -2) for inputs in factors[::3]]
        return tiled_cross_entropy(factors, combine, targets, ignore_index, reduction)

    def _layers(self) -> list["_Call"]:
        found = (layer for source in self._sources for layer in source._layers())
        return list(dict.fromkeys(found)) or [self]

    def _repeated(self, layers: list["_Call"], reshapes: bool) -> Combine:
        """Return a function that makes the calls again, from other outputs of the `layers`.

        It holds no tensor, since it lives as long as the loss does.
        """
        if self in layers:
            return itemgetter(layers.index(self))
        function = self._function
        given = [
            a._repeated(layers, reshapes) if isinstance(a, _Call) else a for a in self._arguments
        ]
        if not reshapes and function.__name__ in _RESHAPES:
            return given[0]
        return lambda outputs: function(*(a(outputs) if callable(a) else a for a in given))


class _Placeholder(torch.autograd.Function):
    """It gets a gradient only from an autograd function that was given the lazy logits."""

    @staticmethod
    def forward(ctx: Any, call: _Call, shape: Any, like: Any, *factors: Any) -> torch.Tensor:
        ctx.call = call
        return _nan(shape, like)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return None, None, None, *gradients_of(ctx.call.whole(), ctx.call.factors, gradient)


def _put_off(function: Any, arguments: Any, shape: Any, like: torch.Tensor) -> LazyLogits:
    call = _Call(function, arguments)
    lazy = _Placeholder.apply(call, shape, like.detach(), *call.factors).as_subclass(LazyLogits)
    lazy.call = call
    return lazy


def _nan(shape: Any, like: torch.Tensor) -> torch.Tensor:
    return torch.full((), torch.nan, dtype=like.dtype, device=like.device).expand(shape)


def _can_wait(tensor: torch.Tensor) -> TypeGuard[LazyLogits]:
    if not isinstance(tensor, LazyLogits):
        return False
    return tensor.call.result is None and tensor.call.has_graph == torch.is_grad_enabled()


def _is_plain_loss(logits: torch.Tensor, targets: torch.Tensor, **options: Any) -> bool:
    has_labels = logits.ndim == 2 and targets.shape == logits.shape[:1]
    return has_labels and all(options[name] == value for name, value in _PLAIN_LOSS.items())
