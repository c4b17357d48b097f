"""What is known of each file. Its bytes are in the file store."""

from typing import Any

import msgspec
from sqlalchemy import func

from podline.cluster.database.schema import batches, files
from podline.cluster.database.transaction import Found, Transaction, no_such
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.items import listed
from podline.workers.protocol.replica_messages import Refusal

MOST_FILES, MOST_BYTES = 100_000, 2560 << 30  # of one tenant
_UPLOAD_SECONDS = 86400


def begin(t: Transaction, call: calls.BeginFile) -> None:
    query = t.select(files, "id", tenant=call.tenant).with_only_columns(func.count(), func.sum(files.c.size))
    [(count, size)] = t.all(query)
    if count >= MOST_FILES or (size or 0) >= MOST_BYTES:
        message = f"A tenant has at most {MOST_FILES:,} files and {MOST_BYTES / 2**40} TiB. Delete some."
        raise Refusal(message, "file", status=413)
    reserve(t, call.tenant, call.id)


def reserve(t: Transaction, tenant: str, name: str) -> None:
    times = {"created_at": t.now, "expires_at": t.now + _UPLOAD_SECONDS}
    t.insert(files, {"id": name, "tenant": tenant, "purpose": "", "size": 0} | times)


def end(t: Transaction, call: calls.EndFile) -> bytes:
    changes = {"name": call.name.encode(), "purpose": call.purpose, "size": call.size}
    changes |= {"created_at": t.now, "expires_at": t.now + call.seconds}
    t.update(files, changes, files.c.expires_at > t.now, id=call.id, tenant=call.tenant)
    return _document(find(t, call.tenant, call.id))


def abandon(t: Transaction, call: calls.AbandonFile) -> None:
    t.update(files, {"name": None, "expires_at": 0}, id=call.id, tenant=call.tenant)


def get(t: Transaction, call: calls.GetFile) -> bytes:
    return _document(find(t, call.tenant, call.id))


def list_all(t: Transaction, call: calls.ListFiles) -> bytes:
    purposes = [files.c.purpose == call.purpose] if call.purpose else []
    query = t.select(files, "", *_is_shown(t), *purposes, tenant=call.tenant)
    rows, has_more = t.page(query, files.c.id, call.paging.after, call.paging)
    return listed([(row.id, _document(row)) for row in rows], has_more)


def delete(t: Transaction, call: calls.DeleteFile) -> bytes:
    abandon(t, calls.AbandonFile(call.tenant, find(t, call.tenant, call.id).id))
    return msgspec.json.encode({"id": call.id, "object": "file", "deleted": True})


def find(t: Transaction, tenant: str, name: str, parameter: str | None = None) -> Found:
    if row := t.first(t.select(files, "", *_is_shown(t), id=name, tenant=tenant)):
        return row
    raise no_such("file", name, parameter)


def spent(t: Transaction) -> list[str]:
    """Some that are deleted or too old. A batch keeps its input until it has ended."""
    is_in_use = t.select(batches, "id", batches.c.ended_at.is_(None), input_file=files.c.id).exists()
    return t.column(t.select(files, "id", files.c.expires_at <= t.now, ~is_in_use).limit(20))


def forget(t: Transaction, name: str) -> None:
    t.delete(files, id=name)


def _is_shown(t: Transaction) -> list[Any]:
    return [files.c.name.is_not(None), files.c.expires_at > t.now]


def _document(row: Found) -> bytes:
    times = {"created_at": int(row.created_at), "expires_at": int(row.expires_at)}
    facts = {"bytes": row.size, "filename": row.name.decode(), "purpose": row.purpose, "status": "processed"}
    return msgspec.json.encode({"id": row.id, "object": "file"} | facts | times)
