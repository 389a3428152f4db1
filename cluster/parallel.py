"""Threads that overlap reading with computing, and hold a bounded amount while they do."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Yield the same items, none of which may be None, fetching the next while the caller uses one."""
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = pool.submit(next, items, None)
            yield item


def map_in_order(function: Callable[[T], R], items: Iterable[T], width: int) -> Iterator[R]:
    """Like `map`, with up to `width` calls under way. Unlike an executor's, it takes items only as needed."""
    if width == 1:
        yield from map(function, items)
        return
    under_way: deque[Future[R]] = deque()
    with ThreadPoolExecutor(width) as pool:
        for item in items:
            under_way.append(pool.submit(function, item))
            if len(under_way) == width:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
