import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

from podline.kernels import all_to_all
from podline.kernels.backend import Backend
from podline.runner.dispatch import LEAST_HALVED, dispatch
from podline.runner.sharding import DATA, MODEL, make_mesh

DEVICES, WIDTH = 4, 4
SHARES = np.float32([1, 16, 256])
EVERYWHERE = PartitionSpec((DATA, MODEL))


def ragged_all_to_all(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
    """JAX's own can't run on a CPU. This follows its docs, in which the sender says where rows land."""
    starts, sizes, targets = lax.all_to_all(
        (input_offsets, send_sizes, output_offsets), axis_name, 0, 0, tiled=True
    )
    everyones = lax.all_gather(operand, axis_name)
    for run in range(len(starts)):
        offsets, rows = jnp.arange(len(output)) - targets[run], everyones[run * DEVICES // len(starts)]
        arrives = (offsets >= 0) & (offsets < sizes[run])
        output = jnp.where(arrives[:, None], rows[starts[run] + offsets], output)
    in_bounds = (starts + sizes <= len(operand)) & (targets + sizes <= len(output))
    return jnp.where((in_bounds & (sizes == recv_sizes)).all(), output, jnp.nan)


@pytest.mark.parametrize("backend", [Backend.PLAIN, Backend.PALLAS])
@pytest.mark.parametrize(
    ("held", "tokens"), [(3, 50), (6, LEAST_HALVED // 3 + 1)], ids=["whole", "in halves"]
)
def test_every_token_meets_each_of_its_experts_however_they_crowd(monkeypatch, backend, held, tokens):
    monkeypatch.setattr(lax, "ragged_all_to_all", ragged_all_to_all)
    monkeypatch.setattr(all_to_all, "_has_ragged_all_to_all", lambda: True)

    def run(rows, sizes):
        experts = jnp.searchsorted(sizes.cumsum(), jnp.arange(len(rows)), side="right")
        number = lax.axis_index((DATA, MODEL)) * held + experts[:, None]
        return jnp.where(experts[:, None] < held, rows + 1000 * number, jnp.nan)

    @jax.jit
    @jax.shard_map(
        mesh=make_mesh(jax.devices()[:DEVICES], 2, 2),
        in_specs=EVERYWHERE,
        out_specs=EVERYWHERE,
        check_vma=False,
    )
    def program(x, chosen):
        return dispatch(x, chosen, jnp.broadcast_to(SHARES, chosen.shape), held, run, backend)

    random, x = (
        np.random.default_rng(0),
        np.arange(DEVICES * tokens * WIDTH, dtype=np.float32).reshape(-1, WIDTH),
    )
    even = random.permuted(np.tile(np.arange(DEVICES * held), (len(x), 1)), axis=1)[:, :3]
    crowded = np.tile([4, 3, 5], (len(x), 1))  # which takes a second round
    padded = np.where(np.arange(len(x))[:, None] % tokens < random.integers(tokens), crowded, -1)
    for chosen in even, crowded, np.vstack([crowded[:tokens], even[tokens:]]), padded, np.full_like(even, -1):
        expected = np.where(chosen[..., None] >= 0, x[:, None] + 1000 * chosen[..., None], 0)
        np.testing.assert_array_equal(program(x, chosen), SHARES @ expected)
