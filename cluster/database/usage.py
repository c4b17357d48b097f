"""The table of usage. Each ingress has rows of its own, which are added up when they are read."""

from collections.abc import Sequence

from sqlalchemy import BigInteger, Connection, cast, func, literal, select
from sqlalchemy.dialects import postgresql, sqlite

from podline.cluster.database.schema import usage
from podline.cluster.state.usage import UsageRow

MOST_ROWS = 200_000
_COUNTS = UsageRow._fields[3:]


def write(connection: Connection, server: str, ingress: str, rows: Sequence[UsageRow]) -> None:
    """Counts only rise, so a row that has been overtaken on its way changes nothing."""
    insert = (postgresql if connection.dialect.name == "postgresql" else sqlite).insert(usage)
    upsert = insert.on_conflict_do_update(
        index_elements=list(usage.primary_key),
        set_={name: insert.excluded[name] for name in _COUNTS},
        where=sum(insert.excluded[name] for name in _COUNTS) > sum(usage.c[name] for name in _COUNTS),
    )
    connection.execute(upsert, [{"server": server, "ingress": ingress} | row._asdict() for row in rows])


def read(connection: Connection, server: str, first: str, last: str, by_model: bool) -> list[UsageRow]:
    """With more than MOST_ROWS it gives only one more."""
    columns, models = usage.c, [usage.c.model] * by_model
    sums = (cast(func.sum(columns[name]), BigInteger) for name in _COUNTS)
    query = (
        select(columns.tenant, columns.model if by_model else literal(""), columns.day, *sums)
        .where(columns.server == server, columns.day.between(first, last))
        .group_by(columns.day, columns.tenant, *models)
        .limit(MOST_ROWS + 1)
    )
    rows = (UsageRow(*row) for row in connection.execute(query))
    return sorted(rows, key=lambda row: (row.day, row.tenant, row.model))
