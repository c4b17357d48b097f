"""One sequence on a replica, from its arrival to its end."""

import math
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from podline.runner.batching.plan import Logprobs
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.config.tenant import BATCH_PRIORITY
from podline.workers.protocol.kv_transfer import KVTicket
from podline.workers.protocol.page_hashes import PageHashes
from podline.workers.protocol.replica_messages import Lend, Prefill, Submit

if TYPE_CHECKING:
    from podline.workers.scheduler.kv.cache import PageTable


class RequestStatus(Enum):
    NEW = auto()
    COMPILING = auto()  # its grammar
    WAITING = auto()  # for a slot. It has pages only if they have been loaded for it.
    LOADING = auto()  # its pages, from a tier or another replica
    PREFILLING = auto()  # It has a slot, and some of its known tokens are in no plan yet.
    DECODING = auto()
    ENDED = auto()


NEW, COMPILING, WAITING, LOADING, PREFILLING, DECODING, ENDED = RequestStatus

# Any request can also end. One that goes back to waiting from a slot has been preempted.
_TRANSITIONS = {
    NEW: (COMPILING, WAITING),
    COMPILING: (WAITING,),
    WAITING: (LOADING, PREFILLING),
    LOADING: (WAITING,),
    PREFILLING: (DECODING, WAITING),
    DECODING: (WAITING,),
    ENDED: (),
}


PROBER = -1  # the client that sends the replica's own probes


class RequestKey(NamedTuple):
    """A client is one link from an ingress, or the prober."""

    client: int
    id: str


class Request:
    """Making one hashes its prompt, so that is best done beside the scheduler's thread."""

    def __init__(self, spec: ReplicaSpec, client: int, message: Submit | Prefill | Lend) -> None:
        work, output = message.work, message.earlier_output if isinstance(message, Submit) else ()
        if not isinstance(message, Submit):  # Its prompt is run, or looked up, for another replica.
            work = work.prompt_alone()
        self.key = RequestKey(client, message.request_id)
        self.message, self.work = message, work
        self.status = NEW
        # Those that are known while it has no slot. With one, its output goes on in `RowTable.tokens`.
        self.tokens = np.concatenate([work.prompt, output], dtype=np.int32, casting="unsafe")
        self.longest = min(len(work.prompt) + work.max_tokens, spec.limits.max_model_len)
        self.is_probe, self.is_batch = client == PROBER, work.priority == BATCH_PRIORITY
        self.is_cacheable = spec.options.enable_prefix_caching and not self.is_probe
        self.hashes = PageHashes(spec.last, work)
        self.hash(self.tokens)
        self._page_size = spec.limits.page_size

        # The lowest is preempted last. The second counts arrivals.
        self.seniority: tuple[int, float] = work.priority, 0
        self.goes_ahead = False  # of the tenants that have more here, until it has a token
        self.patient_until = -math.inf  # Before this time it preempts nobody in order to be let in.
        self.rank = self.slot = -1
        self.table: PageTable | None = None
        self.planned = 0  # of `tokens`, those that are cached or in a plan. Without a table it is a guess.
        self.passed_by = 0  # the tokens of later prompts that were let in while it lacked room
        self.ticket: KVTicket | None = None  # for pages that wait on another replica
        self.may_load = True  # until a load has failed
        self.scores: list[Logprobs[np.ndarray]] = []
        self.experts: list[np.ndarray] = []

        self.has_output = bool(output)
        self.queued_at = 0.0
        self.scheduled_at: float | None = None
        self.hit_tokens = self.loaded_tokens = self.cached_tokens = 0
        self.preemptions = 0  # that its client has yet to hear of

    def become(self, status: RequestStatus) -> None:
        assert status is ENDED or status in _TRANSITIONS[self.status], (self.status, status)
        self.status = status

    def hash(self, tokens: np.ndarray) -> None:
        if self.is_cacheable:
            self.hashes.cover(tokens)

    @property
    def call(self) -> tuple[int, int]:
        """The same for all sequences that one call of the API has brought."""
        return self.key.client, self.work.call

    @property
    def scores_prompt(self) -> bool:
        return bool(self.work.prompt_logprobs) and not self.has_output

    @property
    def usable_hashes(self) -> list[bytes]:
        """Of the pages that it needn't compute. Its last token has to be run, and all that it scores."""
        return [] if self.scores_prompt else self.hashes[: (len(self.tokens) - 1) // self._page_size]

    @property
    def unplanned(self) -> int:
        return len(self.tokens) - self.planned
