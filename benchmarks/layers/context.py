"""What a longer context costs recurrent, sparse and compressed layers, beside dense ones.

It times the kernels that look at the past, at one device's share of published sizes. Matmuls with weights
cost the same at any context, and are left out.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from podline.kernels import native
from podline.kernels.attention import attend, describe_page
from podline.kernels.attention.latent import attend_latent, describe_latent_page
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.recurrent import describe_state, gated_delta, selective_scan
from podline.kernels.recurrent.route import plan_route
from podline.kernels.sparse import describe_key_page, pick, reader_of, store_keys
from podline.kernels.sparse.blocks import attend_blocks
from podline.kernels.sparse.compressed import (
    Compressed,
    attend_compressed,
    compress,
    new_entries,
    store_vectors,
)

PAGE, ROWS, STEP_TOKENS, TAPS, PICKS = 128, 8, 512, 4, 2048
BACKEND = Backend.NATIVE if native.available() else Backend.PLAIN

Run = Callable[[Rows], None]


class Layer(NamedTuple):
    run: Run
    cache: Callable[[int], int]  # the bytes that a sequence of this length holds


def bytes_of(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def rows_at(count: int, tokens: int, length: int, tables: np.ndarray) -> Rows:
    fields = [count], np.arange(count + 1) * tokens, [length] * count, np.arange(count), tables
    return Rows(*(jnp.asarray(field, jnp.int32) for field in fields))


def noise(*shape: int, dtype: Any = jnp.float32) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32), dtype)


def in_place(step: Callable[..., tuple[jax.Array, Any]], page: Any, pages: Any, *inputs: jax.Array) -> Run:
    """`pages` is the size of all pools, or has one for each part of `page`."""

    def pool_of(count: int, part: Any) -> Any:
        return jax.tree.map(lambda leaf: noise(count, *leaf.shape, dtype=leaf.dtype), part)

    pool = jax.tree.map(pool_of, pages, page)
    program = jax.jit(step, donate_argnums=0)

    def run(rows: Rows) -> None:
        nonlocal pool
        _, pool = jax.block_until_ready(program(pool, rows, *inputs))

    return run


def recurrent(rule: str, tokens: int) -> Layer:
    """An eighth of a layer of Qwen3.5-397B, Kimi K3 or Nemotron 3 Super."""
    heads, group, decays = {"gated delta": (2, 4, 1), "Kimi delta": (12, 1, 128), "Mamba-2": (1, 8, 2)}[rule]

    def step(states: Any, rows: Rows, projected: Any, gates: Any, filters: Any) -> tuple[jax.Array, Any]:
        none, rates = jnp.zeros_like(rows.lengths), gates[..., 0]
        past = states, plan_route(rows, none, none, tokens=tokens, page_size=PAGE, taps=TAPS, drafts=0)
        if rule == "Mamba-2":
            steps = gates.reshape(tokens, heads, -1)
            return selective_scan(projected, steps, steps[0], steps[0], filters, 0.0, *past, backend=BACKEND)
        return gated_delta(
            projected, -gates if decays > 1 else -rates, rates, filters, *past, backend=BACKEND
        )

    channels, gates = (2 + group) * 128, jax.nn.sigmoid(noise(tokens, heads, group, decays))
    inputs = noise(tokens, heads, channels), gates, noise(TAPS, heads, channels)
    state = describe_state(heads, group, 128, 128, TAPS - 1, decays)
    return Layer(in_place(step, state, 1 + ROWS, *inputs), lambda _: bytes_of(state))


def compressed(rate: int, pages: int) -> Layer:
    """An eighth of a layer of DeepSeek-V4-Flash, with a decode step that completes an entry."""
    overlaps = rate == 4
    candidates = 2 * (512 + 128) if overlaps else 512

    def step(pools: Any, rows: Rows, queries: Any, offers: Any, probes: Any) -> tuple[jax.Array, Any]:
        # A window's pages are used again and again.
        recent, new = rows._replace(page_tables=rows.page_tables % (2 * ROWS)), new_entries(rows, rate)
        latest, waiting = (
            store_vectors(*each, recent, BACKEND) for each in ((queries[:, 0], pools[0]), (offers, pools[1]))
        )
        means = compress(waiting, recent, jnp.zeros((rate, candidates)), ROWS, overlaps)
        entries, keys, picks = store_vectors(means[:, :512], pools[2], new, BACKEND), None, None
        if overlaps:
            keys = store_keys(means[:, 512:], pools[3], new, BACKEND)
            picks = pick(probes, probes[..., 0], keys, rows, count=512, rate=rate, backend=BACKEND)
        older, sinks = Compressed(entries, rows, rate, picks), jnp.zeros(8)
        result = attend_compressed(
            queries, latest, recent, older, sinks, scale=0.04, window=128, backend=BACKEND
        )
        return result, (latest, waiting, entries, keys)

    windows = [describe_latent_page(PAGE, width, 0, "bfloat16", BACKEND) for width in (512, 2 * candidates)]
    keys = describe_key_page(PAGE // rate, 128, "bfloat16", BACKEND) if overlaps else None
    kept = describe_latent_page(PAGE // rate, 512, 0, "bfloat16", BACKEND), keys
    inputs = noise(ROWS, 8, 512), noise(ROWS, 2 * candidates), noise(ROWS, 64, 128)
    run = in_place(step, (*windows, *kept), (2 * ROWS, 2 * ROWS, pages, pages), *inputs)
    return Layer(run, lambda length: 2 * bytes_of(windows) + length // PAGE * bytes_of(kept))


def grouped(pages: int, sparse: bool) -> Layer:
    """A quarter of a layer of MiniMax-M3."""

    def step(pools: Any, rows: Rows, queries: Any, probes: Any) -> tuple[jax.Array, Any]:
        (entries, keys), new = pools, queries[:, :1]
        window = 1 if sparse else None
        result, entries = attend(queries, new, new, entries, rows, scale=0.09, window=window, backend=BACKEND)
        if sparse:
            keys = store_keys(probes[:, 0], keys, rows, BACKEND)
            picks = pick(probes, probes[..., 0], keys, rows, count=16, block=128, latest=1, backend=BACKEND)
            result = attend_blocks(
                queries, picks[:, None], entries, rows, block=128, scale=0.09, backend=BACKEND
            )
        return result, (entries, keys)

    keys = describe_key_page(PAGE, 128, "bfloat16", BACKEND) if sparse else None
    page = describe_page(1, PAGE, 128, "bfloat16", BACKEND), keys
    run = in_place(step, page, pages, noise(ROWS, 16, 128), noise(ROWS, 2, 128))
    return Layer(run, lambda length: length // PAGE * bytes_of(page))


def latent(heads: int, pages: int, sparse: bool) -> Layer:
    """Of DeepSeek-V3.2. The indexer has all of its 64 heads on every device."""

    def step(pools: Any, rows: Rows, *inputs: jax.Array) -> tuple[jax.Array, Any]:
        (latents, keys), (queries, weights, key, *vectors), read = pools, inputs, None
        if sparse:
            keys = store_keys(key, keys, rows, BACKEND)
            picks = pick(queries, weights, keys, rows, count=PICKS, backend=BACKEND)
            read = reader_of(picks, BACKEND)
        reading: Callable[..., Any] = partial(attend_latent, scale=0.07, backend=BACKEND, read=read)
        result, latents = reading(*vectors, latents, rows)
        return result, (latents, keys)

    page = (
        describe_latent_page(PAGE, 512, 64, "bfloat16", BACKEND),
        describe_key_page(PAGE, 128, "bfloat16", BACKEND) if sparse else None,
    )
    shapes = (64, 128), (64,), (128,), (heads, 512), (heads, 64), (512,), (64,)
    run = in_place(step, page, pages, *(noise(ROWS, *shape) for shape in shapes))
    return Layer(run, lambda length: length // PAGE * bytes_of(page))


def milliseconds(run: Run, *contexts: list[Rows], rounds: int = 15) -> list[float]:
    """The median for each context's steps. The contexts take turns, so that a slow moment hits them alike."""
    times = np.zeros((1 + rounds, len(contexts)))
    for turn, column in np.ndindex(times.shape):
        start = time.perf_counter()
        for rows in contexts[column]:
            run(rows)
        times[turn, column] = 1000 * (time.perf_counter() - start)
    return np.median(times[1:], axis=0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=4096, help="the shorter one, a multiple of 512")
    short = parser.parse_args().context
    lengths, pages = (short, 10 * short), 10 * short // PAGE
    paged = np.random.default_rng(0).permutation(ROWS * pages).reshape(ROWS, pages)
    own_state = np.broadcast_to(1 + np.arange(ROWS)[:, None], paged.shape)
    state_per_step = own_state * (np.arange(1, pages + 1) * PAGE % STEP_TOKENS == 0)

    def decodes(tables: np.ndarray) -> list[list[Rows]]:
        return [[rows_at(ROWS, 1, length, tables)] for length in lengths]

    def report(name: str, layer: Layer, contexts: list[list[Rows]], rounds: int = 15) -> None:
        times, sizes = (
            milliseconds(layer.run, *contexts, rounds=rounds),
            [layer.cache(n) / 2**20 for n in lengths],
        )
        columns = (f"{first:10.2f}{second:10.2f}{second / first:8.2f}" for first, second in (times, sizes))
        print(f"{name:38}{''.join(columns)}", flush=True)

    print(f"{f'{BACKEND} kernels, {ROWS} decode rows':38}{'milliseconds':>28}{'MiB for a sequence':>28}")
    print(" " * 38 + 2 * f"{lengths[0]:10,}{lengths[1]:10,}{'ratio':>8}")
    for rule in "gated delta", "Kimi delta", "Mamba-2":
        report(rule, recurrent(rule, ROWS), decodes(own_state), rounds=500)
    ends = (range(STEP_TOKENS, length + 1, STEP_TOKENS) for length in lengths)
    prompts = [[rows_at(1, STEP_TOKENS, end, state_per_step) for end in each] for each in ends]
    report("gated delta, one whole prompt", recurrent("gated delta", STEP_TOKENS), prompts)
    for heads in 128, 16:
        for kind in "dense", "sparse":
            report(
                f"latent, {kind}, {heads} heads",
                latent(heads, paged.size, sparse=kind == "sparse"),
                decodes(paged),
            )
    for rate in 4, 128:
        report(f"compressed by {rate}", compressed(rate, paged.size), decodes(paged), rounds=50)
    for kind in "dense", "by blocks":
        report(
            f"grouped heads, {kind}", grouped(paged.size, sparse=kind != "dense"), decodes(paged), rounds=50
        )


if __name__ == "__main__":
    main()
