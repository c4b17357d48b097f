"""The kinds of mixer: their sizes, the names of their tensors, and what each keeps of a sequence's past."""

from dataclasses import dataclass
from typing import ClassVar

from podline.runner.kv.spec import CacheSpec, Paged, Recurrent, Shared
from podline.runner.models.rope import Rope


@dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention. A head's query and key have `rope_dim` more numbers."""

    query_rank: int | None
    kv_rank: int
    rope_dim: int
    value_dim: int
    norm_eps: float = 1e-6  # whatever the model's other norms have


@dataclass(frozen=True)
class IndexerConfig:
    """It picks the positions that a token's latent attention reads."""

    heads: int
    head_dim: int
    picks: int
    interleaved: bool  # its RoPE, which needn't be as the attention's is


@dataclass(frozen=True)
class BlockIndexerConfig:
    """For each KV head, it picks the blocks of positions that a token reads."""

    head_dim: int
    block: int
    picks: int
    latest: int  # of those, which are read whatever their scores


@dataclass(frozen=True)
class QueryGrowth:
    """In the n-th stretch of positions, queries are 1 + factor * log(n) times as long."""

    stretch: int
    factor: float
    first_position: int = 0


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    cap: float | None = None  # A score s becomes cap * tanh(s / cap).
    query_growth: QueryGrowth | None = None
    window: int | None = None
    chunked: bool = False  # a token sees only back to the last multiple of `window`
    radius: int | None = None  # In an encoder, a token sees only this many on either side.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    unit_heads: bool = False  # like `qk_norm`, without weights
    norms_by_head: bool = False  # with `qk_norm`: each head has weights of its own
    norm_across_heads: bool = False  # in the place of `qk_norm`, which is for each head
    sinks: bool = False  # each head has a learnt score that takes a share of its attention
    sees_whole_images: bool = False  # an image's tokens also see its later ones
    sees_ahead: bool = False  # a token also sees the later ones of its step
    value_norm: bool = False
    value_dim: int | None = None  # if it is less than `head_dim`. Pages hold values with zeros after them.
    value_gain: float = 1.0
    values_from_keys: bool = False  # one projection gives both
    output_gate: bool = False  # each head's query comes with a gate for its result
    gate: str | None = None  # the name of a projection that gives those gates by itself
    kv_source: int | None = None  # the earlier layer whose pages this one reads, having none of its own
    latent: Latent | None = None
    indexer: IndexerConfig | None = None
    block_indexer: BlockIndexerConfig | None = None
    borrowed_picks: int = 0  # how many positions it reads, if the last layer with an indexer picks them
    name: str = "self_attn"
    output: str = "o_proj"
    norms: tuple[str, str] = ("q_norm", "k_norm")
    fused: str | None = None  # the one tensor that holds the queries', keys' and values' projections
    fused_by_head: bool = False  # in it, each head has its three side by side

    @property
    def picks(self) -> int:
        return self.indexer.picks if self.indexer else self.borrowed_picks

    @property
    def rotary_dim(self) -> int:
        return self.latent.rope_dim if self.latent else int(self.head_dim * self.rope.rotary_share)

    @property
    def adjusts_heads(self) -> bool:
        """Whether anything comes between the projections and RoPE."""
        norms = self.qk_norm or self.unit_heads or self.value_norm
        return bool(norms or self.values_from_keys or self.query_growth or self.rope.interleaved)

    @property
    def compresses_input(self) -> bool:
        """Whether it needs of the hidden states only narrow projections that are the same on each shard."""
        return bool(self.latent and self.latent.query_rank and not self.gate)

    @property
    def pages(self) -> Paged:
        """Those that it reads."""
        if not (latent := self.latent):
            return Paged(self.kv_heads, self.head_dim, window=self.window)
        return Paged(1, latent.kv_rank, latent.rope_dim, self.indexer.head_dim if self.indexer else 0)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        if self.block_indexer:
            return self.pages, Paged(1, 0, index_width=self.block_indexer.head_dim, single=True)
        return (self.pages if self.kv_source is None else Shared(self.kv_source),)

    def parameters(self, hidden_size: int) -> int:
        if not (latent := self.latent):
            heads = self.heads + self.kv_heads * (self.kv_source is None)
            gates = (self.output_gate or bool(self.gate)) * self.heads * self.head_dim
            indexing = (self.kv_heads + 1) * self.block_indexer.head_dim if self.block_indexer else 0
            return hidden_size * (
                heads * (self.head_dim + (self.value_dim or self.head_dim)) + gates + indexing
            )
        queries, index = self.heads * (self.head_dim + latent.rope_dim), self.indexer
        queries += index.heads * index.head_dim if index else 0
        return (
            (latent.query_rank * (hidden_size + queries) if latent.query_rank else hidden_size * queries)
            + hidden_size
            * (latent.kv_rank + latent.rope_dim + (1 + bool(self.gate)) * self.heads * latent.value_dim)
            + latent.kv_rank * self.heads * (self.head_dim + latent.value_dim)
            + (hidden_size * (index.head_dim + index.heads) if index else 0)
        )


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig(AttentionConfig):
    """DeepSeek-V4's: a window of entries that are key and value at once, and older ones compressed."""

    query_rank: int
    groups: int  # of heads. The results of each are narrowed to `group_rank` numbers.
    group_rank: int
    rate: int  # tokens for each compressed entry, or 0 for none. With an indexer, entries overlap by half.

    @property
    def overlaps(self) -> bool:
        return bool(self.indexer)

    @property
    def candidates(self) -> int:
        """The numbers that a token offers to compressed entries and their keys."""
        return bool(self.rate) * (1 + self.overlaps) * (self.head_dim + self._index_dim)

    @property
    def _index_dim(self) -> int:
        return self.indexer.head_dim if self.indexer else 0

    @property
    def pages(self) -> Paged:
        return Paged(1, self.head_dim, window=self.window, single=True)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """Candidates wait at least as long as the window's entries, so that one page table can serve."""
        if not self.rate:
            return (self.pages,)
        wait = self.window and max(self.window, self.rate * (1 + self.overlaps))
        waiting = Paged(1, 2 * self.candidates, window=wait, single=True, exact=True)
        return self.pages, waiting, Paged(1, self.head_dim, 0, self._index_dim, rate=self.rate, single=True)

    def parameters(self, hidden_size: int) -> int:
        heads = self.heads * self.head_dim * (self.query_rank + self.group_rank)
        return heads + self.groups * self.group_rank * hidden_size + self.whole_parameters(hidden_size)

    def whole_parameters(self, hidden_size: int) -> int:
        """Those that every shard holds."""
        indexing = (
            self.indexer.heads * (hidden_size + self.query_rank * self._index_dim) if self.indexer else 0
        )
        return hidden_size * (self.query_rank + self.head_dim + 2 * self.candidates) + indexing


