"""Requests remote samples before they are read, so that many requests are under way at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from d3ds.data.lookahead import lookahead

T = TypeVar("T")

SAMPLES_AHEAD = 128


def is_remote(dataset: Any) -> bool:
    """Whether the dataset reads token files in place from a server. A user's never does."""
    return hasattr(dataset, "fetch_ahead") and getattr(dataset, "is_remote", False) is True


def fetching_ahead(
    dataset: Any, items: Iterable[T], ids_of: Callable[[Any], Sequence[int]] = lambda item: [item]
) -> Iterator[T]:
    """Yield `items` unchanged, while the samples of later ones are being fetched.

    An item is a sample id, unless `ids_of` maps it to its ids.
    """

    def fetch(item: T) -> T:
        for index in ids_of(item):
            dataset.fetch_ahead(index)
        return item

    if not is_remote(dataset):
        return iter(items)
    return lookahead(map(fetch, items), SAMPLES_AHEAD, lambda item: len(ids_of(item)))


def read_samples(dataset: Any, ids: Iterable[int]) -> Iterator[Any]:
    return (dataset[index] for index in fetching_ahead(dataset, ids))
