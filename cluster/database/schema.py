"""The tables as they are today. A change here needs a migration, and a test compares the two."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

VERSION_TABLE = "podline_format"

STORAGE_FORMAT = 3

metadata = MetaData()

# During an upgrade, a running release goes on storing for its tenants unless a migration has raised this.
storage_format = Table("podline_storage_format", metadata, Column("number", Integer, primary_key=True))


def _table(name: str, *columns: Column) -> Table:
    """Several servers can share one database, and each reads only the rows with its own name."""
    return Table(f"podline_{name}", metadata, Column("server", Text, primary_key=True), *columns)


def _of_a_base() -> list[Column]:
    return [Column("model", Text, primary_key=True), Column("base", Text, primary_key=True)]


servers = _table(
    "servers",
    Column("owner", Text, nullable=False),  # the run that may write
    Column("seen_at", Double, nullable=False),
    Column("launch", Text, nullable=False),  # the digest of the launch that gets `config` back
    Column("config", Integer),  # the last that was acknowledged
)
configs = _table(
    "configs",
    Column("number", Integer, primary_key=True),
    Column("previous", Integer),
    Column("revisions", JSON, nullable=False),  # pairs of a model and a number, in the config's order
    Column("created_at", Double, nullable=False),
    Column("tenants", JSON),  # as they are written in a config
)
revisions = _table(
    "revisions",
    Column("model", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("release", Text, nullable=False),
    Column("build", Text, nullable=False),
    *(Column(name, JSON, nullable=False) for name in ("settings", "files", "adapters", "chips")),
)
tunings = _table(
    "tunings",
    *_of_a_base(),
    Column("owner", Text, nullable=False),  # the last run that served it, whose orderly end deletes it
    Column("modules", JSON, nullable=False),
)
adapters = _table(
    "adapters",
    *_of_a_base(),
    Column("name", Text, primary_key=True),
    Column("source", JSON, nullable=False),
    Column("digest", Text, nullable=False),
    Column("base_model_name", Text),
)
weights = _table(
    "weights",
    *_of_a_base(),
    Column("version", Integer, nullable=False),
    Column("source", JSON, nullable=False),
)
usage = _table(
    "usage",
    *(Column(name, Text, primary_key=True) for name in ("day", "tenant", "model", "ingress")),
    *(
        Column(name, BigInteger, nullable=False)
        for name in ("requests", "input_tokens", "cached_tokens", "output_tokens")
    ),
)


def _required(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _index(table: Table, names: str) -> None:
    columns = names.split()
    Index(f"{table.name}_by_{'_'.join(columns)}", table.c.server, *(table.c[name] for name in columns))


# Clients' text is kept as the bytes of its JSON, since PostgreSQL's own types take no NUL.
responses = _table(
    "responses",
    Column("key", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("id", Text),  # Like `document` and `saved_at`, it is gone when only later responses need the row.
    Column("parent", Text),
    Column("conversation", Text),
    Column("conversation_end", Integer),  # It was given the items before this position.
    Column("status", Text),  # only of a background response
    Column("last_event", Integer),  # once that has ended
    Column("saved_at", Double),
    Column("document", LargeBinary),
    *_required(LargeBinary, "output input"),
)
events = _table(
    "events",
    Column("key", Text, primary_key=True),
    Column("last", Integer, primary_key=True),  # the number of the row's last event
    *_required(LargeBinary, "content pieces"),
)
conversations = _table(
    "conversations",
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    *_required(Double, "created_at saved_at"),
    *_required(Integer, "end length size"),  # the next position, and its items' count and bytes
    Column("metadata", LargeBinary, nullable=False),
)
items = _table(
    "items",
    Column("conversation", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    *_required(Text, "tenant id"),
    Column("document", LargeBinary, nullable=False),
)
files = _table(
    "files",
    Column("id", Text, primary_key=True),
    *_required(Text, "tenant purpose"),
    Column("size", BigInteger, nullable=False),
    *_required(Double, "created_at expires_at"),
    Column("name", LargeBinary),  # only from the end of its upload until it is deleted
)
batches = _table(
    "batches",
    Column("id", Text, primary_key=True),
    *_required(Text, "tenant status input_file"),
    *_required(Integer, "input_size output_seconds total completed failed"),
    *_required(Double, "expires_at due_at"),  # The second is when the controller next has to see to it.
    Column("ended_at", Double),
    Column("document", LargeBinary, nullable=False),
)
batch_rows = _table(
    "batch_rows",
    Column("batch", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("has_failed", Boolean, nullable=False),
    Column("text", LargeBinary, nullable=False),
)
jobs = _table(
    "jobs",
    Column("id", Text, primary_key=True),
    *_required(Text, "subject tenant weights"),  # The first is its response's key, or its batch's id.
    Column("is_part", Boolean, nullable=False),
    Column("owner", Text),  # an ingress
    Column("attempt", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("task", LargeBinary, nullable=False),
)
workers = _table(
    "workers", Column("ingress", Text, primary_key=True), Column("seen_at", Double, nullable=False)
)

for _indexed, _all_names in {
    responses: ("tenant id key", "parent", "saved_at"),
    conversations: ("saved_at",),
    items: ("tenant id conversation",),
    files: ("tenant id", "expires_at"),
    batches: ("tenant id", "due_at", "status id", "input_file"),
    jobs: ("subject owner id", "owner is_part id", "is_part tenant", "is_part created_at"),
}.items():
    for _names in _all_names:
        _index(_indexed, _names)
