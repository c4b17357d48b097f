"""Gives a request to /v1/responses its history and its place in the store, before vLLM sees it."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import msgspec
from msgspec import Raw
from starlette.routing import get_route_path
from starlette.types import Message, Receive, Scope, Send

from podline.cluster.ingress.guard import run_until_gone
from podline.cluster.ingress.stored.link import StorageLink
from podline.cluster.ingress.stored.reading import as_json, as_options, checked_id, read_fields
from podline.cluster.ingress.stored.streams import Streams
from podline.cluster.state import items
from podline.cluster.state.storage_calls import Context, ReadContext, SaveResponse
from podline.workers.protocol.keeping import KEEPING, Keeping
from podline.workers.protocol.replica_messages import Refusal

_OURS = "background", "conversation", "previous_response_id"
_STAMPS_OF_A_QUEUED = "created_at", "model"


class _Named(msgspec.Struct, forbid_unknown_fields=True):
    id: str = ""


class _Wishes(msgspec.Struct):
    store: bool | None = None
    background: bool | None = None
    stream: bool | None = None
    previous_response_id: str | None = None
    conversation: str | _Named | None = None
    request_id: str | None = None
    seed: Any = None

    def __post_init__(self) -> None:
        """Some clients send an empty value for what they don't use."""
        self.conversation = getattr(self.conversation, "id", self.conversation) or None
        self.previous_response_id = self.previous_response_id or None


class Task(msgspec.Struct):
    """All that it takes to run a background response. It is stored as JSON."""

    stamps: dict[str, Any]
    body: Raw


class Responses:
    def __init__(
        self, storage: StorageLink, streams: Streams, is_on: bool, note_job: Callable[[], None]
    ) -> None:
        self._storage, self._streams, self._is_on, self._note_job = storage, streams, is_on, note_job

    def require_store(self, name: str) -> None:
        if not self._is_on:
            message = f"{name!r} needs stored responses, and this server has --response-retention 0."
            raise Refusal(message, name)

    async def serve(
        self,
        scope: Scope,
        body: bytes,
        receive: Receive,
        send: Send,
        admit: Callable[[bytes, Send], Awaitable[None]],
    ) -> None:
        """`admit` takes a request on to the model, which knows nothing of the store."""
        state, fields = scope["state"], read_fields(body)
        tenant, wishes = state["tenant"], as_options(fields, _Wishes)
        only_counts = get_route_path(scope) != "/v1/responses"
        is_stored = self._is_on and wishes.store is not False and not only_counts
        conversation = cast(str | None, wishes.conversation)
        self._check(wishes, is_stored, tenant.is_in_a_batch or only_counts)
        own = _as_array(fields.get("input"))
        wanted = ReadContext(tenant.name, wishes.previous_response_id, conversation)
        context, own = await self.resolve(wanted, own, "input", is_stored)
        if context != Context() or fields.keys() & _OURS:
            body = _for_the_model(fields, context, own)
        if only_counts:
            return await admit(body, send)

        key = items.new_key()
        stamps = {
            "id": wishes.request_id or f"resp_{key}",
            "store": is_stored,
            "background": bool(wishes.background),
        }
        stamps |= {"previous_response_id": wishes.previous_response_id}
        stamps |= {"conversation": conversation and {"id": conversation}}
        places = context.parent, conversation, context.conversation_end
        saving = SaveResponse(tenant.name, key, str(stamps["id"]) if is_stored else None, *places, own, b"")

        async def keep(document: bytes) -> None:
            await self._storage.call(msgspec.structs.replace(saving, document=document), is_patient=True)

        state[KEEPING] = keeping = Keeping(key, stamps, keep if is_stored or conversation else None)
        if not wishes.background:
            return await admit(body, send)
        state[KEEPING] = replace(keeping, is_trial=True)
        if queued := await _tried(admit, items.patched(body, stream=False), send):
            task = _task_of(body, stamps, queued, wishes.seed)
            await self._storage.call(msgspec.structs.replace(saving, document=queued, task=task))
            self._note_job()
            answer = self._streams.response(key, after=-1) if wishes.stream else as_json(queued)
            await run_until_gone(answer, scope, b"", receive, send)
        return None

    async def resolve(
        self, call: ReadContext, array: bytes, parameter: str, will_store: bool = False
    ) -> tuple[Context, bytes]:
        """Gives the items with those that they refer to. No chip works for an answer that can't be stored."""
        heads = _heads_in(array, parameter)
        if references := [str(head.id) for head in heads if head.kind == "item_reference"]:
            self.require_store("item_reference")
            call.references = tuple(checked_id(each, parameter) for each in set(references))
        elif call.previous is call.conversation is None and not (will_store and self._storage.is_failing):
            return Context(), array
        context = await self._storage.call(call)
        if not context.referenced:
            return context, array
        found = [
            context.referenced[str(head.id)] if head.kind == "item_reference" else item
            for head, item in zip(heads, items.split(array), strict=True)
        ]
        _require_room(sum(map(len, found)), parameter)
        return context, b"[%s]" % b",".join(found)

    def _check(self, wishes: _Wishes, is_stored: bool, is_unattended: bool) -> None:
        for name in "store", *_OURS:
            if (value := getattr(wishes, name)) not in (None, False):
                self.require_store(name)
                if name in ("conversation", "previous_response_id"):
                    checked_id(value, name)
        if wishes.conversation and wishes.previous_response_id:
            raise Refusal(
                "Give either 'conversation' or 'previous_response_id', and not both.", "conversation"
            )
        if wishes.background and (is_unattended or not is_stored):
            place = "is only for a request of its own to /v1/responses" if is_unattended else "needs 'store'"
            raise Refusal(f"'background' {place}.", "background")
        if wishes.request_id and not items.is_id(wishes.request_id):
            raise Refusal("'request_id' must be at most 256 printable characters.", "request_id")


