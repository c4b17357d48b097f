"""`podline serve --config`, as a process that can be changed, killed and started again."""

import contextlib
import subprocess

import psutil
import yaml

from podline.cluster.cli.main import main
from podline.workers.host.address import free_port
from support.clusters.client import Client, eventually
from support.clusters.offline import PODLINE

KEY = "for-admins"


class Command:
    def __init__(self, ours, folder, settings):
        self._ours, self._port, self.console, self.file = (
            ours,
            free_port(),
            folder / "console",
            folder / "next.yaml",
        )
        (config := folder / "first.yaml").write_text(yaml.safe_dump(settings))
        self._words = *PODLINE, "serve", "--config", config, "--port", self._port
        self.url = f"http://127.0.0.1:{self._port}"
        self.admin = Client(self.url, KEY)

    def start(self, *flags):
        with self.console.open("w") as output:
            self.process = self._ours.start(*self._words, *flags, stdout=output, stderr=subprocess.STDOUT)
        eventually(lambda: "\nServing " in self.console.read_text() or self.process.poll() is not None, 400)
        assert self.process.poll() is None, self.console.read_text()

    def kill_all(self):
        """None of them gets to see another's end."""
        members = self._ours.members()
        for action in psutil.Process.suspend, psutil.Process.kill:
            for process in members:
                with contextlib.suppress(psutil.Error):
                    action(process)
        self.process.wait(60)
        self._ours.await_end()

    def processes_of(self, deployment):
        """A process that has just ended has no command line."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if f":podline:{deployment}" in " ".join(process.cmdline()):
                    found.append(process)
        assert found
        return found

    def kill_every(self, deployment):
        for process in self.processes_of(deployment):
            process.kill()

    def apply(self, settings, *flags):
        self.file.write_text(yaml.safe_dump(settings))
        return main(["apply", str(self.file), "--url", self.url, *flags])

    def pids(self):
        return [each["pid"] for each in self.admin.replicas(state="ready")]
