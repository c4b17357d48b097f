"""Batches and their rows. A row's key is its line's position, so no line can get two."""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import func

from podline.cluster.database import files
from podline.cluster.database.schema import batch_rows, batches, jobs
from podline.cluster.database.transaction import Found, Transaction, by_bytes, no_such
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.items import fields_of, listed, patched
from podline.workers.protocol.replica_messages import Refusal

MOST_UNFINISHED = 2000  # of one tenant
_LATER_STATUSES = "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"
_ENDINGS = "completed", "failed", "expired", "cancelled"
_AT_ONCE = 1000


def create(t: Transaction, call: calls.CreateBatch) -> bytes:
    file = files.find(t, call.tenant, call.input_file, "input_file_id")
    if file.purpose != "batch":
        raise Refusal(f"The file's purpose is {file.purpose!r}, and not 'batch'.", "input_file_id")
    unfinished = t.select(batches, "id", batches.c.ended_at.is_(None), tenant=call.tenant)
    if t.column(unfinished.with_only_columns(func.count()))[0] >= MOST_UNFINISHED:
        raise Refusal(f"A tenant has at most {MOST_UNFINISHED:,} batches that have not ended.", status=429)
    expires_at = t.now + call.window_seconds
    fields: dict[str, Any] = {"id": call.id, "object": "batch", "input_file_id": file.id}
    fields |= {"created_at": int(t.now), "expires_at": int(expires_at)}
    fields |= dict.fromkeys(f"{status}_at" for status in _LATER_STATUSES)
    fields |= dict.fromkeys(("errors", "output_file_id", "error_file_id", "model", "usage"))
    row = {
        "id": call.id,
        "tenant": call.tenant,
        "status": "validating",
        "due_at": t.now,
        "expires_at": expires_at,
    }
    row |= {"input_file": file.id, "input_size": file.size, "output_seconds": call.output_seconds}
    t.insert(
        batches, row | {"total": 0, "completed": 0, "failed": 0, "document": patched(call.fields, **fields)}
    )
    return _document(_find(t, call.tenant, call.id))


def get(t: Transaction, call: calls.GetBatch) -> bytes:
    return _document(_find(t, call.tenant, call.id))


def list_all(t: Transaction, call: calls.ListBatches) -> bytes:
    query = t.select(batches, "", tenant=call.tenant)
    rows, has_more = t.page(query, batches.c.id, call.paging.after, call.paging)
    return listed([(row.id, _document(row)) for row in rows], has_more)


def cancel(t: Transaction, call: calls.CancelBatch) -> bytes:
    row = _find(t, call.tenant, call.id)
    if row.status in ("validating", "in_progress"):
        move(t, row, "cancelling")
    elif row.status not in ("cancelling", "cancelled"):
        raise Refusal(f"The batch is {row.status}, and can no longer be cancelled.", status=409)
    return _document(_find(t, call.tenant, call.id))


def next_due(t: Transaction, last_tenant: str = "") -> Found | None:
    """The tenants take turns, in the order of their names."""
    query = t.select(batches, "id", batches.c.due_at <= t.now)
    due = t.first(
        query.order_by(batches.c.tenant <= last_tenant, batches.c.tenant, batches.c.due_at, batches.c.id)
    )
    return due and t.first(t.select(batches, "", id=due.id))


def put_off(t: Transaction, batch: Found, seconds: float) -> None:
    t.update(batches, {"due_at": t.now + seconds}, id=batch.id, status=batch.status)


def move(t: Transaction, batch: Found, status: str, **fields: Any) -> bool:
    """Unless its status has changed since it was read. Its jobs go, so that no further row can come."""
    document = patched(batch.document, **{f"{status}_at": int(t.now)}, **fields)
    changes = {"status": status, "document": document, "due_at": t.now}
    changes |= {"ended_at": t.now if status in _ENDINGS else None}
    if has_moved := bool(t.update(batches, changes, id=batch.id, status=batch.status)):
        t.delete(jobs, subject=batch.id)
    return has_moved


def start(t: Transaction, batch: Found, spans: Sequence[calls.Span], total: int, model: Any) -> None:
    if move(t, batch, "in_progress", model=model):
        t.update(batches, {"total": total, "due_at": batch.expires_at if spans else t.now}, id=batch.id)
        job = {"subject": batch.id, "tenant": batch.tenant, "is_part": True, "attempt": 0, "weights": ""}
        parts = (
            {"id": f"{batch.id}/{each.position:09}", "task": msgspec.json.encode(each)} for each in spans
        )
        t.insert(jobs, *(job | part | {"created_at": t.now} for part in parts))


def add_rows(t: Transaction, batch: str, rows: Sequence[tuple[int, bytes, bool]]) -> None:
    entries = [{"batch": batch, "position": at, "text": text, "has_failed": bad} for at, text, bad in rows]
    failures, columns = t.insert(batch_rows, *entries, giving="has_failed"), batches.c
    counts = {
        "completed": columns.completed + failures.count(False),
        "failed": columns.failed + sum(failures),
    }
    t.update(batches, counts, id=batch)


def end_part(t: Transaction, batch: str, job: str) -> None:
    t.delete(jobs, id=job)
    if not t.first(t.select(jobs, "id", subject=batch)):
        t.update(batches, {"due_at": t.now}, id=batch)


def positions_done(t: Transaction, batch: str, span: calls.Span) -> list[int]:
    is_within = batch_rows.c.position.between(span.position, span.position + span.count - 1)
    return t.column(t.select(batch_rows, "position", is_within, batch=batch))


def rows_after(t: Transaction, batch: str, position: int) -> Sequence[Found]:
    if (last := _end_of_some(t, batch, position)) is None:
        return []
    is_within = batch_rows.c.position.between(position + 1, last)
    query = t.select(batch_rows, "position text has_failed", is_within, batch=batch)
    return t.all(query.order_by(batch_rows.c.position))


def finish(t: Transaction, batch: Found, status: str, counts: tuple[int, int], **fields: Any) -> bool:
    if has_moved := move(t, batch, status, **fields):
        t.update(batches, {"completed": counts[0], "failed": counts[1]}, id=batch.id)
    return has_moved


def tidy(t: Transaction, batch: Found) -> None:
    """Of one that has ended, first the rows go, a few at a time. It goes itself when files would."""
    if (last := _end_of_some(t, batch.id, -1)) is not None:
        t.delete(batch_rows, batch_rows.c.position <= last, batch=batch.id)
        put_off(t, batch, 0)
    elif (seconds := batch.ended_at + calls.FILE_SECONDS - t.now) > 0:
        put_off(t, batch, seconds)
    else:
        t.delete(batches, id=batch.id)


def endpoint_of(batch: Found) -> str:
    return msgspec.json.decode(fields_of(batch.document)["endpoint"])


def _end_of_some(t: Transaction, batch: str, after: int) -> int | None:
    """The last position of as many rows as one transaction should handle."""
    columns = batch_rows.c
    query = t.select(batch_rows, "position", columns.position > after, batch=batch).order_by(columns.position)
    return next(by_bytes(t.all(query.add_columns(func.length(columns.text)).limit(_AT_ONCE))), [None])[-1]


def _find(t: Transaction, tenant: str, name: str) -> Found:
    if row := t.first(t.select(batches, "", id=name, tenant=tenant)):
        return row
    raise no_such("batch", name)


def _document(row: Found) -> bytes:
    counts = {"total": row.total, "completed": row.completed, "failed": row.failed}
    return patched(
        row.document, status=row.status, request_counts=counts if row.total else dict.fromkeys(counts, 0)
    )
