"""One ingress's requests on one replica, and how many of them a newcomer would go ahead of there.

That follows the replica's scheduler, which runs the shortest prompt first, preempts for an urgent request,
and takes slots from a call that holds more than a quarter of them, or from a tenant for one that is owed.
"""

import bisect
from collections import Counter
from collections.abc import Iterator

from podline.workers.protocol.replica_messages import Job
from podline.workers.scheduler.counting import count_in

_LONGER = 2  # Beside a prompt, another is long if it has more than this many times its tokens.


class Backlog:
    def __init__(self, slots: int) -> None:
        self._fair_share = max(slots // 4, 1)
        self._jobs: dict[str, Job] = {}
        self.batched = 0  # These yield to all others, and nothing below counts them.
        self._priorities: Counter[int] = Counter()
        self._calls: Counter[int] = Counter()
        self._tenants: Counter[str] = Counter()
        self._crowding = 0  # the sequences that calls have beyond a fair share
        # The tokens of each prompt that has yet to be computed: by request, in order, and added up.
        self._prompts: dict[str, int] = {}
        self._lengths: list[int] = []
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._jobs)

    @property
    def live(self) -> int:
        return len(self._jobs) - self.batched

    def add(self, job: Job, tokens: int) -> None:
        self._jobs[job.id] = job
        self._count(job, 1)
        if tokens and not job.is_batch:
            self._prompts[job.id] = tokens
            bisect.insort(self._lengths, tokens)
            self.tokens += tokens

    def note_computed(self, request_id: str) -> None:
        if tokens := self._prompts.pop(request_id, 0):
            del self._lengths[bisect.bisect_left(self._lengths, tokens)]
            self.tokens -= tokens

    def remove(self, request_id: str) -> None:
        self.note_computed(request_id)
        self._count(self._jobs.pop(request_id), -1)

    def _count(self, job: Job, change: int) -> None:
        if job.is_batch:
            self.batched += change
            return
        self._crowding += change * (self._calls[job.call] + (change > 0) > self._fair_share)
        count_in(self._priorities, job.priority, change)
        count_in(self._calls, job.call, change)
        count_in(self._tenants, job.tenant.name, change)

    def less_urgent_than(self, job: Job) -> int:
        return sum(count for priority, count in self._priorities.items() if priority > job.priority)

    def yielding_to(self, job: Job, length: int, is_owed: bool) -> int:
        """At least this many live ones would let a request with a prompt of this length go first."""
        if job.priority > max(self._priorities, default=job.priority):
            return 0
        own = self._tenants[job.tenant.name]
        if is_owed and max(self._tenants.values(), default=0) > max(own + 1, self.live // 4):
            return self.live - own
        long = len(self._lengths) - bisect.bisect(self._lengths, _LONGER * length)
        return max(self.less_urgent_than(job), long, 0 if job.call in self._calls else self._crowding)

    def tokens_beside(self, length: int) -> int:
        """What is left to compute of the prompts that aren't long beside one of this length."""
        return sum(self._lengths[: bisect.bisect(self._lengths, _LONGER * length)])
