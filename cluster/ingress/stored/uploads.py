"""Takes a file in as it arrives, and holds no more than two pieces of it."""

import asyncio
import contextlib
from typing import Annotated, Literal

from msgspec import Meta, field
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from podline.cluster.ingress.stored.link import StorageLink
from podline.cluster.ingress.stored.reading import Options, converted
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.items import new_key
from podline.cluster.state.storage_calls import FILE_SECONDS, PIECE_BYTES
from podline.workers.protocol.replica_messages import Refusal

MOST_BYTES = 512 << 20
_MOST_BESIDES = 64 << 10  # the form's other fields, and its headers
_UPLOAD_SECONDS, _SILENT_SECONDS = 3600, 120

Seconds = Annotated[int, Meta(ge=1, le=FILE_SECONDS)]


class _Fields(Options):
    purpose: str
    anchor: Literal["created_at"] = field(default="created_at", name="expires_after[anchor]")
    seconds: Seconds = field(default=FILE_SECONDS, name="expires_after[seconds]")


class _Form:
    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise Refusal("A file has to be sent as multipart/form-data, with 'file' and 'purpose'.")
        self.fields: dict[str, bytearray] = {}
        self.name: str | None = None
        self.content, self.size, self.is_whole = bytearray(), 0, False
        self._headers, self._target = bytearray(), bytearray()
        self.parser = MultipartParser(
            options[b"boundary"],
            {
                "on_header_field": self._add_to_header,
                "on_header_value": self._add_to_header,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._begin_part,
                "on_part_data": self._add_to_part,
                "on_end": lambda: setattr(self, "is_whole", True),
            },
        )

    def options(self) -> _Fields:
        options = converted(
            {name: each.decode(errors="replace") for name, each in self.fields.items()}, _Fields
        )
        if options.purpose != "batch":
            raise Refusal(
                f"The purpose {options.purpose[:100]!r} is not supported. Only 'batch' is.", "purpose"
            )
        return options

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _begin_part(self) -> None:
        lines, header = bytes(self._headers).split(b"\n"), b"content-disposition"
        value = next((line[len(header) :] for line in lines if line.lower().startswith(header)), b"")
        options = parse_options_header(value)[1]
        self._headers.clear()
        if (name := options.get(b"name", b"").decode(errors="replace")) != "file":
            self._target = self.fields[name] = bytearray()
        elif self.name is None:
            self._target, self.name = self.content, options.get(b"filename", b"file").decode(errors="replace")
        else:
            raise Refusal("The form has more than one 'file'.", "file")

    def _add_to_part(self, data: bytes, start: int, end: int) -> None:
        self._target += memoryview(data)[start:end]
        self.size += (end - start) * (self._target is self.content)


async def take_in(request: Request, storage: StorageLink) -> bytes:
    tenant, name = request.state.tenant.name, f"file-{new_key()}"
    if int(request.headers.get("content-length", 0)) > MOST_BYTES + _MOST_BESIDES:
        raise _too_large()
    try:
        form = _Form(request.headers.get("content-type", ""))
        await storage.call(calls.BeginFile(tenant, name))
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                await _pass_on(request, form, storage, name)
            options = form.options()
            if not form.is_whole or form.name is None:
                raise Refusal("The form has no 'file'." if form.is_whole else "The form is cut off.", "file")
        except Exception:
            with contextlib.suppress(Refusal):  # It is deleted after a day in any case.
                await storage.call(calls.AbandonFile(tenant, name))
            raise
    except FormParserError as error:
        raise Refusal(f"The form can't be read: {error}") from None
    except (TimeoutError, ClientDisconnect):
        message = f"The file did not arrive within {_UPLOAD_SECONDS} s, or stalled for {_SILENT_SECONDS} s."
        raise Refusal(message, status=408) from None
    return await storage.call(
        calls.EndFile(tenant, name, form.name, options.purpose, form.size, options.seconds)
    )


async def _pass_on(request: Request, form: _Form, storage: StorageLink, name: str) -> None:
    chunks, received, pieces = request.stream(), 0, 0
    while not form.is_whole and (chunk := await asyncio.wait_for(anext(chunks, b""), _SILENT_SECONDS)):
        form.parser.write(chunk)
        if form.size > MOST_BYTES:
            raise _too_large()
        if (received := received + len(chunk)) > form.size + _MOST_BESIDES:
            raise Refusal(f"Besides its file, the form has more than {_MOST_BESIDES >> 10} KiB.", status=413)
        while len(form.content) >= (1 if form.is_whole else PIECE_BYTES):
            piece = bytes(form.content[:PIECE_BYTES])
            del form.content[:PIECE_BYTES]
            await storage.call(calls.WritePiece(request.state.tenant.name, name, pieces, piece))
            pieces += 1


def _too_large() -> Refusal:
    return Refusal(f"The file is larger than {MOST_BYTES >> 20} MiB.", "file", status=413)
