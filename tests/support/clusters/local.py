"""A cluster in this process, with a client for it."""

import contextlib
import os
import signal
import time

from benchmarks.tools.in_process import InProcessCluster
from support.clusters.client import Client, eventually


class LocalCluster(InProcessCluster, Client):
    def __init__(self, settings):
        InProcessCluster.__init__(self, settings)
        Client.__init__(self, self.url, next(iter(self.config.api_key), None))
        self.admin = Client(self.url, self.config.admin_key)
        self._settings = settings

    def another_ingress(self, ingress_id):
        """As a context, which gives a client of that ingress."""
        other = LocalCluster(self._settings)
        other.registry, other.supervisors = self.registry, self.supervisors
        return other.serving(ingress_id)

    def await_statuses(self):
        since = time.monotonic() + 0.05  # A status that arrives before that may be an older one.
        handles = self.model.replicas.connected
        eventually(lambda: all(handle.last_status > since for handle in list(handles.values())))


def local_cluster(settings):
    return LocalCluster(settings).running()


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
