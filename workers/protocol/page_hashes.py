"""Names pages by what they hold. An ingress and a replica do so alike, and so can speak of the same page."""

import hashlib
from collections import defaultdict

import numpy as np

from podline.runner.config import StageConfig
from podline.workers.protocol.work import Work


class PageHashes(list[bytes]):
    """One for each whole page of a sequence. Each covers its scope, and all tokens and images up to there."""

    def __init__(self, config: StageConfig, work: Work) -> None:
        self._size = size = config.limits.page_size
        self._ahead = bool(config.draft_attentions)  # A drafter's page also depends on the token after it.
        self._scope = hashlib.sha256(work.scope).digest()
        self._images: dict[int, bytes] = defaultdict(bytes)
        for (key, places, _), _ in work.images:
            for page in range(places[0] // size, places[-1] // size + 1):
                self._images[page] += f"{key}@{places[0]};".encode()

    def cover(self, tokens: np.ndarray) -> None:
        """Adds those of the pages that `tokens`, the whole sequence so far, have filled since."""
        size, last = self._size, self[-1] if self else self._scope
        for page in range(len(self), (len(tokens) - self._ahead) // size):
            content = tokens[page * size : (page + 1) * size + self._ahead].tobytes()
            self.append(last := hashlib.sha256(last + content + self._images.get(page, b"")).digest())
