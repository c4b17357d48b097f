"""Choosing experts, and moving rows to them and back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.pallas import tpu as pltpu

from podline.kernels.backend import Backend
from podline.kernels.routing import add_rows, take_rows, top_k
from support.attention import STRICT

TOKENS, ROWS, WIDTH = 40, 300, 2304  # Two blocks of columns, and three tiles of rows.


def test_passes_choose_what_a_sort_does_even_among_ties():
    scores = np.random.default_rng(0).integers(0, 9, (50, 4, 16)).astype(np.float32)
    scores[..., ::3] = -np.inf
    assert np.array_equal(top_k(scores, 6, Backend.PALLAS), lax.top_k(scores, 6))


@pytest.mark.parametrize("backend", [Backend.PLAIN, Backend.PALLAS])
@pytest.mark.parametrize(("live", "dtype"), [(0, "float32"), (130, "bfloat16"), (ROWS, "float32")])
def test_only_live_rows_count_and_each_only_for_its_token(backend, live, dtype):
    dice = np.random.default_rng(live)
    x = jnp.asarray(dice.normal(size=(TOKENS, WIDTH)), dtype).at[7].set(jnp.inf)
    tokens, shares = dice.integers(TOKENS, size=ROWS, dtype=np.int32), dice.random(ROWS, np.float32)
    shares[live:] = np.nan

    @jax.jit
    def there_and_back(live):
        rows = take_rows(x, tokens, live, backend)
        spoilt = jnp.where(jnp.arange(ROWS)[:, None] < live, rows, jnp.nan)
        return rows, add_rows(spoilt, tokens, shares, live, TOKENS, backend)

    with pltpu.force_tpu_interpret_mode(STRICT):
        rows, sums = jax.device_get(there_and_back(live))
    assert np.array_equal(rows[:live], x[tokens[:live]])
    expected = np.zeros((TOKENS, WIDTH))
    np.add.at(expected, tokens[:live], shares[:live, None] * np.float64(rows[:live]))
    np.testing.assert_allclose(np.float32(sums), expected, rtol=4e-3 if dtype == "bfloat16" else 1e-5)
