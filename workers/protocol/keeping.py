"""What an ingress tells a front end about a response that it stores. It is in the request's state."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

KEEPING = "keeping"
ABORTED = "The request was aborted by an administrator."


class Piece(msgspec.Struct, omit_defaults=True, gc=False):
    """One result, as vLLM's handler got it. The same pieces give the same events.

    They are stored as JSON, which later releases have to read.
    """

    text: str
    tokens: list[int]
    logprobs: list[dict[int, tuple[float, int | None, str | None]]] | None = None  # with rank and text
    finish: str | None = None
    cached_tokens: int = 0


def tokens_of(pieces: Iterable[Piece]) -> list[int]:
    return [token for piece in pieces for token in piece.tokens]


@dataclass
class Keeping:
    key: str  # The ids of its items begin with this, so that they can be found without an index.
    stamps: dict[str, Any]  # fields of the response, such as its id
    keep: Callable[[bytes], Awaitable[None]] | None = None  # The response's end waits for it.
    is_trial: bool = False  # The request is only checked, and gives a response that is queued.
    pieces: list[Piece] | None = None  # It goes on after these, and adds its own.
    numbers: Iterator[int] = field(default_factory=itertools.count)  # for its items
