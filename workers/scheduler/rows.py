"""The requests that hold a rank's slots, as arrays by slot. A step treats all that decode at once."""

import numpy as np

from podline.runner.config import StageConfig
from podline.workers.protocol.work import COUNT, LOGPROB_COLUMNS, NUMBER
from podline.workers.scheduler.request import Request

NEVER = np.iinfo(np.int32).max


class RowTable:
    """Python looks at a row only when it passes a mark: `room` in a plan, or `watch` in a result."""

    def __init__(self, config: StageConfig) -> None:
        slots = config.limits.slots

        def column(value: int = 0) -> np.ndarray:
            return np.full(slots, value, np.int64)  # NumPy indexes fastest with these.

        self.requests: dict[int, Request] = {}
        self.free = list(reversed(range(slots)))
        self.decoding = 0
        self.since = column(NEVER << 32)  # the step that first ran the request. Earlier ones were another's.
        self.last_vacated = -1  # the step before which a slot was last given up

        # For planning
        self.start = column()  # the position of its next step's token, if all drafts in flight are accepted
        self.last_start = column(-1)  # beyond which it needs no step
        self.room = column()  # the furthest `start` that its pages allow
        self.in_flight = column()  # steps that sample for it
        self.last_step = column(-1)  # of those
        self.turn = column()  # from which its token will have come round to the first stage
        self.is_batch = np.zeros(slots, bool)

        # For results
        self.tokens = np.zeros((slots, config.limits.max_model_len + config.window), np.int32)
        self.length = column()
        self.watch = column()  # the length at which it may end, or has filled a page
        self.drafts = np.full((slots, config.drafts), -1, np.int32)  # that its next step checks
        self.accepted = column()  # drafts, in its last step
        self.client = column()
        self.labels = np.zeros((slots, COUNT), np.int32)  # the first columns of its outputs
        self.masked_from = column(NEVER)  # the first position whose token may need a mask
        self.with_masks = 0  # rows that have a grammar or a thinking budget
        # By token, the rows that it would stop. The last entry is for -1, which stops any.
        self.stoppers = np.zeros(config.model.vocab_size + 1, np.int32)
        self.stoppers[-1] = 1

    def seat(self, request: Request, number: int) -> None:
        work, length = request.work, len(request.tokens)
        request.slot = slot = self.free.pop()
        self.requests[slot] = request
        self.tokens[slot, :length], self.length[slot] = request.tokens, length
        self.in_flight[slot] = self.watch[slot] = self.accepted[slot] = 0
        self.drafts[slot] = -1
        self.client[slot], self.is_batch[slot] = request.key.client, request.is_batch
        self.labels[slot, NUMBER], self.labels[slot, LOGPROB_COLUMNS] = number, work.logprobs
        self._count(request, slot, 1)

    def begin_to_decode(self, request: Request) -> None:
        slot = request.slot
        self.start[slot], self.last_start[slot] = len(request.tokens), request.longest - 2
        self.room[slot] = -1
        self.decoding += 1

    def vacate(self, request: Request, was_decoding: bool, next_step: int) -> None:
        """What steps in flight make for it will be dropped."""
        slot, request.slot = request.slot, -1
        del self.requests[slot]
        self.free.append(slot)
        self.since[slot], self.last_start[slot], self.in_flight[slot] = NEVER << 32, -1, 0
        self.last_vacated = next_step
        self.decoding -= was_decoding
        self._count(request, slot, -1)

    def sequence(self, slot: int) -> np.ndarray:
        return self.tokens[slot, : self.length[slot]]

    def need_masks(self, slots: np.ndarray) -> np.ndarray:
        """In the step that was planned last, whose furthest token is at `start`."""
        return self.start[slots] >= self.masked_from[slots]

    def _count(self, request: Request, slot: int, change: int) -> None:
        work = request.work
        if work.has_masks:
            self.masked_from[slot] = 0 if change > 0 else NEVER
            self.with_masks += change
        for token in (*work.stop_tokens, work.end_token):
            if token is not None:
                self.stoppers[token % len(self.stoppers)] += change
