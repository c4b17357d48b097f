"""A small Llama that every host makes from one seed, so that nothing is downloaded or copied."""

import contextlib
import hashlib
import json
import math
import tempfile
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from podline.runner.loading.checkpoint import Checkpoint
from podline.workers.host.caches import cache_home
from podline.workers.sources.source import ModelSource

VOCABULARY, POSITIONS = 512, 4096
_HEAD_DIM = 128
_SEED = 1  # Folders are named by it, so it changes with the way in which they are made.


@dataclass(frozen=True)
class SeededModel(ModelSource):
    layers: int = 1
    kv_heads: int = 1

    @classmethod
    def for_layouts(cls, stages: list[int], shards: list[int]) -> Self:
        return cls("selftest", layers=max(stages) + 1, kv_heads=math.lcm(*shards, 2))

    def folder(self) -> Path:
        name = hashlib.sha256(json.dumps([_SEED, self._config()]).encode()).hexdigest()[:16]
        if not (folder := cache_home() / "selftest" / name).exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (made := Path(scratch, name)).mkdir()
                (made / "config.json").write_text(json.dumps(self._config()))
                (made / "tokenizer.json").write_text(json.dumps(_tokenizer()))
                (made / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
                save_file(dict(self._weights()), made / "model.safetensors")
                with contextlib.suppress(OSError):  # Another process on this host has been quicker.
                    made.rename(folder)
        return folder

    def checkpoint(self, tensors: Container[str] | None = None, shard_reader: object = None) -> Checkpoint:
        return Checkpoint(self.folder(), tensors)

    def _config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": math.lcm(256, 2 * self.kv_heads),
            "intermediate_size": 2 * _HEAD_DIM * self.kv_heads,
            "num_attention_heads": 2 * self.kv_heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": _HEAD_DIM,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": POSITIONS,
        }

    def _weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """Scaled so that every layer changes the logits by far more than rounding does."""
        random, hidden = np.random.default_rng(_SEED), self._config()["hidden_size"]
        keys = _HEAD_DIM * self.kv_heads
        block = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (2 * keys, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, 2 * keys),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (2 * keys, hidden),
            "mlp.up_proj": (2 * keys, hidden),
            "mlp.down_proj": (hidden, 2 * keys),
        }
        shapes = {
            f"model.layers.{n}.{name}": shape for n in range(self.layers) for name, shape in block.items()
        }
        shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, hidden))
        for name, shape in (shapes | {"model.norm": (hidden,)}).items():
            noise = random.standard_normal(shape, np.float32)
            values = 1 + noise / 10 if len(shape) == 1 else noise / math.sqrt(shape[1])
            yield f"{name}.weight", values.astype(ml_dtypes.bfloat16)


def _tokenizer() -> dict[str, Any]:
    words = {f"t{token}": token for token in range(VOCABULARY)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "t0"}
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
