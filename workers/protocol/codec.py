"""Turns messages into bytes and back, as MessagePack. Decoding checks every type, and runs no code."""

import os
from pathlib import Path
from typing import Any, get_args, get_origin

import ml_dtypes
import msgspec
import numpy as np
from pydantic import BaseModel

# Of all that processes send each other and keep in the registry. A test notices when it has to rise.
VERSION = 10

_DTYPES = [
    np.dtype(kind) for kind in (np.int32, np.float32, np.int64, ml_dtypes.bfloat16, np.uint8, np.uint16)
]


class BadMessage(ValueError):
    pass


class Codec[Message]:
    """For a union of classes. A message's first byte says which of them it is."""

    def __init__(self, union: Any) -> None:
        self.kinds = get_args(union) or (union,)
        self._numbers = {kind: bytes([number]) for number, kind in enumerate(self.kinds)}
        self._decoders = [msgspec.msgpack.Decoder(kind, dec_hook=_from_plain) for kind in self.kinds]
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_to_plain)

    def encode(self, message: Message) -> bytes:
        return self._numbers[type(message)] + self._encoder.encode(message)

    def decode(self, data: bytes | bytearray) -> Message:
        try:
            return self._decoders[data[0]].decode(memoryview(data)[1:])
        except (msgspec.MsgspecError, ValueError, LookupError, RecursionError, OverflowError) as error:
            raise BadMessage(f"{type(error).__name__}: {error}") from None


def _to_plain(value: Any) -> Any:
    match value:
        case np.ndarray():
            return _DTYPES.index(value.dtype), value.shape, value.tobytes()
        case np.generic():
            return value.item()
        case range():
            return value.start, value.stop
        case Path():
            return bytes(value)
        case BaseModel():
            return value.model_dump()
    raise NotImplementedError(f"A message can't hold a {type(value).__name__}.")


def _from_plain(kind: Any, plain: Any) -> Any:
    if kind is np.ndarray or (kind := get_origin(kind) or kind) is np.ndarray:
        dtype, shape, content = plain
        array = np.ndarray(shape, _DTYPES[dtype], memoryview(content))
        if array.nbytes != len(content):
            raise ValueError("an array has more bytes than its shape says")
        return array
    if kind is range:
        return range(*plain)
    if kind is Path:
        return Path(os.fsdecode(plain))
    return kind.model_validate(plain)
