"""What an ingress asks a replica to compute, and what comes of it. Neither holds anything of vLLM's."""

from enum import StrEnum
from typing import NamedTuple

import msgspec
import numpy as np

from podline.runner.batching.plan import Logprobs, PlacedImage, Sampling


class Image(NamedTuple):
    placed: PlacedImage
    pixels: np.ndarray


class Repetition(NamedTuple):
    """An answer stops once it ends in that many copies of a pattern of one of these lengths."""

    lengths: range
    copies: int


class Marker(NamedTuple):
    text: str
    tokens: tuple[int, ...]


class ThinkingBudget(NamedTuple):
    """Once that many tokens have followed a start marker with no end among them, the ending is forced."""

    tokens: int
    start: Marker
    end: Marker
    ending: tuple[int, ...]  # The end marker, perhaps after a phrase that leads up to it.
    other_ends: tuple[int, ...] = ()  # Each ends the reasoning too, as the start of a tool call may.


class PoolingOptions(NamedTuple):
    dimensions: int | None = None
    use_activation: bool = True
    unpooled: int = 0  # first tokens that pooling leaves out


class Work(msgspec.Struct, frozen=True, omit_defaults=True):
    """One sequence: its prompt, and all that decides how it goes on."""

    prompt: np.ndarray
    max_tokens: int = 1
    sampling: Sampling = Sampling()
    end_token: int | None = None
    stop_tokens: tuple[int, ...] = ()
    repetition: Repetition | None = None
    logprobs: int = 0  # columns for each token: its own, and then the best ones
    prompt_logprobs: int = 0  # likewise
    grammar: bytes | None = None  # Only `workers/engine` can read it.
    thinking: ThinkingBudget | None = None
    constraints: str = ""  # The options to blame if they leave no token.
    pooling: PoolingOptions | None = None
    images: tuple[Image, ...] = ()
    adapter: int = 0
    # Only sequences with the same one share pages. It stands for the adapter, the salt and the tenant.
    scope: bytes = b""
    priority: int = 0  # The lowest goes first.
    call: int = 0  # The sequences that one call of the API has brought share this number.
    tenant: str = ""

    @property
    def has_masks(self) -> bool:
        return self.grammar is not None or self.thinking is not None

    def prompt_alone(self) -> "Work":
        """It fills the same pages, and ends with one token that nobody reads."""
        kept = "images", "adapter", "scope", "priority", "call", "tenant"
        return Work(self.prompt, **{name: getattr(self, name) for name in kept})


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    REPETITION = "repetition"


class Start(NamedTuple):
    """How a prompt was run. Times are by the replica's monotonic clock."""

    queued_at: float
    scheduled_at: float
    hit_tokens: int  # from the devices' prefix cache
    loaded_tokens: int  # from a tier or another replica
    cached_tokens: int  # that no replica had to compute for this request
    kept_tokens: int  # that are now in the prefix cache
    scores: Logprobs[np.ndarray] | None = None
    experts: np.ndarray | None = None  # [tokens, layers, choices], up to its last token


class Remark(NamedTuple):
    """What there is to say of a row besides its tokens. Most rows of most steps have none."""

    start: Start | None = None
    preemptions: int = 0  # since its last remark
    finish: Finish | None = None
    stop_token: int | None = None
    vector: np.ndarray | None = None


# The columns of `Outputs.table`. A row's tokens begin at the last, and its count says how many are real.
NUMBER, LOGPROB_COLUMNS, COUNT, TOKENS = range(4)


class Outputs(NamedTuple):
    """What one step has made for an ingress's requests, which are known by the numbers that it gave them."""

    time: float
    weights_version: int
    table: np.ndarray
    remarks: dict[int, Remark]  # by number
    logprobs: Logprobs[np.ndarray] | None = None  # [rows, window, columns], if any row has asked
    experts: np.ndarray | None = None  # likewise, as `Samples.experts`
    weights_label: str = ""


class Levels(NamedTuple):
    running: int = 0
    waiting: int = 0  # for room
    deferred: int = 0  # waiting for a grammar or for pages
    to_load: int = 0
    loading: int = 0
    loaded: int = 0
    kv_usage: float = 0.0


class Tally(msgspec.Struct):
    """What has happened since the last one."""

    preemptions: int = 0
    queried_tokens: int = 0
    hit_tokens: int = 0
    tokens_queried_elsewhere: int = 0
    loaded_tokens: int = 0
    # At index n, the rows of steps that had n drafts, and those that accepted n.
    drafted: list[int] = []
    accepted: list[int] = []


class Figures(NamedTuple):
    """For the `vllm:*` series. A replica sends them to one ingress, so that they are counted once."""

    levels: Levels
    tally: Tally
