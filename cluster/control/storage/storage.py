"""The service, and the chores beside it. Two controllers may do these at once."""

import logging
import threading
import time
from functools import partial

from podline.cluster.control.launch import Launch
from podline.cluster.control.storage.batch_steps import BatchSteps
from podline.cluster.control.storage.file_store import FileStore
from podline.cluster.control.storage.service import Service
from podline.cluster.database import batches, conversations, files, jobs, responses
from podline.cluster.database.store import Database
from podline.cluster.database.transaction import Transaction
from podline.workers.host.background import Background
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

_CHORE_SECONDS, _RETRY_SECONDS = 2, 10
_FILING_SECONDS = 86400  # after a batch's window, for its files to be written


class Storage:
    def __init__(self, host: str, launch: Launch, database: Database) -> None:
        config = launch.config
        self._transact = partial(database.for_tenants, 86400 * config.response_retention)
        self._store = FileStore(config.file_store or database.default_file_store, launch.folder)
        self._steps, self._silence = BatchSteps(self._transact, self._store), config.failure_timeout
        self._closed, self._has_work = threading.Event(), threading.Event()
        self._service = Service(host, self._transact, self._store, self._has_work.set)
        self.endpoint, self._last_tenant = self._service.endpoint, ""

    def start(self, background: Background) -> None:
        background.start("storage", self._service.run)
        background.start("sweeper", self._sweep)
        background.start("batches", self._see_to_files)

    def close(self) -> None:
        self._closed.set()
        self._has_work.set()
        self._service.close()

    def _sweep(self) -> None:
        reachable_since, has_more = time.monotonic(), False

        def sweep(t: Transaction) -> bool:
            # While the controller or the database was away, no ingress could be heard.
            if time.monotonic() > reachable_since + self._silence:
                jobs.release_silent(t, self._silence)
            return responses.sweep(t) | conversations.sweep(t) | jobs.fail_overdue(t)

        while not self._closed.wait(0 if has_more else _CHORE_SECONDS):
            try:
                has_more = self._transact(sweep)
            except Refusal:
                reachable_since, has_more = time.monotonic(), False

    def _see_to_files(self) -> None:
        """On a thread of its own, since a large file takes long."""
        while not self._closed.is_set():
            self._has_work.clear()
            try:
                if self._step_a_batch() | self._erase_files():
                    continue
            except Refusal:  # The service reports the database's faults.
                pass
            except Exception as error:  # Libraries for credentials raise errors of their own.
                logger.warning("The file store can't be used: %r", error)
                self._closed.wait(_RETRY_SECONDS)
            self._has_work.wait(_CHORE_SECONDS)

    def _step_a_batch(self) -> bool:
        if (batch := self._transact(lambda t: batches.next_due(t, self._last_tenant))) is None:
            return False
        self._last_tenant = batch.tenant
        try:
            self._steps.take(batch)
        except Exception as error:  # One batch must hold up no other, whatever is wrong with it.
            is_expected = isinstance(error, OSError | Refusal)
            logger.warning("%s has to wait: %s", batch.id, error, exc_info=not is_expected)
            if batch.ended_at is None and time.time() > batch.expires_at + _FILING_SECONDS:
                self._steps.fail(batch, "server_error", "The batch's files could not be read or written.")
            self._transact(lambda t: batches.put_off(t, batch, _RETRY_SECONDS))
        return True

    def _erase_files(self) -> bool:
        for name in (spent := self._transact(files.spent)):
            self._store.erase(name)
            self._transact(partial(files.forget, name=name))
        return bool(spent)
