"""Saving, seeding and restoring the generators of Python, NumPy and torch together."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture() -> dict[str, Any]:
    """Return the state as plain strings and numbers, which any checkpoint format can hold."""
    version, words, gauss = random.getstate()
    numpy_state: Any = np.random.get_state()
    state = {
        "python": [version, _hex(words), gauss],
        "numpy": [numpy_state[0], _hex(numpy_state[1]), *numpy_state[2:]],
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }
    name, accelerator = _accelerator()
    if _is_in_use(accelerator):
        state[name] = accelerator.get_rng_state().numpy().tobytes().hex()
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(_words(words).tolist()), gauss))
    name, words, *rest = state["numpy"]
    numpy_state: Any = (name, _words(words), *rest)
    np.random.set_state(numpy_state)
    torch.set_rng_state(_byte_tensor(state["torch"]))
    name, accelerator = _accelerator()
    if name in state and accelerator.is_available():
        accelerator.set_rng_state(_byte_tensor(state[name]))


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    _, accelerator = _accelerator()
    if _is_in_use(accelerator):
        accelerator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from `seed` inside; outside, the generators go on as if nothing had been drawn."""
    before = capture()
    seed_all(seed)
    try:
        yield
    finally:
        restore(before)


@contextmanager
def using(state: dict[str, Any]) -> Iterator[None]:
    """Draw from `state` inside, and advance it. Outside, the generators notice nothing."""
    before = capture()
    restore(state)
    try:
        yield
    finally:
        state.update(capture())
        restore(before)


def _accelerator() -> tuple[str, Any]:
    """Return the name and module of torch's accelerator, such as "cuda" and `torch.cuda`."""
    device = torch.accelerator.current_accelerator() or torch.device("cpu")
    return device.type, torch.get_device_module(device)


def _is_in_use(accelerator: Any) -> bool:
    """Tell whether the device is initialised. A loader's worker must not initialise it."""
    if not hasattr(accelerator, "get_rng_state"):
        return False
    return bool(getattr(accelerator, "is_initialized", accelerator.is_available)())


def _hex(words: Any) -> str:
    return np.asarray(words, dtype="<u4").tobytes().hex()


def _words(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), dtype="<u4")


def _byte_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
