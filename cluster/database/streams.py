"""The events of background responses. A client is given only those that are stored, so none is taken back."""

from collections import defaultdict

from sqlalchemy import Integer, Text, column, func, select, values

from podline.cluster.database.schema import events, responses
from podline.cluster.database.transaction import Transaction
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.events import END

_MOST_ROWS, _MOST_BYTES = 4096, 16 << 20


def read(t: Transaction, call: calls.ReadEvents) -> list[calls.News | None]:
    """A row has the events of one write."""
    keys = {key for key, _ in call.cursors}
    query = t.select(responses, "key last_event saved_at", responses.c.key.in_(keys))
    endings = {row.key: row.last_event for row in t.all(query) if (row.saved_at or 0) > t.cutoff}
    chosen = _choose_rows(t, call.cursors)
    contents = _contents(t, {(call.cursors[reader][0], last) for reader in chosen for last in chosen[reader]})
    news: list[calls.News | None] = []
    for reader, (key, known) in enumerate(call.cursors):
        lasts = chosen.get(reader, []) if key in endings else []
        content, last = b"".join(contents.get((key, each), b"") for each in lasts), max(lasts, default=known)
        content = content.split(END, content.count(END) - (last - known))[-1]
        has_ended = (ending := endings.get(key)) is not None and last >= ending
        news.append(calls.News(content, last, has_ended) if key in endings else None)
    return news


def _choose_rows(t: Transaction, cursors: list[tuple[str, int]]) -> dict[int, list[int]]:
    """For each reader, the last numbers of its rows. Where room is short, those who await least go first."""
    columns = column("reader", Integer), column("key", Text), column("known", Integer)
    readers = values(*columns).data([(reader, *each) for reader, each in enumerate(cursors)]).cte()
    query = (
        select(readers.c.reader, events.c.last, func.length(events.c.content))
        .where(*t.ours(events, key=readers.c.key), events.c.last > readers.c.known)
        .order_by(events.c.last - readers.c.known)
    )
    sizes, chosen, room = defaultdict[int, dict[int, int]](dict), defaultdict(list), _MOST_BYTES
    for reader, last, size in t.all(query.limit(_MOST_ROWS)):
        sizes[reader][last] = size
    for reader in sorted(sizes, key=lambda each: sum(sizes[each].values())):
        for last, size in sizes[reader].items():
            if room > 0:
                chosen[reader].append(last)
                room -= size
    return chosen


def _contents(t: Transaction, rows: set[tuple[str, int]]) -> dict[tuple[str, int], bytes]:
    if not rows:
        return {}
    wanted = values(column("key", Text), column("last", Integer)).data(list(rows)).cte()
    query = t.select(events, "key last content", key=wanted.c.key, last=wanted.c.last)
    return {(key, last): content for key, last, content in t.all(query)}
