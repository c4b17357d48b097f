"""A model in the terms that the layers use. Each file in `families/` reads a config.json into these."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from podline.runner.kv.spec import CacheSpec, Paged, Recurrent, Shared
from podline.runner.loading.naming import Naming
from podline.runner.loading.quantization import Quantization
from podline.runner.models.rope import Rope
from podline.runner.pooling.config import EncoderConfig, Pooling
from podline.runner.vision.config import VisionConfig

Json = Mapping[str, Any]
Activation = Literal["silu", "gelu_pytorch_tanh", "gelu", "relu2"]


@dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention. A head's query and key have `rope_dim` more numbers."""

    query_rank: int | None
    kv_rank: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class IndexerConfig:
    """It picks the positions that a token's latent attention reads."""

    heads: int
    head_dim: int
    picks: int
    interleaved: bool  # its RoPE, which needn't be as the attention's is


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
    value_norm: bool = False
    values_from_keys: bool = False  # one projection gives both
    output_gate: bool = False  # each head's query comes with a gate for its result
    kv_source: int | None = None  # the earlier layer whose pages this one reads, having none of its own
    latent: Latent | None = None
    indexer: IndexerConfig | None = None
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
        """Whether all that it needs of the hidden states is one narrow projection, the same on each shard."""
        return bool(self.latent and self.latent.query_rank and not self.indexer)

    @property
    def pages(self) -> Paged:
        """Those that it reads."""
        if not (latent := self.latent):
            return Paged(self.kv_heads, self.head_dim, window=self.window)
        return Paged(1, latent.kv_rank, latent.rope_dim, self.indexer.head_dim if self.indexer else 0)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return (self.pages if self.kv_source is None else Shared(self.kv_source),)

    def parameters(self, hidden_size: int) -> int:
        if not (latent := self.latent):
            heads = (2 + self.output_gate) * self.heads + 2 * self.kv_heads * (self.kv_source is None)
            return hidden_size * heads * self.head_dim
        queries, index = self.heads * (self.head_dim + latent.rope_dim), self.indexer
        queries += index.heads * index.head_dim if index else 0
        return (
            (latent.query_rank * (hidden_size + queries) if latent.query_rank else hidden_size * queries)
            + hidden_size * (latent.kv_rank + latent.rope_dim + self.heads * latent.value_dim)
            + latent.kv_rank * self.heads * (self.head_dim + latent.value_dim)
            + (hidden_size * (index.head_dim + index.heads) if index else 0)
        )


@dataclass(frozen=True)
class DeltaNetConfig:
    """Gated DeltaNet: linear attention, which keeps a state in the place of keys and values."""

    name: ClassVar[str] = "linear_attn"
    output: ClassVar[str] = "out_proj"

    cache_spec: Recurrent
    fused: bool  # The projections are stored as two matrices, with each key head's outputs side by side.

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return (self.cache_spec,)

    def parameters(self, hidden_size: int) -> int:
        state = self.cache_spec
        return (
            hidden_size * state.heads * (2 * state.key_dim + state.values_per_key * (3 * state.value_dim + 2))
        )


@dataclass(frozen=True)
class ConvolutionConfig:
    """A short causal convolution between two gates, as in LFM2."""

    name: ClassVar[str] = "conv"
    output: ClassVar[str] = "out_proj"

    cache_spec: Recurrent
    bias: bool

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return (self.cache_spec,)

    def parameters(self, hidden_size: int) -> int:
        return 4 * hidden_size**2


MixerConfig = AttentionConfig | DeltaNetConfig | ConvolutionConfig


