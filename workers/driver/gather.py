"""Makes one answer of those that all hosts of a pipeline give to the same question."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Protocol

from podline.workers.protocol.stage_messages import HostId


class Fallible(Protocol):
    @property
    def error(self) -> str | None: ...


class Gather[Answer: Fallible]:
    """`join(last, answers)` is called once all hosts have answered, or the last of them with an error."""

    def __init__(self, hosts: int, join: Callable[[HostId, Mapping[HostId, Answer]], Answer]) -> None:
        self._hosts = hosts
        self._join = join
        self._open: dict[int, tuple[Future[Answer], dict[HostId, Answer]]] = {}
        self._lock = threading.Lock()

    def expect(self, question: int) -> Future[Answer]:
        future: Future[Answer] = Future()
        with self._lock:
            self._open[question] = future, {}
        return future

    def forget(self, question: int) -> None:
        with self._lock:
            self._open.pop(question, None)

    def add(self, question: int, host: HostId, answer: Answer) -> None:
        with self._lock:
            if question not in self._open:
                return
            future, answers = self._open[question]
            answers[host] = answer
            if not answer.error and len(answers) < self._hosts:
                return
            del self._open[question]
        future.set_result(self._join(host, answers))
