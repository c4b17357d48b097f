"""Answers the ingresses' calls. Those that wait share one transaction, and so one write to the disk."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from podline.cluster.control.storage.file_store import FileStore
from podline.cluster.control.storage.turns import GROUP_SECONDS, Turns
from podline.cluster.database import batches, conversations, files, jobs, responses, streams
from podline.cluster.database.transaction import Transaction
from podline.cluster.state import storage_calls as calls
from podline.cluster.state.storage_calls import STORAGE_END, Answer, Question
from podline.workers.protocol.link import Link, Listener
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

Transact = Callable[[Callable[[Transaction], Any]], Any]

HANDLERS: dict[type, Callable[[Transaction, Any], Any]] = {
    calls.ReadContext: responses.read_context,
    calls.SaveResponse: responses.save,
    calls.GetResponse: responses.get,
    calls.DeleteResponse: responses.delete,
    calls.CancelResponse: responses.cancel,
    calls.ListInput: responses.list_input,
    calls.FindStream: responses.find_stream,
    calls.ReadEvents: streams.read,
    calls.CreateConversation: conversations.create,
    calls.GetConversation: conversations.get,
    calls.UpdateConversation: conversations.update,
    calls.DeleteConversation: conversations.delete,
    calls.AddItems: conversations.add_items,
    calls.ListItems: conversations.list_items,
    calls.GetItem: conversations.get_item,
    calls.DeleteItem: conversations.delete_item,
    calls.BeginFile: files.begin,
    calls.EndFile: files.end,
    calls.AbandonFile: files.abandon,
    calls.GetFile: files.get,
    calls.ListFiles: files.list_all,
    calls.DeleteFile: files.delete,
    calls.CreateBatch: batches.create,
    calls.GetBatch: batches.get,
    calls.ListBatches: batches.list_all,
    calls.CancelBatch: batches.cancel,
    calls.Claim: jobs.claim,
    calls.Record: jobs.record,
}
_MOVERS = 8  # threads that read and write files
# Their causes name hosts and paths, which are no tenant's business. They go to the log.
_NO_DATABASE = "The database can't be used at the moment."
_NO_FILES = "The file store can't be used at the moment, or has no room."


@dataclass(eq=False)
class _Asked:
    number: int
    call: calls.Call[Any]
    reply: Callable[[Answer], object]
    deadline: float  # after which its caller has been told that it failed
    seconds: float = 0.0  # that it has taken

    def refusal(self, status: int, error: str, parameter: str | None = None) -> Answer:
        return Answer(self.number, b"", status, error, parameter)

    def outcome(self, work: Callable[[], Any]) -> Answer:
        if (start := time.monotonic()) > self.deadline:
            return self.refusal(503, "The storage is too busy.")
        try:
            return Answer(self.number, msgspec.msgpack.encode(work()))
        except Refusal as refusal:
            return self.refusal(refusal.status, str(refusal), refusal.parameter)
        finally:
            self.seconds = time.monotonic() - start


class Service:
    """Each ingress bounds the calls that it has open, so that bounds the queue."""

    def __init__(
        self, host: str, transact: Transact, store: FileStore, note_work: Callable[[], None]
    ) -> None:
        """`note_work` is called when a batch may be due."""
        self._transact, self._store, self._note_work = transact, store, note_work
        self._turns = Turns[_Asked]()
        self._changed, self._is_closed = threading.Condition(), False
        self._links: set[Link[Answer, Question]] = set()
        self._movers = ThreadPoolExecutor(_MOVERS, "files")
        self._fault = ""
        self._listener = Listener(host, STORAGE_END, self._listen)
        self.endpoint = self._listener.endpoint

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._turns or self._is_closed)
                if self._is_closed:
                    return
                group = self._turns.next_group()
            for asked, answer in self._answer(group):
                with self._changed:
                    self._turns.done(asked.call.tenant, asked, asked.seconds)
                asked.reply(answer)
                if _may_move_a_batch(asked.call):
                    self._note_work()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._listener.close()
        for link in list(self._links):
            link.close()

    def _listen(self, link: Link[Answer, Question]) -> None:
        sender = ThreadPoolExecutor(1, "answers")  # An ingress that doesn't read then stalls no other.
        ingress: str | None = None

        def send(answer: Answer) -> None:
            try:
                link.send(answer)
            except OSError:
                link.close()

        def reply(answer: Answer) -> None:
            sender.submit(send, answer)

        def move(asked: _Asked, call: calls.WritePiece | calls.ReadRange) -> None:
            reply(asked.outcome(partial(self._move, call)))

        self._links.add(link)
        try:
            while not self._is_closed:
                number, call, seconds = link.receive(patient=True)
                asked = _Asked(number, call, reply, time.monotonic() + seconds)
                ingress = call.ingress if isinstance(call, calls.Claim) else ingress
                if isinstance(call, calls.WritePiece | calls.ReadRange):
                    self._movers.submit(move, asked, call)
                else:
                    self._enqueue(asked)
        finally:
            self._links.discard(link)
            if ingress:  # Its jobs needn't wait until it has been silent for long.
                self._enqueue(_Asked(0, calls.Claim("", ingress, held=[]), lambda answer: None, math.inf))

    def _enqueue(self, asked: _Asked) -> None:
        with self._changed:
            self._turns.add(asked.call.tenant, asked)
            self._changed.notify()

    def _answer(self, group: list[_Asked]) -> list[tuple[_Asked, Answer]]:
        """As many as there is time for. If one fails, those before it are undone and get another turn."""
        answers: list[Answer] = []
        suspects = list(group)

        def work(transaction: Transaction) -> None:
            deadline = time.monotonic() + GROUP_SECONDS
            for asked in group:
                suspects[:] = [asked]
                answers.append(asked.outcome(partial(HANDLERS[type(asked.call)], transaction, asked.call)))
                if time.monotonic() > deadline:
                    break
            suspects[:] = group[: len(answers)]

        try:
            self._transact(work)
            self._fault = ""
            return list(zip(group, answers, strict=False))
        except Refusal as refusal:
            if str(refusal) != self._fault:
                logger.warning("Responses, files and batches can't be stored: %s", refusal)
            self._fault, status, error = str(refusal), 503, _NO_DATABASE
        except Exception as cause:
            logger.exception("The controller has failed on a call")
            status, error = 500, f"The server failed on this request ({type(cause).__name__})."
        return [(each, each.refusal(status, error)) for each in list(suspects)]

    def _move(self, call: calls.WritePiece | calls.ReadRange) -> bytes | None:
        try:
            if isinstance(call, calls.ReadRange):
                return self._store.read(call.file, call.start, call.end)
            self._store.write(call.file, call.number, call.content)
            return None
        except Exception as error:  # Libraries for credentials raise errors of their own.
            if isinstance(error, FileNotFoundError) and isinstance(call, calls.ReadRange):
                raise Refusal("The file's content is no longer in the file store.", status=404) from None
            logger.warning("The file store can't be used: %r", error)
            raise Refusal(_NO_FILES, status=503) from None


def _may_move_a_batch(call: calls.Call[Any]) -> bool:
    if isinstance(call, calls.Record):
        return any(each.is_final for each in call.results)
    return isinstance(call, calls.CreateBatch | calls.CancelBatch)
