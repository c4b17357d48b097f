"""Threads whose death is noticed."""

import logging
import threading
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("ray.serve")


class Background:
    """A process can't do without any of its loops, so its health check asks for `failure`."""

    def __init__(self) -> None:
        self.failure: str | None = None

    def start(self, name: str, loop: Callable[..., Any], *arguments: Any) -> threading.Thread:
        def guarded() -> None:
            try:
                loop(*arguments)
            except Exception as error:
                logger.exception("The thread %r has died", name)
                self.failure = f"the thread {name!r} has died of {type(error).__name__}: {error}"

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread
