"""Keeps Python's garbage collector away from objects that live as long as their process."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """For large imports. Collections would take a quarter of their time, and later stall every stream."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
