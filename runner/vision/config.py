"""What a model's config.json says about its image encoder."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from podline.runner.errors import SetupError

Json = Mapping[str, Any]
CHANNELS = 3


@dataclass(frozen=True)
class VisionConfig:
    """An encoder sees square patches of pixels, and `merge` by `merge` of them become one token."""

    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    patch_size: int
    merge: int

    # What --mm-processor-kwargs may set. Other keys would give pixels that the encoder can't take.
    processor_options: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if self.hidden_size % self.heads:
            raise SetupError(f"The image encoder's {self.heads} heads can't divide {self.hidden_size}.")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def deep_features(self) -> int:
        """How many of the decoder's first blocks have features of the image added to their output."""
        return 0

    @property
    def patches_per_token(self) -> int:
        return self.merge**2

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return CHANNELS, self.patch_size, self.patch_size


@dataclass(frozen=True)
class Idefics3Vision(VisionConfig):
    """SigLIP, over tiles of one size that don't see each other."""

    tile_size: int
    norm_eps: float

    processor_options = ("size", "do_image_splitting")

    @property
    def tile_side(self) -> int:
        """In patches. Pixels that are left over at the edge are not seen."""
        return self.tile_size // self.patch_size

    @classmethod
    def parse(cls, raw: Json) -> Self:
        vision = _section(raw, hidden_act="gelu_pytorch_tanh", num_channels=CHANNELS)
        config = cls(
            layers=_size(vision, "num_hidden_layers"),
            hidden_size=_size(vision, "hidden_size"),
            mlp_size=_size(vision, "intermediate_size"),
            heads=_size(vision, "num_attention_heads"),
            patch_size=_size(vision, "patch_size"),
            merge=_size(raw, "scale_factor"),
            tile_size=_size(vision, "image_size"),
            norm_eps=vision["layer_norm_eps"],
        )
        if config.tile_side % config.merge or not config.tile_side:
            raise SetupError(f"A scale_factor of {config.merge} can't divide {config.tile_side} patches.")
        return config


@dataclass(frozen=True)
class QwenVision(VisionConfig):
    """Over a whole image of any shape."""

    frames: int  # A patch is as deep as this many frames of a video. An image repeats itself.
    rope_theta: float

    processor_options = ("size", "min_pixels", "max_pixels")

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return CHANNELS, self.frames, self.patch_size, self.patch_size

    @classmethod
    def _of(cls, vision: Json, **own: Any) -> Self:
        return cls(
            layers=_size(vision, "depth"),
            hidden_size=_size(vision, "hidden_size"),
            mlp_size=_size(vision, "intermediate_size"),
            heads=_size(vision, "num_heads"),
            patch_size=_size(vision, "patch_size"),
            merge=_size(vision, "spatial_merge_size"),
            frames=_size(vision, "temporal_patch_size"),
            rope_theta=_rope_theta(vision),
            **own,
        )


@dataclass(frozen=True)
class Qwen25Vision(QwenVision):
    """Most layers look only within square windows."""

    window: int  # its side, in tokens
    full_layers: tuple[int, ...]

    @classmethod
    def parse(cls, raw: Json) -> Self:
        vision = _section(raw, hidden_act="silu", in_channels=CHANNELS)
        token_side = _size(vision, "spatial_merge_size") * _size(vision, "patch_size")
        if not (window := _size(vision, "window_size") // token_side):
            raise SetupError("The image encoder's window_size is smaller than one token.")
        return cls._of(vision, window=window, full_layers=tuple(vision["fullatt_block_indexes"]))


@dataclass(frozen=True)
class Qwen3Vision(QwenVision):
    table_side: int  # of the learnt positions, which are stretched over the image
    deep_layers: tuple[int, ...]  # those whose outputs go to the decoder too

    @property
    def deep_features(self) -> int:
        return len(self.deep_layers)

    @classmethod
    def parse(cls, raw: Json) -> Self:
        vision = _section(raw, hidden_act="gelu_pytorch_tanh", in_channels=CHANNELS)
        deep, positions = vision["deepstack_visual_indexes"], _size(vision, "num_position_embeddings")
        if list(deep) != sorted(set(deep) & set(range(_size(vision, "depth")))):
            raise SetupError(
                f"The deepstack_visual_indexes must be the encoder's layers in order, not {deep}."
            )
        return cls._of(vision, table_side=math.isqrt(positions), deep_layers=tuple(deep))


@dataclass(frozen=True)
class Gemma4Vision(VisionConfig):
    """Over a whole image, which the processor has scaled to about a fixed number of tokens."""

    table_size: int  # learnt positions along each side
    rope_theta: float
    norm_eps: float
    clipped: bool  # each projection's input and output have learnt bounds
    standardized: bool
    tokens: int  # the most of an image, unless the processor is told otherwise

    processor_options = ("max_soft_tokens",)

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return (CHANNELS * self.patch_size**2,)

    @classmethod
    def parse(cls, raw: Json) -> Self:
        hidden, heads = (_size(raw["vision_config"], key) for key in ("hidden_size", "num_attention_heads"))
        vision = _section(
            raw, hidden_activation="gelu_pytorch_tanh", num_key_value_heads=heads, head_dim=hidden // heads
        )
        return cls(
            layers=_size(vision, "num_hidden_layers"),
            hidden_size=hidden,
            mlp_size=_size(vision, "intermediate_size"),
            heads=heads,
            patch_size=_size(vision, "patch_size"),
            merge=_size(vision, "pooling_kernel_size"),
            table_size=_size(vision, "position_embedding_size"),
            rope_theta=_rope_theta(vision),
            norm_eps=vision["rms_norm_eps"],
            clipped=vision["use_clipped_linears"],
            standardized=vision["standardize"],
            tokens=_size({"default_output_length": 280, **vision}, "default_output_length"),
        )


def _section(raw: Json, **required: Any) -> Json:
    vision = raw["vision_config"]
    for key, value in required.items():
        if vision[key] != value:
            raise SetupError(
                f"The image encoder's {key} {vision[key]!r} is not supported. Only {value!r} is."
            )
    return vision


def _rope_theta(vision: Json) -> float:
    if (kind := vision["rope_parameters"]["rope_type"]) != "axial":
        raise SetupError(f"The image encoder's rope_type {kind!r} is not supported. Only 'axial' is.")
    return float(vision["rope_parameters"]["rope_theta"])


def _size(raw: Json, key: str) -> int:
    if not isinstance(value := raw[key], int) or value < 1:
        raise SetupError(f"The image encoder needs a positive whole number as {key}, not {value!r}.")
    return value
