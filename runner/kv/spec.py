"""What a layer keeps of a sequence's past. The pool, the planner and transfers know a layer only by this.

A spec says what an entry holds, how many tokens it stands for, and when it is dead. A layer may have several.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

# The numbers of pages that are copied at once. Any count is a sum of these, so no padding travels.
_CHUNKS = (16, 4, 1)


class Reach(NamedTuple):
    """Which of a sequence's pages its next token reads: all, those of a window, or the latest state."""

    window: int | None = None
    recurrent: bool = False
    rate: int = 1  # tokens for each entry. A page covers as many tokens at any rate, with fewer entries.

    @property
    def keeps_all(self) -> bool:
        return self.window is None and not self.recurrent

    @property
    def kind(self) -> "Reach":
        """Groups of one kind have pages of one size, and share a pool."""
        return self._replace(window=None)

    def first_read(self, position: int) -> int:
        """The earliest position whose page the token at `position` reads."""
        span = 2 if self.recurrent else self.window
        return max(position + 1 - span, 0) if span else 0

    @property
    def chunks(self) -> tuple[int, ...]:
        return (1,) if self.recurrent else _CHUNKS

    def cut(self, pages: range) -> Iterator[range]:
        """Into the sizes that are compiled."""
        for size in self.chunks:
            while len(pages) >= size:
                yield pages[:size]
                pages = pages[size:]


def heads_on(shard: int, shards: int, heads: int) -> range:
    """With more shards than heads, each head is held by several."""
    first = shard * heads // shards
    return range(first, first + max(heads // shards, 1))


@dataclass(frozen=True)
class Paged:
    """For each `rate` tokens, an entry: each head's key and value, a latent and a RoPE key, or a vector."""

    heads: int
    width: int
    rope_width: int = 0  # only beside a latent
    index_width: int = 0  # of an indexer's key, beside a latent or a vector, or alone
    window: int | None = None  # An entry is dead once its tokens are not among this many latest ones.
    rate: int = 1
    single: bool = False  # An entry is one vector.
    exact: bool = False  # It is never held in 8 bits.

    @property
    def reach(self) -> Reach:
        return Reach(self.window, rate=self.rate)

    @property
    def numbers_per_head(self) -> int:
        return self.width + (0 if self.single else self.rope_width or self.width) + self.index_width

    @property
    def has_heads(self) -> bool:
        return not (self.single or self.rope_width)

    @property
    def fold_width(self) -> int:
        """The kernels take powers of two, so a head of 192 is stored as three of 64."""
        return self.width if self.width % 64 else self.width & -self.width

    def splits_over(self, shards: int) -> bool:
        return self.heads % shards == 0 or shards % self.heads == 0


@dataclass(frozen=True)
class Choices(Paged):
    """No layer's own: the experts that each token has chosen in all of them. See runner/routed_experts.py."""


@dataclass(frozen=True)
class Recurrent:
    """For each sequence and key head: a matrix for each of its values, and the convolution's last inputs."""

    heads: int
    values_per_key: int
    key_dim: int  # With 0, there is only the convolution.
    value_dim: int
    taps: int
    decays: int = 1  # that a token has for one matrix

    @property
    def reach(self) -> Reach:
        return Reach(recurrent=True)

    @property
    def numbers_per_head(self) -> int:
        """They are in float32. Where there are matrices, those are nearly all of a state."""
        return self.values_per_key * (self.key_dim or self.taps) * self.value_dim

    def splits_over(self, shards: int) -> bool:
        return self.heads % shards == 0


@dataclass(frozen=True)
class Shared:
    """Nothing: the layer reads the pages of an earlier one."""

    source: int


Kept = Paged | Recurrent
CacheSpec = Kept | Shared


def numbers_on_device(spec: Kept, shards: int) -> int:
    """For one token, which has its share of an entry, or for one state."""
    return -(-len(heads_on(0, shards, spec.heads)) * spec.numbers_per_head // spec.reach.rate)
