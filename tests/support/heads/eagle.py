"""A tiny Eagle3 head, and a dense NumPy implementation of it that shares nothing with the runner's."""

import json

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.tools import fit_eagle
from support.models import random_prompt

FITTED_PROMPTS = [random_prompt(seed, 21) for seed in range(8)]


def fit_tiny_eagle(target_folder, folder):
    """Fitted just enough that some drafts for FITTED_PROMPTS are accepted and some are not."""
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(target_folder).requires_grad_(False)
    lessons = fit_eagle.record(target, FITTED_PROMPTS, 40)
    fit_eagle.save(folder, target, fit_eagle.fit(target, lessons, vocabulary_size=150, epochs=40))
    return folder


def as_speculators(original, folder):
    """The same weights in the other published format, with an embedding of their own."""
    config, tensors = (
        json.loads((original / "config.json").read_text()),
        load_file(original / "model.safetensors"),
    )
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    shape = config["vocab_size"], config["hidden_size"]
    tensors["embed_tokens.weight"] = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
    outer = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": "x"},
        },
        "draft_vocab_size": config.pop("draft_vocab_size"),
        "norm_before_residual": True,
        "transformer_layer_config": config,
    }
    (folder / "config.json").write_text(json.dumps(outer))
    return folder


class DenseEagle:
    def __init__(self, target_folder, folder):
        self.target = AutoModelForCausalLM.from_pretrained(target_folder).requires_grad_(False)
        tensors = load_file(folder / "model.safetensors").items()
        self.w = {
            name.removeprefix("midlayer.").removeprefix("layers.0.").removesuffix(".weight"): t
            for name, t in tensors
        }
        self.embedding = self.w.get("embed_tokens", self.target.model.embed_tokens.weight.numpy())
        self.normed_residual = json.loads((folder / "config.json").read_text()).get("norm_before_residual")

    def drafts(self, sequence, count):
        """The tokens that are guessed after `sequence`, and their logits. It keeps no cache."""
        states = self.target(torch.tensor([sequence[:-1]]), output_hidden_states=True).hidden_states
        hidden = np.concatenate([states[layer][0].numpy() for layer in (0, 1, 2)], axis=1) @ self.w["fc"].T
        tokens, logits = list(sequence[1:]), []
        for _ in range(count):
            last = self._block(self.embedding[tokens], hidden)[-1:]
            logits.append((self._norm(last, "norm") @ self.w["lm_head"].T)[0])
            tokens.append(int(logits[-1].argmax() + self.w["d2t"][logits[-1].argmax()]))
            hidden = np.concatenate([hidden, last])
        return tokens[-count:], np.array(logits)

    def _norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.target.config.rms_norm_eps) * self.w[name]

    def _block(self, embedded, hidden):
        w, length = self.w, len(hidden)
        normed = self._norm(hidden, "hidden_norm")
        x = np.concatenate([self._norm(embedded, "input_layernorm"), normed], axis=1)
        q, k, v = ((x @ w[f"self_attn.{name}_proj"].T).reshape(length, -1, 16) for name in "qkv")
        turn = np.exp(1j * np.arange(length)[:, None, None] / 10_000 ** (np.arange(8) / 8))
        q, k = ((z[..., :8] + 1j * z[..., 8:]) * turn for z in (q, k))
        scores = np.einsum("qhd,khd->hqk", q, k.repeat(2, axis=1).conj()).real / 4
        chances = np.tril(np.exp(scores - scores.max()))
        mixed = np.einsum("hqk,khd->qhd", chances / chances.sum(-1, keepdims=True), v.repeat(2, axis=1))
        x = (normed if self.normed_residual else hidden) + mixed.reshape(length, -1) @ w["self_attn.o_proj"].T
        inner = self._norm(x, "post_attention_layernorm")
        gate, up = inner @ w["mlp.gate_proj"].T, inner @ w["mlp.up_proj"].T
        return x + (gate / (1 + np.exp(-gate)) * up) @ w["mlp.down_proj"].T
