"""What a private server and its caller tell each other, as one line of JSON for each message."""

from typing import Any

from msgspec import Struct


class Invocation(Struct):
    """The caller's one message. It has either the words of a command line or the keys of a config."""

    words: list[str] | None = None
    keys: dict[str, Any] | None = None
    describe_only: bool = False  # The server then ends after its `Description`.


class Note(Struct, tag=True):
    text: str


class LaunchFailed(Struct, tag=True):
    cause: str


class Description(Struct, tag=True):
    """Sent once the model's files are known, and before anything starts."""

    made_with: dict[str, str]


class Availability(Struct, tag=True):
    sockets: list[str]  # of the ingresses that can answer now
    requests: int  # under way at once, to keep the ready replicas full


class Ready(Struct, tag=True):
    key: str  # opens every route
    recovery_timeout: float
    max_model_len: int
    default_max_tokens: int | None
    tokenizer: str  # a folder on this host that has its files


Event = Note | LaunchFailed | Description | Availability | Ready