@dataclass(frozen=True)
class Experts:
    """Each token goes to `chosen` experts, from the `chosen_groups` best of `groups` equal groups."""

    count: int
    chosen: int
    normalize: bool  # the chosen experts' weights, so that they add up to 1
    gain: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    shared_size: int = 0  # of an MLP that every token passes too
    shared_name: str = "shared_experts"
    shared_gate: bool = False  # by which each token weighs that MLP, as in Qwen
    router: str = "gate"
    # The name of a learnt bias that steers the choice. With one, a group counts by its two best experts.
    correction: str | None = None
    correction_is_row: bool = False  # of a matrix that has no other
    weighs_input: bool = False  # The one chosen expert's share multiplies its input, and not its result.
    clamp: tuple[float, float] | None = None  # the slope and the limit of gpt-oss's activation
    apart: bool = False  # from the shared MLP, as in Gemma 4: each has its own norms, and the router too

    def are_sent_tokens(self, tp: int, dp: int) -> bool:
        """With expert parallelism: whether an all-to-all sends less than giving all devices all tokens.

        A rank's shards get its tokens in any case, if they share an MLP.
        """
        devices = tp * dp
        return self.chosen * (devices - 1) / devices < devices - (tp if self.shared_size else 1)


@dataclass(frozen=True)
class MlpConfig:
    size: int  # of each expert, if there are any
    activation: Activation = "silu"
    bias: bool = False  # with experts, in their router too
    experts: Experts | None = None
    name: str = "mlp"
    gated: bool = True
    # Of only two in a gated MLP, the first has the gates and then the values. An expert's has them in turn.
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

    def parameters(self, hidden_size: int, tokens: float = float("inf")) -> int:
        """Those that a step of this many tokens reads, if every expert is as likely as the others."""
        if not (experts := self.experts):
            return (2 + self.gated) * hidden_size * self.size
        used = experts.count * (1 - (1 - experts.chosen / experts.count) ** tokens)
        return round(hidden_size * (3 * (used * self.size + experts.shared_size) + experts.count))


@dataclass(frozen=True)
class BlockConfig:
    attention: MixerConfig
    mlp: MlpConfig


@dataclass(frozen=True)
class Wiring:
    """How a block's mixer and MLP meet the residual stream. The norms are given by their names."""

    before_mixer: str | None = "input_layernorm"
    before_mlp: str | None = "post_attention_layernorm"
    after_mixer: str | None = None
    after_mlp: str | None = None
    gain: float = 1.0  # of what each adds
    parallel: bool = False  # the MLP reads the block's input, as the mixer does


@dataclass(frozen=True)
class Names:
    """Of the decoder's parts, after its prefix."""

    embedding: str = "embed_tokens"
    blocks: str = "layers"
    norm: str = "norm"
    positions: str = "wpe"


