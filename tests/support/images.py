"""Tiny image models with their processors, images to show them, and transformers' answers."""

import base64
import contextlib
import functools
import io
import json
import re

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import ByteLevelBPETokenizer

from podline.runner.batching.plan import Encoding, PlacedImage
from support.families import HYBRID, HYBRID_EXPERTS, TINY_FAMILIES
from support.models import EOS, TINY, VOCABULARY, loaded_once, randomize

FAMILIES = ("Idefics3", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Gemma4", "Qwen3_5", "Qwen3_5Moe")
REAL_IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

_TILE_MARKS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_GEMMA_MARKS = {
    f"{name}_token": token
    for name, token in {
        "image": "<|image|>",
        "boi": "<|image>",
        "eoi": "<image|>",
        "audio": "<|audio|>",
        "boa": "<|audio>",
        "eoa": "<audio|>",
    }.items()
}
_SPECIAL_TOKENS = {
    "Idefics": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_TILE_MARKS],
    "Qwen": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "Gemma": [*_GEMMA_MARKS.values(), "<|video|>"],
}
_PLACEHOLDERS = {
    "Idefics": "<image>",
    "Qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "Gemma": "<|image|>",
}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tiny_image_model(folder, family="Idefics3", seed=0, vision=None, **text):
    """Idefics3 gives 4 to 10 tiles of 4 tokens, Qwen a token for each 8 x 8 pixels, and Gemma up to 70."""
    torch.manual_seed(seed)
    maker = re.match(r"\D+", family)[0]
    make = {"Idefics": _idefics3, "Qwen": functools.partial(_qwen, family), "Gemma": _gemma4}[maker]
    config, processor = make(_tokenizer(maker), TINY | {"pad_token_id": None} | text, vision or {})
    model = randomize(getattr(transformers, f"{family}ForConditionalGeneration")(config))
    model.save_pretrained(folder)
    processor.chat_template = _TEMPLATE.replace("IMAGE", _PLACEHOLDERS[maker])
    processor.save_pretrained(folder)
    return folder


def _tokenizer(maker):
    tokenizer, special = ByteLevelBPETokenizer(), ["<|end|>", *_SPECIAL_TOKENS[maker]]
    text = [json.__doc__, functools.__doc__, np.linalg.__doc__]
    tokenizer.train_from_iterator(text, VOCABULARY, special_tokens=special, show_progress=False)
    marks = {"extra_special_tokens": _GEMMA_MARKS, "pad_token": "<|end|>"} if maker == "Gemma" else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, eos_token="<|end|>", **marks
    )


def _idefics3(tokenizer, text, vision):
    sizes = {"hidden_size": 24, "intermediate_size": 38, "num_hidden_layers": 2, "num_attention_heads": 3}
    vision = sizes | {"image_size": 16, "patch_size": 4} | vision
    config = transformers.Idefics3Config(
        text_config=text | {"model_type": "llama"},
        vision_config=vision,
        scale_factor=2,
        image_token_id=1,
        pad_token_id=EOS,
    )
    tile = vision["image_size"]
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 3 * tile}, max_image_size={"longest_edge": tile}
    )
    return config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=(tile // 4 // 2) ** 2)


def _qwen(family, tokenizer, text, vision):
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}
    sizes = {"hidden_size": 32, "intermediate_size": 38, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
    if family == "Qwen2_5_VL":
        sizes |= {"window_size": 24, "fullatt_block_indexes": [1]}
        processor, videos = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor()
    else:
        sizes |= {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1, 2]}
        rope |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
        processor, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor()
    experts = (
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48} if "Moe" in family else {}
    )
    if family.startswith("Qwen3_5"):
        del sizes["deepstack_visual_indexes"]
        rope |= HYBRID["rope_parameters"] | {"mrope_section": [2, 1, 1]}
        text = text | HYBRID | {"rope_parameters": rope} | (HYBRID_EXPERTS if experts else {})
    config = getattr(transformers, f"{family}Config")(
        text_config={"rope_parameters": rope} | experts | text,
        vision_config=sizes | {"patch_size": 4} | vision,
        image_token_id=1,
        video_token_id=2,
        vision_start_token_id=3,
        vision_end_token_id=4,
    )
    images = transformers.Qwen2VLImageProcessor(
        patch_size=4, size={"shortest_edge": 8 * 8, "longest_edge": 256 * 256}
    )
    return config, processor(images, tokenizer, videos)


