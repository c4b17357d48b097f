"""Decides when batches' work may be in a step.

Priority gives a live request a batch's slot and pages at once. But it still has to wait for the steps that
are in flight, and those are longer with a batch in them. So the replica keeps an account: a live prompt earns
the batches a tenth of the time that it waits for live work, and costs them the time that it waits for theirs.
While they are in debt and live requests keep coming, they stand still.
"""

import math
from collections.abc import Sequence

from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.scheduler.rank import Rank
from podline.workers.scheduler.request import ENDED, Request

_TOLERANCE = 0.1
_MOST_SECONDS = 0.5  # of credit or of debt
_QUIET_SECONDS = 2  # Live requests that are further apart than this are not waited for.
_CHUNK_SHARE = 8  # Beside live requests, batches' prompts get one in this many of a step's tokens.


class Slack:
    def __init__(self, spec: ReplicaSpec, ranks: Sequence[Rank]) -> None:
        self._ranks, self.whole_step = ranks, spec.limits.step_tokens
        self._chunk = -(-self.whole_step // (_CHUNK_SHARE if spec.options.enable_chunked_prefill else 1))
        self._credit = self._last_result = 0.0
        self._last_arrival = self._expects_live_until = -math.inf
        self._unanswered: list[Request] = []  # live ones that came while there were batches

    @property
    def _has_batches(self) -> bool:
        return any(rank.batched for rank in self._ranks)

    @property
    def is_needed_by_live(self) -> bool:
        """Whether a live request has a prompt to run, or awaits its first token."""
        prompts = (each for rank in self._ranks for each in rank.prompts)
        return any(map(_is_unanswered, self._unanswered)) or not all(each.is_batch for each in prompts)

    def note_arrival(self, request: Request, now: float) -> None:
        if request.is_batch:
            return
        if now < self._last_arrival + _QUIET_SECONDS:
            self._expects_live_until = now + _QUIET_SECONDS
        else:
            self._credit = max(self._credit, 0)
        self._last_arrival = now
        if self._has_batches:
            self._unanswered.append(request)

    def note_result(self, batch_share: float, now: float) -> None:
        """Before the step's tokens are given out. The share is that of its tokens."""
        if self._unanswered:
            self._unanswered = list(filter(_is_unanswered, self._unanswered))
            waited = sum(now - max(each.queued_at, self._last_result) for each in self._unanswered)
            credit = self._credit + waited * (_TOLERANCE * (1 - batch_share) - batch_share)
            self._credit = min(max(credit, -_MOST_SECONDS), _MOST_SECONDS)
        self._last_result = now

    def tokens(self, now: float) -> int:
        """The most that the next step may give to batches' prompts. With 0, their rows sit it out too."""
        if not self._has_batches:
            return self.whole_step
        expects_live = now < self._expects_live_until
        if (expects_live and self._credit < 0) or self.is_needed_by_live:
            return 0
        has_live = any(len(rank.requests) > rank.batched for rank in self._ranks)
        return self._chunk if expects_live or has_live else self.whole_step


def _is_unanswered(request: Request) -> bool:
    return not (request.has_output or request.status is ENDED)
