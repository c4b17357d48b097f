"""A real PostgreSQL server on loopback, which a test can stop and start again."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

from podline.workers.host.address import free_port

PASSWORD = "hunter2"


def _programs():
    """Debian keeps them off PATH."""
    found = [
        *filter(None, [shutil.which("initdb")]),
        *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")),
    ]
    if not found:
        pytest.skip("the database's tests need PostgreSQL: apt-get install postgresql")
    return Path(found[0]).resolve().parent


class Postgres:
    def __init__(self, folder):
        self._folder, self._programs, self._port = folder, _programs(), free_port()
        self._user = "nobody" if os.getuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(folder, self._user)
        (secret := folder / "password").write_text(PASSWORD)
        secret.chmod(0o644)
        self._run(
            "initdb",
            "--no-sync",
            "-U",
            "podline",
            "-A",
            "password",
            "--pwfile",
            secret,
            "-E",
            "UTF8",
            "--no-locale",
        )

    def start(self):
        options = f"-p {self._port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        self._run("pg_ctl", "start", "-o", options, "-l", self._folder / "log")

    def stop(self):
        self._run("pg_ctl", "stop", "-m", "fast")

    @contextlib.contextmanager
    def away(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def new_database(self):
        """Gives its URL."""
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := 'of_' + uuid.uuid4().hex)}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://podline:{PASSWORD}@127.0.0.1:{self._port}/{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._folder / "data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL, timeout=120
        )


@contextlib.contextmanager
def running_postgres():
    """Pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        (server := Postgres(Path(folder))).start()
        try:
            yield server
        finally:
            server.stop()
