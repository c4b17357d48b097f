"""The tables as they are today. A change here needs a migration, and a test compares the two."""

from sqlalchemy import JSON, BigInteger, Column, Double, Integer, MetaData, Table, Text

VERSION_TABLE = "podline_format"

metadata = MetaData()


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
