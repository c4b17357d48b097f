"""A mixture of experts. Tokens are sorted by expert, so none is dropped and no expert sees another's."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from podline.kernels.fusion import Norm, finish
from podline.kernels.matmul import grouped_matmul
from podline.runner.loading.weights import Axis, Tensors, Weights
from podline.runner.models.config import Experts, MlpConfig, ModelConfig
from podline.runner.models.layers import GatedMLP, RMSNorm, Tokens
from podline.runner.sharding import DATA, MODEL, join_shards, sum_shards


class Choices(NamedTuple):
    """Each token's experts, and their shares in its result. Padding chooses -1."""

    experts: jax.Array
    shares: jax.Array


class Router(nnx.Module):
    def __init__(self, weights: Weights, name: str, hidden_size: int, config: Experts, bias: bool) -> None:
        def vector(part: str, *more: Axis) -> nnx.Param:
            return nnx.Param(weights.vector({f"{name}.{part}": (Axis(config.count), *more)}))

        self.weight = vector(f"{config.router}.weight", Axis(hidden_size))
        self.bias = vector(f"{config.router}.bias") if bias else None
        self.correction = vector(config.correction) if config.scoring == "sigmoid" else None
        self.config = config

    @jax.named_scope("router")
    def __call__(self, x: jax.Array, live: jax.Array) -> Choices:
        config = self.config
        logits = jnp.einsum("ti,ei->te", x.astype(jnp.float32), self.weight[...], precision="highest")
        logits = logits if self.bias is None else logits + self.bias[...]
        scores = jax.nn.softmax(logits) if self.correction is None else jax.nn.sigmoid(logits)
        merits = scores if self.correction is None else scores + self.correction[...]
        if config.chosen_groups < config.groups:
            grouped = merits.reshape(len(x), config.groups, -1)
            group_merits = lax.top_k(grouped, 1 if self.correction is None else 2)[0].sum(axis=2)
            best = lax.top_k(group_merits, config.chosen_groups)[1]
            is_open = jax.nn.one_hot(best, config.groups).any(axis=1)
            merits = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(merits.shape)
        chosen = lax.top_k(merits, config.chosen)[1]
        shares = jnp.take_along_axis(scores, chosen, axis=1)
        if config.normalize:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
        return Choices(jnp.where(jnp.arange(len(x))[:, None] < live, chosen, -1), shares * config.gain)


class GroupedLinear(nnx.Module):
    def __init__(
        self, weights: Weights, modules: list[list[str]], outputs: Axis, inputs: Axis, bias: bool
    ) -> None:
        """`modules` has each expert's projections, which run as one matrix."""

        def tensors(kind: str, *axes: Axis) -> list[Tensors]:
            return [{f"{name}.{kind}": axes for name in names} for names in modules]

        self.matrix = nnx.data(weights.expert_matrices(tensors("weight", outputs, inputs)))
        self.bias = nnx.Param(weights.expert_vectors(tensors("bias", outputs))) if bias else None
        self.outputs = len(modules[0]) * outputs.shard_size(weights.shards)
        self.partial = inputs.split and weights.shards > 1
        self.backend = weights.backend

    def __call__(self, x: jax.Array, experts: jax.Array, sizes: jax.Array) -> jax.Array:
        """This shard's part of the sum. `experts` has each row's, and `sizes` how many rows each has."""
        packed, scales, gains, order = self.matrix
        if order is not None:
            x = jnp.take_along_axis(join_shards(x) if self.partial else x, order[experts], axis=1)
        y = grouped_matmul(x, packed, sizes, outputs=self.outputs, backend=self.backend, scales=scales)
        y = y if gains is None else y * gains[experts]
        if self.bias is not None:
            y += self.bias[...][experts] * (lax.axis_index(MODEL) == 0 if self.partial else 1)
        return y.astype(x.dtype)


