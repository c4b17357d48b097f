"""The first format."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "1", None


def upgrade() -> None:
    def key(name: str, kind: type = sa.Text) -> sa.Column:
        return sa.Column(name, kind, primary_key=True)

    def value(name: str, kind: type = sa.Text, nullable: bool = False) -> sa.Column:
        return sa.Column(name, kind, nullable=nullable)

    def tuning() -> list[sa.Column]:
        return [key("server"), key("model"), key("base")]

    op.create_table(
        "podline_servers",
        key("server"),
        value("owner"),
        value("seen_at", sa.Double),
        value("launch"),
        value("config", sa.Integer, nullable=True),
    )
    op.create_table(
        "podline_configs",
        key("server"),
        key("number", sa.Integer),
        value("previous", sa.Integer, nullable=True),
        value("revisions", sa.JSON),
        value("created_at", sa.Double),
    )
    op.create_table(
        "podline_revisions",
        key("server"),
        key("model"),
        key("number", sa.Integer),
        value("release"),
        value("build"),
        *(value(name, sa.JSON) for name in ("settings", "files", "adapters", "chips")),
    )
    op.create_table("podline_tunings", *tuning(), value("owner"), value("modules", sa.JSON))
    op.create_table(
        "podline_adapters",
        *tuning(),
        key("name"),
        value("source", sa.JSON),
        value("digest"),
        value("base_model_name", nullable=True),
    )
    op.create_table("podline_weights", *tuning(), value("version", sa.Integer), value("source", sa.JSON))
