"""Hands out recurrent states, as vLLM's manager of one cache group with a pool of its own.

A state is worth thousands of tokens' keys, so vLLM's own way, in which it is a page like any other, needs
pages that large. Here a page table has a state only where the sequence stands, or where a snapshot is wanted,
and null pages elsewhere. A snapshot that the sequence has passed stays in the prefix cache until evicted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.request import Request

from podline.runner.config import StageConfig
from podline.workers.engine.hooks import hook

_NO_ROOM = 1 << 40  # vLLM adds up what all groups need of its own pool, and then waits or preempts.


@dataclass
class _Sequence:
    known: int  # tokens that settle as they run. After them come drafts, or another replica's part.
    landmarks: set[int]  # the pages whose snapshots another prompt is likely to start from
    passed: int = 0  # pages, whose states it has let go of
    latest: tuple[KVCacheBlock, Any] | None = None  # its last other snapshot, with the hash that it had


class StateManager(SlidingWindowManager):
    """To a look-up a state is a window of two tokens: a hit needs the page just before it, and no other."""

    requests: Mapping[str, Request]  # vLLM tells a manager only their ids.

    @dataclass(frozen=True, slots=True)
    class Params(SlidingWindowManager.Params):
        states: int = 0
        per_sequence: int = 0
        drafts: int = 0
        hands_over: bool = False

    @classmethod
    def layer_for(cls, page: Any, config: StageConfig, pages: int) -> Any:
        return cls.layer_config(
            page,
            sliding_window=2,
            states=config.states_beside(pages),
            per_sequence=config.limits.states_per_sequence,
            drafts=config.drafts,
            hands_over=config.hands_over,
        )

    @classmethod
    @hook(SlidingWindowManager)
    def max_allocated_blocks_per_request(cls, *arguments: Any, **options: Any) -> int:
        return 0

    def __init__(self, group: Any, block_pool: BlockPool, **options: Any) -> None:
        self._params: StateManager.Params = group.manager_config.params
        own = BlockPool(
            self._params.states,
            block_pool.enable_caching,
            block_pool.hash_block_size,
            num_hash_lookahead_tokens=block_pool.num_hash_lookahead_tokens,
        )
        super().__init__(group, block_pool=own, **options)
        self._sequences: dict[str, _Sequence] = {}
        self._unwritten: set[int] = set()  # snapshots that the step being scheduled will store

    @hook(SlidingWindowManager)
    def new_step_starts(self) -> None:
        self._unwritten.clear()

    @hook(SlidingWindowManager)
    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[KVCacheBlock],
        total_computed_tokens: int,
        num_local_computed_tokens: int,
        num_tokens_main_model: int,
        apply_admission_cap: bool = False,
        prefill_end: int = 0,
    ) -> int:
        """A new request leaves room for a whole sequence, so that those which wait can't hold every state."""
        if apply_admission_cap:
            return 0
        if request_id in self._sequences:
            needed = sum(self._next_pages(request_id, num_tokens, num_tokens_main_model))
        elif new_computed_blocks and new_computed_blocks[-1].block_id in self._unwritten:
            return _NO_ROOM  # for one step
        else:
            needed = self._params.per_sequence
        return 0 if needed <= self.block_pool.get_num_free_blocks() else _NO_ROOM

    @hook(SlidingWindowManager)
    def allocate_new_blocks(
        self, request_id: str, num_tokens: int, num_tokens_main_model: int
    ) -> list[KVCacheBlock]:
        table = self.req_to_blocks[request_id]
        if request_id not in self._sequences:
            request, size = self.requests[request_id], self.block_size
            # Where it starts from, where its prompt would be hit, and where it parts from a cached one.
            ends = len(table) * size, request.num_prompt_tokens - 1, request.shared_prefix_boundary
            landmarks = {end // size - 1 for end in ends if self.enable_caching}
            self._sequences[request_id] = _Sequence(request.num_tokens - self._params.hands_over, landmarks)
        new = [
            self.block_pool.get_new_blocks(1)[0] if has_state else self._null_block
            for has_state in self._next_pages(request_id, num_tokens, num_tokens_main_model)
        ]
        table.extend(new)
        return new

    def _next_pages(self, request_id: str, with_lookahead: int, end: int) -> list[bool]:
        """Whether each gets a state. Past the prompt all do, since only the devices know where it stands."""
        sequence, size = self._sequences[request_id], self.block_size
        generates = end >= sequence.known and not self._params.hands_over
        last = (min(end, sequence.known) - 1) // size
        pages = range(len(self.req_to_blocks[request_id]), -(-(with_lookahead if generates else end) // size))
        return [page == last or (generates and page > last) or page in sequence.landmarks for page in pages]

    def _settled(self, sequence: _Sequence, computed: int) -> int:
        """The least that the state has taken in. It lacks the drafts that the last step accepted."""
        past_prompt = 0 if self._params.hands_over else computed - self._params.drafts
        return max(min(computed, sequence.known), past_prompt)

    @hook(SlidingWindowManager)
    def cache_blocks(
        self, request: Request, num_tokens: int, retention_interval: Any = None, **options: Any
    ) -> None:
        sequence, first = (
            self._sequences[request.request_id],
            self.num_cached_block.get(request.request_id, 0),
        )
        settled = max(sequence.known, self._settled(sequence, request.num_tokens - 1))
        super().cache_blocks(request, min(num_tokens, settled), None, **options)
        new = self.req_to_blocks[request.request_id][first : self.num_cached_block.get(request.request_id, 0)]
        self._unwritten.update(state.block_id for state in new if not state.is_null)

    @hook(SlidingWindowManager)
    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        if (sequence := self._sequences.get(request_id)) is None:
            return
        table = self.req_to_blocks[request_id]
        current = (self._settled(sequence, processed_computed_tokens) - 1) // self.block_size
        for page in range(sequence.passed, current):
            state, table[page], sequence.passed = table[page], self._null_block, page + 1
            self.block_pool.free_blocks([state])
            if state.block_hash is not None and page not in sequence.landmarks:
                self._supersede(sequence, state)

    def _supersede(self, sequence: _Sequence, state: KVCacheBlock) -> None:
        """The last snapshot is the next to be evicted, or one long answer would push out everyone else's."""
        if sequence.latest and (old := sequence.latest[0]).block_hash == sequence.latest[1]:
            self.block_pool.touch([old])
            self.block_pool.free_blocks([old], evict_first=True)
        sequence.latest = state, state.block_hash

    @hook(SlidingWindowManager)
    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        self._sequences.pop(request_id, None)
        return super().pop_blocks_for_free(request_id)


def show_requests_to_states(scheduler: Scheduler) -> None:
    for manager in scheduler.kv_cache_manager.coordinator.single_type_managers:
        if isinstance(manager, StateManager):
            manager.requests = scheduler.requests


def usage_of(scheduler: Scheduler) -> float:
    """Of its pages or of its states, whichever are fuller."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    return max(manager.block_pool.get_usage() for manager in managers)
