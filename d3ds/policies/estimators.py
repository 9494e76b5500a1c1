"""Estimates of the advantage matrix S, where S[i, j] > 0 means that batch i should go first.

With A[i, j] the change in batch j's loss after a step on batch i, S = A' - A. The first-order part
of A is symmetric and cancels, so S comes from curvature: A[i, j] ~ gamma^2 / 2 * <g_i^2, h_j>.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from d3ds.config.policies import D3Settings, EstimatorName
from d3ds.window import Arrays, Window


class Estimate(NamedTuple):
    """An estimate is S, and the memory that the next window's estimate starts from."""

    advantage: np.ndarray
    memory: Arrays = {}  # noqa: RUF012


def _advantage(loss_change: np.ndarray) -> np.ndarray:
    """Compute S from A. A vector means an A with constant rows, for which S is a plain sort."""
    change = loss_change[:, None] if loss_change.ndim == 1 else loss_change
    return change.T - change


def _second_order(window: Window, curvature: np.ndarray) -> np.ndarray:
    """Compute S from a diagonal Hessian for each batch, [L, k], or from a shared one, [k]."""
    squares = window["gradient_squared"]
    return _advantage(window.step_size**2 / 2 * squares @ curvature.T)


def _hutchinson(window: Window, settings: D3Settings) -> Estimate:
    """Estimate each batch's curvature as the mean of all probes, plus its reliable deviation."""
    probed, latest = window["curvature"], window["window_curvature"]
    past_weight = settings.curvature_decay * float(window.memory.get("pool_weight", 0))
    weight = past_weight + len(probed)
    pool = (past_weight * window.memory.get("pooled_curvature", 0) + len(probed) * latest) / weight
    memory = {"pooled_curvature": pool, "pool_weight": np.array(weight)}
    if settings.shrinkage is None:
        mean, repeats = probed.mean(axis=0), window["curvature_repeat"]
        trust = _reliability(probed - mean, repeats - mean)
        noise = np.square(probed[: len(repeats)] - repeats).sum(axis=1).mean() / (
            settings.probes + 1
        )
        pool = _shrunk(pool, noise / weight, window)
    else:
        trust = 1 - settings.shrinkage
    curvature = np.tile(pool, (len(window.samples), 1))
    curvature[: len(probed)] += trust * (probed - pool)
    return Estimate(_second_order(window, curvature), memory)


def _shrunk(pool: np.ndarray, noise: float, window: Window) -> np.ndarray:
    """Shrink the pooled curvature toward a multiple of Adam's sqrt(v), by its share of noise."""
    prior, squares = window["moment_root"], window["gradient_squared"].sum(axis=0)
    if min(squares @ prior, squares @ pool) <= 0:
        return pool
    share = noise / (noise + pool @ pool)
    return (1 - share) * pool + share * (squares @ pool) / (squares @ prior) * prior


def _reliability(deviations: np.ndarray, repeats: np.ndarray) -> float:
    """Return the share of a batch's deviation from the mean that a second probe reproduces."""
    first = deviations[: len(repeats)]
    variance = np.vdot(first, first)
    return float(np.clip(np.vdot(first, repeats) / variance, 0, 1)) if variance else 0.0


def _fisher(window: Window, settings: D3Settings) -> Estimate:
    """Use the window's mean squared gradient as the curvature of every batch."""
    return Estimate(_second_order(window, window["gradient_squared"].mean(axis=0)))


def _adam(window: Window, settings: D3Settings) -> Estimate:
    """Use Adam's second moment as the curvature of every batch."""
    moment = window["second_moment"]
    if not moment.any():  # before the first step
        return _fisher(window, settings)
    return Estimate(_second_order(window, moment))


def _first_order(window: Window, settings: D3Settings) -> Estimate:
    """At first order S is zero, so sort by how much each batch lowers the others' losses."""
    gradients = window["gradient"]
    others = gradients.sum(axis=0) - gradients
    return Estimate(_advantage(-window.step_size * (gradients * others).sum(axis=1)))


def _secant(window: Window, settings: D3Settings) -> Estimate:
    return Estimate(_advantage(window.step_size**2 / 2 * window["bend"]))


def _lookahead(window: Window, settings: D3Settings) -> Estimate:
    return Estimate(_advantage(window["loss_change"]))


def _commutator(window: Window, settings: D3Settings) -> Estimate:
    """Estimate how much lower the mean loss is after i then j, than after j then i."""
    products = window["hessian_product"] @ window["scaled_gradient"].T
    return Estimate(window.step_size**2 * (products - products.T))


ESTIMATORS: dict[EstimatorName, Callable[[Window, D3Settings], Estimate]] = {
    "hutchinson": _hutchinson,
    "secant": _secant,
    "adam": _adam,
    "fisher": _fisher,
    "first_order": _first_order,
    "lookahead": _lookahead,
    "commutator": _commutator,
}
