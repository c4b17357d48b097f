"""The databases of earlier releases, which never change."""

import contextlib
from pathlib import Path

from podline.cluster.database.connection import create_file, engine_for


def load_dump(url, number):
    create_file(url)
    path = Path(__file__).parents[1] / f"cluster/database/format_{number}.{url.get_backend_name()}.sql"
    with contextlib.closing(engine_for(url).raw_connection()) as connection:
        cursor = connection.cursor()
        getattr(cursor, "executescript", cursor.execute)(path.read_text(encoding="utf-8"))
        connection.commit()
