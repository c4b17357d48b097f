"""Opens a database, and brings it to this release's format."""

import os
import threading
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError

from podline.cluster.database.schema import VERSION_TABLE
from podline.cluster.state.calls import DATABASE_SECONDS
from podline.runner.errors import SetupError

_WAIT_SECONDS = DATABASE_SECONDS // 2
_MIGRATION_LOCK = int.from_bytes(b"podline")
_MIGRATING = threading.Lock()  # Alembic keeps the migration that is running in a global.


def url_for(database: str | None, server: str, folder: str) -> URL:
    """Each server has a default file of its own. A relative path starts from `folder`."""
    if database is None:
        return URL.create("sqlite", database=_default_file(server))
    try:
        url = make_url(database)
    except (ArgumentError, ValueError):
        raise SetupError(
            "--database must be written postgresql://USER@HOST/NAME or sqlite:///PATH."
        ) from None
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername != "sqlite" or url.host or url.database in (None, "", ":memory:"):
        raise SetupError(
            "--database must be postgresql://…, or sqlite:///PATH with three slashes and a file."
        )
    return url.set(database=str(Path(folder, Path(str(url.database)).expanduser())))


def default_file_store(url: URL, server: str) -> str:
    return f"{url.database if url.drivername == 'sqlite' else _default_file(server)}.files"


def _default_file(server: str) -> str:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "podline"
    return str(home / f"{quote(server, safe='@')}.db")


def engine_for(url: URL) -> Engine:
    """A SQLite file is opened anew each time, so that nothing is written to one that has been deleted."""
    if url.drivername != "sqlite":
        limits = {"connect_timeout": str(_WAIT_SECONDS), "tcp_user_timeout": str(1000 * _WAIT_SECONDS)}
        return create_engine(
            url.set(query=limits | dict(url.query)), pool_pre_ping=True, hide_parameters=True
        )
    # With mode=rw, a file that has gone is an error, and not a new database that anyone can read.
    opening = URL.create(
        "sqlite", database=f"file:{quote(str(url.database))}", query={"mode": "rw", "uri": "true"}
    )
    options: dict[str, Any] = {"timeout": _WAIT_SECONDS, "isolation_level": None}
    engine = create_engine(opening, poolclass=NullPool, hide_parameters=True, connect_args=options)
    # Python's driver would begin no transaction before a read or a change of the tables.
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    # Otherwise a deleted response could still be read in the file.
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA secure_delete = ON"))
    return engine


def create_file(url: URL) -> None:
    if url.drivername == "sqlite" and not (path := Path(str(url.database))).exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)


def migrate(connection: Connection) -> None:
    """Within the caller's transaction, so that a migration happens whole or not at all."""
    if connection.dialect.name == "postgresql":  # Two servers may start at once.
        connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
    if inspect(connection).has_table(VERSION_TABLE):
        require_known_format(connection)
    with _MIGRATING:
        command.upgrade(_alembic_config(connection), "head")


def require_known_format(connection: Connection) -> None:
    found = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if found not in (None, *_formats()):
        raise SetupError(
            f"The database has format {found}, from a newer release of Podline, and this one reads up to "
            f"{_formats()[0]}. It is unchanged. Use that release, or another --database."
        )


@cache
def _formats() -> list[str]:
    """From the latest back."""
    return [each.revision for each in ScriptDirectory.from_config(_alembic_config()).walk_revisions()]


def _alembic_config(connection: Connection | None = None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "podline.cluster.database:migrations")
    return config