@dataclass(frozen=True)
class MtpConfig:
    """A checkpoint's own head for multi-token prediction, and the names of its parts."""

    attention: AttentionConfig
    mlp: MlpConfig
    block: str
    projection: str
    token_norm: str
    hidden_norm: str
    norm: str


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    blocks: tuple[BlockConfig, ...]
    hidden_size: int
    vocab_size: int
    norm_eps: float
    context_length: int
    longest_context: int  # that --max-model-len may ask for
    tied_embeddings: bool
    prefix: str = "model"  # of the decoder's tensors in the checkpoint
    head: str = "lm_head"
    names: Names = Names()
    spare_tensors: tuple[str, ...] = ()  # patterns for those that a checkpoint may hold in vain
    naming: Naming = field(default_factory=Naming)
    quantization: Quantization | None = None
    # What `quantized_matrices` finds in the checkpoint. It is None if there are no weights to look at.
    quantized: tuple[tuple[str, int], ...] | None = None
    transposed_experts: bool = False  # whether a stack has its inputs first, where its shape doesn't tell
    norm: Literal["rms", "layer", "layer_without_bias"] = "rms"
    norm_offset: float = 0.0  # added to every norm's weight
    wiring: Wiring = Wiring()
    learnt_positions: int = 0  # rows of a table that is added to the embedding
    embedding_gain: float = 1.0
    block_gains: bool = False  # each block multiplies its output by a stored number
    block_input_size: int = 0  # of an embedding of the token that each block gets for itself
    image_input_token: int = 0  # the token whose embedding that is within an image
    logit_gain: float = 1.0
    logit_cap: float | None = None
    vision: VisionConfig | None = None
    mtp: MtpConfig | None = None  # A checkpoint may still lack its tensors.
    encoder: EncoderConfig | None = None
    pooling: Pooling | None = None  # With it, the model generates nothing.

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def task(self) -> str:
        """vLLM's name for it."""
        return self.pooling.task if self.pooling else "generate"

    @property
    def purpose(self) -> str:
        """The task, but "score" for a classifier with one label, since only that can rerank."""
        has_one_output = self.pooling and self.pooling.width(self.hidden_size) == 1
        return "score" if self.task == "classify" and has_one_output else self.task

    @property
    def block_prefix(self) -> str:
        return f"{self.prefix}.{self.encoder.blocks if self.encoder else self.names.blocks}"

    @property
    def embedding(self) -> str:
        return f"{self.prefix}.{self.names.embedding}"

    def picks_into(self, layer: int) -> int:
        """How many positions for each token this layer needs from those before it."""
        mixer = self.blocks[layer].attention if layer < self.layers else None
        return mixer.borrowed_picks if isinstance(mixer, AttentionConfig) else 0

    @property
    def takes_whole_prompts(self) -> bool:
        """Whether a prompt must lie within one step, none of it cached."""
        return bool(self.encoder or (self.pooling and self.pooling.modes != ("LAST",)))

    @cached_property
    def attentions(self) -> list[AttentionConfig]:
        """Of the blocks that have softmax attention."""
        return [block.attention for block in self.blocks if isinstance(block.attention, AttentionConfig)]

    @cached_property
    def cache_specs(self) -> list[CacheSpec]:
        return [spec for block in self.blocks for spec in block.attention.cache_specs]

    def first_spec(self, layer: int) -> int:
        """Where the layer's own begin in `cache_specs`."""
        return sum(len(block.attention.cache_specs) for block in self.blocks[:layer])

    @property
    def heads(self) -> int:
        return self.attentions[0].heads

    @property
    def kv_heads(self) -> int:
        return self.attentions[0].pages.heads

    @property
    def widest_window(self) -> int | None:
        windows = [attention.window for attention in self.attentions]
        return None if None in windows else max(filter(None, windows))

    @property
    def sees_whole_images(self) -> bool:
        """If so, no step may end within an image."""
        return bool(self.vision) and any(attention.sees_whole_images for attention in self.attentions)

    @property
    def vocabulary_tensors(self) -> tuple[str, str]:
        return f"{self.embedding}.weight", f"{self.head}.weight"

    @property
    def tied_tensors(self) -> tuple[str, str] | None:
        """A checkpoint may hold either or both. If they differ, each is used, as in transformers."""
        return self.vocabulary_tensors if self.tied_embeddings else None

    @property
    def head_parameters(self) -> int:
        return 0 if self.pooling else self.hidden_size * self.vocab_size

    def format_of(self, module: str) -> Quantization | None:
        """Of a module in a block, or None if it is plain."""
        if not (quantization := self.quantization):
            return None
        if self.quantized is None:
            return quantization if quantization.covers(module) else None
        key = self.naming.matrix_key(module)
        place = bisect_left(self.quantized, (key,))
        found = [index for own, index in self.quantized[place : place + 1] if own == key]
        return quantization.formats[found[0]] if found else None

    def parameters(self, layers: range, tokens: float = float("inf")) -> int:
        """Of these layers' matrices: all of them, or those that a step of `tokens` reads."""
        blocks, size = self.blocks[layers.start : layers.stop], self.hidden_size
        return sum(block.attention.parameters(size) + block.mlp.parameters(size, tokens) for block in blocks)

    def with_attentions(self, change: Callable[[AttentionConfig], AttentionConfig]) -> "ModelConfig":
        blocks = (
            replace(b, attention=change(b.attention)) if isinstance(b.attention, AttentionConfig) else b
            for b in self.blocks
        )
        return replace(self, blocks=tuple(blocks))

    def limited_to(self, length: int) -> "ModelConfig":
        """With the RoPE for this length, and without the windows that no sequence of it outgrows."""

        def limit(each: AttentionConfig) -> AttentionConfig:
            window = each.window if (each.window or length) < length else None
            return replace(each, window=window, rope=each.rope.reaching(length))

        return self.with_attentions(limit)
