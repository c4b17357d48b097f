"""Alembic runs this file, with the connection that `migrate` has opened."""

from alembic import context

from podline.cluster.database.schema import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
