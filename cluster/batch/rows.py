"""The rows of the output. A row's id names the input line that it answers, by its position and digest."""

import codecs
import re
import uuid
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec

from podline.cluster.batch.lines import BatchRequest, Fault, Line
from podline.cluster.offline.client import HttpAnswer

_START = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_([0-9]{1,18})_([0-9a-f]{16})")
_ADAPTER, _MODEL = "--lora-modules ", "the model "  # how the keys begin that hold for only some rows
_NAMES = {"weights": "the model's weights", "configs": "the model's config and tokenizer files"}

MadeWith = Mapping[str, str]  # All rows of one output have to agree in it.


class Row(NamedTuple):
    position: int
    text: bytes
    has_failed: bool


class Receipt(NamedTuple):
    """What a row that was written earlier stands for."""

    position: int
    digest: int
    has_failed: bool
    has_id: bool
    made_with: MadeWith | None  # A row that failed has none, nor has any row of format 1.


class _Written(msgspec.Struct):
    id: str
    error: Any
    custom_id: Any = None
    made_with: dict[str, str] | None = None


def fault_row(line: Line, fault: Fault, response: dict[str, Any] | None = None) -> Row:
    error = {"code": fault.code, "message": f"Line {line.number}: {fault.message}", "line": line.number}
    return _row(line, fault.custom_id, response, error)


def answer_row(line: Line, request: BatchRequest, answer: HttpAnswer, made_with: MadeWith | None) -> Row:
    try:  # In JSON, a line break can only be white space.
        body = msgspec.json.decode(answer.body.translate(None, b"\r\n"), type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeDecodeError):
        body = None
    response = {"status_code": answer.status, "request_id": f"req_{uuid.uuid4().hex}", "body": body}
    if answer.status != 200:
        code = HTTPStatus(answer.status).name.lower()
        return fault_row(line, Fault(request.custom_id, code, answer.complaint), response)
    if body is None:
        message = "Its answer is not JSON, and so can't be part of a row."
        return fault_row(line, Fault(request.custom_id, "invalid_response", message))
    more = {} if made_with is None else {"made_with": _for_model(made_with, request.model)}
    return _row(line, request.custom_id, response, None, **more)


def read_receipt(text: bytes) -> Receipt | None:
    try:
        row = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=_Written)
    except (ValueError, RecursionError):
        return None
    if not (match := _ID.fullmatch(row.id)):
        return None
    position, digest = int(match[1]), int(match[2], 16)
    return Receipt(position, digest, row.error is not None, row.custom_id is not None, row.made_with)


def is_torn(text: bytes) -> bool:
    """Whether a last line is the start of a row. After a power cut, zeros may stand for the rest."""
    if text.endswith(b"\n") or not _START.startswith(text.rstrip(b"\0")[: len(_START)]):
        return False
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return True
    return False


def differences(earlier: MadeWith, later: MadeWith) -> list[str]:
    """An adapter or a model that only one side has made no row of the other."""
    keys = [
        key
        for key in {**earlier, **later}
        if (key in earlier and key in later) or not key.startswith((_ADAPTER, _MODEL))
    ]
    return [
        f"{_NAMES.get(key, key)} (then {_shown(earlier.get(key))}, now {_shown(later.get(key))})"
        for key in keys
        if earlier.get(key) != later.get(key)
    ]


def _shown(value: str | None) -> str:
    return "the default" if value is None else repr(value)


def _for_model(made_with: MadeWith, model: object) -> dict[str, str]:
    """Without the adapters and the models that a request for `model` doesn't use."""
    others, own = (_ADAPTER, _MODEL) if model else (_ADAPTER,), (f"{_ADAPTER}{model}", f"{_MODEL}{model}")
    return {key: value for key, value in made_with.items() if key in own or not key.startswith(others)}


def _row(line: Line, custom_id: str | None, response: Any, error: Any, **more: Any) -> Row:
    row_id = f"batch_req_{line.position}_{line.digest:016x}"
    row = {"id": row_id, "custom_id": custom_id, "response": response, "error": error, **more}
    return Row(line.position, msgspec.json.encode(row) + b"\n", error is not None)
