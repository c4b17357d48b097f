"""The items of responses and conversations. They stay JSON, and only what has to be is looked into."""

import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

MOST_ITEMS, MOST_BYTES = 16_384, 32 << 20  # in a model's input
_KEY_LENGTH, _OF_INPUT = 32, "i"
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}

split = msgspec.json.Decoder(list[Raw]).decode
fields_of = msgspec.json.Decoder(dict[str, Raw]).decode


class Head(msgspec.Struct):
    type: Any = None
    role: Any = None
    id: Any = None

    @property
    def kind(self) -> str:
        return str(self.type or ("message" if self.role else "item_reference"))


heads_of = msgspec.json.Decoder(list[Head]).decode


def new_key() -> str:
    """Later ones sort after earlier ones, so an index grows at its end."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def is_id(text: object) -> bool:
    """Whether every database can hold and compare it."""
    return isinstance(text, str) and 0 < len(text) <= 256 and text.isprintable()


def home_of(item_id: str) -> tuple[str, bool]:
    """The key of the response that has named the item, if one has, and whether it is of its input."""
    rest = item_id.partition("_")[2]
    return rest[:_KEY_LENGTH], rest[_KEY_LENGTH:].startswith(_OF_INPUT)


def joined(arrays: Iterable[bytes]) -> bytes:
    return b"[%s]" % b",".join(filter(None, (each.strip()[1:-1].strip() for each in arrays)))


def named(array: bytes, key: str, taken: set[str]) -> list[tuple[str, Raw]]:
    """Each item with its id, which joins those that are taken. Pages go by ids, so none comes twice."""
    items = []
    for number, (head, item) in enumerate(zip(heads_of(array), split(array), strict=True)):
        is_own = is_id(head.id) and head.id not in taken
        taken.add(name := head.id if is_own else _made_id(head.kind, key, number))
        items.append((name, item))
    return items


def numbered(array: bytes, key: str) -> dict[str, Raw]:
    """By the ids that `named` would give them, if they had none."""
    pairs = enumerate(zip(heads_of(array), split(array), strict=True))
    return {_made_id(head.kind, key, number): item for number, (head, item) in pairs}


def shown(name: str, item: Raw | bytes) -> bytes:
    """As the API gives it back: with a type, a status and an id, and a message's text as a part."""
    fields: dict[str, Any] = {"type": "message", "status": "completed"}
    fields |= {field: value for field, value in fields_of(item).items() if bytes(value) != b"null"}
    if "role" in fields and bytes(text := fields.get("content", b"")).startswith(b'"'):
        is_output = msgspec.json.decode(fields["role"]) == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        fields["content"] = [part | {"text": text}]
    return msgspec.json.encode(fields | {"id": name})


def patched(document: bytes, **changes: Any) -> bytes:
    return msgspec.json.encode(fields_of(document) | changes)


def listed(entries: Sequence[tuple[str, bytes]], has_more: bool = False) -> bytes:
    """A page of any list, from the id and the JSON of each entry."""
    first, last = (entries[0][0], entries[-1][0]) if entries else (None, None)
    data = [Raw(entry) for _, entry in entries]
    return msgspec.json.encode(
        {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}
    )


def _made_id(kind: str, key: str, number: int) -> str:
    return f"{_PREFIXES.get(kind, 'item')}_{key}{_OF_INPUT}{number:x}"
