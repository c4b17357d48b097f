"""What a longer context costs a recurrent layer, and a sparse one beside a dense one.

It times the kernels that look at the past, at one device's share of published sizes. Matmuls with weights
cost the same at any context, and are left out.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from podline.kernels import native
from podline.kernels.attention.latent import attend_latent, describe_latent_page
from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.recurrent import describe_state, gated_delta
from podline.kernels.recurrent.route import plan_route
from podline.kernels.sparse import describe_key_page, pick_positions, reader_of

PAGE, ROWS, STEP_TOKENS, TAPS, PICKS = 16, 8, 512, 4, 2048
BACKEND = Backend.NATIVE if native.available() else Backend.PLAIN

Run = Callable[[Rows], None]


def rows_at(count: int, tokens: int, length: int, tables: np.ndarray) -> Rows:
    fields = [count], np.arange(count + 1) * tokens, [length] * count, np.arange(count), tables
    return Rows(*(jnp.asarray(field, jnp.int32) for field in fields))


def noise(*shape: int, dtype: Any = jnp.float32) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32), dtype)


def in_place(step: Callable[..., tuple[jax.Array, Any]], page: Any, pages: int, *inputs: jax.Array) -> Run:
    pool = jax.tree.map(lambda leaf: noise(pages, *leaf.shape, dtype=leaf.dtype), page)
    program = jax.jit(step, donate_argnums=0)

    def run(rows: Rows) -> None:
        nonlocal pool
        _, pool = jax.block_until_ready(program(pool, rows, *inputs))

    return run


def recurrent(tokens: int) -> Run:
    """An eighth of a layer of Qwen3.5-397B."""

    def step(states: Any, rows: Rows, *inputs: jax.Array) -> tuple[jax.Array, Any]:
        none = jnp.zeros_like(rows.lengths)
        route = plan_route(rows, none, none, tokens=tokens, page_size=PAGE, taps=TAPS, drafts=0)
        projected, log_decays, rates, filters = inputs
        return gated_delta(projected, log_decays, rates, filters, states, route, backend=BACKEND)

    gates = jax.nn.sigmoid(noise(tokens, 2, 4))
    inputs = noise(tokens, 2, 768), -gates, gates, noise(TAPS, 2, 768)
    return in_place(step, describe_state(2, 4, 128, 128, TAPS - 1), 1 + ROWS, *inputs)


def latent(heads: int, pages: int, sparse: bool) -> Run:
    """Of DeepSeek-V3.2. The indexer has all of its 64 heads on every device."""

    def step(pools: Any, rows: Rows, *inputs: jax.Array) -> tuple[jax.Array, Any]:
        (latents, keys), (queries, weights, key, *vectors), read = pools, inputs, None
        if sparse:
            picks, keys = pick_positions(queries, weights, key, keys, rows, count=PICKS, backend=BACKEND)
            read = reader_of(picks, BACKEND)
        attend: Callable[..., Any] = partial(attend_latent, scale=0.07, backend=BACKEND, read=read)
        result, latents = attend(*vectors, latents, rows)
        return result, (latents, keys)

    page = (
        describe_latent_page(PAGE, 512, 64, "bfloat16", BACKEND),
        describe_key_page(PAGE, 128, "bfloat16", BACKEND),
    )
    shapes = (64, 128), (64,), (128,), (heads, 512), (heads, 64), (512,), (64,)
    return in_place(step, page, pages, *(noise(ROWS, *shape) for shape in shapes))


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

    def report(name: str, run: Run, contexts: list[list[Rows]], rounds: int = 15) -> None:
        first, second = milliseconds(run, *contexts, rounds=rounds)
        print(f"{name:38}{first:10.2f}{second:10.2f}{second / first:8.2f}", flush=True)

    print(f"{f'milliseconds, {BACKEND} kernels':38}{lengths[0]:10,}{lengths[1]:10,}{'ratio':>8}")
    report(f"recurrent, {ROWS} decode rows", recurrent(ROWS), decodes(own_state), rounds=500)
    ends = (range(STEP_TOKENS, length + 1, STEP_TOKENS) for length in lengths)
    prompts = [[rows_at(1, STEP_TOKENS, end, state_per_step) for end in each] for each in ends]
    report("recurrent, one whole prompt", recurrent(STEP_TOKENS), prompts)
    for heads in 128, 16:
        for kind in "dense", "sparse":
            run = latent(heads, paged.size, sparse=kind == "sparse")
            report(f"{kind}, {heads} heads, {ROWS} decode rows", run, decodes(paged))


if __name__ == "__main__":
    main()
