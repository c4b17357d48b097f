"""The models and chips that the static TPU figures are for."""

from typing import Any, NamedTuple

from jax.sharding import Mesh

from podline.cluster.tpu.compiler import absent_mesh
from podline.cluster.tpu.slices import Footprint, SliceType

CHIPS = {"v5e": "v5e-8", "v6e": "v6e-8", "7x": "tpu7x-8"}


class Model(NamedTuple):
    name: str
    tp: int
    config: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.name}, tp {self.tp}"


def _config(
    architecture: str, layers: int, hidden_size: int, mlp_size: int, heads: int, **rest: Any
) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "intermediate_size": mlp_size,
        "num_attention_heads": heads,
        "head_dim": 128,
        "max_position_embeddings": 32768,
        **rest,
    }


_LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256}
_QWEN = {"num_key_value_heads": 8, "vocab_size": 151936}


def _qwen_experts(count: int, size: int, kv_heads: int) -> dict[str, Any]:
    experts = {"num_experts": count, "moe_intermediate_size": size, "num_experts_per_tok": 8}
    return _QWEN | experts | {"num_key_value_heads": kv_heads, "norm_topk_prob": True}


CONFIGS = {
    "Llama-3.1-8B": _config("LlamaForCausalLM", 32, 4096, 14336, 32, **_LLAMA),
    "Llama-3.3-70B": _config("LlamaForCausalLM", 80, 8192, 28672, 64, **_LLAMA),
    "Qwen3-0.6B": _config("Qwen3ForCausalLM", 28, 1024, 3072, 16, **_QWEN),
    "Qwen3-8B": _config("Qwen3ForCausalLM", 36, 4096, 12288, 32, **_QWEN),
    "Qwen3-32B": _config("Qwen3ForCausalLM", 64, 5120, 25600, 64, **_QWEN),
    "Qwen3-30B-A3B": _config("Qwen3MoeForCausalLM", 48, 2048, 6144, 32, **_qwen_experts(128, 768, 4)),
    "Qwen3-235B": _config("Qwen3MoeForCausalLM", 94, 4096, 12288, 64, **_qwen_experts(128, 1536, 4)),
    "Qwen3-Coder-480B": _config("Qwen3MoeForCausalLM", 62, 6144, 8192, 96, **_qwen_experts(160, 2560, 8)),
    # The rest of these two is transformers' defaults.
    "GLM-4.5-Air": _config("Glm4MoeForCausalLM", 46, 4096, 10944, 96),
    "DeepSeek-V3": {"architectures": ["DeepseekV3ForCausalLM"], "max_position_embeddings": 32768},
    "GLM-5": {"architectures": ["GlmMoeDsaForCausalLM"]},
    "DeepSeek-V4-Flash": {
        "architectures": ["DeepseekV4ForCausalLM"],
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    },
    "Qwen3.5-397B": {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "num_hidden_layers": 60,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "linear_num_value_heads": 64,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
    },
}
MODELS = [
    Model(name, tp, CONFIGS[name])
    for name, tp in (("Llama-3.1-8B", 1), ("Llama-3.3-70B", 8), ("Qwen3-30B-A3B", 2))
]


def mesh_for(chip: str, tp: int) -> Mesh:
    return absent_mesh(Footprint.of(SliceType.parse(CHIPS[chip]), tp), 1, tp)
