"""A mixture of experts. Tokens are sorted by expert, so none is dropped and no expert sees another's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from podline.kernels.eight_bits import quantize
from podline.kernels.fusion import Norm, finish
from podline.kernels.invariance import by_tiles, reduce_scatter, sum_lines
from podline.kernels.matmul import grouped_matmul
from podline.kernels.routing import add_rows, take_rows, top_k
from podline.runner.dispatch import HEADROOM, dispatch
from podline.runner.loading.weights import Axis, Tensors, Weights
from podline.runner.models.config import Experts, LatentExperts, MlpConfig, ModelConfig
from podline.runner.models.layers import AnyNorm, Linear, Mlp, RMSNorm, Tokens, activate
from podline.runner.sharding import DATA, MODEL, join_shards
from podline.runner.token_split import TokenSplit

_LEAST_ROOM = 128  # rows. Fewer cost too little to be worth a second copy of the kernels.
_SCORINGS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}


class ExpertChoices(NamedTuple):
    """Each token's experts, and their shares in its result. Padding chooses -1."""

    experts: jax.Array
    shares: jax.Array

    def weigh(self, results: jax.Array) -> jax.Array:
        """The results of padding may be anything."""
        weighed = jnp.where(self.experts[..., None] >= 0, results * self.shares[..., None], 0)
        first, *others = jnp.unstack(weighed, axis=1)
        return sum(others, first).astype(results.dtype)


