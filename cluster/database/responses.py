"""Stored responses. Each has only its own items and its parent's key, so a chain grows with its length.

One that is deleted, or too old, loses its id at once. Its items stay while a later one rests on them.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from sqlalchemy import func, select

from podline.cluster.database import conversations
from podline.cluster.database.schema import events, jobs, responses
from podline.cluster.database.transaction import Found, Transaction, by_bytes, no_such
from podline.cluster.state import items
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.events import error_event, error_summary, event
from podline.workers.protocol.replica_messages import Refusal

UNFINISHED = "queued", "in_progress"
MOST_UNFINISHED = 20_000  # of one tenant
_MOST_SEARCHED_BYTES = 4 * items.MOST_BYTES
_AT_ONCE = 200


def read_context(t: Transaction, call: calls.ReadContext) -> calls.Context:
    context = calls.Context(referenced=_referenced(t, call.tenant, set(call.references)))
    if call.conversation is not None:
        end = conversations.find(t, call.tenant, call.conversation, "conversation").end
        history = conversations.items_before(t, call.conversation, end)
        return context._replace(history=history, conversation_end=end)
    if call.previous is not None:
        row = _find(t, call.tenant, call.previous, "key status", "previous_response_id")
        if row.status in UNFINISHED:
            raise Refusal(f"The response {call.previous!r} is still {row.status}.", "previous_response_id")
        history = items.joined(array for _, array in _chain(t, call.tenant, row.key, "previous_response_id"))
        return context._replace(history=history, parent=row.key)
    return context


def save(t: Transaction, call: calls.SaveResponse) -> None:
    if call.task:
        waiting = t.select(jobs, "id", tenant=call.tenant, is_part=False).with_only_columns(func.count())
        if t.column(waiting)[0] >= MOST_UNFINISHED:
            message = f"A tenant has at most {MOST_UNFINISHED:,} background responses that have not ended."
            raise Refusal(message, "background", status=429)
    output = bytes(items.fields_of(call.document)["output"])
    names = "key", "tenant", "id", "parent", "conversation", "conversation_end", "input", "document"
    row = {name: getattr(call, name) for name in names} | {"output": output, "status": call.task and "queued"}
    # One without an id is here only until the next sweep, so that a repeated call adds no items twice.
    if not t.insert(responses, row | {"saved_at": t.now if call.id else 0}):
        return
    if call.task:
        created = event("response.created", 0, response=msgspec.Raw(call.document))
        t.insert(events, {"key": call.key, "last": 0, "content": created, "pieces": b"[]"})
        job = {"id": call.key, "subject": call.key, "tenant": call.tenant, "is_part": False}
        t.insert(jobs, job | {"attempt": 0, "created_at": t.now, "weights": "", "task": call.task})
    elif call.conversation:
        conversations.append(t, call.tenant, call.conversation, items.joined([call.input, output]), call.key)


def get(t: Transaction, call: calls.GetResponse) -> bytes:
    return _find(t, call.tenant, call.id, "document").document


def delete(t: Transaction, call: calls.DeleteResponse) -> bytes:
    _find(t, call.tenant, call.id, "key")
    _erase(t, t.column(t.select(responses, "key", tenant=call.tenant, id=call.id)))
    return msgspec.json.encode({"id": call.id, "object": "response", "deleted": True})


def cancel(t: Transaction, call: calls.CancelResponse) -> bytes:
    """One that has ended stays as it is."""
    row = _find(t, call.tenant, call.id, "key status document")
    if row.status is None:
        raise Refusal("Only a response that was made with 'background' can be cancelled.")
    if t.delete(jobs, id=row.key):
        set_document(t, row.key, items.patched(row.document, status="cancelled"))
    return _find(t, call.tenant, call.id, "document").document


def list_input(t: Transaction, call: calls.ListInput) -> bytes:
    """With the earlier turns, since the model was given those too."""
    *arrays, _ = _chain(t, call.tenant, _find(t, call.tenant, call.id, "key").key)
    taken, (after, limit, is_ascending) = set[str](), call.paging
    found = [each for key, array in arrays for each in items.named(array, key, taken)]
    found = found if is_ascending else found[::-1]
    if after is not None:
        if after not in taken:
            raise no_such("item", after, "after")
        found = found[[name for name, _ in found].index(after) + 1 :]
    return items.listed([(name, items.shown(name, item)) for name, item in found[:limit]], len(found) > limit)


def find_stream(t: Transaction, call: calls.FindStream) -> str:
    if (row := _find(t, call.tenant, call.id, "key status")).status is None:
        raise Refusal("Only a response that was made with 'background' can be streamed again.", "stream")
    return row.key


def set_document(t: Transaction, key: str, document: bytes) -> None:
    """Of a background response. If that ends it, its job goes, and its conversation gets its items."""
    fields = items.fields_of(document)
    status, output = msgspec.json.decode(fields["status"]), bytes(fields["output"])
    changes: dict[str, Any] = {"status": status, "document": document, "output": output, "saved_at": t.now}
    if status not in UNFINISHED:
        changes["last_event"] = _last_event(t, key)
        t.delete(jobs, id=key)
    t.update(responses, changes, key=key)
    if status in ("completed", "incomplete"):
        query = t.select(
            responses, "tenant conversation input", responses.c.conversation.is_not(None), key=key
        )
        if row := t.first(query):
            conversations.append(t, row.tenant, row.conversation, items.joined([row.input, output]), key)


def fail(t: Transaction, key: str, message: str, status: int) -> None:
    [document], last = t.column(t.select(responses, "document", key=key)), _last_event(t, key)
    document = items.patched(document, status="failed", error=error_summary(message, status))
    ending = error_event(last + 1, message, status)
    ending += event("response.failed", last + 2, response=msgspec.Raw(document))
    t.insert(events, {"key": key, "last": last + 2, "content": ending, "pieces": b"[]"})
    set_document(t, key, document)


def sweep(t: Transaction) -> bool:
    """Says whether it has found any."""
    columns = responses.c
    size = func.length(columns.input) + 3 * func.length(
        columns.output
    )  # Its document and events repeat that.
    query = t.select(responses, "key", columns.saved_at <= t.cutoff).add_columns(size).limit(_AT_ONCE)
    _erase(t, old := next(by_bytes(t.all(query)), []))
    return bool(old)


def _find(t: Transaction, tenant: str, name: str, columns: str, parameter: str | None = None) -> Found:
    """A client can choose ids, and may use one again. It then means the latest."""
    # With a function around it, the time can't tempt a planner away from the index of ids.
    is_kept = func.abs(responses.c.saved_at) > t.cutoff
    query = t.select(responses, columns, is_kept, tenant=tenant, id=name)
    if row := t.first(query.order_by(responses.c.key.desc())):
        return row
    raise no_such("response", name, parameter)


def _chain(t: Transaction, tenant: str, key: str, parameter: str | None = None) -> list[tuple[str, bytes]]:
    """The inputs and outputs up to this response's own, each with its response's key."""
    links = t.select(responses, "key parent", key=key).cte(recursive=True)
    links = links.union_all(t.select(responses, "key parent", key=links.c.parent))
    query = t.select(responses, "key parent conversation conversation_end input output")
    rows = t.all(query.where(responses.c.key.in_(select(links.c.key))))
    by_key, chain = {row.key: row for row in rows}, []
    while key in by_key:
        chain.append(first := by_key[key])
        key = first.parent
    if key:
        raise Refusal("An earlier response of this chain was deleted while the next one ran.", parameter, 404)
    arrays = [(row.key, array) for row in reversed(chain) for array in (row.input, row.output)]
    if first.conversation:
        conversations.find(t, tenant, first.conversation, parameter)
        arrays.insert(0, ("", conversations.items_before(t, first.conversation, first.conversation_end)))
    return arrays


def _referenced(t: Transaction, tenant: str, names: set[str]) -> dict[str, bytes]:
    found, searched = dict[str, bytes](), 0
    in_responses = _items_beside(t, tenant, {items.home_of(name) for name in names})
    lacking = (name for name in names if name not in found)
    for name, item in itertools.chain(in_responses, conversations.referenced(t, tenant, lacking)):
        if (searched := searched + len(item)) > _MOST_SEARCHED_BYTES:
            message = f"The references lead to more than {_MOST_SEARCHED_BYTES >> 20} MiB."
            raise Refusal(message, "input", status=413)
        if name in names:
            found[name] = items.shown(name, item)
    if missing := names - found.keys():
        raise no_such("item", min(missing), "input")
    return found


def _items_beside(
    t: Transaction, tenant: str, homes: Collection[tuple[str, bool]]
) -> Iterator[tuple[str, Any]]:
    """A response is read only when the caller has gone through the last, and has room left."""
    for name in "input", "output":
        for keys in itertools.batched(
            (key for key, of_input in homes if of_input == (name == "input")), _AT_ONCE
        ):
            query = t.select(responses, "key tenant saved_at", responses.c.key.in_(keys))
            rows = t.all(query.add_columns(func.length(responses.c[name]).label("size")))
            sizes = [
                (row.key, row.size) for row in rows if row.tenant == tenant and (row.saved_at or 0) > t.cutoff
            ]
            for some in by_bytes(sizes):
                for key, array in t.all(t.select(responses, f"key {name}", responses.c.key.in_(some))):
                    yield from (
                        items.numbered(array, key).items()
                        if name == "input"
                        else items.named(array, key, set())
                    )


def _last_event(t: Transaction, key: str) -> int:
    return t.column(t.select(events, "last", key=key).with_only_columns(func.max(events.c.last)))[0]


def _erase(t: Transaction, keys: list[str]) -> None:
    if not keys:
        return
    columns = responses.c
    t.delete(jobs, jobs.c.id.in_(keys))
    t.delete(events, events.c.key.in_(keys))
    needed = t.column(t.select(responses, "parent", columns.parent.in_(keys)).distinct())
    t.update(responses, {"id": None, "document": None, "saved_at": None}, columns.key.in_(needed))
    is_spent = columns.key.in_(set(keys).difference(needed))
    parents = t.column(t.select(responses, "parent", is_spent))
    t.delete(responses, is_spent)
    # Those that were kept only for their children are looked at again by the next sweep.
    t.update(responses, {"saved_at": 0}, columns.key.in_(set(parents) - {None}), columns.document.is_(None))
