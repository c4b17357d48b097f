"""gpt-oss: sliding and full layers in turn, attention sinks, and experts with biases and a clamp."""

from podline.runner.models.config import BlockConfig, Experts, Json, MlpConfig, ModelConfig
from podline.runner.models.families.common import FUSED_GATE, attention, decoder, size, windows
from podline.runner.models.gating import Clamped


def gpt_oss(raw: Json) -> ModelConfig:
    experts = Experts(
        size(raw, "num_local_experts"),
        size(raw, "num_experts_per_tok"),
        normalize=True,
        router="router",
    )
    gating = Clamped(raw["swiglu_limit"], raw["swiglu_alpha"], shift=1)
    mlp = MlpConfig(
        size(raw, "intermediate_size"), bias=True, experts=experts, gating=gating, projections=FUSED_GATE
    )
    mixers = (attention(raw, raw["attention_bias"], window=window, sinks=True) for window in windows(raw))
    return decoder(raw, (BlockConfig(mixer, mlp) for mixer in mixers), transposed_experts=True)
