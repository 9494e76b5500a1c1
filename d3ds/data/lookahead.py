"""Starts slow work, such as a download or a job in a thread, before its result is needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def lookahead(
    items: Iterable[T], depth: int, size: Callable[[T], int] = lambda _: 1
) -> Iterator[T]:
    """Yield each item once those that were drawn after it add up to a `size` of `depth`.

    Drawing an item should start its work, as in `(pool.submit(f, x) for x in xs)`. The order is
    kept, and `depth` bounds the memory.
    """
    waiting, total = deque[T](), 0
    for item in items:
        waiting.append(item)
        total += size(item)
        while waiting and total - size(waiting[0]) >= depth:
            total -= size(waiting[0])
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()
