"""What an ingress can ask of the controller's storage. Many calls at once share one lasting link.

A call's parameter is the type of its result. One that gives `bytes` gives the JSON that the API answers with,
unless it says otherwise.
"""

from typing import TYPE_CHECKING, ClassVar, NamedTuple, Union

import msgspec

from podline.workers.protocol.codec import Codec
from podline.workers.protocol.link import Wire

PIECE_BYTES = 4 << 20  # Files are kept in pieces of this size, which is a part of the stored format.
FILE_SECONDS = 30 * 86400


class Call[Result](msgspec.Struct, tag=True, array_like=True):
    tenant: str  # whose objects it sees. Each has a share of the time, as has each name that is no tenant's.
    is_repeatable: ClassVar[bool] = True


class Paging(NamedTuple):
    after: str | None
    limit: int
    is_ascending: bool


# Responses


class Context(NamedTuple):
    history: bytes = b"[]"
    parent: str | None = None  # the key of the previous response
    conversation_end: int | None = None  # the position of the conversation's next item
    referenced: dict[str, bytes] | None = None


class ReadContext(Call[Context]):
    previous: str | None = None
    conversation: str | None = None
    references: tuple[str, ...] = ()


class SaveResponse(Call[None]):
    key: str
    id: str | None  # Without one, only its conversation keeps anything.
    parent: str | None
    conversation: str | None
    conversation_end: int | None
    input: bytes  # without the history
    document: bytes
    task: bytes | None = None  # of one that has yet to run, in the background


class GetResponse(Call[bytes]):
    id: str


class DeleteResponse(Call[bytes]):
    id: str
    is_repeatable = False


class CancelResponse(Call[bytes]):
    id: str


class ListInput(Call[bytes]):
    id: str
    paging: Paging


class FindStream(Call[str]):
    """Gives the response's key."""

    id: str


class News(NamedTuple):
    events: bytes
    last: int  # the number of the last event that the reader then has
    has_ended: bool


class ReadEvents(Call[list[News | None]]):
    """For all readers of one ingress. None stands for a response that has been deleted."""

    cursors: list[tuple[str, int]]  # each a key, and the last number that its reader has


# Conversations


class CreateConversation(Call[bytes]):
    id: str
    metadata: bytes
    items: bytes


class GetConversation(Call[bytes]):
    id: str


class UpdateConversation(Call[bytes]):
    id: str
    metadata: bytes


class DeleteConversation(Call[bytes]):
    id: str
    is_repeatable = False


class AddItems(Call[bytes]):
    conversation: str
    items: bytes
    is_repeatable = False


class ListItems(Call[bytes]):
    conversation: str
    paging: Paging


class GetItem(Call[bytes]):
    conversation: str
    id: str


class DeleteItem(Call[bytes]):
    conversation: str
    id: str
    is_repeatable = False


# Files


class BeginFile(Call[None]):
    """So that its pieces are found and deleted if it never ends."""

    id: str


class WritePiece(Call[None]):
    file: str
    number: int
    content: bytes


class EndFile(Call[bytes]):
    id: str
    name: str
    purpose: str
    size: int
    seconds: int


class AbandonFile(Call[None]):
    id: str


class ReadRange(Call[bytes]):
    """Gives those bytes of a file that the caller has found."""

    file: str
    start: int
    end: int


class GetFile(Call[bytes]):
    id: str


class ListFiles(Call[bytes]):
    purpose: str | None
    paging: Paging


class DeleteFile(Call[bytes]):
    id: str
    is_repeatable = False


# Batches


class CreateBatch(Call[bytes]):
    id: str
    input_file: str
    fields: bytes  # that it shows as they were given
    window_seconds: int
    output_seconds: int


class GetBatch(Call[bytes]):
    id: str


class ListBatches(Call[bytes]):
    paging: Paging


class CancelBatch(Call[bytes]):
    id: str


# Jobs: the background responses and the parts of batches that ingresses run


class Ticket(NamedTuple):
    """Each claim has the next attempt, and only the latest may write."""

    job: str
    attempt: int


class ResponseJob(NamedTuple):
    ticket: Ticket  # Its job is the response's key.
    tenant: str
    task: bytes
    weights: str  # that its pieces come from
    events: bytes
    pieces: bytes


class Span(msgspec.Struct):
    """A run of a batch's lines. It is stored as JSON."""

    file: str
    endpoint: str
    start: int
    end: int
    number: int  # of the lines before it, blank ones too
    position: int  # of its first line
    count: int


class PartJob(NamedTuple):
    ticket: Ticket
    tenant: str
    batch: str
    span: Span
    done: list[int]  # the positions that have their rows


class Claimed(NamedTuple):
    lost: list[Ticket]
    responses: list[ResponseJob]
    parts: list[PartJob]


class Claim(Call[Claimed]):
    """It also tells that the ingress lives, and gives back the jobs that it no longer lists."""

    ingress: str
    held: list[Ticket]
    most_responses: int = 0
    most_parts: int = 0
    busy: tuple[str, ...] = ()  # the batches of which it has lines that are yet to start


class Advance(NamedTuple):
    """What a background response has gained."""

    ticket: Ticket
    weights: str
    last: int  # the number of the last of its events
    events: bytes
    pieces: bytes  # all that those events come from
    document: bytes | None = None  # if its status has changed
    failure: tuple[str, int] | None = None  # a message and a status


class Results(NamedTuple):
    ticket: Ticket
    rows: list[tuple[int, bytes, bool]]  # each with its position, and whether it has failed
    is_final: bool


class Record(Call[list[Ticket]]):
    """Gives the tickets that no longer hold."""

    advances: list[Advance]
    results: list[Results]


if TYPE_CHECKING:
    AnyCall = Call
else:
    AnyCall = Union[*Call.__subclasses__()]


class Question(NamedTuple):
    number: int
    call: AnyCall
    seconds: float  # within which it has to begin


class Answer(NamedTuple):
    number: int
    result: bytes = b""  # as MessagePack
    status: int = 200  # as in HTTP
    error: str = ""
    parameter: str | None = None


ASKING_END = Wire[Question, Answer](Codec(Question), Codec(Answer))
STORAGE_END = ASKING_END.other_end()
