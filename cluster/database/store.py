"""One server's rows. Each call is one transaction, which ends in time or changes nothing."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sqlalchemy import URL, Connection, Table, and_, delete, insert, select, update
from sqlalchemy.exc import SQLAlchemyError

from podline.cluster.config.tenants import as_written
from podline.cluster.database import documents, schema, usage
from podline.cluster.database.connection import (
    create_file,
    default_file_store,
    engine_for,
    migrate,
    require_known_format,
)
from podline.cluster.database.transaction import Transaction
from podline.cluster.state.calls import DATABASE_SECONDS
from podline.cluster.state.catalog import StoredConfig
from podline.cluster.state.desired import Tuning
from podline.cluster.state.usage import UsageRow
from podline.runner.errors import SetupError
from podline.workers.protocol.replica_messages import Refusal

LEASE_SECONDS = 60  # without a beat, after which an earlier run that still lives may write again
_OF_A_TUNING = schema.adapters, schema.weights, schema.tunings
_TAKEN = "A later start of this server has taken its database over, so this one can change nothing."


class Database:
    """During an upgrade two clusters can be one server. The later one's run is the `owner` that may write."""

    def __init__(self, url: URL, server: str) -> None:
        self._url, self._server = url, server
        self._engine = engine_for(url)
        # A server that hangs keeps the thread that asked. SQLite's own lock would let nobody queue fairly.
        self._threads = ThreadPoolExecutor(1 if url.drivername == "sqlite" else 4, "database")
        self.default_file_store = default_file_store(url, server)
        self._is_migrated = False
        self.owner = ""
        self.fault = ""  # of the last call

    def claim(self, fresh: bool) -> tuple[str, StoredConfig | None]:
        """For a start. Gives the last acknowledged config, and the digest of the launch that gets it back."""

        def claim(connection: Connection) -> tuple[str, StoredConfig | None]:
            if fresh:
                self._delete(connection, schema.servers, schema.configs, schema.revisions, *_OF_A_TUNING)
                self._own(connection, by_force=True)
            [row] = self._select(connection, schema.servers)
            return row["launch"], row["config"] and self._config(connection, row["config"])

        return self._transact(claim, by_force=True)

    def beat(self) -> None:
        self._transact(lambda connection: None)

    def config(self, number: int) -> StoredConfig | None:
        return self._transact(lambda connection: self._config(connection, number))

    def tuning(self, model: str, base: str) -> Tuning:
        def read(connection: Connection) -> Tuning:
            adapters, weights, tunings = (
                self._select(connection, t, model=model, base=base) for t in _OF_A_TUNING
            )
            return Tuning(
                next(map(documents.to_weights, weights), None),
                {row["name"]: documents.to_adapter(row) for row in adapters},
                next((row["modules"] for row in tunings), {}),
            )

        return self._transact(read)

    def save(
        self, tunings: Mapping[tuple[str, str], Tuning], config: StoredConfig | None = None, launch: str = ""
    ) -> None:
        """The tunings are by model and base. With `config`, that is from now on the acknowledged one."""

        def save(connection: Connection) -> None:
            for (model, base), (weights, adapters, modules) in tunings.items():
                key = {"model": model, "base": base}
                self._delete(connection, *_OF_A_TUNING, **key)
                self._insert(connection, schema.tunings, key | {"owner": self.owner, "modules": modules})
                self._insert(
                    connection, schema.adapters, *(key | documents.from_adapter(a) for a in adapters.values())
                )
                if weights:
                    self._insert(connection, schema.weights, key | documents.from_weights(weights))
            if config:
                self._acknowledge(connection, config, launch)

        self._transact(save)

    def forget_run(self) -> None:
        """What a crash has left of a model that this run never served stays."""

        def forget(connection: Connection) -> None:
            for row in self._select(connection, schema.tunings, owner=self.owner):
                self._delete(connection, *_OF_A_TUNING, model=row["model"], base=row["base"])
            self._delete(connection, schema.configs, schema.revisions)
            self._update(connection, launch="", config=None)

        self._transact(forget)

    def write_usage(self, ingress: str, rows: Sequence[UsageRow]) -> None:
        """A run that has lost the database to a later one still serves, so this needs no owner."""
        self._attempt(lambda connection: usage.write(connection, self._server, ingress, rows))

    def read_usage(self, first: str, last: str, by_model: bool = True) -> list[UsageRow]:
        rows = self._attempt(lambda connection: usage.read(connection, self._server, first, last, by_model))
        if len(rows) > usage.MOST_ROWS:
            raise Refusal(f"Those days have more than {usage.MOST_ROWS:,} rows. Ask for fewer at a time.")
        return rows

    def for_tenants[Result](self, retention: float, work: Callable[[Transaction], Result]) -> Result:
        """Like usage, what tenants store needs no owner."""

        def check(connection: Connection) -> None:
            if connection.scalar(select(schema.storage_format)) != schema.STORAGE_FORMAT:
                raise SetupError("A newer release of Podline has changed the tables of what tenants store.")

        try:
            return self._attempt(
                lambda each: work(Transaction(each, self._server, time.time(), retention)), check
            )
        except SetupError as error:
            raise Refusal(str(error), status=503) from None

    def _config(self, connection: Connection, number: int) -> StoredConfig | None:
        for row in self._select(connection, schema.configs, number=number):
            found = (
                self._select(connection, schema.revisions, model=m, number=n) for m, n in row["revisions"]
            )
            recipes = [documents.to_recipe(each) for (each,) in found]
            return StoredConfig(
                number, row["previous"], recipes, tuple(map(documents.to_tenant, row["tenants"] or ()))
            )
        return None

    def _acknowledge(self, connection: Connection, config: StoredConfig, launch: str) -> None:
        pairs = [[each.name, each.number] for each in config.recipes]
        for recipe in config.recipes:
            self._delete(connection, schema.revisions, model=recipe.name, number=recipe.number)
            self._insert(connection, schema.revisions, documents.from_recipe(recipe))
        earlier = self._select(connection, schema.configs, number=config.number)
        times = (each["created_at"] for each in earlier if each["revisions"] == pairs)
        row: dict[str, Any] = {"number": config.number, "previous": config.previous, "revisions": pairs}
        row |= {"created_at": next(times, time.time()), "tenants": list(map(as_written, config.tenants))}
        self._delete(connection, schema.configs, number=config.number)
        self._insert(connection, schema.configs, row)
        self._update(connection, launch=launch, config=config.number)

    def _transact[Result](self, work: Callable[[Connection], Result], by_force: bool = False) -> Result:
        """As the owner."""

        def owned(connection: Connection) -> Result:
            self._own(connection, by_force)
            return work(connection)

        try:
            result, self.fault = self._attempt(owned), ""
            return result
        except (SetupError, Refusal) as error:
            self.fault = str(error)
            if by_force:
                raise
        raise Refusal(self.fault, status=503)

    def _attempt[Result](
        self,
        work: Callable[[Connection], Result],
        check_format: Callable[[Connection], None] = require_known_format,
    ) -> Result:
        deadline = time.monotonic() + DATABASE_SECONDS

        def transact() -> Result:
            if not self._is_migrated:
                create_file(self._url)
                with self._engine.begin() as connection:
                    migrate(connection)
                self._is_migrated = True
            with self._engine.begin() as connection:
                check_format(connection)  # A later release may have started beside this one.
                result = work(connection)
                if time.monotonic() > deadline - 1:  # The caller is being told that it failed.
                    raise TimeoutError
                return result

        pending, where = self._threads.submit(transact), self._url.set(query={}).render_as_string()
        try:
            return pending.result(DATABASE_SECONDS)
        except TimeoutError:
            pending.cancel()
            fault = f"The database {where} gave no answer within {DATABASE_SECONDS} s."
        except (SQLAlchemyError, OSError) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            fault = f"The database {where} can't be used: {cause}"
        raise Refusal(fault, status=503)

    def _own(self, connection: Connection, by_force: bool) -> None:
        """The row stays locked to the end of the transaction."""
        servers, now = schema.servers, time.time()
        row = connection.execute(select(servers).where(self._ours(servers)).with_for_update()).first()
        if row is None:
            self._insert(connection, servers, {"owner": self.owner, "seen_at": now, "launch": ""})
        elif by_force or row.owner == self.owner or now > row.seen_at + LEASE_SECONDS:
            self._update(connection, owner=self.owner, seen_at=now)
        else:
            raise Refusal(_TAKEN, status=503)

    def _ours(self, table: Table, **values: Any) -> Any:
        return and_(
            table.c.server == self._server, *(table.c[name] == value for name, value in values.items())
        )

    def _select(self, connection: Connection, table: Table, **values: Any) -> list[dict[str, Any]]:
        return [
            dict(row)
            for row in connection.execute(select(table).where(self._ours(table, **values))).mappings()
        ]

    def _insert(self, connection: Connection, table: Table, *rows: Mapping[str, Any]) -> None:
        if rows:
            connection.execute(insert(table), [{"server": self._server, **row} for row in rows])

    def _update(self, connection: Connection, **values: Any) -> None:
        connection.execute(update(schema.servers).where(self._ours(schema.servers)).values(**values))

    def _delete(self, connection: Connection, *tables: Table, **values: Any) -> None:
        for table in tables:
            connection.execute(delete(table).where(self._ours(table, **values)))
