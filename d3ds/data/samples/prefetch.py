"""Asking for remote samples before they are read, so that many requests are under way at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

SAMPLES_AHEAD = 128


def is_remote(dataset: Any) -> bool:
    """Whether it reads token files in place from a server. A user's dataset never does."""
    return hasattr(dataset, "fetch_ahead") and getattr(dataset, "is_remote", False) is True


def fetching_ahead(
    dataset: Any, items: Iterable[T], ids_of: Callable[[Any], Sequence[int]] = lambda item: [item]
) -> Iterator[T]:
    """`items` as they are, while the samples of those to come are fetched.

    They are sample ids, unless `ids_of` gives each one's.
    """
    if not is_remote(dataset):
        yield from items
        return
    waiting, ahead = deque[T](), 0
    for item in items:
        for index in ids_of(item):
            dataset.fetch_ahead(index)
        waiting.append(item)
        ahead += len(ids_of(item))
        while ahead - len(ids_of(waiting[0])) >= SAMPLES_AHEAD:
            ahead -= len(ids_of(waiting[0]))
            yield waiting.popleft()
    yield from waiting


def read_samples(dataset: Any, ids: Iterable[int]) -> Iterator[Any]:
    """`dataset[index]` for each of them."""
    return (dataset[index] for index in fetching_ahead(dataset, ids))
