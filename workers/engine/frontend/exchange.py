"""The HTTP request that the running code serves, and a bound on what is held for clients that don't read."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.outputs import RequestOutput, WeightVersionSpan
from vllm.v1.engine.output_processor import RequestOutputCollector

from podline.workers.config.tenant import DEFAULT, Tenant
from podline.workers.protocol.keeping import KEEPING, Keeping, Piece

MAX_UNREAD_BYTES = 256 << 20
READ_SECONDS = 120
_PIECE_BYTES = 64 << 10  # The HTTP server would buffer a body of any size, and tell nobody.
_BYTES_PER_ENTRY = 150
_SWEEP_SECONDS = 0.25

current_exchange: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


def count_entries(result: RequestOutput) -> int:
    """Its tokens and logprobs, by which the memory that it takes and the time to write it both go."""
    tables = [result.prompt_logprobs, *(output.logprobs for output in result.outputs)]
    logprobs = sum(len(table) * len(table[-1] or ()) for table in tables if table)
    experts = sum(
        output.routed_experts.nbytes for output in result.outputs if output.routed_experts is not None
    )
    return logprobs + experts // _BYTES_PER_ENTRY + sum(len(output.token_ids) for output in result.outputs)


class SequenceIds(NamedTuple):
    inner: str
    outer: str  # that of the answer, perhaps with a suffix
    trace_headers: Mapping[str, str] | None


class Exchange:
    def __init__(self, scope: Scope, send: Send, deadline: asyncio.Timeout) -> None:
        self._state = scope.setdefault("state", {})
        self._send = send
        self._deadline = deadline
        self.blocked_since: float | None = None
        self._unsent = 0
        self.collectors: list[RequestOutputCollector] = []  # where results wait until they are written
        self.sequences: list[SequenceIds] = []
        self.aborted_for = ""  # a reason, which also ends the sequences that it has yet to add
        self.is_grpc = "grpc" in (scope.get("extensions") or ())
        self.can_say_aborted = self.has_room_for_experts = False  # by its route's answers
        self.completion: Any = None  # vLLM's request, if it is for a completion or a chat
        self.spans: dict[str, list[WeightVersionSpan]] = {}  # of its sequences that have ended
        self.has_updated_weights = False
        self.turn = asyncio.Lock()  # Its prompts are taken in one at a time.
        self.shared: dict[str, Any] = {}  # large options, which its prompts would each have a copy of
        self.beams: dict[int, str] | None = None  # the version that has run each, by the hash of its tokens

    @property
    def call(self) -> int:
        """The number that the ingress's gate gave it."""
        return self._state.get("call", 0)

    @property
    def tenant(self) -> Tenant:
        """Whose key the guard has found on it."""
        return self._state.get("tenant", DEFAULT)

    @property
    def keeping(self) -> Keeping | None:
        return self._state.get(KEEPING)

    @property
    def pieces(self) -> list[Piece] | None:
        """Of a background response, so far."""
        return keeping.pieces if (keeping := self.keeping) else None

    @property
    def body_bytes(self) -> int:
        """As the guard has counted them, since a body that comes in chunks has no header for its length."""
        return self._state.get("body_bytes", 0)

    @property
    def answer_id(self) -> str | None:
        """The handlers that generate note it, and those that pool number their sequences after it."""
        if noted := self._state.get("request_metadata"):
            return noted.request_id
        return self.sequences[0].outer.rpartition("-")[0] if self.sequences else None

    def extends_a_beam(self, tokens: list[int]) -> bool:
        """vLLM sends each beam anew for every token, as if it were a prompt."""
        if self.beams is None:
            return False
        self.beams.setdefault(hash(tuple(tokens)), "")
        return hash(tuple(tokens[:-1])) in self.beams

    def note_versions(self, result: RequestOutput) -> None:
        """Before vLLM's handler sees the result."""
        for spans in filter(None, (output.weight_versions for output in result.outputs)):
            spans[0].start = 0  # A background response's tokens from another ingress had the same weights.
            self.has_updated_weights |= any(span.version != "0" for span in spans)
            if self.beams is None:
                self.spans[result.request_id] = spans
            else:
                self.beams[hash(tuple(result.prompt_token_ids))] = spans[0].version
        if self.has_updated_weights and self.completion:
            self.completion.return_weight_versions = True

    async def send(self, message: Message) -> None:
        body = message.get("body", b"")
        self._unsent, self.blocked_since = len(body), time.monotonic()
        if len(body) > _PIECE_BYTES:
            *starts, last = range(0, len(body), _PIECE_BYTES)
            for start in starts:
                await self._send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
                await asyncio.sleep(0)
                self.blocked_since = time.monotonic()
            message = {**message, "body": body[last:]}
        await self._send(message)
        self.blocked_since = None

    @property
    def unread_bytes(self) -> int:
        results = (each.output for each in self.collectors if isinstance(each.output, RequestOutput))
        return self._unsent + _BYTES_PER_ENTRY * sum(map(count_entries, results))

    def cut_off(self) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(0)


class Exchanges:
    """The outermost middleware, so that chunks which go to an exchange's `send` bypass the rest."""

    def __init__(self, app: ASGIApp, abort: Callable[[list[str]], Awaitable[None]]) -> None:
        self._app, self._abort = app, abort
        self.open: set[Exchange] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline = asyncio.timeout(None)
        self.open.add(exchange := Exchange(scope, send, deadline))
        token = current_exchange.set(exchange)
        try:
            async with deadline:
                await self._app(scope, receive, exchange.send)
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            current_exchange.reset(token)
            self.open.remove(exchange)
            # vLLM aborts when its generator is closed. One that was left at a yield waits for a collection.
            if exchange.collectors:
                await self._abort([each.request_id for each in exchange.collectors])

    async def watch(self) -> None:
        """Those that have not read for longest lose their connections. One alone may have any amount."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            blocked = {each: each.blocked_since for each in self.open if each.blocked_since}
            held, overdue = 0, time.monotonic() - READ_SECONDS
            for number, exchange in enumerate(sorted(blocked, key=blocked.__getitem__, reverse=True)):
                held += exchange.unread_bytes
                if blocked[exchange] < overdue or (number and held > MAX_UNREAD_BYTES):
                    exchange.cut_off()
