"""The cross-entropy of a linear head, computed for a few tokens at a time.

torch's `linear_cross_entropy` cannot stand in for this. It has no soft-capping or adapters, rounds
its loss to 16 bits, and gives each token's loss only by computing the logits twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy, linear

Factors = Sequence[Any]
"""The inputs, weight and bias (or None) of each linear layer that adds to the logits, in a row."""
Combine = Callable[[Sequence[torch.Tensor]], torch.Tensor]
"""Makes logits of the layers' outputs, element by element."""


def by_layer(factors: Factors) -> list[Factors]:
    return [factors[first : first + 3] for first in range(0, len(factors), 3)]


def tokens_in_a_tile(vocabulary: int, on_gpu: bool) -> int:
    """Each tile reads the whole head, so smaller ones would wait for memory."""
    return max(2 ** (27 if on_gpu else 24) // vocabulary, 1)


def tiled_cross_entropy(
    factors: Factors, combine: Combine, targets: torch.Tensor, ignore_index: int, reduction: str
) -> torch.Tensor:
    """Return the cross-entropy in fp32. Ignored tokens get no logits."""
    trained = (targets != ignore_index).nonzero()[:, 0]  # this waits for the device
    # In fp16, the gradient would underflow without the loss scale, which is not known yet.
    is_early = reduction != "none" and torch.is_grad_enabled() and factors[0].dtype != torch.float16
    losses = _TiledLosses.apply(combine, targets, trained, is_early, *factors)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / len(trained) if len(trained) else losses.sum() + torch.nan


def gradients_of(output: torch.Tensor, factors: Factors, gradient: torch.Tensor) -> list[Any]:
    """Within a backward pass, take `gradient` from `output` to each factor by plain autograd."""
    needed = [factor is not None and factor.requires_grad for factor in factors]
    leaves = [factor for factor, is_needed in zip(factors, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(output, leaves, gradient, True, torch.is_grad_enabled()))
    return [next(found) if is_needed else None for is_needed in needed]


class _TiledLosses(torch.autograd.Function):
    """Each token's loss, with 0 for those that are not trained.

    If the losses are only added up (`is_early`), the forward pass takes the gradients while it has
    a tile's logits, and the backward pass scales them. Otherwise it computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, combine: Combine, targets: Any, trained: Any, is_early: bool, *factors: Any
    ) -> torch.Tensor:
        needed = [is_early and is_needed for is_needed in ctx.needs_input_grad[4:]]
        losses, gradients = _sweep(factors, combine, targets, trained, needed)
        ctx.save_for_backward(targets, trained, *factors)
        ctx.combine, ctx.gradients = combine, gradients if is_early else None
        ctx.token_losses, ctx.trained = losses.detach(), trained  # for `token_losses_behind`
        return losses

    @staticmethod
    def backward(ctx: Any, weights: torch.Tensor) -> tuple[Any, ...]:
        targets, trained, *factors = ctx.saved_tensors
        gradients, ctx.gradients = ctx.gradients, None
        if torch.is_grad_enabled():  # a gradient that is to be differentiated needs its graph
            outputs = [linear(x[trained], weight, bias) for x, weight, bias in by_layer(factors)]
            losses = cross_entropy(ctx.combine(outputs).float(), targets[trained], reduction="none")
            return None, None, None, None, *gradients_of(losses, factors, weights[trained])
        if gradients is None:
            needed = ctx.needs_input_grad[4:]
            _, gradients = _sweep(factors, ctx.combine, targets, trained, needed, weights)
        else:
            gradients = [None if each is None else each.mul_(weights[0]) for each in gradients]
        return None, None, None, None, *gradients


def _sweep(
    factors: Factors,
    combine: Combine,
    targets: torch.Tensor,
    trained: torch.Tensor,
    needed: Sequence[bool],
    weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[Any]]:
    """Return the losses, and the `needed` gradients of their weighted sum. All are in fp32."""
    layers, vocabulary = by_layer(factors), len(factors[1])
    losses = torch.zeros_like(targets, dtype=torch.float32)
    gradients = [
        factor.new_zeros(factor.shape, dtype=torch.float32) if is_needed else None
        for factor, is_needed in zip(factors, needed, strict=True)
    ]
    if not len(trained):
        return losses, gradients
    most = tokens_in_a_tile(vocabulary, on_gpu=targets.device.type != "cpu")
    tiles = trained.tensor_split(-(-len(trained) // most))
    # On a CPU, new memory for each tile would cost as much as the softmax.
    buffers = [weight.new_empty(len(tiles[0]), vocabulary) for _, weight, _ in layers]
    scratch = losses.new_empty(len(tiles[0]), vocabulary)
    with torch.autocast(targets.device.type, enabled=False):
        for tile in tiles:
            inputs, outputs, labels = [], [], targets[tile, None]
            for (x, weight, bias), buffer in zip(layers, buffers, strict=True):
                inputs.append(x[tile])
                output = torch.mm(inputs[-1], weight.T, out=buffer[: len(tile)])
                outputs.append((output if bias is None else output.add_(bias)).detach())
            with torch.set_grad_enabled(any(needed)):
                logits = combine([output.requires_grad_() for output in outputs]).float()
            log_probabilities = torch.log_softmax(logits.detach(), 1, out=scratch[: len(tile)])
            losses[tile] = -log_probabilities.gather(1, labels)[:, 0]
            if not any(needed):
                continue
            errors = log_probabilities.exp_()
            errors.scatter_(1, labels, errors.gather(1, labels) - 1)
            if weights is not None:
                errors *= weights[tile, None]
            at_outputs = torch.autograd.grad(logits, outputs, errors)
            for layer in zip(inputs, factors[1::3], at_outputs, by_layer(gradients), strict=True):
                _add_gradients(tile, *layer)
            del logits, at_outputs, layer
    return losses, gradients


def _add_gradients(tile: Any, inputs: Any, weight: Any, gradient: Any, sums: Factors) -> None:
    """Take a tile's `gradient` back through one linear layer."""
    of_inputs, of_weight, of_bias = sums
    if of_inputs is not None:
        of_inputs[tile] = (gradient @ weight).float()
    if of_weight is not None and weight.dtype == torch.float32:
        of_weight.addmm_(gradient.T, inputs)
    elif of_weight is not None:
        of_weight += gradient.T @ inputs
    if of_bias is not None:
        of_bias += gradient.sum(0, dtype=torch.float32)
