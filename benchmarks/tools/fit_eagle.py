"""Fits an Eagle3 draft model to a Llama model's own output, and saves it in the original published format."""

import argparse
import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from benchmarks.tools.server import MODEL
from benchmarks.tools.topics import FITTING_QUESTIONS


class Lessons(NamedTuple):
    """Sequences, padded on the left. Position p has the target's states from reading the token at p."""

    tokens: Tensor
    real: Tensor
    aux: Tensor
    final: Tensor  # what the target's head reads
    prompt_length: int


class Draft(nn.Module):
    """Its parameters have the published names. Its head starts as the target's."""

    def __init__(self, target: Any, vocabulary: Tensor) -> None:
        super().__init__()
        size = target.config.hidden_size
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.midlayer = copy.deepcopy(target.model.layers[-1])
        self.midlayer.hidden_norm = copy.deepcopy(self.midlayer.input_layernorm)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * size, outputs, bias=False))
        for module in self.midlayer.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()
            elif hasattr(module, "variance_epsilon"):
                nn.init.ones_(module.weight)
        self.norm = copy.deepcopy(self.midlayer.input_layernorm)
        self.lm_head = nn.Linear(size, len(vocabulary), bias=False)
        self.lm_head.weight.data = target.lm_head.weight[vocabulary].detach().clone()
        self.requires_grad_()

    def forward(self, embedded: Tensor, hidden: Tensor, rotation: Any, real: Tensor) -> Tensor:
        block, attention = self.midlayer, self.midlayer.self_attn
        x = torch.cat([block.input_layernorm(embedded), block.hidden_norm(hidden)], dim=-1)
        queries, keys, values = (
            project(x).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        queries, keys = apply_rotary_pos_emb(queries, keys, *rotation)
        order = torch.arange(real.shape[1])
        sees = (order[:, None] >= order) & real[:, None, None] | (order[:, None] == order)
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, sees, enable_gqa=True)
        hidden = hidden + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        return hidden + block.mlp(block.post_attention_layernorm(hidden))


@torch.no_grad()
def record(
    target: Any, prompts: list[list[int]], new_tokens: int, read: Sequence[int] = (), batch: int = 96
) -> Lessons:
    """The target's greedy answers, and its hidden states before the layers that are `read`."""
    width, depth = max(map(len, prompts)), target.config.num_hidden_layers
    tokens = torch.tensor([[0] * (width - len(p)) + p + [0] * new_tokens for p in prompts])
    real = torch.arange(tokens.shape[1]) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    read = read or sorted((2, depth // 2, depth - 3))
    aux = torch.zeros(*tokens.shape, len(read) * target.config.hidden_size)
    final = torch.zeros(*tokens.shape, target.config.hidden_size)
    for rows in torch.arange(len(prompts)).split(batch):
        cache, start = None, 0
        for end in range(width, tokens.shape[1]):
            positions = (real[rows, :end].cumsum(1) - 1).clamp(min=0)[:, start:]
            out = target.model(
                tokens[rows, start:end], real[rows, :end], positions, cache, output_hidden_states=True
            )
            aux[rows, start:end] = torch.cat([out.hidden_states[i] for i in read], -1)
            final[rows, start:end] = out.last_hidden_state
            tokens[rows, end] = target.lm_head(out.last_hidden_state[:, -1]).argmax(-1)
            cache, start = out.past_key_values, end
    return Lessons(tokens, real, aux, final, width)


def commonest_tokens(target: Any, lessons: Lessons, count: int) -> Tensor:
    answers = lessons.tokens[:, lessons.prompt_length - 1 :]
    counts = torch.bincount(answers.flatten(), minlength=target.config.vocab_size)
    return (counts - torch.arange(len(counts)) / len(counts)).topk(count).indices.sort().values


def fit(
    target: Any, lessons: Lessons, vocabulary_size: int, epochs: int, batch: int = 4
) -> dict[str, Tensor]:
    """Distils the target's next-token distribution. Half of the steps also feed the draft its own states."""
    first = lessons.prompt_length - 1
    vocabulary = commonest_tokens(target, lessons, vocabulary_size)
    draft, teacher = Draft(target, vocabulary), target.lm_head.weight[vocabulary].detach()
    # Some channels of a residual stream are a thousand times larger than the rest.
    scale = lessons.aux[:, first:-1].square().mean((0, 1)).rsqrt()
    steps = epochs * -(-len(lessons.tokens) // batch)
    optimizer = torch.optim.AdamW(draft.parameters(), weight_decay=0.1, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, steps, pct_start=0.1, cycle_momentum=False
    )
    for epoch in range(epochs):
        for step, rows in enumerate(torch.randperm(len(lessons.tokens)).split(batch)):
            real, embedded = lessons.real[rows, :-2], target.model.embed_tokens(lessons.tokens[rows, 1:-1])
            rotation = target.model.rotary_emb(embedded, (real.cumsum(1) - 1).clamp(min=0))
            wanted = (2 * lessons.final[rows, first + 1 : -1] @ teacher.T).softmax(-1).flatten(0, 1)
            hidden, loss = (
                draft.fc(nn.functional.dropout(lessons.aux[rows, :-2] * scale, 0.1)),
                torch.zeros(()),
            )
            for _ in range(1 + step % 2):
                states = draft(embedded, hidden, rotation, real)
                logits = draft.lm_head(draft.norm(states[:, first:])).flatten(0, 1)
                loss = loss + nn.functional.cross_entropy(logits, wanted)
                hidden = torch.cat([hidden[:, : first + 1], states[:, first:-1]], dim=1)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1} of {epochs}: loss {loss.item() / (1 + step % 2):.2f}", flush=True)
    maps = {
        "d2t": vocabulary - torch.arange(vocabulary_size),
        "t2d": torch.isin(torch.arange(target.config.vocab_size), vocabulary),
    }
    return draft.state_dict() | {"fc.weight": draft.fc.weight.detach() * scale} | maps


def save(folder: Path, target: Any, tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    own = {"num_hidden_layers": 1, "tie_word_embeddings": False, "draft_vocab_size": len(tensors["d2t"])}
    config = target.config.to_diff_dict() | own | {"architectures": ["LlamaForCausalLMEagle3"]}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def chat_prompt(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--answer-tokens", type=int, default=64)
    parser.add_argument("--vocabulary", type=int, default=4096)
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    target = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).requires_grad_(False)
    lessons = record(target, [chat_prompt(tokenizer, q) for q in FITTING_QUESTIONS], arguments.answer_tokens)
    save(arguments.folder, target, fit(target, lessons, arguments.vocabulary, arguments.epochs))


if __name__ == "__main__":
    main()
