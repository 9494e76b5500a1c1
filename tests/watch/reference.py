"""Each sample's gradient by plain autograd, and its projection by dense matrices."""

import numpy as np
import torch

from d3ds.watch.projection import Projection


def projected(model, tensors, dim=1024, seed=0):
    """The sum over the watched layers of P'GQ. `tensors` has G by the name of a weight."""
    total = 0
    for layer in Projection(model, dim, seed).layers:
        p, q = (fold(torch.eye(fold.width)).double() for fold in (layer.outputs, layer.inputs))
        matrix = tensors[f"{layer.name}.weight"].double()
        total += p.T @ (matrix if isinstance(layer.module, torch.nn.Linear) else matrix.T) @ q
    return total.ravel().numpy()


def gradient_of(model, loss):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(loss, [*named.values()], materialize_grads=True)
    return dict(zip(named, found, strict=True))


def sketch_of(model, loss):
    return projected(model, gradient_of(model, loss))


def direction_of(model, optimizer, loss):
    """The gradient over the root of Adam's second moment, damped by 1% of its mean."""
    gradient, named = gradient_of(model, loss), dict(model.named_parameters())
    moments = {name: optimizer.state[named[name]]["exp_avg_sq"] for name in gradient}
    damping = 0.01 * torch.cat([v.ravel() for v in moments.values()]).mean()
    return projected(model, {n: g / (moments[n] + damping).sqrt() for n, g in gradient.items()})


def token_mean_sketches(model, samples):
    """[n, dim] of a causal LM whose step's loss is the mean over all the samples' targets."""
    rows = [torch.as_tensor(sample["input_ids"])[None] for sample in samples]
    targets = np.array([row.numel() - 1 for row in rows])
    sketches = [sketch_of(model, model(row, labels=row).loss) for row in rows]
    return np.array(sketches) * (targets / targets.mean())[:, None]


def assert_close(found, wanted, tolerance=1e-3):
    """Row by row, since a sample that got another's sketch must not hide among the rest."""
    errors = np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
    assert errors.max() < tolerance, errors
