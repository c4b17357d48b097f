"""Answers the ingresses' calls. Those that wait share one transaction, and so one write to the disk."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec

from podline.cluster.control.storage.file_store import FileStore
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
_GROUP_SIZE, _GROUP_SECONDS = 256, 0.05
_MOVERS = 8  # threads that read and write files
# Their causes name hosts and paths, which are no tenant's business. They go to the log.
_NO_DATABASE = "The database can't be used at the moment."
_NO_FILES = "The file store can't be used at the moment, or has no room."


class _Asked(NamedTuple):
    question: Question
    reply: Callable[[Answer], object]


class Service:
    """Each ingress bounds the calls that it has open, so that bounds the queue."""

    def __init__(
        self, host: str, transact: Transact, store: FileStore, note_work: Callable[[], None]
    ) -> None:
        """`note_work` is called when a batch may be due."""
        self._transact, self._store, self._note_work = transact, store, note_work
        self._lines: dict[str, deque[_Asked]] = {}  # by tenant, in the order of their turns
        self._changed, self._is_closed = threading.Condition(), False
        self._links: set[Link[Answer, Question]] = set()
        self._movers = ThreadPoolExecutor(_MOVERS, "files")
        self._fault = ""
        self._listener = Listener(host, STORAGE_END, self._listen)
        self.endpoint = self._listener.endpoint

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines or self._is_closed)
                if self._is_closed:
                    return
                rounds = itertools.zip_longest(*self._lines.values())
                group = list(
                    itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), _GROUP_SIZE)
                )
            for asked, answer in self._answer(group):
                question, reply = asked
                with self._changed:
                    (line := self._lines.pop(question.call.tenant)).remove(asked)
                    if line:
                        self._lines[question.call.tenant] = line
                reply(answer)
                if _may_move_a_batch(question.call):
                    self._note_work()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._listener.close()
        for link in list(self._links):
            link.close()

    def _listen(self, link: Link[Answer, Question]) -> None:
        sender, ingress = (
            ThreadPoolExecutor(1, "answers"),
            None,
        )  # One that doesn't read then stalls no other.

        def send(answer: Answer) -> None:
            try:
                link.send(answer)
            except OSError:
                link.close()

        def reply(answer: Answer) -> None:
            sender.submit(send, answer)

        self._links.add(link)
        try:
            while not self._is_closed:
                call = (question := link.receive(patient=True)).call
                ingress = call.ingress if isinstance(call, calls.Claim) else ingress
                if isinstance(call, calls.WritePiece | calls.ReadRange):
                    self._movers.submit(self._move, _Asked(question, reply))
                else:
                    self._enqueue(_Asked(question, reply))
        finally:
            self._links.discard(link)
            if ingress:  # Its jobs needn't wait until it has been silent for long.
                self._enqueue(_Asked(Question(0, calls.Claim("", ingress, held=[])), lambda answer: None))

    def _enqueue(self, asked: _Asked) -> None:
        with self._changed:
            self._lines.setdefault(asked.question.call.tenant, deque()).append(asked)
            self._changed.notify()

    def _answer(self, group: list[_Asked]) -> list[tuple[_Asked, Answer]]:
        """As many as there is time for. If one fails, those before it are undone and get another turn."""
        answers: list[Answer] = []
        running: list[_Asked] = []

        def work(transaction: Transaction) -> None:
            deadline = time.monotonic() + _GROUP_SECONDS
            for asked in group:
                running.append(asked)
                number, call = asked.question
                try:
                    answers.append(
                        Answer(number, msgspec.msgpack.encode(HANDLERS[type(call)](transaction, call)))
                    )
                except Refusal as refusal:
                    answers.append(Answer(number, b"", refusal.status, str(refusal), refusal.parameter))
                running.clear()
                if time.monotonic() > deadline:
                    break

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
        return [(each, Answer(each.question.number, b"", status, error)) for each in running[:] or group]

    def _move(self, asked: _Asked) -> None:
        number, call = asked.question
        try:
            if isinstance(call, calls.ReadRange):
                content = self._store.read(call.file, call.start, call.end)
            else:
                assert isinstance(call, calls.WritePiece)
                self._store.write(call.file, call.number, call.content)
                content = None
            answer = Answer(number, msgspec.msgpack.encode(content))
        except FileNotFoundError:
            answer = Answer(number, b"", 404, "The file's content is no longer in the file store.")
        except OSError as error:
            logger.warning("The file store can't be used: %s", error)
            answer = Answer(number, b"", 503, _NO_FILES)
        asked.reply(answer)


def _may_move_a_batch(call: calls.Call[Any]) -> bool:
    if isinstance(call, calls.Record):
        return any(each.is_final for each in call.results)
    return isinstance(call, calls.CreateBatch | calls.CancelBatch)
