"""Keeps Python's garbage collector away from objects that live as long as their process."""

import contextlib
import gc
from collections.abc import Iterator

# At Python's 700, the objects of every request in flight would be walked again and again.
_YOUNG_OBJECTS = 20_000


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """For large imports. Collections would take a quarter of their time, and later stall every stream."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        gc.enable()