def _as_array(given: Raw | None) -> bytes:
    text = b"null" if given is None else bytes(given)
    if text.startswith(b'"'):
        return b'[{"role":"user","content":%s}]' % text
    return b"[]" if text == b"null" else text


def _heads_in(array: bytes, parameter: str) -> Sequence[items.Head]:
    try:
        heads = items.heads_of(array)
    except (msgspec.ValidationError, RecursionError):
        raise Refusal(f"{parameter!r} must be a text or a list of objects.", parameter) from None
    if len(heads) > items.MOST_ITEMS:
        raise Refusal(f"{parameter!r} must be a list of at most {items.MOST_ITEMS} messages.", parameter)
    if any(head.kind == "item_reference" and not isinstance(head.id, str) for head in heads):
        raise Refusal(
            f"An item of {parameter!r} needs a 'type' or a 'role', or an 'id' to refer to.", parameter
        )
    return heads


def _require_room(size: int, parameter: str) -> None:
    if size > items.MOST_BYTES:
        message = f"With the items that it refers to, the input is larger than {items.MOST_BYTES >> 20} MiB."
        raise Refusal(message, parameter, status=413)


def _for_the_model(fields: dict[str, Raw], context: Context, own: bytes) -> bytes:
    passed = {name: value for name, value in fields.items() if name not in _OURS}
    if context != Context():
        _require_room(len(context.history) + len(own), "input")
        passed["input"] = Raw(items.joined([context.history, own]))
    return msgspec.json.encode(passed)


async def _tried(admit: Callable[[bytes, Send], Awaitable[None]], body: bytes, send: Send) -> bytes | None:
    """The response as it is queued. A request that is wrong gets its error at once, as any other does."""
    messages: list[Message] = []

    async def hold(message: Message) -> None:
        messages.append(message)

    await admit(body, hold)
    if messages and messages[0]["status"] == 200:
        return b"".join(each.get("body", b"") for each in messages)
    for message in messages:
        await send(message)
    return None


def _task_of(body: bytes, stamps: dict[str, Any], queued: bytes, seed: Any) -> bytes:
    """With a seed, it comes to the same text however often it is taken up again."""
    fields = items.fields_of(queued)
    stamps = stamps | {name: msgspec.json.decode(fields[name]) for name in _STAMPS_OF_A_QUEUED}
    seed = secrets.randbits(63) if seed in (None, -1) else seed
    return msgspec.json.encode(
        Task(stamps, Raw(items.patched(body, stream=True, seed=seed, model=stamps["model"])))
    )
