"""The events of a background response that are ours, and not those of vLLM's handler."""

from typing import Any

import msgspec

END = b"\n\n"  # of every event. JSON has no line break of its own.


def event(kind: str, number: int, **fields: Any) -> bytes:
    data = msgspec.json.encode({"type": kind, "sequence_number": number, **fields})
    return b"event: %s\ndata: %s%s" % (kind.encode(), data, END)


def error_summary(message: str, status: int) -> dict[str, str]:
    return {"code": "invalid_prompt" if status < 500 else "server_error", "message": message}


def error_event(number: int, message: str, status: int) -> bytes:
    """OpenAI's clients raise only for one that has an `error` object."""
    error = {"message": message, "type": "error", "param": None, "code": status}
    return event("error", number, param=None, error=error, **error_summary(message, status))


def data_of(whole: bytes) -> bytes:
    return whole.partition(b"\ndata: ")[2]
