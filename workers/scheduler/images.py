"""The books on the first stage's cache of encoded images, and the limits that images put on a chunk."""

from collections import OrderedDict
from collections.abc import Iterator

from podline.runner.batching.plan import Encoding
from podline.runner.config import StageConfig
from podline.runner.vision.config import Idefics3Vision
from podline.workers.protocol.work import Image
from podline.workers.scheduler.request import Request

# On a CPU, one tile takes as long as hundreds of decode steps.
STEPS_BETWEEN_TILES = 64


class ImageCache:
    """A request holds an image from the first step that reads it until the last has been planned."""

    def __init__(self, rank: int, config: StageConfig, is_slow: bool) -> None:
        vision = config.model.vision
        self._rank = rank
        self._free = config.limits.image_tokens
        self._are_whole = bool(config.limits.whole_image_tokens)  # An image's tokens see each other.
        self._takes_whole_prompts = config.model.takes_whole_prompts
        self._is_slow = is_slow and not self._takes_whole_prompts
        self._tile = (
            vision.tile_side**2 // vision.patches_per_token if isinstance(vision, Idefics3Vision) else None
        )
        self._next_turn = 0
        self._sizes: OrderedDict[str, int] = OrderedDict()  # from the least recently used
        self._held: dict[Request, set[str]] = {}
        self._unsent: dict[str, Image] = {}
        self._freed: list[str] = []

    def limit(self, request: Request, end: int, step: int, may_wait: bool) -> int:
        """How far towards `end` the request's chunk can go. The images up to there get their room."""
        start = request.planned
        for image in _within(request, start, end):
            first, last = _span(image)
            if self._is_slow:  # A stage encodes only what a step reads, so the step ends with one piece.
                if may_wait and step < self._next_turn and (self._tile or first >= start):
                    return max(first, start)
                end = min(end, last, max(first, start) + (self._tile or last))
            if (self._are_whole and end < last) or not self._hold(request, image):
                if self._takes_whole_prompts:  # Two that each held a part would wait for each other.
                    self.release(request)
                    return start
                return max(first, start)
            if self._is_slow:
                break
        return end

    def note_planned(self, request: Request, end: int, step: int) -> None:
        start, unfinished = request.planned, set()
        for image in _within(request, start, end):
            first, last = _span(image)
            if self._tile or first >= start:
                self._next_turn = step + STEPS_BETWEEN_TILES
            if last > end:
                unfinished.add(image.placed.key)
        self._held[request] = unfinished

    def release(self, request: Request) -> None:
        self._held.pop(request, None)

    def take_work(self) -> tuple[list[tuple[int, str]], list[Encoding]]:
        """What the first stage is to free, and then to encode."""
        freed = [(self._rank, key) for key in self._freed]
        encodings = [
            Encoding(self._rank, key, each.pixels, each.placed.grid) for key, each in self._unsent.items()
        ]
        self._freed, self._unsent = [], {}
        return freed, encodings

    def clear(self) -> None:
        for key in list(self._sizes):
            self._evict(key)

    def _hold(self, request: Request, image: Image) -> bool:
        key, size = image.placed.key, len(image.placed.places)
        if key not in self._sizes:
            in_use = set().union(*self._held.values())
            unused = [each for each in self._sizes if each not in in_use]
            if size > self._free + sum(map(self._sizes.__getitem__, unused)):
                return False
            while size > self._free:
                self._evict(unused.pop(0))
            self._sizes[key], self._unsent[key] = size, image
            self._free -= size
        self._sizes.move_to_end(key)
        self._held.setdefault(request, set()).add(key)
        return True

    def _evict(self, key: str) -> None:
        self._free += self._sizes.pop(key)
        if not self._unsent.pop(key, None):
            self._freed.append(key)


def _span(image: Image) -> tuple[int, int]:
    return int(image.placed.places[0]), int(image.placed.places[-1]) + 1


def _within(request: Request, start: int, end: int) -> Iterator[Image]:
    return (image for image in request.work.images if _span(image)[0] < end and _span(image)[1] > start)
