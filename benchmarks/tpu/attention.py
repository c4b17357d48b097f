"""Static figures for the TPU attention kernel, beside those of JAX's `ragged_paged_attention`.

    python -m benchmarks.tpu.attention [--chips v5e v6e 7x] [--page-size 128]

libtpu compiles both kernels, and nothing runs. A *step* takes one tile of queries over one span of context
in all KV heads, and starts and awaits the copies of that span. JAX's kernel gets our tile and span as its
block sizes, once for prefill and once for decode, although one call of it can have only one pair.
"""

import argparse
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.tpu.bundles import Loop, dump_flags, read_kernel
from benchmarks.tpu.models import CHIPS, MODELS, mesh_for
from podline.kernels.attention import pallas
from podline.kernels.attention.pallas_blocks import Blocks, Step, choose_blocks
from podline.kernels.attention.pallas_stream import COPIES_PER_TURN
from podline.kernels.attention.rows import Rows

HEAD_DIM, TOKENS, SLOTS, MAX_MODEL_LEN, POOL_TOKENS = 128, 2048, 16, 8192, 1 << 20
MATMUL, COPY_WAIT = "vmatmul", "dma.done"


class Cost(NamedTuple):
    """Of one step."""

    bundles: float
    matrix_unit_use: float
    spills: float  # of vector registers

    @classmethod
    def of(cls, slots: Counter[str], capacity: dict[str, int], steps: int = 1) -> "Cost":
        use = slots["MATMUL"] / capacity["MATMUL"] / slots["bundles"]
        return cls(slots["bundles"] / steps, use, slots["VSTORE:SPILL"] / steps)


def context_loop(loop: Loop) -> Loop:
    """The innermost loop that both waits for copies and multiplies."""
    inner = [candidate for candidate in loop.inner_with(MATMUL) if candidate.has(COPY_WAIT)]
    return context_loop(inner[0]) if inner else loop


def times(count: int, slots: Counter[str]) -> Counter[str]:
    return Counter({unit: count * filled for unit, filled in slots.items()})


def nest_slots(loop: Loop, trips: list[int]) -> Counter[str]:
    """Of a whole nest, given its loops' trips from the outermost in. A loop of one trip may be gone."""
    nest = [loop]
    while nest[-1].inner:
        nest += nest[-1].inner
    slots = Counter[str]()
    for level, count in zip(reversed(nest), reversed(trips), strict=False):
        slots = times(count, slots + level.slots)
    return slots


def our_costs(
    kernel: Loop, capacity: dict[str, int], blocks: Blocks, kv_heads: int, page_size: int
) -> Iterator[Cost]:
    """Prefill and decode. A full context block's own cost is shared among its spans, for one tile alone."""
    context = context_loop(kernel)
    decode, prefill = context.inner_with(MATMUL)
    batched, single = context.inner_with("= dma.")[:2]
    batches, rest = divmod(max(blocks.context // page_size, 1), COPIES_PER_TURN)
    fetching = context.slots + times(batches, batched.slots) + times(rest, single.slots)
    for loop, step in (prefill, blocks.prefill), (decode, blocks.decode):
        spans = blocks.context // step.span
        yield Cost.of(fetching + nest_slots(loop, [kv_heads // step.heads, spans, 1]), capacity, spans)


def compare(
    mesh: Mesh, dumps: Path, heads: int, kv_heads: int, page_size: int
) -> Iterator[tuple[str, Step, Cost, Cost]]:
    def array(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    def schedule(kernel: Callable[..., jax.Array], *arguments: Any) -> tuple[Loop, dict[str, int]]:
        shutil.rmtree(dumps)
        dumps.mkdir()
        jax.jit(kernel).lower(*arguments).compile()
        return read_kernel(dumps, "ragged_paged_attention")

    shapes = (1,), (SLOTS + 1,), (SLOTS,), (SLOTS,), (SLOTS, MAX_MODEL_LEN // page_size)
    rows = Rows(*(array(*shape, dtype=jnp.int32) for shape in shapes))
    queries, pool_size, scale = array(TOKENS, heads, HEAD_DIM), POOL_TOKENS // page_size, HEAD_DIM**-0.5
    pool = array(pool_size, kv_heads, page_size, 2 * HEAD_DIM)
    blocks = choose_blocks(queries, pool)
    ours = schedule(partial(pallas.read, scale=scale), queries, pool, rows)

    their_pool = array(pool_size, page_size, 2 * kv_heads, HEAD_DIM)
    steps = {"prefill": blocks.prefill, "decode": blocks.decode}
    for (phase, step), cost in zip(steps.items(), our_costs(*ours, blocks, kv_heads, page_size), strict=True):
        theirs = partial(
            ragged_paged_attention,
            sm_scale=scale,
            num_queries_per_block=step.lines * kv_heads // heads,
            num_kv_pages_per_block=step.span // page_size,
            vmem_limit_bytes=60 << 20,
        )
        kernel, capacity = schedule(
            theirs, queries, their_pool, rows.lengths, rows.page_tables, rows.bounds, rows.count
        )
        yield phase, step, cost, Cost.of(context_loop(kernel).slots, capacity)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--page-size", type=int, choices=[16, 32, 64, 128, 256, 512], default=128)
    arguments = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program leaves no dump.

    print("Each figure is Podline's / JAX's.\n")
    print("| Chip | Model | Phase | Queries x positions | Bundles | Matrix unit in use | Spills |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIBTPU_INIT_ARGS"] = dump_flags(Path(folder))
        for chip, model in product(arguments.chips, MODELS):
            heads, kv_heads = (
                model.config[f"num_{kind}_heads"] // model.tp for kind in ("attention", "key_value")
            )
            mesh = mesh_for(chip, 1)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                for phase, step, ours, theirs in compare(
                    mesh, Path(folder), heads, kv_heads, arguments.page_size
                ):
                    print(
                        f"| {chip} | {model} | {phase} | {step.lines * kv_heads // heads} x {step.span} "
                        f"| {ours.bundles:.0f} / {theirs.bundles:.0f} "
                        f"| {ours.matrix_unit_use:.0%} / {theirs.matrix_unit_use:.0%} "
                        f"| {ours.spills:.0f} / {theirs.spills:.0f} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
