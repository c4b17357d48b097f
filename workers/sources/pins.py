"""Which of a model's files are read, and how each is known again. All other files may come and go."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import INDEX_FILE, SINGLE_FILE

TORCH_FILE = "pytorch_model.bin"
# The quantizers that keep their settings in a file of their own.
QUANTIZERS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
MODULES_FILE = "modules.json"  # of sentence-transformers, whose modules have folders such as 1_Pooling
SUBFOLDERS = ("[0-9]*_*", "additional_chat_templates")

_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json", INDEX_FILE, *QUANTIZERS)
_TOKENIZER = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "*.model", "*.tiktoken", "tokenizer.model.v*", "tekken.json", "params.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_IMAGE_PROCESSOR = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_MODULES = (MODULES_FILE, "config_sentence_transformers.json", "sentence_*_config.json", "[0-9]*_*/*.json")
_CODE = ("*.py", "*.json", "*.txt", "*.jinja")  # A model's own code may read any of them.


class Pin(NamedTuple):
    """A file as it was when the server first saw it."""

    name: str
    size: int
    digest: str  # of its content: by the Hub, by an object store, or by `local.py`
    modified_ns: int = 0  # Only where the digest is of a sample, and so may miss a small edit.


def small_patterns(with_code: bool) -> list[str]:
    return [*_CONFIGS, *_TOKENIZER, *_IMAGE_PROCESSOR, *_MODULES, *_CODE * with_code]


def choose_small(names: Iterable[str], with_code: bool) -> list[str]:
    """All that is read besides weights."""
    patterns = small_patterns(with_code)
    return sorted(name for name in names if any(_matches(name, pattern) for pattern in patterns))


def choose_weights(names: Collection[str], shards: Collection[str]) -> list[str]:
    """`shards` are those that the index names. As in transformers, one whole file goes before them."""
    forms = [("adapter_model.safetensors", "adapter_model.bin")]
    modules = {name.partition("/")[0] for name in names if is_module(name)}
    forms += [(f"{module}/{SINGLE_FILE}", f"{module}/{TORCH_FILE}") for module in modules]
    if not is_sharded(names, shards):
        forms, shards = [*forms, (SINGLE_FILE, TORCH_FILE)], ()
    preferred = (safe if safe in names else torch for safe, torch in forms)
    return sorted({name for name in (*shards, *preferred) if name in names})


def is_module(name: str) -> bool:
    """Whether a file belongs to one of sentence-transformers' modules."""
    return _matches(name, "[0-9]*_*/*")


def is_sharded(names: Collection[str], shards: Collection[str]) -> bool:
    return bool(shards) and (SINGLE_FILE in shards or SINGLE_FILE not in names)


def digest_of(pins: Iterable[Pin]) -> str:
    """It doesn't depend on where the files lie, or on when they were written."""
    return hashlib.sha256(ascii([(pin.name, pin.size, pin.digest) for pin in pins]).encode()).hexdigest()[:40]


def changed(path: object) -> SetupError:
    return SetupError(
        f"{path} has changed since the server first read it, and replicas must not differ. "
        "Put it back as it was, or start the server again. New weights belong in a folder of their own."
    )


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and PurePosixPath(name).match(pattern)
