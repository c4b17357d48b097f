"""How a mixer or an MLP reads the residual stream and adds to it. Some models have several such streams."""

from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from podline.kernels.fusion import normalize
from podline.kernels.invariance import by_tiles, product, sum_lines
from podline.runner.loading.weights import Axis, Weights
from podline.runner.models.config import AttentionResiduals, BlockConfig, HyperConnections, ModelConfig
from podline.runner.models.layers import AnyNorm, load_norm

Stream = Any  # [tokens, hidden_size], or a tuple of several


class Tap(NamedTuple):
    """A part is handed its norm and residual where it can be, since its matmuls do them in passing."""

    x: jax.Array
    norm: AnyNorm | None
    residual: jax.Array | None
    add: Callable[[jax.Array], Stream]  # from the part's result to the stream after it


class Branch(nnx.Module):
    def __init__(
        self, weights: Weights, block: str, model: ModelConfig, before: str | None, after: str | None
    ) -> None:
        self.norm = load_norm(weights, f"{block}.{before}", model) if before else None
        model = replace(model, norm_eps=model.wiring.after_eps or model.norm_eps)
        self.after = load_norm(weights, f"{block}.{after}", model) if after else None
        self.gain = model.wiring.gain

    def __call__(self, stream: Stream, other_input: jax.Array | None = None) -> Tap:
        x, after = stream if other_input is None else other_input, self.after
        if after is None and self.gain == 1:
            return Tap(x, self.norm, stream, lambda y: y)
        return Tap(x, self.norm, None, lambda y: stream + self.gain * (y if after is None else after(y)))


class HyperBlend(nnx.Module):
    """Shares for each token, from all of its streams. They have tokens last, along a TPU's lanes."""

    def __init__(self, weights: Weights, prefix: str, model: ModelConfig, sections: tuple[int, ...]) -> None:
        config, shares = model.wiring.streams, Axis(sum(sections))
        assert isinstance(config, HyperConnections)
        self.weight = weights.param(f"{prefix}fn", shares, Axis(config.streams * model.hidden_size))
        self.bias = weights.param(f"{prefix}base", shares)
        self.gains = weights.param(f"{prefix}scale", Axis(len(sections)))
        self.config, self.sections, self.norm_eps = config, sections, model.norm_eps

    def __call__(self, stream: Stream) -> jax.Array:
        return self.read(stream)[0]

    def read(self, stream: Stream) -> tuple[jax.Array, jax.Array]:
        """The blend by the first section's shares, and the logits of the other sections."""
        streams, count = self.streams(stream), self.config.streams
        logits = product(
            "ti,si->ts", normalize(jnp.concatenate(streams, axis=1), self.norm_eps), self.weight[...]
        ).T
        gains = self.gains[...][np.repeat(range(len(self.sections)), self.sections)]
        logits = logits * gains[:, None] + self.bias[...][:, None]
        return _blend(jax.nn.sigmoid(logits[:count]) + self.config.eps, streams), logits[count:]

    def streams(self, stream: Stream) -> tuple[jax.Array, ...]:
        """Each starts as the embedding."""
        return stream if isinstance(stream, tuple) else (stream,) * self.config.streams


class HyperBranch(nnx.Module):
    def __init__(self, weights: Weights, block: str, model: ModelConfig, name: str, norm: str | None) -> None:
        count = model.wiring.streams.streams  # type: ignore[union-attr]
        self.blend = HyperBlend(weights, f"{block}.{name}.", model, (count, count, count * count))
        self.norm = load_norm(weights, f"{block}.{norm}", model)

    @jax.named_scope("streams")
    def __call__(self, stream: Stream, other_input: None = None) -> Tap:
        (x, logits), streams = self.blend.read(stream), self.blend.streams(stream)
        shares, count = by_tiles(self._shares, logits.T).T, self.blend.config.streams
        return Tap(
            x, self.norm, None, lambda y: tuple(_blend(shares[to], (*streams, y)) for to in range(count))
        )

    def _shares(self, by_token: jax.Array) -> jax.Array:
        """[tokens, from, to], where the part's own result comes last."""
        logits, (count, rounds, eps) = by_token.T, astuple(self.blend.config)

        def balance(shares: jax.Array, axis: int) -> jax.Array:
            return shares / (shares.sum(axis=axis, keepdims=True) + eps)

        # [from, to, tokens]
        among = balance(jax.nn.softmax(logits[count:].reshape(count, count, -1), axis=1) + eps, 0)
        among = lax.fori_loop(1, rounds, lambda _, shares: balance(balance(shares, 1), 0), among)
        return jnp.moveaxis(jnp.concatenate([among, 2 * jax.nn.sigmoid(logits[None, :count])]), 2, 0)


