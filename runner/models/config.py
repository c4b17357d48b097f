"""A model in the terms that the layers use. Each file in `families/` reads a config.json into these."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from podline.runner.kv.spec import CacheSpec, Paged
from podline.runner.loading.naming import Naming
from podline.runner.loading.quantization import Quantization
from podline.runner.models.gating import Gating
from podline.runner.models.mixer_config import AttentionConfig, MixerConfig
from podline.runner.pooling.config import EncoderConfig, Pooling
from podline.runner.vision.config import VisionConfig

Json = Mapping[str, Any]
Activation = Literal["silu", "gelu_pytorch_tanh", "gelu", "relu2"]


@dataclass(frozen=True)
class LatentExperts:
    """The experts take and give vectors of `size`. The names are of what leads there and back."""

    size: int
    down: str
    up: str
    norm: str | None = None


@dataclass(frozen=True)
class Experts:
    """Each token goes to `chosen` experts, from the `chosen_groups` best of `groups` equal groups."""

    count: int
    chosen: int
    normalize: bool  # the chosen experts' weights, so that they add up to 1
    gain: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    hash_table: str | None = None  # the name of one that gives each token's experts by its id
    latent: LatentExperts | None = None
    shared_size: int = 0  # of an MLP that every token passes too
    shared_name: str = "shared_experts"
    shared_projections: tuple[str, ...] = ()  # if they aren't named as the experts' are
    shared_gate: bool = False  # by which each token weighs that MLP, as in Qwen
    router: str = "gate"
    # The name of a learnt bias that steers the choice. With one, a group counts by its two best experts.
    correction: str | None = None
    correction_is_row: bool = False  # of a matrix that has no other
    weighs_input: bool = False  # The one chosen expert's share multiplies its input, and not its result.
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
    gating: Gating | None = None  # in the place of `activation` and a product
    # Of only two in a gated MLP, the first has the gates and then the values. An expert's has them in turn.
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

    @property
    def shared(self) -> "MlpConfig":
        """What every token passes: all of it, or the MLP beside the experts."""
        if not (experts := self.experts):
            return self
        projections = experts.shared_projections or self.projections
        name = self.name if experts.apart else f"{self.name}.{experts.shared_name}"
        return replace(self, size=experts.shared_size, experts=None, name=name, projections=projections)

    def width(self, hidden_size: int) -> int:
        """Of what an expert takes and gives."""
        return self.experts.latent.size if self.experts and self.experts.latent else hidden_size

    def expert_parameters(self, hidden_size: int) -> int:
        return (2 + self.gated) * self.width(hidden_size) * self.size

    def parameters(self, hidden_size: int, tokens: float = float("inf")) -> int:
        """Those that a step of this many tokens reads, if every expert is as likely as the others."""
        if not (experts := self.experts):
            return self.expert_parameters(hidden_size)
        used = experts.count * (1 - (1 - experts.chosen / experts.count) ** tokens)
        routing = hidden_size * (experts.count + 2 * self.width(hidden_size) * bool(experts.latent))
        return (
            round(used * self.expert_parameters(hidden_size)) + self.shared.parameters(hidden_size) + routing
        )


NO_MLP = MlpConfig(0)  # in a block that is only a mixer


@dataclass(frozen=True)
class BlockConfig:
    attention: MixerConfig
    mlp: MlpConfig
    starts_stream: bool = False  # see `AttentionResiduals`


@dataclass(frozen=True)
class HyperConnections:
    """Each mixer and MLP reads a blend of several streams, adds to all, and blends them with each other."""

    streams: int
    rounds: int  # of Sinkhorn's, by which each row and column of that last blend comes to add up to 1
    eps: float


@dataclass(frozen=True)
class AttentionResiduals:
    """Some blocks start a new stream. Each mixer and MLP attends over all streams, and adds to the last."""


@dataclass(frozen=True)
class Wiring:
    """How a block's mixer and MLP meet the residual stream. The norms are given by their names."""

    before_mixer: str | None = "input_layernorm"
    before_mlp: str | None = "post_attention_layernorm"
    after_mixer: str | None = None
    after_mlp: str | None = None
    gain: float = 1.0  # of what each adds
    parallel: bool = False  # the MLP reads the block's input, as the mixer does
    after_eps: float | None = None  # of the norms after them, if it isn't the model's
    streams: HyperConnections | AttentionResiduals | None = None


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
    last_norm_offset: float | None = None  # if that of the norm before the head differs
    wiring: Wiring = Wiring()
    learnt_positions: int = 0  # rows of a table that is added to the embedding
    embedding_gain: float = 1.0
    unit_embedding: bool = False  # It is normed, without weights.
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

    def streams_into(self, layer: int) -> int:
        """How many residual streams reach this layer. The embedding gives one, and the head takes one."""
        if not 0 < layer < self.layers:
            return 1
        if isinstance(streams := self.wiring.streams, HyperConnections):
            return streams.streams
        return 1 + sum(block.starts_stream for block in self.blocks[:layer])

    @cached_property
    def hashed_layers(self) -> int:
        """Those up to the last whose experts are chosen by tokens' ids, which only the first stage has."""
        hashed = (bool(block.mlp.experts and block.mlp.experts.hash_table) for block in self.blocks)
        return max((layer + 1 for layer, is_hashed in enumerate(hashed) if is_hashed), default=0)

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
        windows = [spec.window for spec in self.cache_specs if isinstance(spec, Paged) and spec.rate == 1]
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
            return quantization.listed_format(module)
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
