"""The routes of stored responses and of conversations."""

import asyncio
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from podline.cluster.ingress.stored.link import StorageLink
from podline.cluster.ingress.stored.reading import (
    Including,
    ItemListing,
    Metadata,
    Options,
    as_json,
    body_of,
    query_of,
    tenant_and_ids,
)
from podline.cluster.ingress.stored.responses import Responses
from podline.cluster.ingress.stored.streams import Streams
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.items import new_key
from podline.workers.protocol.replica_messages import Refusal

_Items = Annotated[list[Raw], Meta(max_length=1000)]


class _Retrieval(Including):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    include_obfuscation: bool = False  # It is only about padding.


class _NewConversation(Options):
    items: _Items | None = None
    metadata: Metadata | None = None
    safety_identifier: str | None = None


class _NewMetadata(Options):
    metadata: Metadata | None


class _NewItems(Options):
    items: _Items


def response_routes(storage: StorageLink, responses: Responses, streams: Streams) -> list[Route]:
    async def ask(request: Request, kind: Any, *more: Any) -> Response:
        responses.require_store(request.url.path.rpartition("/v1/")[2].partition("/")[0])
        return as_json(await storage.call(kind(*tenant_and_ids(request), *more)))

    def plain(kind: Any) -> Any:
        async def answer(request: Request) -> Response:
            query_of(request, Including)
            return await ask(request, kind)

        return answer

    def listing(kind: Any) -> Any:
        async def answer(request: Request) -> Response:
            return await ask(request, kind, query_of(request, ItemListing).paging)

        return answer

    async def retrieve(request: Request) -> Response:
        after = (options := query_of(request, _Retrieval)).starting_after
        if not options.stream:
            if after is not None:
                raise Refusal("'starting_after' needs 'stream'.", "starting_after")
            return await ask(request, calls.GetResponse)
        responses.require_store("stream")
        key = await storage.call(calls.FindStream(*tenant_and_ids(request)))
        return streams.response(key, -1 if after is None else after)

    async def checked(request: Request, given: list[Raw] | None) -> bytes:
        # Not at the top, since `podline serve` imports this module and has no use for vLLM.
        from podline.workers.engine.frontend.keeping import check_items

        call = calls.ReadContext(request.state.tenant.name)
        _, array = await responses.resolve(call, msgspec.json.encode(given or []), "items")
        await asyncio.to_thread(check_items, array)
        return array

    async def create(request: Request) -> Response:
        new = await body_of(request, _NewConversation)
        content = msgspec.json.encode(new.metadata or {}), await checked(request, new.items)
        return await ask(request, calls.CreateConversation, f"conv_{new_key()}", *content)

    async def update(request: Request) -> Response:
        metadata = (await body_of(request, _NewMetadata)).metadata
        return await ask(request, calls.UpdateConversation, msgspec.json.encode(metadata or {}))

    async def add_items(request: Request) -> Response:
        query_of(request, Including)
        return await ask(
            request, calls.AddItems, await checked(request, (await body_of(request, _NewItems)).items)
        )

    response, conversation = "/v1/responses/{response_id}", "/v1/conversations/{conversation_id}"
    return [
        Route(response, retrieve),
        Route(response, plain(calls.DeleteResponse), methods=["DELETE"]),
        Route(f"{response}/cancel", plain(calls.CancelResponse), methods=["POST"]),
        Route(f"{response}/input_items", listing(calls.ListInput)),
        Route("/v1/conversations", create, methods=["POST"]),
        Route(conversation, plain(calls.GetConversation)),
        Route(conversation, update, methods=["POST"]),
        Route(conversation, plain(calls.DeleteConversation), methods=["DELETE"]),
        Route(f"{conversation}/items", listing(calls.ListItems)),
        Route(f"{conversation}/items", add_items, methods=["POST"]),
        Route(f"{conversation}/items/{{item_id}}", plain(calls.GetItem)),
        Route(f"{conversation}/items/{{item_id}}", plain(calls.DeleteItem), methods=["DELETE"]),
    ]
