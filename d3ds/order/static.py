"""Static orders of scored samples (arXiv 2605.30334). It loads no compiler, to stay small."""

import numpy as np

from d3ds.config.order import OrderConfig

_TRANSITIONS = {  # sections, ratio and layers
    "str": (2, 0.225, 3),
    "saw": (3, 0.075, 2),
    "str2_jit": (2, 0.225, 2),
    "saw2_jit": (3, 0.075, 2),
}
_LAYERS = 5


def arrange(scores: np.ndarray, settings: OrderConfig, seed: int) -> np.ndarray:
    """The scores' indices in training order. The sort is stable."""
    random = np.random.RandomState(seed % 2**32)  # the one generator that NumPy will never change
    method, size = settings.method, len(scores)
    is_ascending = settings.ascending or method == "segment"
    order = np.argsort(scores if is_ascending else -scores, kind="stable")
    if method == "shuffle":
        order = random.permutation(size)
    elif method == "segment":
        order = _segments(order, settings, random)
    elif method in ("fold", "zigzag"):
        order = _fold(order, settings.layers or _LAYERS, zigzag=method == "zigzag")
    elif method in _TRANSITIONS:
        _fold_transitions(order, settings)
    elif settings.gumbel:
        places = np.arange(size) + random.gumbel(scale=settings.gumbel, size=size)
        order = order[np.argsort(places, kind="stable")]
    block = settings.jitter
    if block is None:
        block = size // 100 if method.endswith("_jit") else 0
    if block > 1:
        order = order[np.lexsort((random.random_sample(size), np.arange(size) // block))]
    return order


def _fold(order: np.ndarray, layers: int, zigzag: bool) -> np.ndarray:
    folds = [order[layer::layers] for layer in range(max(min(layers, len(order)), 1))]
    return np.concatenate([f[::-1] if zigzag and n % 2 else f for n, f in enumerate(folds)])


def _fold_transitions(order: np.ndarray, settings: OrderConfig) -> None:
    given = (settings.sections, settings.ratio, settings.layers)
    sections, ratio, layers = (
        default if value is None else value
        for value, default in zip(given, _TRANSITIONS[settings.method], strict=True)
    )
    radius, stop = round(len(order) * ratio), 0
    for section in range(1, int(sections)):
        split = round(len(order) * section / sections)
        start, stop = max(stop, split - radius), min(len(order), split + radius)
        order[start:stop] = _fold(order[start:stop], int(layers), settings.method.startswith("saw"))


def _segments(
    order: np.ndarray, settings: OrderConfig, random: np.random.RandomState
) -> np.ndarray:
    front, back = (int(len(order) * percent // 100) for percent in (settings.front, settings.back))
    order = order[::-1] if settings.front_is_high else order
    if settings.front_is_high == settings.back_is_high:  # both ends draw from one stretch
        ends, middle = random.permutation(order[: front + back]), order[front + back :]
        order = np.concatenate([ends[:front], middle, ends[front:]])
    return np.concatenate(
        [random.permutation(p) for p in np.split(order, [front, len(order) - back])]
    )
