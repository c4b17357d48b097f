"""Takes the images out of one of vLLM's requests. Text models import this too, so it stays light."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec

from podline.runner.batching.plan import PlacedImage
from podline.workers.protocol.work import Image

# The fields that our processor leaves in an image's item.
PIXELS, GRID = "pixel_values", "image_grid_thw"


def images_of(features: Sequence[MultiModalFeatureSpec], cache_scope: str) -> tuple[Image, ...]:
    """An image that has been encoded is used again only within one `cache_scope`."""
    ordered = sorted(features, key=lambda each: each.mm_position.offset)
    return tuple(_image(each, f"{cache_scope} {each.identifier}") for each in ordered)


def _image(feature: MultiModalFeatureSpec, key: str) -> Image:
    span, item = feature.mm_position, feature.data
    inside = np.arange(span.length) if span.is_embed is None else np.flatnonzero(span.is_embed.numpy())
    grid = tuple(item[GRID].data.tolist()) if GRID in item else None
    placed = PlacedImage(key, (span.offset + inside).astype(np.int32), grid)
    return Image(placed, _to_numpy(item[PIXELS].data))


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.contiguous().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.contiguous().numpy()
