"""Conversations and their items. One is deleted when it has not changed for as long as responses are kept."""

import itertools
from collections.abc import Iterable, Iterator

import msgspec
from sqlalchemy import func

from podline.cluster.database.schema import conversations, items
from podline.cluster.database.transaction import Found, Transaction, by_bytes, no_such
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.items import MOST_BYTES, MOST_ITEMS, heads_of, is_id, listed, named, new_key, shown
from podline.workers.protocol.replica_messages import Refusal

_AT_ONCE = 1000


def create(t: Transaction, call: calls.CreateConversation) -> bytes:
    row = {"id": call.id, "tenant": call.tenant, "created_at": t.now, "saved_at": t.now}
    if t.insert(conversations, row | {"end": 0, "length": 0, "size": 0, "metadata": call.metadata}):
        append(t, call.tenant, call.id, call.items, new_key())
    return _document(find(t, call.tenant, call.id))


def get(t: Transaction, call: calls.GetConversation) -> bytes:
    return _document(find(t, call.tenant, call.id))


def update(t: Transaction, call: calls.UpdateConversation) -> bytes:
    find(t, call.tenant, call.id)
    t.update(conversations, {"metadata": call.metadata, "saved_at": t.now}, id=call.id)
    return _document(find(t, call.tenant, call.id))


def delete(t: Transaction, call: calls.DeleteConversation) -> bytes:
    _erase(t, [find(t, call.tenant, call.id).id])
    return msgspec.json.encode({"id": call.id, "object": "conversation.deleted", "deleted": True})


def add_items(t: Transaction, call: calls.AddItems) -> bytes:
    row = find(t, call.tenant, call.conversation)
    if row.length + len(heads_of(call.items)) > MOST_ITEMS or row.size + len(call.items) > MOST_BYTES:
        raise Refusal(f"A conversation has at most {MOST_ITEMS:,} items and {MOST_BYTES >> 20} MiB.", "items")
    return listed(append(t, call.tenant, row.id, call.items, new_key()))


def list_items(t: Transaction, call: calls.ListItems) -> bytes:
    conversation, after = find(t, call.tenant, call.conversation).id, call.paging.after
    position = None if after is None else _item(t, call.tenant, conversation, after, "after").position
    query = t.select(items, "id document", conversation=conversation)
    return listed(*t.page(query, items.c.position, position, call.paging))


def get_item(t: Transaction, call: calls.GetItem) -> bytes:
    return _item(t, call.tenant, find(t, call.tenant, call.conversation).id, call.id).document


def delete_item(t: Transaction, call: calls.DeleteItem) -> bytes:
    row, columns = find(t, call.tenant, call.conversation), conversations.c
    item = _item(t, call.tenant, row.id, call.id)
    t.delete(items, conversation=row.id, position=item.position)
    changes = {"length": columns.length - 1, "size": columns.size - len(item.document), "saved_at": t.now}
    t.update(conversations, changes, id=row.id)
    return _document(row)


def find(t: Transaction, tenant: str, name: str, parameter: str | None = None) -> Found:
    if row := t.first(
        t.select(conversations, "", conversations.c.saved_at > t.cutoff, id=name, tenant=tenant)
    ):
        return row
    raise no_such("conversation", name, parameter)


def items_before(t: Transaction, conversation: str, end: int) -> bytes:
    query = t.select(items, "document", items.c.position < end, conversation=conversation)
    return b"[%s]" % b",".join(t.column(query.order_by(items.c.position)))


def append(t: Transaction, tenant: str, conversation: str, array: bytes, key: str) -> list[tuple[str, bytes]]:
    """It may have been deleted while a response was running. Its row is locked, for the positions' sake."""
    if not (row := t.first(t.select(conversations, "end length size", id=conversation).with_for_update())):
        return []
    taken: set[str] = set()
    for names in itertools.batched((head.id for head in heads_of(array) if is_id(head.id)), _AT_ONCE):
        query = t.select(items, "id", items.c.id.in_(names), tenant=tenant, conversation=conversation)
        taken.update(t.column(query))
    added = [(name, shown(name, item)) for name, item in named(array, key, taken)]
    rows = (
        {"conversation": conversation, "position": position, "tenant": tenant, "id": name, "document": item}
        for position, (name, item) in enumerate(added, row.end)
    )
    t.insert(items, *rows)
    counts = {"end": row.end + len(added), "length": row.length + len(added)}
    size = row.size + sum(len(item) for _, item in added)
    t.update(conversations, counts | {"size": size, "saved_at": t.now}, id=conversation)
    return added


def referenced(t: Transaction, tenant: str, names: Iterable[str]) -> Iterator[Found]:
    is_kept = t.select(conversations, "id", conversations.c.saved_at > t.cutoff, id=items.c.conversation)
    for batch in itertools.batched(names, _AT_ONCE):
        conditions = items.c.id.in_(batch), is_kept.exists()
        query = t.select(items, "id", *conditions, tenant=tenant).add_columns(func.length(items.c.document))
        for some in by_bytes(t.all(query)):
            yield from t.all(
                t.select(items, "id document", items.c.id.in_(some), is_kept.exists(), tenant=tenant)
            )


def sweep(t: Transaction) -> bool:
    """Says whether it has found any."""
    query = t.select(conversations, "id size", conversations.c.saved_at <= t.cutoff).limit(200)
    _erase(t, old := next(by_bytes(t.all(query)), []))
    return bool(old)


def _erase(t: Transaction, names: list[str]) -> None:
    if names:
        t.delete(conversations, conversations.c.id.in_(names))
        t.delete(items, items.c.conversation.in_(names))


def _item(t: Transaction, tenant: str, conversation: str, name: str, parameter: str | None = None) -> Found:
    if row := t.first(
        t.select(items, "position document", tenant=tenant, id=name, conversation=conversation)
    ):
        return row
    raise no_such("item", name, parameter)


def _document(row: Found) -> bytes:
    fields = {"id": row.id, "object": "conversation", "created_at": int(row.created_at)}
    return msgspec.json.encode(fields | {"metadata": msgspec.Raw(row.metadata)})
