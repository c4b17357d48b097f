"""Hands background responses and the parts of batches to ingresses, and takes them back from lost ones.

Only a job's latest claim may write. So one can be given away by mistake, and nothing is stored twice.
"""

import itertools
from collections import Counter
from collections.abc import Iterator

import msgspec
from sqlalchemy import func

from podline.cluster.database import batches, responses, schema
from podline.cluster.database.schema import events, jobs, workers
from podline.cluster.database.transaction import Transaction
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.items import MOST_BYTES, joined

RESPONSE_SECONDS = 86400
_BATCHES_AT_ONCE = 4  # of one tenant


def claim(t: Transaction, call: calls.Claim) -> calls.Claimed:
    owned = {calls.Ticket(*row) for row in t.all(t.select(jobs, "id attempt", owner=call.ingress))}
    for returned in itertools.batched(owned.difference(call.held), 1000):
        t.update(jobs, {"owner": None}, jobs.c.id.in_([each.job for each in returned]), owner=call.ingress)
    lost = [ticket for ticket in call.held if ticket not in owned]
    claimed = calls.Claimed(lost, list(_claim_responses(t, call)), list(_claim_parts(t, call)))
    has_jobs = call.held or claimed.responses or claimed.parts  # An idle server writes nothing.
    if has_jobs and not t.update(workers, {"seen_at": t.now}, ingress=call.ingress):
        t.insert(workers, {"ingress": call.ingress, "seen_at": t.now})
    return claimed


def record(t: Transaction, call: calls.Record) -> list[calls.Ticket]:
    tickets = [each.ticket for each in call.advances] + [each.ticket for each in call.results]
    query = t.select(jobs, "id attempt subject weights", jobs.c.id.in_([each.job for each in tickets]))
    valid = {calls.Ticket(row.id, row.attempt): row for row in t.all(query.with_for_update())}
    advances = [each for each in call.advances if each.ticket in valid]
    news = (each for each in advances if each.events)
    t.insert(
        events,
        *({"key": x.ticket.job, "last": x.last, "content": x.events, "pieces": x.pieces} for x in news),
    )
    for each in advances:
        if each.failure:
            responses.fail(t, each.ticket.job, *each.failure)
            continue
        if each.weights != valid[each.ticket].weights:
            t.update(jobs, {"weights": each.weights}, id=each.ticket.job)
        if each.document:
            responses.set_document(t, each.ticket.job, each.document)
    for ticket, rows, is_final in (each for each in call.results if each.ticket in valid):
        batches.add_rows(t, valid[ticket].subject, rows)
        if is_final:
            batches.end_part(t, valid[ticket].subject, ticket.job)
    return [each for each in tickets if each not in valid]


def release_silent(t: Transaction, seconds: float) -> None:
    for ingress in t.column(t.select(workers, "ingress", workers.c.seen_at < t.now - seconds)):
        t.update(jobs, {"owner": None}, owner=ingress)
        t.delete(workers, ingress=ingress)


def fail_overdue(t: Transaction) -> bool:
    """Says whether it has found any."""
    query = t.select(jobs, "id", jobs.c.created_at < t.now - RESPONSE_SECONDS, is_part=False)
    for key in (overdue := t.column(query.limit(100).with_for_update())):
        responses.fail(t, key, f"The response has not ended within {RESPONSE_SECONDS // 3600} hours.", 504)
    return bool(overdue)


def _claim_responses(t: Transaction, call: calls.Claim) -> Iterator[calls.ResponseJob]:
    if not call.most_responses:
        return
    query = t.select(jobs, "id", owner=None, is_part=False).add_columns(func.length(jobs.c.task))
    room = MOST_BYTES
    for key, size in t.all(query.order_by(jobs.c.id).limit(call.most_responses)):
        if room > 0 and (ticket := _take(t, key, call.ingress)):
            [job] = t.all(t.select(jobs, "tenant task weights", id=key))
            rows = t.all(t.select(events, "content pieces", key=key).order_by(events.c.last))
            content, pieces = b"".join(row.content for row in rows), joined(row.pieces for row in rows)
            room -= size + len(content)
            yield calls.ResponseJob(ticket, job.tenant, job.task, job.weights, content, pieces)


def _claim_parts(t: Transaction, call: calls.Claim) -> Iterator[calls.PartJob]:
    """One of each batch that the ingress could go on with. Every tenant's oldest goes first."""
    if not call.most_parts:
        return
    table, counts, ranks = schema.batches, Counter[str](), {}
    has_parts = t.select(jobs, "id", subject=table.c.id, owner=None).exists()
    for batch in t.all(t.select(table, "id tenant", has_parts, status="in_progress").order_by(table.c.id)):
        counts[batch.tenant] += 1
        if counts[batch.tenant] <= _BATCHES_AT_ONCE and batch.id not in call.busy:
            ranks[batch] = counts[batch.tenant]
    for batch in sorted(ranks, key=ranks.__getitem__)[: call.most_parts]:
        job = t.first(t.select(jobs, "id task", subject=batch.id, owner=None).order_by(jobs.c.id))
        if job and (ticket := _take(t, job.id, call.ingress)):
            span = msgspec.json.decode(job.task, type=calls.Span)
            yield calls.PartJob(
                ticket, batch.tenant, batch.id, span, batches.positions_done(t, batch.id, span)
            )


def _take(t: Transaction, job: str, ingress: str) -> calls.Ticket | None:
    """During an upgrade, another cluster's controller may have been quicker."""
    if t.update(jobs, {"owner": ingress, "attempt": jobs.c.attempt + 1}, id=job, owner=None):
        return calls.Ticket(job, t.column(t.select(jobs, "attempt", id=job))[0])
    return None
