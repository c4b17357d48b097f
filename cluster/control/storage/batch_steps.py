"""What a batch needs before and after its lines are run. A step can be repeated, so a kill does no harm."""

import contextlib
from collections.abc import Iterator
from typing import IO

from podline.cluster.batch.ledger import Ledger
from podline.cluster.batch.lines import MAX_LINE_BYTES, BatchRequest, Fault, Parser, read_lines
from podline.cluster.batch.rows import Row, fault_row
from podline.cluster.control.storage.batch_usage import BatchUsage
from podline.cluster.control.storage.file_store import FileStore
from podline.cluster.control.storage.service import Transact
from podline.cluster.database import batches, files
from podline.cluster.database.transaction import Found, Transaction
from podline.cluster.state.items import new_key
from podline.cluster.state.storage_calls import PIECE_BYTES, AbandonFile, EndFile, Span
from podline.runner.errors import SetupError

MOST_LINES = 500_000
_PART_LINES, _PART_BYTES = 128, 1 << 20
_FAULTS_AT_ONCE = 1000
_NOT_RUN = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this line had its answer."),
    "expired": ("batch_expired", "The batch's completion window ended before this line had its answer."),
}


class BatchSteps:
    def __init__(self, transact: Transact, store: FileStore) -> None:
        self._transact, self._store = transact, store

    def take(self, batch: Found) -> None:
        """The next step of one that is due."""
        if batch.ended_at is not None:
            self._transact(lambda t: batches.tidy(t, batch))
        elif batch.status == "validating":
            self._validate(batch)
        elif batch.status == "in_progress":
            self._transact(lambda t: batches.move(t, batch, "finalizing"))
        elif batch.total:
            self._assemble(batch)
        else:
            self._transact(lambda t: batches.finish(t, batch, "cancelled", (0, 0)))

    def fail(self, batch: Found, code: str, message: str) -> None:
        errors = {"object": "list", "data": [{"code": code, "message": message, "line": None, "param": None}]}
        self._transact(lambda t: batches.finish(t, batch, "failed", (0, 0), errors=errors))

    def _validate(self, batch: Found) -> None:
        """As in `run-batch`, a file that is wholly wrong is refused, and a wrong line only gets its row."""
        endpoint, faults, model = batches.endpoint_of(batch), list[Row](), None
        with self._store.open(batch.input_file, batch.input_size) as file:
            if isinstance(ledger := _survey(file), str):
                return self.fail(batch, "invalid_file", ledger)
            spans, number = [span := Span(batch.input_file, endpoint, 0, 0, 0, 0, 0)], 0
            for line, parsed in ledger.remaining():
                if span.count == _PART_LINES or span.end - span.start > _PART_BYTES:
                    spans.append(
                        span := Span(span.file, endpoint, span.end, span.end, number, line.position, 0)
                    )
                end, number = file.tell(), line.number
                if isinstance(parsed := _checked(parsed, endpoint, end - span.end), Fault):
                    faults.append(fault_row(line, parsed))
                elif model is None and isinstance(parsed.model, str):
                    model = parsed.model[:256]
                if isinstance(parsed, Fault) and end - span.end > _PART_BYTES:  # No ingress needs to read it.
                    spans.append(span := Span(span.file, endpoint, end, end, number, line.position + 1, 0))
                else:
                    span.end, span.count = end, span.count + 1
                if len(faults) == _FAULTS_AT_ONCE or line.position == ledger.total - 1:
                    self._transact(lambda t: batches.add_rows(t, batch.id, faults))
                    faults.clear()
        spans = [each for each in spans if each.count]
        return self._transact(lambda t: batches.start(t, batch, spans, ledger.total, model))

    def _assemble(self, batch: Found) -> None:
        outputs = answers, errors = [
            _Output(batch, kind, self._transact, self._store) for kind in ("output", "error")
        ]
        has_row, usage = bytearray(batch.total), BatchUsage()
        for row in self._rows_of(batch):
            has_row[row.position] = True
            outputs[row.has_failed].write(row.text)
            usage.add(row.text)
        status = "cancelled" if batch.status == "cancelling" else "completed" if all(has_row) else "expired"
        if not all(has_row):  # If the input has been lost, the rows that there are still come back.
            with (
                contextlib.suppress(FileNotFoundError),
                self._store.open(batch.input_file, batch.input_size) as file,
            ):
                parser = Parser()
                for line in read_lines(file):
                    if not has_row[line.position]:
                        errors.write(
                            fault_row(line, Fault(parser.parse(line).custom_id, *_NOT_RUN[status])).text
                        )
        for output in outputs:
            output.flush()

        def finish(t: Transaction) -> None:
            fields = {"output_file_id": answers.id, "error_file_id": errors.id, "usage": usage.as_json()}
            is_ours = batches.finish(t, batch, status, (answers.rows, errors.rows), **fields)
            for output in outputs:
                output.end(t, is_wanted=is_ours)

        self._transact(finish)

    def _rows_of(self, batch: Found) -> Iterator[Found]:
        after = -1
        while rows := self._transact(lambda t, after=after: batches.rows_after(t, batch.id, after)):  # type: ignore[misc]
            yield from rows
            after = rows[-1].position


def _survey(file: IO[bytes]) -> Ledger | str:
    """Or why the file is refused. A store that is only away is no reason."""
    try:
        if sum(piece.count(b"\n") for piece in iter(lambda: file.read(PIECE_BYTES), b"")) > MOST_LINES:
            return f"The file has more than {MOST_LINES:,} lines."
        return Ledger(file, "The file")
    except FileNotFoundError:
        return "The file's content is no longer in the file store."
    except SetupError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        return str(error)


def _checked(parsed: BatchRequest | Fault, endpoint: str, size: int) -> BatchRequest | Fault:
    if isinstance(parsed, BatchRequest) and parsed.route != endpoint:
        return Fault(parsed.custom_id, "invalid_url", f"Its url is not the batch's endpoint, {endpoint}.")
    if isinstance(parsed, BatchRequest) and size > MAX_LINE_BYTES + _PART_BYTES:
        message = f"With the blank lines before it, it is longer than {MAX_LINE_BYTES >> 20} MiB."
        return Fault(parsed.custom_id, "line_too_long", message)
    return parsed


class _Output:
    """One of a batch's two files. It exists only if it gets a row."""

    def __init__(self, batch: Found, kind: str, transact: Transact, store: FileStore) -> None:
        self._batch, self._kind, self._transact, self._store = batch, kind, transact, store
        self._unwritten, self._size = bytearray(), 0
        self.id: str | None = None
        self.rows = 0

    def write(self, row: bytes) -> None:
        if self.id is None:
            self.id = name = f"file-{new_key()}"
            self._transact(lambda t: files.reserve(t, self._batch.tenant, name))
        self._unwritten += row
        self.rows += 1
        while len(self._unwritten) >= PIECE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.id and (piece := bytes(self._unwritten[:PIECE_BYTES])):
            self._store.write(self.id, self._size // PIECE_BYTES, piece)
            self._size += len(piece)
            del self._unwritten[:PIECE_BYTES]

    def end(self, t: Transaction, is_wanted: bool) -> None:
        batch, name = self._batch, f"{self._batch.id}_{self._kind}.jsonl"
        if self.id and is_wanted:
            files.end(
                t, EndFile(batch.tenant, self.id, name, "batch_output", self._size, batch.output_seconds)
            )
        elif self.id:
            files.abandon(t, AbandonFile(batch.tenant, self.id))
