"""Reinforcement learning in JAX: teaches a small Llama to write the letter e. The server makes the rollouts.

export PODLINE_ADMIN_KEY=secret
podline serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32
python examples/rollouts.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import requests
from safetensors.flax import load_file
from transformers import AutoConfig
from transformers.utils import cached_file

from podline.cluster.training import update_weights

BATCH, TOKENS = 16, 16
Weights = dict[str, jax.Array]  # under the checkpoint's names


def logprobs_of(weights: Weights, config: Any, tokens: jax.Array) -> jax.Array:
    """Of one sequence's last TOKENS."""

    def linear(x: jax.Array, name: str) -> jax.Array:
        return x @ weights[f"{name}.weight"].T

    def norm(x: jax.Array, name: str) -> jax.Array:
        return (
            x
            * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps)
            * weights[f"{name}.weight"]
        )

    def rotate(x: jax.Array) -> jax.Array:
        left, right = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], axis=-1)

    rates = config.rope_parameters["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    cos, sin = (wave(np.arange(len(tokens))[:, None, None] * rates) for wave in (np.cos, np.sin))
    x = weights["model.embed_tokens.weight"][tokens]
    for at in (f"model.layers.{layer}" for layer in range(config.num_hidden_layers)):
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (linear(h, f"{at}.self_attn.{n}_proj").reshape(len(x), -1, config.head_dim) for n in "qkv")
        h = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += linear(h.reshape(len(x), -1), f"{at}.self_attn.o_proj")
        h = norm(x, f"{at}.post_attention_layernorm")
        h = jax.nn.silu(linear(h, f"{at}.mlp.gate_proj")) * linear(h, f"{at}.mlp.up_proj")
        x += linear(h, f"{at}.mlp.down_proj")
    head = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
    logits = linear(norm(x[-TOKENS - 1 : -1], "model.norm"), head)
    return jax.nn.log_softmax(logits)[np.arange(TOKENS), tokens[-TOKENS:]]


def roll_out(url: str, seed: int) -> list[Any]:
    body: Any = {"prompt": "Once upon a time", "n": BATCH, "max_tokens": TOKENS, "ignore_eos": True}
    body |= {"temperature": 1, "top_p": 1, "top_k": 0, "seed": seed, "logprobs": 0, "return_token_ids": True}
    headers = {"Authorization": f"Bearer {os.environ['PODLINE_ADMIN_KEY']}"}
    response = requests.post(f"{url}/v1/completions", json=body, headers=headers, timeout=600)
    response.raise_for_status()
    return response.json()["choices"]


def train(model: str, url: str, steps: int, rate: float) -> Iterator[tuple[float, float]]:
    """For each step: the mean reward, and the largest gap between our logprobs and the server's."""
    config, optimizer = AutoConfig.from_pretrained(model), optax.adam(rate)
    weights = optax.tree.cast(load_file(str(cached_file(model, "model.safetensors"))), jnp.float32)

    def loss(weights: Weights, tokens: jax.Array, rewards: jax.Array) -> tuple[jax.Array, jax.Array]:
        logprobs = jax.vmap(lambda each: logprobs_of(weights, config, each))(tokens)
        return -((rewards - rewards.mean()) * logprobs.sum(axis=1)).mean(), logprobs

    @jax.jit
    def learn(weights: Weights, state: Any, tokens: jax.Array, rewards: jax.Array) -> Any:
        gradients, logprobs = jax.grad(loss, has_aux=True)(weights, tokens, rewards)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, changes), state, logprobs

    state = optimizer.init(weights)
    for step in range(steps):
        update_weights(url, weights, label=f"step-{step}")
        rollouts = roll_out(url, seed=step * BATCH)
        tokens = np.array([each["prompt_token_ids"] + each["token_ids"] for each in rollouts])
        rewards = np.array([each["text"].count("e") / max(len(each["text"]), 1) for each in rollouts])
        weights, state, ours = learn(weights, state, tokens, rewards)
        theirs = np.array([each["logprobs"]["token_logprobs"] for each in rollouts])
        yield float(rewards.mean()), float(np.abs(ours - theirs).max())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rate", type=float, default=1e-4)
    for step, (reward, gap) in enumerate(train(**vars(parser.parse_args()))):
        print(
            f"Step {step}: the reward is {reward:.3f}, and the logprobs differ by up to {gap:.1e}.",
            flush=True,
        )
