"""vLLM's image processors, on our stand-in for its model. Slow to import, so only an image model does."""

import hashlib
import importlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.exceptions import PromptUpdateMismatchError
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems
from vllm.multimodal.processing import BaseMultiModalProcessor, BaseProcessingInfo, ProcessorInputs

from podline.runner.vision.config import CHANNELS, Gemma4Vision, Idefics3Vision, VisionConfig
from podline.workers.config.replica_spec import ReplicaSpec
from podline.workers.engine.hooks import hook
from podline.workers.engine.multimodal.images import GRID, PIXELS
from podline.workers.engine.multimodal.sources import refusal, require_listed_sources

_ORIGINALS = {
    "idefics3": ("idefics3", "Idefics3ForConditionalGeneration"),
    "qwen2_5_vl": ("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration"),
    "qwen3_vl": ("qwen3_vl", "Qwen3VLForConditionalGeneration"),
    "qwen3_vl_moe": ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"),
    "qwen3_5": ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe": ("qwen3_5", "Qwen3_5MoeForConditionalGeneration"),
    "gemma4": ("gemma4_mm", "Gemma4ForConditionalGeneration"),
}


class ImageLimits(NamedTuple):
    vision: VisionConfig
    most_tokens: int  # of one image
    flag: str  # the one that sets it


def configure(config: VllmConfig, vision: VisionConfig, spec: ReplicaSpec) -> None:
    """vLLM makes its processors and connectors itself, from nothing but its ModelConfig."""
    require_listed_sources()
    model, options = config.model_config, spec.options
    most, flag = spec.limits.largest_image, "--encoder-cache-size"
    if most == spec.limits.whole_image_tokens:
        has_threshold = options.long_prefill_token_threshold
        flag = "--long-prefill-token-threshold" if has_threshold else "--max-num-batched-tokens"
    model.podline_images = ImageLimits(vision, most, flag)
    if isinstance(vision, Gemma4Vision):  # Published configs have it, and vLLM counts on that.
        model.hf_config.vision_config.default_output_length = vision.tokens
    model.allowed_media_domains = list(options.allowed_media_domains)
    model.allowed_local_media_path = options.allowed_local_media_path or ""


@cache
def with_images(stand_in: type, model_type: str) -> type:
    """A subclass of `stand_in` that vLLM takes for a model of this family."""
    module, name = _ORIGINALS[model_type]
    original = getattr(importlib.import_module(f"vllm.model_executor.models.{module}"), name)
    theirs = original._processor_factory
    register = MULTIMODAL_REGISTRY.register_processor(
        type("Processor", (_Processor, theirs.processor), {}),
        info=type("Info", (_Info, theirs.info), {}),
        dummy_inputs=theirs.dummy_inputs,
    )
    members = {"supports_multimodal": True, "get_placeholder_str": original.get_placeholder_str}
    return register(type(f"Staged{original.__name__}", (stand_in,), members))


class _Info(BaseProcessingInfo):
    ctx: Any

    @hook(BaseProcessingInfo)
    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        """vLLM would find this out by processing the largest image, and knows nothing of our limits."""
        return {"image": self.ctx.model_config.podline_images.most_tokens}


class _Processor(BaseMultiModalProcessor):
    """Runs on a thread of vLLM's, away from the event loop."""

    info: Any

    @hook(BaseMultiModalProcessor)
    def apply(self, inputs: ProcessorInputs, timing_ctx: Any) -> Any:
        limits: ImageLimits = self.info.ctx.model_config.podline_images
        self._check_sizes(inputs, limits)
        try:
            result = super().apply(replace(inputs, mm_uuid_items=None), timing_ctx)
        except PromptUpdateMismatchError:
            raise refusal("The prompt lacks the placeholder of an image, or has been cut off.") from None
        spans = result["mm_placeholders"].get("image", ())
        items = [
            _for_travel(item, span.get_num_embeds(), limits.vision)
            for item, span in zip(result["mm_kwargs"].get("image", ()), spans, strict=True)
        ]
        # vLLM would go by a uuid in the request or an ID in the file's EXIF data. A client chooses both.
        hashes = [_hash(item) for item in items]
        return result | {"mm_kwargs": MultiModalKwargsItems({"image": items}), "mm_hashes": {"image": hashes}}

    def _check_sizes(self, inputs: ProcessorInputs, limits: ImageLimits) -> None:
        """Before any work: a processor enlarges small images, so a short request can fill any memory."""
        images: Any = inputs.mm_data_items.get("image") or ()
        total = 0
        for index in range(len(images)):
            if images.get(index) is None:
                raise refusal("An image has no URL. Images are not kept, so a uuid can't stand for one.")
            width, height = images.get_image_size(index)
            tokens = self._count_tokens(width, height, limits.vision)
            if tokens > limits.most_tokens:
                raise refusal(
                    f"An image of {width} x {height} pixels needs {tokens} tokens, and the most is "
                    f"{limits.most_tokens}. See {limits.flag} and --mm-processor-kwargs."
                )
            total += tokens
        if total > (length := self.info.ctx.model_config.max_model_len):
            raise refusal(f"The images need {total} tokens, and the longest sequence has {length}.")

    def _count_tokens(self, width: int, height: int, vision: VisionConfig) -> int:
        processor = self.info.get_hf_processor()
        tiled = isinstance(vision, Idefics3Vision)
        own = {"processor": processor} if tiled else {"image_processor": processor.image_processor}
        try:
            if isinstance(vision, Gemma4Vision):
                return self.info._compute_num_soft_tokens(
                    width, height, self.info.get_max_image_soft_tokens()
                )
            return self.info.get_num_image_tokens(image_width=width, image_height=height, mm_kwargs={}, **own)
        except ValueError as error:
            raise refusal(f"An image of {width} x {height} pixels can't be used: {error}") from None


def _for_travel(item: MultiModalKwargsItem, tokens: int, vision: VisionConfig) -> MultiModalKwargsItem:
    """Only what the stages need, and only if it fits their encoder."""
    pixels, kept = item[PIXELS].data.contiguous(), {}
    expected: tuple[float, ...]
    if isinstance(vision, Idefics3Vision):
        tiles = tokens * vision.patches_per_token / vision.tile_side**2
        expected = tiles, CHANNELS, vision.tile_size, vision.tile_size
    else:
        expected = tokens * vision.patches_per_token, np.prod(vision.patch_shape).item()
        if isinstance(vision, Gemma4Vision):  # Its patches are padded, and each has its column and row.
            field = item["pixel_position_ids"]
            sides = field.data.amax(dim=0).flip(0) + 1
            pixels = pixels[: sides.prod()]
        else:
            field, sides = item[GRID], item[GRID].data[1:]
        kept[GRID] = replace(field, data=sides // vision.merge)
    if pixels.shape != expected:
        raise refusal(
            f"The model's processor gave pixels of {tuple(pixels.shape)}, and its encoder needs {expected}."
        )
    return MultiModalKwargsItem(kept | {PIXELS: replace(item[PIXELS], data=pixels)})


def _hash(item: MultiModalKwargsItem) -> str:
    digest = hashlib.sha256()
    for name in sorted(item):
        digest.update(item[name].data.view(torch.uint8).numpy())
    return digest.hexdigest()
