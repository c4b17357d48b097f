"""transformers' renames of stored tensors, as patterns and their replacements, in its order.

Its own table needs torch, which neither the command nor a stage imports. This copy is written by
`python tests/runner/loading/test_renames.py`, and that test fails when the two differ.
"""

RENAMES: dict[str, tuple[tuple[str, str], ...]] = {
    "legacy": (
        (r"LayerNorm.gamma", r"LayerNorm.weight"),
        (r"LayerNorm.beta", r"LayerNorm.bias"),
        (r".weight_g", r".parametrizations.weight.original0"),
        (r".weight_v", r".parametrizations.weight.original1"),
        (r"^model\.language_model\.model", r"model.language_model"),
        (r"^language_model\.model\.model", r"model.language_model"),
    ),
    "Ernie4_5_MoeForCausalLM": (
        (r"mlp.moe_statics.e_score_correction_bias", r"mlp.gate.moe_statics.e_score_correction_bias"),
    ),
    "ExaoneMoeForCausalLM": ((r"mlp.e_score_correction_bias", r"mlp.gate.e_score_correction_bias"),),
    "Gemma3ForConditionalGeneration": (
        (r"^language_model.lm_head", r"lm_head"),
        (r"^language_model", r"model.language_model"),
        (r"^vision_tower", r"model.vision_tower"),
        (r"^multi_modal_projector", r"model.multi_modal_projector"),
    ),
    "GPTNeoXForCausalLM": ((r"^embed_out\.", r"lm_head."),),
    "GraniteMoeForCausalLM": (
        (r"block_sparse_moe\.input_linear\.weight", r"block_sparse_moe.experts.gate_up_proj"),
        (r"block_sparse_moe\.output_linear\.weight", r"block_sparse_moe.experts.down_proj"),
        (r"block_sparse_moe\.router\.layer\.weight", r"block_sparse_moe.router.weight"),
    ),
    "HYV3ForCausalLM": (
        (r"mlp\.router\.gate\.weight", r"mlp.gate.weight"),
        (r"mlp\.expert_bias", r"mlp.e_score_correction_bias"),
        (r"mlp\.shared_mlp\.", r"mlp.shared_experts."),
    ),
    "KimiK25ForConditionalGeneration": (
        (r"language_model.model", r"model.language_model"),
        (r"language_model.lm_head", r"lm_head"),
        (r"vision_tower.encoder.blocks.(\d+).wo", r"vision_tower.encoder.blocks.\1.attn.proj"),
        (r"vision_tower.encoder", r"model.vision_tower"),
        (r"mm_projector.proj.0", r"model.mm_projector.in_proj"),
        (r"mm_projector.proj.2", r"model.mm_projector.out_proj"),
        (r"blocks", r"layers"),
        (
            r"vision_tower.patch_embed.pos_emb.weight",
            r"model.vision_tower.patch_embed.pos_emb.position_embeddings",
        ),
    ),
    "MiniMaxM2ForCausalLM": (
        (r".block_sparse_moe.", r".mlp."),
        (r".block_sparse_moe.e_score_correction_bias", r".mlp.e_score_correction_bias"),
    ),
    "Mistral3ForConditionalGeneration": (
        (r"^language_model.lm_head", r"lm_head"),
        (r"^language_model", r"model.language_model"),
        (r"^vision_tower", r"model.vision_tower"),
        (r"^multi_modal_projector", r"model.multi_modal_projector"),
    ),
    "MixtralForCausalLM": ((r".block_sparse_moe.", r".mlp."),),
    "Qwen2_5_VLForConditionalGeneration": (
        (r"^visual", r"model.visual"),
        (r"^model(?!\.(language_model|visual))", r"model.language_model"),
    ),
    "Qwen3_5ForCausalLM": ((r"^model\.language_model\.(.+)", r"model.\1"),),
    "Qwen3_5MoeForCausalLM": ((r"^model\.language_model\.(.+)", r"model.\1"),),
}