class ExpertRouter(nnx.Module):
    def __init__(self, weights: Weights, name: str, model: ModelConfig, config: Experts, bias: bool) -> None:
        experts = Axis(config.count)
        self.weight = weights.param(f"{name}.{config.router}.weight", experts, Axis(model.hidden_size))
        self.bias = weights.param(f"{name}.{config.router}.bias", experts) if bias else None
        axes = (Axis(1), experts) if config.correction_is_row else (experts,)
        self.correction = weights.param(f"{name}.{config.correction}", *axes) if config.correction else None
        table = f"{name}.{config.hash_table}", (model.vocab_size, config.chosen), range(config.count)
        self.table = nnx.Param(weights.integers(*table)) if config.hash_table else None
        self.config, self.backend = config, weights.backend

    @jax.named_scope("router")
    def __call__(self, x: jax.Array, live: jax.Array, ids: jax.Array | None = None) -> ExpertChoices:
        chosen, shares = by_tiles(self._choose, x, None if self.table is None else self.table[...][ids])
        return ExpertChoices(jnp.where(jnp.arange(len(x))[:, None] < live, chosen, -1), shares)

    def _choose(self, x: jax.Array, hashed: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        config, best_of = self.config, partial(top_k, backend=self.backend)
        logits = jnp.einsum("ti,ei->te", x.astype(jnp.float32), self.weight[...], precision="highest")
        logits = logits if self.bias is None else logits + self.bias[...]
        scores = _SCORINGS[config.scoring](logits)
        merits = scores if self.correction is None else scores + self.correction[...]
        if config.chosen_groups < config.groups:
            grouped = merits.reshape(len(x), config.groups, -1)
            group_merits = best_of(grouped, 1 if self.correction is None else 2)[0].sum(axis=2)
            best = best_of(group_merits, config.chosen_groups)[1]
            is_open = jax.nn.one_hot(best, config.groups).any(axis=1)
            merits = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(merits.shape)
        chosen = best_of(merits, config.chosen)[1] if hashed is None else hashed
        shares = jnp.take_along_axis(scores, chosen, axis=1)
        if config.normalize:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
        return chosen, shares * config.gain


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
        self.narrows = weights.narrows_inputs(*tensors("weight", outputs, inputs))
        self.backend, self.may_round = weights.backend, weights.dtype != jnp.float32 and not self.narrows

    def __call__(self, x: jax.Array, experts: jax.Array, sizes: jax.Array) -> jax.Array:
        """This shard's part of the sum. `experts` has each row's, and `sizes` how many rows each has."""
        packed, scales, gains, order = self.matrix
        if order is not None:
            x = jnp.take_along_axis(join_shards(x) if self.partial else x, order[experts], axis=1)
        rows, factors = (
            quantize(x, packed.dtype) if self.narrows else (x, None if gains is None else gains[experts])
        )
        y = grouped_matmul(
            rows,
            packed,
            sizes,
            outputs=self.outputs,
            backend=self.backend,
            scales=scales,
            out_dtype=x.dtype,
            may_round=self.may_round,
        )
        y = y if factors is None else y * factors
        if self.bias is not None:
            y += self.bias[...][experts] * (lax.axis_index(MODEL) == 0 if self.partial else 1)
        return y.astype(x.dtype)


class RoutedExperts(nnx.Module):
    """A device holds a slice of every expert, or with expert parallelism some whole ones for all ranks."""

    def __init__(self, weights: Weights, name: str, hidden_size: int, config: MlpConfig) -> None:
        assert config.experts is not None
        self.spread, count = weights.expert_parallel, config.experts.count
        hidden = Axis(config.width(hidden_size))
        inner = Axis(config.size) if self.spread else weights.inner_axis(config.size)
        *first, last = config.projections
        is_paired = config.gated and len(first) == 1
        gates = replace(inner, width=2 * inner.width, paired=True) if is_paired else inner

        def of_each_expert(projections: list[str]) -> list[list[str]]:
            return [[f"{name}.{expert}.{each}" for each in projections] for expert in range(count)]

        self.gate_up = GroupedLinear(weights, of_each_expert(first), gates, hidden, config.bias)
        self.down = GroupedLinear(weights, of_each_expert([last]), hidden, inner, config.bias)
        self.held = count // weights.mesh.size if self.spread else count
        self.config = config
        self.weighs_input = config.experts.weighs_input
        self.is_sent_tokens = self.spread and config.experts.are_sent_tokens(
            weights.shards, weights.mesh.shape[DATA]
        )

    def __call__(
        self,
        x: jax.Array,
        choices: ExpertChoices,
        split: TokenSplit,
        shared: Callable[[jax.Array], jax.Array] | None = None,
    ) -> jax.Array:
        """For the tokens that this shard holds. `shared` gives its part of a sum for all of the rank's."""
        if self.is_sent_tokens:
            routed, choices = self._routed(x, choices)
            y = dispatch(routed, *choices, self.held, self._multiply, self.down.backend)
            return y if shared is None else y + split.sum(shared(split.gather(x)))
        x, choices = split.gather((x, choices))
        routed, choices = self._routed(x, choices)
        if self.spread:
            everyones, (chosen, shares) = lax.all_gather((routed, choices), DATA, tiled=True)
            first = lax.axis_index((DATA, MODEL)) * self.held
            own = self._own_share(everyones, ExpertChoices(chosen - first, shares))
            y = reduce_scatter(own, DATA)
        else:
            results = self._run(routed, jnp.where(choices.experts < 0, self.held, choices.experts).ravel())
            y = choices.weigh(results.reshape(*choices.experts.shape, -1))
        return split.sum(y if shared is None else y + shared(x))

    def _routed(self, x: jax.Array, choices: ExpertChoices) -> tuple[jax.Array, ExpertChoices]:
        if not self.weighs_input:
            return x, choices
        return (x * choices.shares).astype(x.dtype), choices._replace(shares=jnp.ones_like(choices.shares))

    def _own_share(self, x: jax.Array, choices: ExpertChoices) -> jax.Array:
        """Few of all tokens' choices are of this device's experts, and only their rows are moved."""
        is_here, backend = (choices.experts >= 0) & (choices.experts < self.held), self.down.backend
        order, sizes = self._sort(jnp.where(is_here, choices.experts, self.held).ravel())
        live = sizes.sum()

        def run(room: int) -> jax.Array:
            tokens, shares = order[:room] // is_here.shape[1], choices.shares.ravel()[order[:room]]
            results = self._multiply(take_rows(x, tokens, live, backend), sizes)
            return add_rows(results, tokens, shares, live, len(x), backend)

        # The steps between the kernels pay for all the room that there is, so there is more only in a crowd.
        usual = -(-HEADROOM * len(order) // lax.axis_size((DATA, MODEL)))
        if not _LEAST_ROOM <= usual < len(order):
            return run(len(order))
        return lax.cond(live <= usual, partial(run, usual), partial(run, len(order)))

    def _run(self, x: jax.Array, experts: jax.Array) -> jax.Array:
        """`experts` has equally many for each row."""
        order, sizes = self._sort(experts)
        return self._multiply(x[order // (len(experts) // len(x))], sizes)[jnp.argsort(order)]

    def _sort(self, experts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The order, and how many rows each expert has. `held` is none, and sorts to the end."""
        return jnp.argsort(experts), jnp.sum(
            experts[:, None] == jnp.arange(self.held), axis=0, dtype=jnp.int32
        )

    def _multiply(self, rows: jax.Array, sizes: jax.Array) -> jax.Array:
        experts = jnp.sum(sizes.cumsum() <= jnp.arange(len(rows))[:, None], axis=1)
        return self.down(activate(self.gate_up(rows, experts, sizes), self.config), experts, sizes)


class Bottleneck(nnx.Module):
    """The way to latent experts and back. Each shard has some of the latent's columns."""

    def __init__(self, weights: Weights, name: str, model: ModelConfig, config: LatentExperts) -> None:
        hidden, latent = Axis(model.hidden_size), Axis(config.size, split=True)
        self.down = Linear(weights, {f"{name}.{config.down}": latent}, hidden)
        self.norm = RMSNorm.of(weights, f"{name}.{config.norm}", model, config.size) if config.norm else None
        self.up = Linear(weights, {f"{name}.{config.up}": hidden}, latent)

    def __call__(self, x: jax.Array, tokens: Tokens, experts: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Of all tokens, before the sum over shards."""
        y = experts(tokens.split.from_columns(self.down(x, *tokens)))
        y = tokens.split.to_columns(y if self.norm is None else self.norm(y))
        return self.up.own_share(y, tokens.live, tokens.adapter_slots)


class MixtureOfExperts(nnx.Module):
    def __init__(self, weights: Weights, block: str, model: ModelConfig, config: MlpConfig) -> None:
        assert config.experts is not None
        name, size, shared = f"{block}.{config.name}", model.hidden_size, config.shared
        self.router = ExpertRouter(weights, name, model, config.experts, config.bias)
        self.experts = RoutedExperts(weights, f"{name}.experts", size, config)
        latent = config.experts.latent
        self.bottleneck = Bottleneck(weights, name, model, latent) if latent else None
        self.shared = Mlp(weights, f"{block}.{shared.name}", size, shared) if shared.size else None
        gate = f"{block}.{shared.name}_gate.weight", Axis(1), Axis(size)
        self.shared_gate = weights.param(*gate) if config.experts.shared_gate else None

    def __call__(
        self, x: jax.Array, tokens: Tokens, norm: AnyNorm | None, residual: jax.Array | None, ids: Any = None
    ) -> tuple[jax.Array, jax.Array]:
        x, split = x if norm is None else norm(x), tokens.split
        shared = None if self.shared is None else partial(self._share, self.shared, tokens)
        choices = self.router(x, tokens.own.live, None if ids is None else split.own(ids))
        if self.bottleneck is None:
            return finish(self.experts(x, choices, split, shared), residual=residual), choices.experts
        x = split.gather(x)
        y = self.bottleneck(x, tokens, lambda latent: self.experts(latent, choices, split))
        return finish(split.sum(y if shared is None else y + shared(x)), residual=residual), choices.experts

    def _share(self, mlp: Mlp, tokens: Tokens, x: jax.Array) -> jax.Array:
        y = mlp.own_share(x, tokens)
        if self.shared_gate is None:
            return y
        return y * jax.nn.sigmoid(sum_lines(x * self.shared_gate[...])).astype(x.dtype)


class ExpertsApart(nnx.Module):
    """Beside a whole MLP. Each is normed before they are added up, so each has its own sum over shards."""

    def __init__(self, weights: Weights, block: str, model: ModelConfig, config: MlpConfig) -> None:
        assert config.experts is not None
        size = model.hidden_size
        self.mlp = Mlp(weights, f"{block}.{config.name}", size, config.shared)
        self.router = ExpertRouter(weights, block, model, config.experts, config.bias)
        self.router_scale = weights.param(f"{block}.router.scale", Axis(size))
        self.gains = weights.param(f"{block}.router.per_expert_scale", Axis(config.experts.count))
        self.experts = RoutedExperts(weights, f"{block}.experts", size, config)
        self.after_mlp = RMSNorm.of(weights, f"{block}.post_feedforward_layernorm_1", model)
        self.before_experts = RMSNorm.of(weights, f"{block}.pre_feedforward_layernorm_2", model)
        self.after_experts = RMSNorm.of(weights, f"{block}.post_feedforward_layernorm_2", model)
        self.eps = model.norm_eps

    def __call__(
        self, x: jax.Array, tokens: Tokens, norm: AnyNorm | None, residual: jax.Array | None, ids: Any = None
    ) -> tuple[jax.Array, jax.Array]:
        router_norm = Norm(self.router_scale[...] * x.shape[1] ** -0.5, self.eps)
        chosen, shares = self.router(router_norm(x), tokens.own.live)
        routed = self.experts(
            self.before_experts(x), ExpertChoices(chosen, shares * self.gains[...][chosen]), tokens.split
        )
        y = self.after_mlp(self.mlp(x, tokens, norm, None)) + self.after_experts(routed)
        return finish(y, residual=residual), chosen


def load_mlp(
    weights: Weights, block: str, model: ModelConfig, config: MlpConfig
) -> Mlp | MixtureOfExperts | ExpertsApart:
    if not config.experts:
        return Mlp(weights, f"{block}.{config.name}", model.hidden_size, config)
    return (ExpertsApart if config.experts.apart else MixtureOfExperts)(weights, block, model, config)


def run_mlp(
    mlp: Mlp | MixtureOfExperts | ExpertsApart,
    x: jax.Array,
    tokens: Tokens,
    norm: AnyNorm | None,
    residual: jax.Array | None,
    ids: Any = None,
) -> tuple[jax.Array, jax.Array | None]:
    """With the experts that this shard's tokens have chosen, if it has any."""
    if isinstance(mlp, Mlp):
        return mlp(x, tokens, norm, residual), None
    return mlp(x, tokens, norm, residual, ids)
