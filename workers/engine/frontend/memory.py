"""An ingress builds a front end for every revision, for years, and each has tokenizers of 100 MiB or more."""

import contextlib
import gc
import itertools

from vllm.tokenizers.registry import cached_get_tokenizer
from vllm.utils import func_utils

from podline.workers.host.heap import lasting_objects

_builds = itertools.count()


def room_for_a_front_end() -> contextlib.AbstractContextManager[None]:
    """The first one brings imports, which last. Any other first frees those that have been shut down."""
    if not next(_builds):
        return lasting_objects()
    # Both caches keep tokenizers alive, and the first would not see that a folder's files have changed.
    cached_get_tokenizer.cache_clear()
    func_utils._supports_kw.cache_clear()
    gc.collect()  # A tokenizer is one object in a cycle, and its size does not hasten a collection.
    return contextlib.nullcontext()
