"""Reads the lines of a batch file, each as a request or as the reason why it is none."""

import codecs
import hashlib
import itertools
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import msgspec

MAX_LINE_BYTES = 32 << 20  # The server takes no larger body.
_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/classify",
    "/pooling",
)
_ROUTE_ENDINGS = ("/score", "/rerank")  # vLLM takes these after any prefix.
ROUTE_LIST = ", ".join([*_ROUTES, *(f"/v1{ending}" for ending in _ROUTE_ENDINGS)])  # for messages
_PIECE_BYTES = 1 << 20


class Line(NamedTuple):
    number: int  # as an editor shows it
    position: int  # from 0, among the lines that are not blank
    text: bytes  # only the start of one that is too long
    is_too_long: bool

    @property
    def digest(self) -> int:
        return _digest(self.text, 8)


class BatchRequest(NamedTuple):
    custom_id: str
    route: str
    body: bytes
    model: Any


class Fault(NamedTuple):
    custom_id: str | None
    code: str
    message: str


def read_lines(file: IO[bytes]) -> Iterator[Line]:
    """Any line may have a byte order mark, since files get joined."""
    positions, limit = itertools.count(), MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r\n")
    for number, raw in enumerate(iter(lambda: file.readline(limit), b""), 1):
        text = raw.removeprefix(codecs.BOM_UTF8).strip()
        is_cut = len(raw) == limit and not raw.endswith(b"\n")
        while is_cut and raw and not raw.endswith(b"\n"):
            raw = file.readline(_PIECE_BYTES)
        if is_cut or len(text) > MAX_LINE_BYTES:
            yield Line(number, next(positions), text[:_PIECE_BYTES], True)
        elif text:
            yield Line(number, next(positions), text, False)


class _Envelope(msgspec.Struct):
    custom_id: Any = None
    method: Any = "POST"
    url: Any = None
    body: msgspec.Raw = msgspec.Raw(b"null")


class _Body(msgspec.Struct):
    stream: Any = None
    model: Any = None


class Parser:
    """Give it every line in order, since it remembers their custom_ids."""

    def __init__(self) -> None:
        self._first_lines: dict[int, int] = {}  # by a digest, since an id can have any length

    def parse(self, line: Line) -> BatchRequest | Fault:
        if line.is_too_long:
            return Fault(None, "line_too_long", f"It is longer than {MAX_LINE_BYTES >> 20} MiB.")
        try:
            envelope = msgspec.json.decode(line.text.decode(), type=_Envelope)
        except UnicodeDecodeError as error:
            return Fault(None, "invalid_utf8", f"Its byte {error.start + 1} is not UTF-8.")
        except msgspec.ValidationError as error:
            return Fault(None, "invalid_json_line", f"It is not a request: {error}.")
        except (msgspec.DecodeError, RecursionError) as error:
            return Fault(None, "invalid_json_line", f"It is not valid JSON: {error}.")
        if not (isinstance(custom_id := envelope.custom_id, str) and custom_id):
            return Fault(None, "missing_custom_id", "It needs a custom_id that is a string, and not empty.")
        first = self._first_lines.setdefault(_digest(custom_id.encode(), 16), line.number)
        if first != line.number:
            # With no custom_id of its own, the error row can't be taken for the first line's result.
            return Fault(None, "duplicate_custom_id", f"Line {first} has its custom_id, {custom_id!r:.200}.")
        return _request_in(envelope)


def _request_in(envelope: _Envelope) -> BatchRequest | Fault:
    custom_id, body = envelope.custom_id, bytes(envelope.body)
    if str(envelope.method).upper() != "POST":
        return Fault(custom_id, "invalid_method", f"Its method is {envelope.method!r:.200}, and not POST.")
    if (route := route_of(envelope.url)) is None:
        return Fault(
            custom_id, "invalid_url", f"Its url is {envelope.url!r:.200}, and not one of {ROUTE_LIST}."
        )
    try:
        fields = msgspec.json.decode(body, type=_Body)
    except (msgspec.DecodeError, RecursionError):
        return Fault(custom_id, "invalid_body", "It needs a body that is a JSON object.")
    if fields.stream:
        return Fault(custom_id, "stream_not_supported", "A batch can't stream. Leave out `stream`.")
    return BatchRequest(custom_id, route, body, fields.model)


def route_of(url: Any) -> str | None:
    if url in _ROUTES:
        return str(url)
    return next((f"/v1{end}" for end in _ROUTE_ENDINGS if isinstance(url, str) and url.endswith(end)), None)


def _digest(content: bytes, size: int) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=size).digest())
