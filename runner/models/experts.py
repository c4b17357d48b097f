"""A mixture of experts. Tokens are sorted by expert, so none is dropped and no expert sees another's."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from podline.kernels.fusion import finish
from podline.kernels.matmul import grouped_matmul
from podline.runner.loading.weights import Axis, Tensors, Weights
from podline.runner.models.config import Experts, MlpConfig
from podline.runner.models.layers import GatedMLP, RMSNorm, Tokens
from podline.runner.sharding import DATA, MODEL, sum_shards


class Router(nnx.Module):
    def __init__(self, weights: Weights, name: str, hidden_size: int, config: Experts) -> None:
        experts = Axis(config.count)
        self.weight = nnx.Param(weights.vector({f"{name}.weight": (experts, Axis(hidden_size))}))
        bias = {f"{name}.e_score_correction_bias": (experts,)}
        self.bias = nnx.Param(weights.vector(bias)) if config.scoring == "sigmoid" else None
        self.config = config

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's experts, and their shares in its result."""
        config = self.config
        logits = jnp.einsum("ti,ei->te", x.astype(jnp.float32), self.weight[...], precision="highest")
        scores = jax.nn.softmax(logits) if self.bias is None else jax.nn.sigmoid(logits)
        merits = scores if self.bias is None else scores + self.bias[...]
        if config.chosen_groups < config.groups:
            grouped = merits.reshape(len(x), config.groups, -1)
            group_merits = lax.top_k(grouped, 1 if self.bias is None else 2)[0].sum(axis=2)
            is_open = jax.nn.one_hot(lax.top_k(group_merits, config.chosen_groups)[1], config.groups).any(
                axis=1
            )
            merits = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(merits.shape)
        chosen = lax.top_k(merits, config.chosen)[1]
        shares = jnp.take_along_axis(scores, chosen, axis=1)
        if config.normalize:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
        return chosen, shares * config.gain


class GroupedLinear(nnx.Module):
    def __init__(self, weights: Weights, experts: list[Tensors]) -> None:
        self.weight, self.scales = map(nnx.data, weights.expert_matrices(experts))
        self.outputs, _ = weights.shard_shape(experts[0])
        self.backend = weights.backend

    def __call__(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        return grouped_matmul(
            x, self.weight, sizes, outputs=self.outputs, backend=self.backend, scales=self.scales
        )


class MixtureOfExperts(nnx.Module):
    """A device holds a slice of every expert, or with expert parallelism some whole ones for all ranks."""

    def __init__(self, weights: Weights, name: str, hidden_size: int, config: MlpConfig) -> None:
        experts = config.experts
        assert experts is not None
        self.router = Router(weights, f"{name}.gate", hidden_size, experts)
        hidden, inner = Axis(hidden_size), Axis(config.size, split=not weights.expert_parallel)
        *first, last = config.projections

        def of_each_expert(projections: list[str], *axes: Axis) -> list[Tensors]:
            return [
                {f"{name}.experts.{expert}.{projection}.weight": axes for projection in projections}
                for expert in range(experts.count)
            ]

        self.gate_up = GroupedLinear(weights, of_each_expert(first, inner, hidden))
        self.down = GroupedLinear(weights, of_each_expert([last], hidden, inner))
        shared = replace(config, size=experts.shared_size)
        self.shared = (
            GatedMLP(weights, f"{name}.shared_experts", hidden_size, shared) if shared.size else None
        )
        self.activation = config.activation
        self.spread = weights.expert_parallel

    def __call__(self, x: jax.Array, tokens: Tokens, norm: RMSNorm, residual: jax.Array | None) -> jax.Array:
        x = norm(x)
        with jax.named_scope("router"):
            chosen, shares = self.router(x)
            chosen = jnp.where(jnp.arange(len(x))[:, None] < tokens.live, chosen, -1)
        if self.spread:
            everyones, chosen, shares = lax.all_gather((x, chosen, shares), DATA, tiled=True)
            first = lax.axis_index((DATA, MODEL)) * len(self.down.weight)
            y = lax.psum_scatter(self._own_experts(everyones, chosen - first, shares), DATA, tiled=True)
        else:
            y = self._own_experts(x, chosen, shares)
        if self.shared is not None:
            y += self.shared.down.own_share(self.shared.inner(x, tokens), *tokens)
        return finish(sum_shards(y), residual=residual)

    def _own_experts(self, x: jax.Array, chosen: jax.Array, shares: jax.Array) -> jax.Array:
        """Choices of experts that aren't here sort to the end, where they cost nothing."""
        held = len(self.down.weight)
        is_here = (chosen >= 0) & (chosen < held)
        experts = jnp.where(is_here, chosen, held).ravel()
        order = jnp.argsort(experts)
        sizes = jnp.sum(experts[:, None] == jnp.arange(held), axis=0, dtype=jnp.int32)
        inner = finish(self.gate_up(x[order // chosen.shape[1]], sizes), gate=self.activation)
        results = self.down(inner, sizes)[jnp.argsort(order)].reshape(*chosen.shape, -1)
        return jnp.where(is_here[..., None], results * shares[..., None], 0).sum(axis=1).astype(x.dtype)
