"""Hands out the ids of pages of one size, and remembers what unused ones still hold."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

Name = tuple[int, bytes]  # a cache group, and the hash of a page
Watcher = Callable[[Name, bool], None]  # hears whether a name has come into the pool, or gone from it
NULL = 0  # stands in a page table where nothing is kept


class Pool:
    """A page is in use, or idle with its name, or empty. Empty ones go first, and then the longest idle."""

    def __init__(self, size: int, watcher: Watcher) -> None:
        self._watcher = watcher
        self._users = [0] * size
        self._empty = list(range(size - 1, NULL, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._names: dict[int, Name] = {}
        self.named: dict[Name, list[int]] = {}  # Requests that compute the same page each have a copy.

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def usage(self) -> float:
        return self.usage_without(0)

    def usage_without(self, pages: int) -> float:
        return max(1 - (self.free + pages) / (len(self._users) - 1), 0.0) if len(self._users) > 1 else 0.0

    def take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self._forget(page)
        self._users[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        """As one more user of pages that are in use or idle."""
        for page in filter(None, pages):
            self._idle.pop(page, None)
            self._users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        """In the order in which they may be evicted."""
        for page in filter(None, pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._names:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def publish(self, page: int, name: Name) -> None:
        """Its user won't write it again, so others may share it."""
        self._names[page] = name
        if copies := self.named.get(name):
            copies.append(page)
        else:
            self.named[name] = [page]
            self._watcher(name, True)

    def evict_next(self, page: int, name: Name) -> None:
        if page in self._idle and self._names[page] == name:
            self._idle.move_to_end(page, last=False)

    def forget_all(self) -> None:
        for page in list(self._names):
            self._forget(page)
        self._empty += self._idle
        self._idle.clear()

    def _forget(self, page: int) -> None:
        copies = self.named[name := self._names.pop(page)]
        copies.remove(page)
        if not copies:
            del self.named[name]
            self._watcher(name, False)
