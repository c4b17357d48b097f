"""Short ways to read and change the rows that one server stores for its tenants."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, Table, delete, select, update
from sqlalchemy.dialects import postgresql, sqlite

from podline.cluster.state.storage_calls import Paging
from podline.workers.protocol.replica_messages import Refusal

type Condition = ColumnElement[bool]
type Query = Select[*tuple[Any, ...]]
type Found = Row[*tuple[Any, ...]]

_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Transaction:
    """Many calls share one. So each has to refuse before it changes anything."""

    connection: Connection
    server: str
    now: float
    retention: float  # in seconds

    @property
    def cutoff(self) -> float:
        """Responses and conversations that were last saved by then no longer exist."""
        return self.now - self.retention

    def select(self, table: Table, columns: str, *conditions: Condition, **values: Any) -> Query:
        chosen = [table.c[name] for name in columns.split()] or table.c
        return select(*chosen).where(*self.ours(table, **values), *conditions)

    def all(self, query: Query) -> Sequence[Found]:
        return self.connection.execute(query).all()

    def first(self, query: Query) -> Found | None:
        return self.connection.execute(query.limit(1)).first()

    def column(self, query: Query) -> list[Any]:
        return list(self.connection.scalars(query))

    def page(self, query: Query, order: Any, after: Any, paging: Paging) -> tuple[Sequence[Any], bool]:
        """Its rows, and whether more follow."""
        if after is not None:
            query = query.where(order > after if paging.is_ascending else order < after)
        rows = self.all(
            query.order_by(order if paging.is_ascending else order.desc()).limit(paging.limit + 1)
        )
        return rows[: paging.limit], len(rows) > paging.limit

    def insert(self, table: Table, *rows: Mapping[str, Any], giving: str = "server") -> list[Any]:
        """Leaves out those that are there, so it can be repeated. Gives one column of the others."""
        if not rows:
            return []
        insert = (postgresql if self.connection.dialect.name == "postgresql" else sqlite).insert(table)
        statement = insert.on_conflict_do_nothing().returning(table.c[giving])
        return list(self.connection.scalars(statement, [{"server": self.server, **row} for row in rows]))

    def update(self, table: Table, changes: Mapping[str, Any], *conditions: Condition, **values: Any) -> int:
        statement = update(table).where(*self.ours(table, **values), *conditions).values(changes)
        return self.connection.execute(statement).rowcount

    def delete(self, table: Table, *conditions: Condition, **values: Any) -> int:
        return self.connection.execute(delete(table).where(*self.ours(table, **values), *conditions)).rowcount

    def ours(self, table: Any, **values: Any) -> list[Condition]:
        return [table.c.server == self.server, *(table.c[name] == value for name, value in values.items())]


def no_such(kind: str, name: str, parameter: str | None = None) -> Refusal:
    """Another tenant's is no different."""
    return Refusal(f"There is no {kind} with the id {name[:256]!r}.", parameter, status=404)


def by_bytes(sizes: Iterable[Sequence[Any]]) -> Iterator[list[Any]]:
    """From pairs of a key and a size, runs of as many keys as one statement should handle."""
    keys, held = [], 0
    for key, size in sizes:
        keys.append(key)
        if (held := held + size) >= _BYTES_AT_ONCE:
            yield keys
            keys, held = [], 0
    if keys:
        yield keys
