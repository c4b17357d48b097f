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
            layers=_size(vision, "num_hidden_layers", 12),
            hidden_size=_size(vision, "hidden_size", 1152),
            mlp_size=_size(vision, "intermediate_size", 3072),
            heads=_size(vision, "num_attention_heads", 16),
            patch_size=_size(vision, "patch_size", 32),
            merge=_size(raw, "scale_factor", 2),
            tile_size=_size(vision, "image_size", 224),
            norm_eps=float(vision.get("layer_norm_eps", 1e-6)),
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
        patch_size, merge = _size(vision, "patch_size", 14), _size(vision, "spatial_merge_size", 2)
        if not (window := _size(vision, "window_size", 112) // merge // patch_size):
            raise SetupError("The image encoder's window_size is smaller than one token.")
        return cls(
            layers=_size(vision, "depth", 32),
            hidden_size=_size(vision, "hidden_size", 3584),
            mlp_size=_size(vision, "intermediate_size", 3420),
            heads=_size(vision, "num_heads", 16),
            patch_size=patch_size,
            merge=merge,
            frames=_size(vision, "temporal_patch_size", 2),
            window=window,
            full_layers=tuple(vision.get("fullatt_block_indexes", (7, 15, 23, 31))),
            rope_theta=float((vision.get("rope_parameters") or {}).get("rope_theta", 10_000)),
        )


def _section(raw: Json, activation: str, channels: str) -> Json:
    if not isinstance(vision := raw.get("vision_config"), Mapping):
        raise SetupError("The model's config.json has no vision_config.")
    if (found := vision.get("hidden_act", activation)) != activation:
        raise SetupError(
            f"The image encoder's activation {found!r} is not supported. Only {activation!r} is."
        )
    if vision.get(channels, CHANNELS) != CHANNELS:
        raise SetupError(f"The image encoder must take {CHANNELS} channels, not {vision[channels]!r}.")
    return vision


def _size(raw: Json, key: str, default: int) -> int:
    if not isinstance(value := raw.get(key, default), int) or value < 1:
        raise SetupError(f"The image encoder needs a positive whole number as {key}, not {value!r}.")
    return value
