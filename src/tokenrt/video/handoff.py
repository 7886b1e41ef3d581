"""A bounded queue between two stages."""

from collections import deque
from collections.abc import Iterator, Sequence
from threading import Condition, Event
from typing import Generic, TypeVar

Item = TypeVar("Item")

DEPTH = 3


class Handoff(Generic[Item]):
    """The sender waits for room, unless `keep_newest` says how many of the newest items to keep.

    A stage that serves many of these waits on one event, which each sets when it changes.
    """

    def __init__(self, watchers: Sequence[Event] = (), keep_newest: int | None = None) -> None:
        self._items: deque[Item] = deque()
        self._changed, self._watchers = Condition(), watchers
        self.keep_newest, self.dropped, self.is_closed = keep_newest, 0, False

    @property
    def waiting(self) -> int:
        return len(self._items)

    @property
    def room(self) -> int:
        return DEPTH if self.keep_newest else DEPTH - len(self._items)

    @property
    def is_spent(self) -> bool:
        return self.is_closed and not self._items

    def put(self, item: Item) -> bool:
        """Returns False if the queue is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_closed or self.room)
            if self.is_closed:
                return False
            if len(self._items) == self.keep_newest:
                self._items.popleft()
                self.dropped += 1
            self._items.append(item)
            self._notify()
            return True

    def close(self) -> None:
        """Take no more items. Those that are waiting can still be taken out."""
        with self._changed:
            self.is_closed = True
            self._notify()

    def get(self) -> Item | None:
        """Waits for an item. Returns None once the queue is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_closed or self._items)
            item = self._items.popleft() if self._items else None
            self._notify()
            return item

    def __iter__(self) -> Iterator[Item]:
        while (item := self.get()) is not None:
            yield item

    def _notify(self) -> None:
        self._changed.notify_all()
        for watcher in self._watchers:
            watcher.set()
