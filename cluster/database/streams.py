"""The events of background responses. A client is given only those that are stored, so none is taken back."""

from collections import defaultdict

from sqlalchemy import Integer, Text, column, select, values

from podline.cluster.database.schema import events, responses
from podline.cluster.database.transaction import Transaction
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.events import END

_MOST_ROWS = 4096


def read(t: Transaction, call: calls.ReadEvents) -> list[calls.News | None]:
    """A row has the events of one write. Where there are too many, each reader gets its earliest."""
    keys = {key for key, _ in call.cursors}
    query = t.select(responses, "key last_event saved_at", responses.c.key.in_(keys))
    endings = {row.key: row.last_event for row in t.all(query) if (row.saved_at or 0) > t.cutoff}
    columns = column("reader", Integer), column("key", Text), column("known", Integer)
    cursors = values(*columns).data([(reader, *each) for reader, each in enumerate(call.cursors)]).cte()
    query = (
        select(cursors.c.reader, events.c.last, events.c.content)
        .where(*t.ours(events, key=cursors.c.key), events.c.last > cursors.c.known)
        .order_by(events.c.last - cursors.c.known)
    )
    found = defaultdict(list)
    for row in t.all(query.limit(_MOST_ROWS)):
        found[row.reader].append(row)
    news: list[calls.News | None] = []
    for reader, (key, known) in enumerate(call.cursors):
        content, last = b"".join(row.content for row in found[reader]), known
        if content:
            last = found[reader][-1].last
            content = content.split(END, content.count(END) - (last - known))[-1]
        has_ended = (ending := endings.get(key)) is not None and last >= ending
        news.append(calls.News(content, last, has_ended) if key in endings else None)
    return news
