"""What a model's config.json says about its image encoder."""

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
        vision = _section(raw, "gelu_pytorch_tanh", "num_channels")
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
class Qwen25Vision(VisionConfig):
    """Over a whole image of any shape. Most layers look only within square windows."""

    frames: int  # A patch is as deep as this many frames of a video. An image repeats itself.
    window: int  # its side, in tokens
    full_layers: tuple[int, ...]
    rope_theta: float

    processor_options = ("size", "min_pixels", "max_pixels")

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return CHANNELS, self.frames, self.patch_size, self.patch_size

    @classmethod
    def parse(cls, raw: Json) -> Self:
        vision = _section(raw, "silu", "in_channels")
        patch_size, merge = _size(vision, "patch_size"), _size(vision, "spatial_merge_size")
        if not (window := _size(vision, "window_size") // merge // patch_size):
            raise SetupError("The image encoder's window_size is smaller than one token.")
        if (kind := vision["rope_parameters"]["rope_type"]) != "axial":
            raise SetupError(f"The image encoder's rope_type {kind!r} is not supported.")
        return cls(
            layers=_size(vision, "depth"),
            hidden_size=_size(vision, "hidden_size"),
            mlp_size=_size(vision, "intermediate_size"),
            heads=_size(vision, "num_heads"),
            patch_size=patch_size,
            merge=merge,
            frames=_size(vision, "temporal_patch_size"),
            window=window,
            full_layers=tuple(vision["fullatt_block_indexes"]),
            rope_theta=float(vision["rope_parameters"]["rope_theta"]),
        )


def _section(raw: Json, activation: str, channels: str) -> Json:
    vision = raw["vision_config"]
    if (found := vision["hidden_act"]) != activation:
        raise SetupError(
            f"The image encoder's hidden_act {found!r} is not supported. Only {activation!r} is."
        )
    if vision[channels] != CHANNELS:
        raise SetupError(f"The image encoder must have {CHANNELS} as {channels}, not {vision[channels]!r}.")
    return vision


def _size(raw: Json, key: str) -> int:
    if not isinstance(value := raw[key], int) or value < 1:
        raise SetupError(f"The image encoder needs a positive whole number as {key}, not {value!r}.")
    return value
