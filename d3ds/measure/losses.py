"""Measurements that take forward passes only, and so work on any engine."""

from types import MappingProxyType

import torch

from d3ds.measure.prober import FORWARD, Prober, Tensors
from d3ds.window import ArraySpec, Measurement, Window, WindowShape


class _Forward(Measurement):
    """The base of measurements that make one forward pass over each row of the window."""

    needs_gradients = False

    def passes(self, shape: WindowShape) -> float:
        return shape.drawn / shape.batch_size * FORWARD


class BatchLosses(_Forward):
    """Measures each batch's mean loss."""

    arrays = MappingProxyType({"loss": ArraySpec(("steps",))})

    def run(self, prober: Prober, window: Window) -> Tensors:
        with prober.keep_weights_gathered():
            return {"loss": torch.stack([prober.loss(b) for b in prober.load(window.samples)])}


class SampleLosses(_Forward):
    """Measures each sample's loss."""

    arrays = MappingProxyType({"sample_loss": ArraySpec(("steps", "drawn"))})

    def run(self, prober: Prober, window: Window) -> Tensors:
        with prober.keep_weights_gathered():
            losses = [prober.sample_losses(batch) for batch in prober.load(window.samples)]
        return {"sample_loss": torch.stack(losses)}