class DepthAttention(nnx.Module):
    """A token's streams, blended by one learnt query."""

    def __init__(self, weights: Weights, name: str, model: ModelConfig) -> None:
        self.gains = weights.param(f"{name}_res_norm.weight", Axis(model.hidden_size))
        self.query = weights.param(f"{name}_res_proj.weight", Axis(1), Axis(model.hidden_size))
        self.eps = model.norm_eps

    @jax.named_scope("streams")
    def __call__(self, stream: Stream) -> jax.Array:
        streams, query = _each(stream), self.gains[...] * self.query[...]
        scores = jnp.hstack([sum_lines(normalize(each, self.eps) * query) for each in streams])
        return _blend(by_tiles(jax.nn.softmax, scores).T, streams)


class DepthBranch(nnx.Module):
    def __init__(
        self, weights: Weights, block: str, model: ModelConfig, name: str, norm: str | None, starts: bool
    ) -> None:
        self.attention = DepthAttention(weights, f"{block}.{name}", model)
        self.norm = load_norm(weights, f"{block}.{norm}", model)
        self.starts = starts

    def __call__(self, stream: Stream, other_input: None = None) -> Tap:
        streams = _each(stream)
        kept, last = (streams, None) if self.starts else (streams[:-1], streams[-1])
        return Tap(self.attention(stream), self.norm, last, lambda y: (*kept, y))


def load_branches(
    weights: Weights, block: str, model: ModelConfig, config: BlockConfig
) -> tuple[Callable[..., Tap], Callable[..., Tap]]:
    """Those of the mixer and of the MLP."""
    wiring, place = model.wiring, (weights, block, model)
    first, second = wiring.before_mixer, wiring.before_mlp
    match wiring.streams:
        case HyperConnections():
            return HyperBranch(*place, "attn_hc", first), HyperBranch(*place, "ffn_hc", second)
        case AttentionResiduals():
            mixer = DepthBranch(*place, "self_attention", first, config.starts_stream)
            return mixer, DepthBranch(*place, "mlp", second, starts=False)
    return Branch(*place, first, wiring.after_mixer), Branch(*place, second, wiring.after_mlp)


def load_confluence(weights: Weights, model: ModelConfig) -> HyperBlend | DepthAttention | None:
    """What makes one stream of several, after the last block."""
    match streams := model.wiring.streams:
        case HyperConnections():
            return HyperBlend(weights, f"{model.prefix}.hc_head.hc_", model, (streams.streams,))
        case AttentionResiduals():
            return DepthAttention(weights, f"{model.prefix}.output_attn", model)
    return None


def summarize(stream: Stream, model: ModelConfig) -> jax.Array:
    """What a drafter reads."""
    streams = _each(stream)
    if isinstance(model.wiring.streams, HyperConnections):
        return sum(streams[1:], streams[0]) / len(streams)
    return streams[-1]


def pack_streams(stream: Stream) -> jax.Array:
    return jnp.concatenate(_each(stream), axis=1)


def unpack_streams(packed: jax.Array, hidden_size: int) -> Stream:
    count = packed.shape[1] // hidden_size
    return packed if count == 1 else tuple(jnp.split(packed, count, axis=1))


def _each(stream: Stream) -> tuple[jax.Array, ...]:
    return stream if isinstance(stream, tuple) else (stream,)


def _blend(shares: jax.Array, streams: tuple[jax.Array, ...]) -> jax.Array:
    """`shares` is [streams, tokens]."""
    first, *others = (share[:, None] * each for share, each in zip(shares, streams, strict=True))
    return sum(others, first).astype(streams[0].dtype)