class RoutedExperts(nnx.Module):
    """A device holds a slice of every expert, or with expert parallelism some whole ones for all ranks."""

    def __init__(self, weights: Weights, name: str, hidden_size: int, config: MlpConfig) -> None:
        assert config.experts is not None
        self.spread, count = weights.expert_parallel, config.experts.count
        hidden, inner = (
            Axis(hidden_size),
            Axis(config.size) if self.spread else weights.inner_axis(config.size),
        )
        *first, last = config.projections
        gates = inner if len(first) == 2 else replace(inner, width=2 * inner.width, paired=True)

        def of_each_expert(projections: list[str]) -> list[list[str]]:
            return [[f"{name}.{expert}.{each}" for each in projections] for expert in range(count)]

        self.gate_up = GroupedLinear(weights, of_each_expert(first), gates, hidden, config.bias)
        self.down = GroupedLinear(weights, of_each_expert([last]), hidden, inner, config.bias)
        self.held = count // weights.mesh.size if self.spread else count
        self.activation, self.clamp = config.activation, config.experts.clamp

    def __call__(self, x: jax.Array, choices: Choices) -> jax.Array:
        """Before the sum over shards."""
        if not self.spread:
            return self._own_experts(x, *choices)
        everyones, chosen, shares = lax.all_gather((x, *choices), DATA, tiled=True)
        first = lax.axis_index((DATA, MODEL)) * self.held
        return lax.psum_scatter(self._own_experts(everyones, chosen - first, shares), DATA, tiled=True)

    def _own_experts(self, x: jax.Array, chosen: jax.Array, shares: jax.Array) -> jax.Array:
        """Choices of experts that aren't here sort to the end, where they cost nothing."""
        is_here = (chosen >= 0) & (chosen < self.held)
        experts = jnp.where(is_here, chosen, self.held).ravel()
        order = jnp.argsort(experts)
        groups = experts[order], jnp.sum(experts[:, None] == jnp.arange(self.held), axis=0, dtype=jnp.int32)
        inner = self._activate(self.gate_up(x[order // chosen.shape[1]], *groups))
        results = self.down(inner, *groups)[jnp.argsort(order)].reshape(*chosen.shape, -1)
        return jnp.where(is_here[..., None], results * shares[..., None], 0).sum(axis=1).astype(x.dtype)

    def _activate(self, y: jax.Array) -> jax.Array:
        if self.clamp is None:
            return finish(y, gate=self.activation)
        (slope, limit), (gates, values) = self.clamp, jnp.split(y, 2, axis=1)
        gates = jnp.minimum(gates, limit)
        return gates * jax.nn.sigmoid(slope * gates) * (values.clip(-limit, limit) + 1)


class MixtureOfExperts(nnx.Module):
    def __init__(self, weights: Weights, name: str, hidden_size: int, config: MlpConfig) -> None:
        assert config.experts is not None
        self.router = Router(weights, name, hidden_size, config.experts, config.bias)
        self.experts = RoutedExperts(weights, f"{name}.experts", hidden_size, config)
        shared = replace(config, size=config.experts.shared_size)
        is_gated = config.experts.shared_gate
        own = f"{name}.shared_expert" if is_gated else f"{name}.shared_experts"
        self.shared = GatedMLP(weights, own, hidden_size, shared) if shared.size else None
        gate = {f"{own}_gate.weight": (Axis(1), Axis(hidden_size))}
        self.shared_gate = nnx.Param(weights.vector(gate)) if is_gated else None

    def __call__(self, x: jax.Array, tokens: Tokens, norm: RMSNorm, residual: jax.Array | None) -> jax.Array:
        x = norm(x)
        y = self.experts(x, self.router(x, tokens.live))
        if self.shared is not None:
            shared = self.shared.down.own_share(self.shared.inner(x, tokens), *tokens)
            if self.shared_gate is not None:
                shared *= jax.nn.sigmoid((x * self.shared_gate[...]).sum(axis=1, keepdims=True)).astype(
                    x.dtype
                )
            y += shared
        return finish(sum_shards(y), residual=residual)


class ExpertsApart(nnx.Module):
    """Beside a whole MLP. Each is normed before they are added up, so each has its own sum over shards."""

    def __init__(self, weights: Weights, block: str, model: ModelConfig, config: MlpConfig) -> None:
        assert config.experts is not None
        size = model.hidden_size
        self.mlp = GatedMLP(
            weights, f"{block}.{config.name}", size, replace(config, size=config.experts.shared_size)
        )
        self.router = Router(weights, block, size, config.experts, config.bias)
        self.router_scale = nnx.Param(weights.vector({f"{block}.router.scale": (Axis(size),)}))
        self.gains = nnx.Param(
            weights.vector({f"{block}.router.per_expert_scale": (Axis(config.experts.count),)})
        )
        self.experts = RoutedExperts(weights, f"{block}.experts", size, config)
        self.after_mlp = RMSNorm.of(weights, f"{block}.post_feedforward_layernorm_1", model)
        self.before_experts = RMSNorm.of(weights, f"{block}.pre_feedforward_layernorm_2", model)
        self.after_experts = RMSNorm.of(weights, f"{block}.post_feedforward_layernorm_2", model)
        self.eps = model.norm_eps

    def __call__(self, x: jax.Array, tokens: Tokens, norm: RMSNorm, residual: jax.Array | None) -> jax.Array:
        chosen, shares = self.router(
            Norm(self.router_scale[...] * x.shape[1] ** -0.5, self.eps)(x), tokens.live
        )
        routed = self.experts(self.before_experts(x), Choices(chosen, shares * self.gains[...][chosen]))
        y = self.after_mlp(self.mlp(x, tokens, norm, None)) + self.after_experts(sum_shards(routed))
        return finish(y, residual=residual)


def load_mlp(
    weights: Weights, block: str, model: ModelConfig, config: MlpConfig
) -> GatedMLP | MixtureOfExperts | ExpertsApart:
    if config.experts and config.experts.apart:
        return ExpertsApart(weights, block, model, config)
    kind = MixtureOfExperts if config.experts else GatedMLP
    return kind(weights, f"{block}.{config.name}", model.hidden_size, config)
