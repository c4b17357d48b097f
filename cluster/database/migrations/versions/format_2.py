"""Adds tenants to a config, and their usage."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "2", "1"


def upgrade() -> None:
    op.add_column("podline_configs", sa.Column("tenants", sa.JSON))
    op.create_table(
        "podline_usage",
        *(
            sa.Column(name, sa.Text, primary_key=True)
            for name in ("server", "day", "tenant", "model", "ingress")
        ),
        *(
            sa.Column(name, sa.BigInteger, nullable=False)
            for name in ("requests", "input_tokens", "cached_tokens", "output_tokens")
        ),
    )
