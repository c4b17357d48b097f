"""Which of the input's lines have their rows. It holds eleven bytes for each line."""

from array import array
from collections.abc import Iterable, Iterator
from typing import IO

from podline.cluster.batch.files import explained
from podline.cluster.batch.lines import BatchRequest, Fault, Line, Parser, read_lines
from podline.cluster.batch.rows import differences, read_receipt
from podline.runner.errors import SetupError

_ADVICE = "A batch file is UTF-8 text with one JSON object on each line."
_SIGNATURES = {
    b"\xff\xfe\0\0": "UTF-32 text",
    b"\0\0\xfe\xff": "UTF-32 text",
    b"\xff\xfe": "UTF-16 text",
    b"\xfe\xff": "UTF-16 text",
    b"{\0": "UTF-16 or UTF-32 text",
    b"\0{": "UTF-16 text",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\3\4": "a zip archive",
    b"PAR1": "a Parquet file",
}


class Ledger:
    def __init__(self, file: IO[bytes], name: str) -> None:
        """Reads the whole input once, and refuses one that is wholly wrong."""
        self._file, self._name = file, name
        self._digests = array("Q")
        self._is_request, self._has_id = bytearray(), bytearray()
        self._survey()
        self._is_done = bytearray(len(self._digests))
        self.total, self.done, self.failed = len(self._digests), 0, 0
        self.made_with: dict[str, str] = {}  # what its rows, old and new, agree in

    @property
    def needs_model(self) -> bool:
        return any(request > done for request, done in zip(self._is_request, self._is_done, strict=True))

    def take_in(self, rows: Iterable[bytes], output: str) -> None:
        """The rows of earlier runs."""
        for number, text in enumerate(rows, 1):
            if not text.strip():
                continue
            if (receipt := read_receipt(text)) is None:
                problem = "is not a result of `podline run-batch`"
            elif receipt.position >= self.total or self._digests[receipt.position] != receipt.digest:
                problem = f"answers a line that {self._name} doesn't have, or no longer has in that place"
            elif self._is_done[receipt.position]:
                problem = "repeats an earlier row"
            elif receipt.has_id and not self._has_id[receipt.position]:
                problem = f"has a custom_id that an earlier line of {self._name} has since been given"
            elif self.made_with and receipt.made_with and differences(self.made_with, receipt.made_with):
                problem = "was made with another model, or other flags, than those before it"
            else:
                self.made_with |= receipt.made_with or {}
                self.enter(receipt.position, receipt.has_failed)
                continue
            raise SetupError(
                f"{output} holds something other than this input's results: its line {number} {problem}. "
                "Nothing was changed. Choose another output, or delete this one."
            )

    def enter(self, position: int, has_failed: bool) -> None:
        self._is_done[position] = True
        self.done += 1
        self.failed += has_failed

    def remaining(self) -> Iterator[tuple[Line, BatchRequest | Fault]]:
        """Reads the input again. Lines that have been added since are left for the next run."""
        changed = SetupError(f"{self._name} has changed while the batch was running.")
        lines, parser = self._lines(), Parser()
        for digest in self._digests:
            if (line := next(lines, None)) is None or line.digest != digest:
                raise changed
            parsed = parser.parse(line)
            if not self._is_done[line.position]:
                yield line, parsed

    def _lines(self) -> Iterator[Line]:
        with explained(f"read {self._name}"):
            self._file.seek(0)
            yield from read_lines(self._file)

    def _survey(self) -> None:
        parser = Parser()
        first: tuple[Line, BatchRequest | Fault] | None = None
        for line in self._lines():
            parsed = parser.parse(line)
            if first is None:
                first = line, parsed
                if kind := next((k for start, k in _SIGNATURES.items() if line.text.startswith(start)), None):
                    raise SetupError(f"{self._name} is {kind}. {_ADVICE}")
            self._digests.append(line.digest)
            self._is_request.append(isinstance(parsed, BatchRequest))
            self._has_id.append(parsed.custom_id is not None)
        if first is None:
            raise SetupError(f"{self._name} is empty. {_ADVICE}")
        if _is_one_array(first[0], line):
            raise SetupError(f"{self._name} is a JSON array. {_ADVICE} `jq -c '.[]'` converts it.")
        if not any(self._has_id) and isinstance(fault := first[1], Fault):
            raise SetupError(
                f"No line of {self._name} is a request. Line {first[0].number}: {fault.message} {_ADVICE}"
            )


def _is_one_array(first: Line, last: Line) -> bool:
    """An array's last item has no comma after it, and so may pass for a request."""
    if not first.text.startswith(b"["):
        return False
    if first is last:
        return first.is_too_long or first.text.endswith(b"]")
    return last.text.endswith(b"]") and not first.text.endswith(b"]")
