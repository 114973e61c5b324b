"""The non-blocking queue between the threads of a live session, and the reconnection back-off."""

import threading
from collections import deque
from collections.abc import Iterator


class DropOldestQueue[Item]:
    """A bounded queue whose `put` never blocks: when it is full, the oldest item is dropped and counted."""

    def __init__(self, max_size: int = 1) -> None:
        self._items: deque[Item] = deque(maxlen=max_size)
        self._condition = threading.Condition()
        self._is_closed = False
        self.dropped_count = 0

    def put(self, item: Item) -> None:
        with self._condition:
            self.dropped_count += len(self._items) == self._items.maxlen
            self._items.append(item)
            self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def drain(self) -> list[Item]:
        """Remove and return all queued items without blocking."""
        with self._condition:
            items = list(self._items)
            self._items.clear()
        return items

    def __iter__(self) -> Iterator[Item]:
        """Block for each item; stop once the queue is closed and empty."""
        while True:
            with self._condition:
                # With a timeout, because on Windows Ctrl-C cannot interrupt an untimed wait.
                if not self._condition.wait_for(lambda: self._items or self._is_closed, 0.5):
                    continue
                if not self._items:
                    return
                item = self._items.popleft()
            yield item


def iter_backoff_delays() -> Iterator[float]:
    """Yield the seconds to wait before each connection attempt."""
    yield from (0.25, 0.5, 1, 2, 4)
    while True:
        yield 5
