"""Kimi K3's text model in plain torch, since transformers has none. It is written from vLLM's."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import conv1d, linear, pad, silu, softplus

PREFIX = "language_model."


def shapes(text):
    """Of every tensor in a checkpoint with this text_config."""
    c, kda = SimpleNamespace(**text), SimpleNamespace(**text["linear_attn_config"])
    size, latent, channels = c.hidden_size, c.routed_expert_hidden_size, kda.num_heads * kda.head_dim
    values = c.num_attention_heads * c.v_head_dim

    def mlp(name, inner, width, parts=("gate_proj", "up_proj", "down_proj")):
        sizes = (inner, width), (inner, width), (width, inner)
        return {f"{name}.{part}": shape for part, shape in zip(parts, sizes, strict=True)}

    def residual(name):
        return {f"{name}_res_norm": (size,), f"{name}_res_proj": (1, size)}

    delta = {f"{letter}_proj": (channels, size) for letter in "qkvg"}
    delta |= {f"{letter}_conv1d": (channels, 1, kda.short_conv_kernel_size) for letter in "qkv"}
    delta |= {"b_proj": (kda.num_heads, size), "f_a_proj": (kda.head_dim, size), "o_norm": (kda.head_dim,)}
    delta |= {"f_b_proj": (channels, kda.head_dim), "o_proj": (size, channels)}
    full = {
        "q_a_proj": (c.q_lora_rank, size),
        "q_a_layernorm": (c.q_lora_rank,),
        "q_b_proj": (c.num_attention_heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), c.q_lora_rank),
        "kv_a_proj_with_mqa": (c.kv_lora_rank + c.qk_rope_head_dim, size),
        "kv_a_layernorm": (c.kv_lora_rank,),
        "kv_b_proj": (c.num_attention_heads * c.qk_nope_head_dim + values, c.kv_lora_rank),
        "g_proj": (values, size),
        "o_proj": (size, values),
    }
    sparse = mlp("shared_experts", c.num_shared_experts * c.moe_intermediate_size, size)
    sparse |= {"gate": (c.num_experts, size), "routed_expert_norm": (latent,)}
    sparse |= {"routed_expert_down_proj": (latent, size), "routed_expert_up_proj": (size, latent)}
    for expert in range(c.num_experts):
        sparse |= mlp(f"experts.{expert}", c.moe_intermediate_size, latent, ("w1", "w3", "w2"))

    modules = {"model.embed_tokens": (c.vocab_size, size), "lm_head": (c.vocab_size, size)}
    modules, others = modules | {"model.norm": (size,)} | residual("model.output_attn"), {}
    for layer in range(c.num_hidden_layers):
        name, is_delta = f"model.layers.{layer}", layer + 1 in kda.kda_layers
        own = {"input_layernorm": (size,), "post_attention_layernorm": (size,)}
        own |= residual("self_attention") | residual("mlp")
        own |= {f"self_attn.{part}": shape for part, shape in (delta if is_delta else full).items()}
        if is_delta:
            others |= {f"{name}.self_attn.A_log": (kda.head_dim,), f"{name}.self_attn.dt_bias": (channels,)}
        if layer < c.first_k_dense_replace:
            own |= mlp("mlp", c.intermediate_size, size)
        else:
            own |= {f"block_sparse_moe.{part}": shape for part, shape in sparse.items()}
            others[f"{name}.block_sparse_moe.gate.e_score_correction_bias"] = (c.num_experts,)
        modules |= {f"{name}.{part}": shape for part, shape in own.items()}
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return {PREFIX + name: shape for name, shape in (weights | others).items()}


def wrapped(text):
    text = {"model_type": "kimi_linear", **text}
    return {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3", "text_config": text}


def save(folder, text):
    tensors = {name: 0.15 * torch.randn(shape) for name, shape in shapes(text).items()}
    for name, tensor in tensors.items():
        tensor += 1 if "norm" in name else -3 * torch.rand(tensor.shape) if "dt_bias" in name else 0
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(wrapped(text)))


class Oracle:
    """It is called as a model of transformers is, with one sequence."""

    def __init__(self, folder):
        self.config = SimpleNamespace(**json.loads((folder / "config.json").read_text())["text_config"])
        self.kda = SimpleNamespace(**self.config.linear_attn_config)
        stored = load_file(folder / "model.safetensors")
        self.tensors = {name.removeprefix(PREFIX): tensor.float().clone() for name, tensor in stored.items()}

    def __call__(self, ids):
        c, finished, running = self.config, [], self.tensors["model.embed_tokens.weight"][ids[0]]
        for layer in range(c.num_hidden_layers):
            name = f"model.layers.{layer}"
            x = self.norm(
                f"{name}.input_layernorm", self.over_depth(f"{name}.self_attention", finished, running)
            )
            if layer % c.attn_res_block_size == 0:
                finished, running = [*finished, running], 0
            mixer = self.delta if layer + 1 in self.kda.kda_layers else self.attention
            running = running + mixer(f"{name}.self_attn", x)
            x = self.norm(
                f"{name}.post_attention_layernorm", self.over_depth(f"{name}.mlp", finished, running)
            )
            is_dense = layer < c.first_k_dense_replace
            running = running + (
                self.mlp(f"{name}.mlp", x) if is_dense else self.experts(f"{name}.block_sparse_moe", x)
            )
        x = self.norm("model.norm", self.over_depth("model.output_attn", finished, running))
        return SimpleNamespace(logits=self.linear("lm_head", x)[None])

    def linear(self, name, x):
        return linear(x, self.tensors[f"{name}.weight"])

    def norm(self, name, x):
        return (
            x / (x.square().mean(-1, True) + self.config.rms_norm_eps).sqrt() * self.tensors[f"{name}.weight"]
        )

    def over_depth(self, name, finished, running):
        sources = torch.stack([*finished, running])
        return (
            self.linear(f"{name}_res_proj", self.norm(f"{name}_res_norm", sources)).softmax(0) * sources
        ).sum(0)

    def mlp(self, name, x, parts=("gate_proj", "up_proj", "down_proj")):
        c, (gate, up) = self.config, (self.linear(f"{name}.{part}", x) for part in parts[:2])
        assert c.hidden_act == "situ"
        gate = c.activation_situ_beta * (gate / c.activation_situ_beta).tanh() * gate.sigmoid()
        up = c.activation_situ_linear_beta * (up / c.activation_situ_linear_beta).tanh()
        return self.linear(f"{name}.{parts[2]}", gate * up)

    def experts(self, name, x):
        c, scores = self.config, self.linear(f"{name}.gate", x).sigmoid()
        chosen = (
            (scores + self.tensors[f"{name}.gate.e_score_correction_bias"])
            .topk(c.num_experts_per_token)
            .indices
        )
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares = c.routed_scaling_factor * (shares / shares.sum(1, True) if c.moe_renormalize else shares)
        latent = self.linear(f"{name}.routed_expert_down_proj", x)
        each = [self.mlp(f"{name}.experts.{one}", latent, ("w1", "w3", "w2")) for one in range(c.num_experts)]
        y = (torch.stack(each, 1) * shares[..., None]).sum(1)
        y = self.norm(f"{name}.routed_expert_norm", y) if c.latent_moe_use_norm else y
        return self.linear(f"{name}.routed_expert_up_proj", y) + self.mlp(f"{name}.shared_experts", x)

    def attention(self, name, x):
        c, by_head = self.config, (len(x), self.config.num_attention_heads, -1)
        queries = self.norm(f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x))
        queries = self.linear(f"{name}.q_b_proj", queries).view(by_head)
        latent, common = self.linear(f"{name}.kv_a_proj_with_mqa", x).tensor_split([c.kv_lora_rank], 1)
        expanded = self.linear(f"{name}.kv_b_proj", self.norm(f"{name}.kv_a_layernorm", latent)).view(by_head)
        keys, values = expanded.tensor_split([c.qk_nope_head_dim], 2)
        keys = torch.cat([keys, common[:, None].expand(by_head)], 2)
        scores = torch.einsum("thd,shd->hts", queries, keys) / keys.shape[2] ** 0.5
        chances = (scores + torch.full(scores.shape[1:], -torch.inf).triu(1)).softmax(2)
        y = torch.einsum("hts,shd->thd", chances, values).flatten(1)
        return self.linear(f"{name}.o_proj", y * self.linear(f"{name}.g_proj", x).sigmoid())

    def delta(self, name, x):
        kda, by_head = self.kda, (len(x), self.kda.num_heads, self.kda.head_dim)

        def convolved(letter):
            filters, lines = (
                self.tensors[f"{name}.{letter}_conv1d.weight"],
                self.linear(f"{name}.{letter}_proj", x).T,
            )
            return silu(
                conv1d(pad(lines, (filters.shape[2] - 1, 0)), filters, groups=len(filters))
            ).T.reshape(by_head)

        queries, keys, values = map(convolved, "qkv")
        queries, keys = (each / (each.square().sum(2, True) + 1e-6).sqrt() for each in (queries, keys))
        steps = (
            self.linear(f"{name}.f_b_proj", self.linear(f"{name}.f_a_proj", x))
            + self.tensors[f"{name}.dt_bias"]
        )
        steps, speeds = steps.view(by_head), self.tensors[f"{name}.A_log"][: kda.num_heads, None].exp()
        least = getattr(kda, "gate_lower_bound", None)
        decays = (-speeds * softplus(steps) if least is None else least * (speeds * steps).sigmoid()).exp()
        rates, state, results = (
            self.linear(f"{name}.b_proj", x).sigmoid(),
            torch.zeros(*by_head[1:], kda.head_dim),
            [],
        )
        for query, key, value, decay, rate in zip(queries, keys, values, decays, rates, strict=True):
            state = state * decay[..., None]
            missing = rate[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
            state = state + key[..., None] * missing[:, None]
            results.append(torch.einsum("hk,hkv->hv", query, state) / kda.head_dim**0.5)
        y = self.norm(f"{name}.o_norm", torch.stack(results)).flatten(1)
        return self.linear(f"{name}.o_proj", y * self.linear(f"{name}.g_proj", x).sigmoid())
