"""The routes of files and of batches."""

import re
from collections import Counter
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from podline.cluster.batch.lines import ROUTE_LIST, route_of
from podline.cluster.ingress.stored import uploads
from podline.cluster.ingress.stored.link import StorageLink
from podline.cluster.ingress.stored.reading import (
    Listing,
    Metadata,
    Options,
    as_json,
    body_of,
    checked_id,
    query_of,
    tenant_and_ids,
)
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.items import new_key
from podline.workers.protocol.replica_messages import Refusal

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_WINDOW = 7 * 86400
_UPLOADS_AT_ONCE = 16  # of one tenant


class _FileListing(Listing):
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 10_000
    purpose: Annotated[str, msgspec.Meta(pattern=r"^[\w-]{1,64}\Z")] | None = None


class _Expiry(Options):
    seconds: uploads.Seconds
    anchor: Literal["created_at"] = "created_at"


class _NewBatch(Options):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: _Expiry | None = None


def batch_routes(storage: StorageLink) -> list[Route]:
    uploading = Counter[str]()

    def plain(kind: Any) -> Any:
        async def answer(request: Request) -> Response:
            query_of(request, Options)
            return as_json(await storage.call(kind(*tenant_and_ids(request))))

        return answer

    async def upload(request: Request) -> Response:
        if uploading[tenant := request.state.tenant.name] >= _UPLOADS_AT_ONCE:
            raise Refusal(f"A tenant uploads at most {_UPLOADS_AT_ONCE} files at once.", status=429)
        uploading[tenant] += 1
        try:
            return as_json(await uploads.take_in(request, storage))
        finally:
            uploading[tenant] -= 1

    async def list_files(request: Request) -> Response:
        options = query_of(request, _FileListing)
        return as_json(
            await storage.call(calls.ListFiles(request.state.tenant.name, options.purpose, options.paging))
        )

    async def download(request: Request) -> Response:
        tenant, name = tenant_and_ids(request)
        size = msgspec.json.decode(await storage.call(calls.GetFile(tenant, name)))["bytes"]

        async def pieces() -> AsyncIterator[bytes]:
            for start in range(0, size, calls.PIECE_BYTES):
                yield await storage.call(
                    calls.ReadRange(tenant, name, start, min(start + calls.PIECE_BYTES, size))
                )

        # A browser must never take a tenant's file for a page of ours.
        headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
        return StreamingResponse(pieces(), headers=headers, media_type="application/octet-stream")

    async def create(request: Request) -> Response:
        new = await body_of(request, _NewBatch)
        if (endpoint := route_of(new.endpoint)) is None:
            raise Refusal(f"The endpoint {new.endpoint[:100]!r} is not one of {ROUTE_LIST}.", "endpoint")
        fields = {"endpoint": endpoint, "completion_window": new.completion_window, "metadata": new.metadata}
        names = (
            request.state.tenant.name,
            f"batch_{new_key()}",
            checked_id(new.input_file_id, "input_file_id"),
        )
        seconds = (
            _seconds_in(new.completion_window),
            (new.output_expires_after or _Expiry(calls.FILE_SECONDS)).seconds,
        )
        return as_json(await storage.call(calls.CreateBatch(*names, msgspec.json.encode(fields), *seconds)))

    async def list_batches(request: Request) -> Response:
        return as_json(
            await storage.call(
                calls.ListBatches(request.state.tenant.name, query_of(request, Listing).paging)
            )
        )

    return [
        Route("/v1/files", upload, methods=["POST"]),
        Route("/v1/files", list_files),
        Route("/v1/files/{file_id}", plain(calls.GetFile)),
        Route("/v1/files/{file_id}", plain(calls.DeleteFile), methods=["DELETE"]),
        Route("/v1/files/{file_id}/content", download),
        Route("/v1/batches", create, methods=["POST"]),
        Route("/v1/batches", list_batches),
        Route("/v1/batches/{batch_id}", plain(calls.GetBatch)),
        Route("/v1/batches/{batch_id}/cancel", plain(calls.CancelBatch), methods=["POST"]),
    ]


def _seconds_in(window: str) -> int:
    match = re.fullmatch(r"([0-9]{1,6})([smhd])", window)
    if not (match and 0 < (seconds := int(match[1]) * _UNITS[match[2]]) <= _LONGEST_WINDOW):
        raise Refusal(
            "'completion_window' must be a time of up to 7d, such as 24h or 30m.", "completion_window"
        )
    return seconds
