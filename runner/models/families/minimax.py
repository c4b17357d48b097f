"""MiniMax: Mixtral's shape, with steered experts. M2 has one norm across heads, and M3 sparse attention."""

from dataclasses import replace

from podline.runner.errors import SetupError
from podline.runner.loading.naming import Naming
from podline.runner.loading.renames import RENAMES
from podline.runner.models.config import BlockConfig, Experts, Json, ModelConfig
from podline.runner.models.families.common import (
    FULL,
    alike,
    attention,
    by_layer,
    decoder,
    layers,
    listed_dense_layers,
    mlp,
    refuse,
    require,
    size,
    with_spare_layers,
    without_encoder,
)
from podline.runner.models.families.mistral import MIXTRAL_NAMES
from podline.runner.models.gating import Clamped
from podline.runner.models.mixer_config import AttentionConfig, BlockIndexerConfig

_SPARSE = "minimax_m3_sparse"


def minimax_m2(raw: Json) -> ModelConfig:
    require(raw, scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_layer")
    require(raw, attn_type_list=[1] * len(layers(raw)))
    refuse(raw, "shared_intermediate_size")
    mixer = attention(raw, partial_rope=True, norm_across_heads=True)
    return with_spare_layers(
        alike(raw, mixer, mlp(raw, experts=_experts(raw), **MIXTRAL_NAMES)), raw.get("num_mtp_modules")
    )


def minimax_m3(raw: Json) -> ModelConfig:
    require(raw, scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_head")
    require(raw, use_gemma_norm=True, attention_output_gate=False, n_shared_experts=1)
    full = attention(raw, partial_rope=True, qk_norm=True)
    require(raw, rotary_dim=full.rotary_dim)  # transformers goes by partial_rotary_factor alone.
    kinds = by_layer(raw, "layer_types", FULL, _SPARSE)
    sparse = replace(full, block_indexer=_block_indexer(raw, full, kinds)) if _SPARSE in kinds else full
    gating = Clamped(raw["swiglu_limit"], raw["swiglu_alpha"], shift=1)
    dense = mlp(raw, "dense_intermediate_size", gating=gating)
    experts = replace(
        _experts(raw),
        gain=raw["routed_scaling_factor"],
        shared_size=size(raw, "shared_intermediate_size"),
        shared_projections=dense.projections,
    )
    routed = mlp(raw, gating=gating, experts=experts, **MIXTRAL_NAMES)
    return decoder(
        raw,
        (
            BlockConfig(full if kind == FULL else sparse, dense if is_dense else routed)
            for kind, is_dense in zip(kinds, listed_dense_layers(raw), strict=True)
        ),
        norm_offset=1.0,
        naming=Naming(
            RENAMES["MiniMaxM3SparseForConditionalGeneration"],
            joined=(("gate_up_proj", "gate_proj", "up_proj"),),
        ),
        spare_tensors=(r"(.*\.)?mtp\..*", r"patch_merge_mlp\..*"),
    )


def text_of_minimax_m3(raw: Json) -> ModelConfig:
    return without_encoder(raw, minimax_m3(raw["text_config"]))


def _experts(raw: Json) -> Experts:
    counts = size(raw, "num_local_experts"), size(raw, "num_experts_per_tok")
    return Experts(*counts, normalize=True, scoring="sigmoid", correction="e_score_correction_bias")


def _block_indexer(raw: Json, mixer: AttentionConfig, kinds: list[str]) -> BlockIndexerConfig:
    require(raw, index_n_heads=mixer.kv_heads)
    require(
        raw.get("sparse_attention_config") or {},
        use_sparse_attention=True,
        sparse_score_type="max",
        sparse_init_block=0,
        sparse_disable_index_value=[int(kind == _SPARSE) for kind in kinds],
    )
    head_dim, block, picks = (
        size(raw, f"index_{name}") for name in ("head_dim", "block_size", "topk_blocks")
    )
    if block % 16 or head_dim % 2 or head_dim < mixer.rotary_dim or mixer.pages.fold_width != mixer.head_dim:
        raise SetupError(
            "The model's index_block_size must be a multiple of 16, its index_head_dim even and no less than "
            "its rotary_dim, and a head_dim from 64 on a power of two."
        )
    if not 0 <= (latest := raw["index_local_blocks"]) <= picks:
        raise SetupError("The model's index_local_blocks must be from 0 to its index_topk_blocks.")
    return BlockIndexerConfig(head_dim, block, picks, latest)