@dataclass(frozen=True)
class RecurrentConfig:
    """A mixer that keeps a state in the place of keys and values."""

    name: ClassVar[str]
    output: ClassVar[str] = "out_proj"

    cache_spec: Recurrent

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return (self.cache_spec,)


@dataclass(frozen=True)
class DeltaNetConfig(RecurrentConfig):
    """Gated DeltaNet: linear attention by the delta rule."""

    name: ClassVar[str] = "linear_attn"

    fused: bool  # The projections are stored as two matrices, with each key head's outputs side by side.

    def parameters(self, hidden_size: int) -> int:
        state = self.cache_spec
        return (
            hidden_size * state.heads * (2 * state.key_dim + state.values_per_key * (3 * state.value_dim + 2))
        )


@dataclass(frozen=True)
class KimiDeltaConfig(RecurrentConfig):
    """Kimi Delta Attention: the delta rule, with a decay for each number of a key."""

    name: ClassVar[str] = "self_attn"
    output: ClassVar[str] = "o_proj"

    full_rank_gate: bool
    least_log_decay: float | None

    def parameters(self, hidden_size: int) -> int:
        heads, size = self.cache_spec.heads, self.cache_spec.key_dim
        whole, low_rank = hidden_size * heads * size, size * (hidden_size + heads * size)
        return 4 * whole + low_rank + (whole if self.full_rank_gate else low_rank) + hidden_size * heads


@dataclass(frozen=True)
class MambaConfig(RecurrentConfig):
    """Mamba-2. The state's heads are its groups, and each of their matrices has `decays` of its heads."""

    name: ClassVar[str] = "mixer"

    bias: bool
    convolution_bias: bool

    def parameters(self, hidden_size: int) -> int:
        state = self.cache_spec
        by_group = 2 * state.key_dim + state.values_per_key * (3 * state.value_dim + state.decays)
        return hidden_size * state.heads * by_group


@dataclass(frozen=True)
class ConvolutionConfig(RecurrentConfig):
    """A short causal convolution between two gates, as in LFM2."""

    name: ClassVar[str] = "conv"

    bias: bool

    def parameters(self, hidden_size: int) -> int:
        return 4 * hidden_size**2


@dataclass(frozen=True)
class NoMixer:
    """In a block that is only an MLP."""

    name: ClassVar[str] = ""
    output: ClassVar[str] = ""
    cache_specs: ClassVar[tuple[CacheSpec, ...]] = ()

    def parameters(self, hidden_size: int) -> int:
        return 0


MixerConfig = AttentionConfig | DeltaNetConfig | KimiDeltaConfig | MambaConfig | ConvolutionConfig | NoMixer
