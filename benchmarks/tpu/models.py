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
_QWEN = {
    "num_key_value_heads": 4,
    "vocab_size": 151936,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
MODELS = [
    Model("Llama-3.1-8B", 1, _config("LlamaForCausalLM", 32, 4096, 14336, 32, **_LLAMA)),
    Model("Llama-3.3-70B", 8, _config("LlamaForCausalLM", 80, 8192, 28672, 64, **_LLAMA)),
    Model("Qwen3-30B-A3B", 2, _config("Qwen3MoeForCausalLM", 48, 2048, 6144, 32, **_QWEN)),
]


def mesh_for(chip: str, tp: int) -> Mesh:
    return absent_mesh(Footprint.of(SliceType.parse(CHIPS[chip]), tp), 1, tp)
