"""Fits a DFlash draft model to a model's own output, and saves it in the original published format.

transformers' class for Muse Glimmer's drafter is DFlash, whatever the target.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    MuseGlimmerAssistantConfig,
    MuseGlimmerAssistantModel,
)

from benchmarks.tools.fit_eagle import Lessons, chat_prompt, commonest_tokens, record
from benchmarks.tools.server import MODEL
from benchmarks.tools.topics import FITTING_QUESTIONS

_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
_MASK_TOKEN = 3
_LATER_SHARE = 0.6  # A draft counts only if those before it are right.


def new_draft(target: Any, read: list[int], layers: int, block: int) -> Any:
    """`read` are the target's layers whose inputs it reads."""
    config = MuseGlimmerAssistantConfig(
        **{name: getattr(target.config, name) for name in (*_SIZES, "max_position_embeddings")},
        num_hidden_layers=layers,
        layer_types=["full_attention"] * layers,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        block_size=block,
        mask_token_id=_MASK_TOKEN,
        target_layer_ids=[layer - 1 for layer in read],
    )
    return MuseGlimmerAssistantModel(config)


def guess(draft: Any, target: Any, tokens: Tensor, real: Tensor, aux: Tensor, anchors: Tensor) -> Tensor:
    """[sequences, anchors, drafts, size]. Each anchor begins a block, which sees what came before it."""
    (count, length), block = tokens.shape, draft.config.block_size
    blocks = torch.full((count, len(anchors), block), draft.config.mask_token_id)
    blocks[..., 0] = tokens[:, anchors]
    own, positions = anchors.repeat_interleave(block), real.cumsum(1) - 1
    before = (torch.arange(length) < own[:, None]) & real[:, None]
    sees = torch.cat([before, (own[:, None] == own).expand(count, -1, -1)], dim=2)
    states = draft(
        noise_embeds=target.model.embed_tokens(blocks.flatten(1)),
        context_hidden_states=aux,
        attention_mask={"full_attention": sees[:, None]},
        position_ids=torch.cat(
            [positions, positions[:, own] + torch.arange(block).repeat(len(anchors))], dim=1
        ),
        use_cache=False,
    ).last_hidden_state
    return states.unflatten(1, (-1, block))[:, :, 1:]


def fit(draft: Any, target: Any, lessons: Lessons, vocabulary_size: int, epochs: int, batch: int = 4) -> None:
    """Distils the target's distributions over its commonest tokens, through the target's own head."""
    head, drafts = (
        target.lm_head.weight[commonest_tokens(target, lessons, vocabulary_size)],
        draft.config.block_size - 1,
    )
    starts = torch.arange(lessons.prompt_length, lessons.tokens.shape[1] - drafts)
    # Some channels of a residual stream are a thousand times larger than the rest.
    scale = lessons.aux[:, lessons.prompt_length : -1].square().mean((0, 1)).rsqrt()
    shares = _LATER_SHARE ** torch.arange(drafts)
    optimizer = torch.optim.AdamW(draft.parameters(), weight_decay=0.1, betas=(0.9, 0.95), fused=True)
    steps = epochs * -(-len(lessons.tokens) // batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, steps, pct_start=0.1, cycle_momentum=False
    )
    for epoch in range(epochs):
        for rows in torch.randperm(len(lessons.tokens)).split(batch):
            anchors = starts[torch.randperm(len(starts))[: len(starts) // 2]]
            aux = nn.functional.dropout(lessons.aux[rows] * scale, 0.1)
            states = guess(draft, target, lessons.tokens[rows], lessons.real[rows], aux, anchors)
            wanted = (2 * lessons.final[rows] @ head.T).softmax(-1)[
                :, anchors[:, None] + torch.arange(drafts)
            ]
            loss = -((wanted * (states @ head.T).log_softmax(-1)).sum(-1) * shares).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1} of {epochs}: loss {loss.item():.2f}", flush=True)
    draft.encoder.fc.weight.data *= scale


def save(folder: Path, target: Any, draft: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        name.replace("output_norm_enc", "hidden_norm").removeprefix("encoder."): tensor
        for name, tensor in draft.state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors")
    config = draft.config.to_dict()
    kept = *_SIZES, "num_hidden_layers", "block_size", "rope_parameters", "rms_norm_eps", "layer_types"
    saved = {name: config[name] for name in kept} | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "vocab_size": target.config.vocab_size,
        "num_target_layers": target.config.num_hidden_layers,
        "dflash_config": {name: config[name] for name in ("mask_token_id", "target_layer_ids")},
    }
    (folder / "config.json").write_text(json.dumps(saved, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--answer-tokens", type=int, default=64)
    parser.add_argument("--vocabulary", type=int, default=4096, help="tokens that it is fitted on")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--block", type=int, default=4, help="one more than the drafts")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    target = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).requires_grad_(False)
    depth, prompts = target.config.num_hidden_layers, [chat_prompt(tokenizer, q) for q in FITTING_QUESTIONS]
    read = [2, depth // 2, depth - 1]
    lessons, draft = (
        record(target, prompts, arguments.answer_tokens, read),
        new_draft(target, read, arguments.layers, arguments.block),
    )
    fit(draft, target, lessons, arguments.vocabulary, arguments.epochs)
    save(arguments.folder, target, draft)


if __name__ == "__main__":
    main()
