"""`podline run-batch`: finds the lines that have no row yet, and starts the model only if they need it."""

import contextlib
import itertools
import signal
from collections.abc import Iterator, Sequence
from types import FrameType

from podline.cluster.batch.files import FileOutput, is_same_file, open_input
from podline.cluster.batch.ledger import Ledger
from podline.cluster.batch.lines import BatchRequest, Fault, Line
from podline.cluster.batch.object_output import ObjectOutput
from podline.cluster.batch.objects import open_object
from podline.cluster.batch.progress import say, showing_progress
from podline.cluster.batch.rows import Row, answer_row, differences, fault_row
from podline.cluster.offline.client import Client, ServerLost
from podline.cluster.offline.messages import Invocation
from podline.cluster.offline.process import ServerProcess
from podline.runner.errors import SetupError
from podline.workers.sources.source import is_url

SOME_FAILED = 2

# Read `earlier_rows` to its end before the first `write`, and `finish` once every line has its row.
Output = FileOutput | ObjectOutput


class _Stopped(KeyboardInterrupt):
    """Its argument is the signal's number."""


class _Mismatch(SetupError):
    """The same command would not resume."""


def run_batch(
    source: str, target: str, flags: Sequence[str], max_inflight: int | None, spool_folder: str | None
) -> int:
    if source == target or is_same_file(source, target):
        raise SetupError(f"The output {target} is the input itself. Choose another output.")
    with (
        _stopping_on_signals(),
        open_object(source) if is_url(source) else open_input(source, spool_folder) as file,
    ):
        ledger = Ledger(file, source)
        with contextlib.closing(ObjectOutput(target) if is_url(target) else FileOutput(target)) as output:
            kept_in = f"{target} (with {target}.parts/)" if is_url(target) else target
            ledger.take_in(output.earlier_rows(), kept_in)
            if ledger.done:
                say(f"{kept_in} already has {ledger.done:,} of {ledger.total:,} rows")
            try:
                _fill(ledger, output, kept_in, flags, max_inflight)
                output.finish()
            except _Mismatch:
                raise
            except (SetupError, ServerLost) as error:
                raise SetupError(f"{error}\n{_unfinished(ledger)}" if ledger.done else str(error)) from None
            except KeyboardInterrupt as stop:
                say(_unfinished(ledger))
                return 128 + (stop.args[0] if isinstance(stop, _Stopped) else signal.SIGINT)
    succeeded = ledger.total - ledger.failed
    print(f"{target} has all {ledger.total:,} rows: {succeeded:,} succeeded, {ledger.failed:,} failed.")
    return SOME_FAILED if ledger.failed else 0


def _fill(ledger: Ledger, output: Output, name: str, flags: Sequence[str], max_inflight: int | None) -> None:
    lines = ledger.remaining() if ledger.done < ledger.total else iter(())
    lines = itertools.chain(list(itertools.islice(lines, 1)), lines)  # No chip waits while rows are skipped.
    if ledger.needs_model or ledger.made_with:  # Even a finished output mustn't pass for another model's.
        invocation = Invocation(words=list(flags), describe_only=not ledger.needs_model)
        with contextlib.closing(ServerProcess(invocation, say)) as server:
            if ledger.made_with and (changes := differences(ledger.made_with, server.made_with)):
                raise _Mismatch(
                    f"The rows in {name} were made with other settings: {'; '.join(changes)}. "
                    "Nothing was changed. Run with the same ones, or choose another output."
                )
            if ledger.needs_model:
                ledger.made_with = server.made_with
                return answer_lines(lines, ledger, output, Client(server, max_inflight))
    for line, fault in lines:
        assert isinstance(fault, Fault)
        _keep(fault_row(line, fault), ledger, output)
    return None


def answer_lines(
    lines: Iterator[tuple[Line, BatchRequest | Fault]], ledger: Ledger, output: Output, client: Client
) -> None:
    async def answer(item: tuple[Line, BatchRequest | Fault]) -> None:
        line, parsed = item
        if isinstance(parsed, Fault):
            _keep(fault_row(line, parsed), ledger, output)
        else:
            reply = await client.post(parsed.route, parsed.body)
            _keep(answer_row(line, parsed, reply, ledger.made_with), ledger, output)

    with showing_progress(ledger):
        client.run(client.for_each(lines, answer, size_of=lambda item: len(item[0].text)))


def _keep(row: Row, ledger: Ledger, output: Output) -> None:
    output.write(row.text)
    ledger.enter(row.position, row.has_failed)


def _unfinished(ledger: Ledger) -> str:
    done = f"{ledger.done:,} of {ledger.total:,} rows"
    return f"Stopped after {done}, of which {ledger.failed:,} failed. The same command resumes."


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """As on Ctrl-C, so that rows which are still in memory reach an object store. nohup is respected."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise _Stopped(number)

    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
