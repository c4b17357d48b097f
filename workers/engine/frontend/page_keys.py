"""Names a prompt's pages as the replicas will, so that an ingress can tell who holds them."""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request

from podline.workers.protocol.kv_tiers import page_key


class PageKeys:
    def __init__(self, config: VllmConfig) -> None:
        cache = config.cache_config
        init_none_hash(function := get_hash_fn_by_name(cache.prefix_caching_hash_algo))
        self._hasher = get_request_block_hasher(cache.block_size, function, config.num_hash_lookahead_tokens)
        self._shortest = cache.block_size if cache.enable_prefix_caching else float("inf")
        self._last: tuple[list[int], list[int]] = [], []

    def of(self, request: EngineCoreRequest) -> Sequence[int]:
        if len(prompt := request.prompt_token_ids) < self._shortest:
            return ()
        if prompt is not self._last[0]:  # The choices of one prompt come in a row, and share its list.
            hashes = Request.from_engine_core_request(request, self._hasher).block_hashes
            self._last = prompt, list(map(page_key, hashes))
        return self._last[1]