def _gemma4(tokenizer, text, vision):
    own = {key: value for key, value in TINY_FAMILIES["gemma4"].items() if key != "family"}
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 38,
        "num_hidden_layers": 2,
        "head_dim": 16,
        "patch_size": 2,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 256}
    config = transformers.Gemma4Config(
        text_config=text | own | {"use_bidirectional_attention": "vision", "pad_token_id": 9},
        vision_config=sizes
        | {"use_clipped_linears": True, "standardize": True, "default_output_length": 70}
        | vision,
        image_token_id=1,
        boi_token_id=2,
        eoi_token_id=3,
    )
    images = transformers.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70)
    sounds, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return config, transformers.Gemma4Processor(sounds, images, tokenizer, videos, image_seq_length=70)


def picture(seed, width=56, height=40):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def messages(*parts):
    """One user message. A part is text, an image, or a content part as the API takes it."""

    def spell(part):
        if isinstance(part, Image.Image):
            return {"type": "image_url", "image_url": {"url": data_url(png(part))}}
        return {"type": "text", "text": part} if isinstance(part, str) else part

    return [{"role": "user", "content": list(map(spell, parts))}]


@functools.cache
def _processor(model):
    return transformers.AutoProcessor.from_pretrained(model)


@loaded_once
def reference_model(model):
    return transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)


class Shown:
    """Text and images as transformers prepares them for a model."""

    def __init__(self, model, *parts, **processor_options):
        self.model = str(model)
        self.messages = messages(*parts)
        processor = _processor(self.model)
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        self._images = [part for part in parts if not isinstance(part, str)]
        self._process = functools.partial(processor, return_tensors="pt", **processor_options)
        self.inputs = self._process(text=[text], images=[self._images] if self._images else None)
        self.prompt = self.inputs["input_ids"][0].tolist()

    def logits(self, output=(), model=None):
        """Row i chooses the token after token i of the prompt and `output`. `model` may be PEFT's."""
        model = model or reference_model(self.model)
        ids = torch.tensor([[*self.prompt, *output]])
        inputs = {name: value for name, value in self.inputs.items() if name.startswith(("pixel", "image"))}
        # The output is text, even where a random model has written an image's token.
        is_image = ids == model.config.image_token_id
        is_image[:, len(self.prompt) :] = False
        if inputs.keys() & {"image_grid_thw", "image_position_ids"}:
            inputs["mm_token_type_ids"] = is_image.int()
        marked = torch.where((ids == model.config.image_token_id) & ~is_image, EOS, ids)
        with torch.no_grad(), contextlib.ExitStack() as hooks:
            for name, table in model.named_modules():
                if name.endswith(("embed_tokens", "embed_tokens_per_layer")):
                    looked_up = table(torch.where(is_image, getattr(table, "padding_idx", None) or 0, ids))
                    hooks.enter_context(table.register_forward_hook(lambda *_, rows=looked_up: rows))
            return model(input_ids=marked, **inputs).logits[0].float().numpy()

    def logprobs(self, output=(), model=None):
        return torch.tensor(self.logits(output, model)).log_softmax(-1).numpy()

    def assert_greedy(self, output, tolerance=2e-3, model=None, forced=slice(0)):
        """Each token is the reference's best, or ties with it, but for those at the `forced` places."""
        assert len(output) > 0
        logits = self.logits(output[:-1], model)[len(self.prompt) - 1 :]
        behind = logits.max(-1) - logits[np.arange(len(output)), output]
        behind[forced] = 0
        assert behind.max() <= tolerance, f"token {behind.argmax()} is {behind.max():.3f} behind the best"

    def plan_entries(self, rank=0):
        """The images as an Admission and a plan hold them."""
        processor, placed, encodings = _processor(self.model), [], []
        places = np.flatnonzero(np.array(self.prompt) == processor.image_token_id)
        for image in self._images:
            alone = self._process(text=[processor.image_token], images=[[image]])
            pixels, grid = alone["pixel_values"].squeeze(0).numpy(), None
            if "image_grid_thw" in alone:
                grid = tuple((alone["image_grid_thw"][0, 1:] // 2).tolist())
            if "image_position_ids" in alone:
                columns, rows = (alone["image_position_ids"][0].amax(dim=0) + 1).tolist()
                pixels, grid = pixels[: rows * columns], (rows // 3, columns // 3)
            key = str(hash(image.tobytes()))
            own, places = np.split(places, [int((alone["input_ids"] == processor.image_token_id).sum())])
            placed.append(PlacedImage(key, own, grid))
            encodings.append(Encoding(rank, key, pixels, grid))
        return tuple(placed), tuple(encodings)
