"""Every form against the recurrence itself, token by token in float64."""

from functools import cache, partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.pallas import tpu as pltpu

from podline.kernels.attention.rows import Rows
from podline.kernels.backend import Backend
from podline.kernels.recurrent import describe_state, gated_delta, selective_scan
from podline.kernels.recurrent.route import plan_route
from support import tpu
from support.attention import STRICT, abstract_pool, abstract_rows, byte_count

PAGE, TAPS, DRAFTS, SLOTS, PAGES, TOKENS = 16, 4, 3, 4, 12, 112
HEADS, GROUP, KEY, VALUE = 2, 2, 16, 72
CHANNELS = 2 * KEY + GROUP * VALUE
FILTERS = np.random.default_rng(0).normal(size=(TAPS, HEADS, CHANNELS)).astype(np.float32)
BIAS = np.random.default_rng(1).normal(size=(HEADS, CHANNELS)).astype(np.float32)
SIDE_BY_SIDE = 3  # Mamba's heads in one matrix
SPEEDS, SKIPS = np.random.default_rng(2).uniform(0.01, 2, (2, HEADS, GROUP * SIDE_BY_SIDE)).astype(np.float32)
SPEEDS = 100 * SPEEDS**3
DECAYS = {"gated delta": 1, "kimi": KEY, "mamba": SIDE_BY_SIDE}


def draw(seed, count=PAGES * PAGE, rule="gated delta"):
    dice = np.random.default_rng(seed)
    gates = count, HEADS, GROUP
    parts = (
        dice.normal(size=(count, HEADS, CHANNELS)),
        -(dice.uniform(0, 1, gates) ** 6),
        dice.uniform(0, 1, gates),
    )
    if rule == "kimi":  # Over a chunk, some of these add up to more than float32's exp can take.
        parts = (
            parts[0],
            -20 * dice.uniform(0, 1, (*gates, KEY)) ** 6 * dice.uniform(0, 1, KEY) ** 4,
            parts[2],
        )
    if rule == "mamba":
        parts = parts[0], dice.uniform(0, 1, (count, *SPEEDS.shape)) ** 3 / 200
    return [part.astype(np.float32) for part in parts]


def convolved(projected, bias=0):
    padded = np.pad(projected.astype(np.float64), ((TAPS - 1, 0), (0, 0), (0, 0)))
    mixed = sum(padded[tap : tap + len(projected)] * FILTERS[tap] for tap in range(TAPS)) + bias
    return np.split(mixed / (1 + np.exp(-mixed)), [KEY, 2 * KEY], axis=2)


def mamba(projected, steps):
    state, results = np.zeros((*SPEEDS.shape, VALUE // SIDE_BY_SIDE, KEY)), []
    for query, key, value, step in zip(*convolved(projected, BIAS), steps, strict=True):
        value = value.reshape(state.shape[:3])
        state = state * np.exp(-SPEEDS * step)[..., None, None] + np.einsum(
            "gh,ghv,gk->ghvk", step, value, key
        )
        results.append(np.einsum("ghvk,gk->ghv", state, query) + SKIPS[..., None] * value)
    return np.reshape(results, (-1, HEADS, GROUP, VALUE))


def recurrence(projected, log_decays, rates):
    queries, keys, values = convolved(projected)
    queries, keys = (each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6) for each in (queries, keys))
    state, results = np.zeros((HEADS, GROUP, KEY, VALUE)), []
    for query, key, value, log_decay, rate in zip(queries, keys, values, log_decays, rates, strict=True):
        state = state * np.exp(log_decay).reshape(HEADS, GROUP, -1, 1)
        missing = value.reshape(HEADS, GROUP, VALUE) - np.einsum("hk,hgkv->hgv", key, state)
        state = state + np.einsum("hk,hg,hgv->hgkv", key, rate, missing)
        results.append(np.einsum("hk,hgkv->hgv", query, state) / KEY**0.5)
    return np.array(results)


def run(backend, drafts, inputs, filters, states, rows, behind, unsettled):
    route = plan_route(
        rows, behind, unsettled, tokens=len(inputs[0]), page_size=PAGE, taps=TAPS, drafts=drafts
    )
    if len(inputs) == 2:
        return selective_scan(*inputs, SPEEDS, SKIPS, filters, BIAS, states, route, backend=backend)
    return gated_delta(*inputs, filters, states, route, backend=backend)


@cache
def compiled(backend):
    return jax.jit(partial(run, backend, DRAFTS))


class Pool:
    """Shuffled states, with NaN wherever nothing has been stored."""

    def __init__(self, backend, rule="gated delta"):
        page = describe_state(HEADS, GROUP, KEY, VALUE, TAPS - 1 + DRAFTS, DECAYS[rule])
        self.states = jax.tree.map(lambda leaf: jnp.full((1 + SLOTS * PAGES, *leaf.shape), np.nan), page)
        self.tables = 1 + np.random.default_rng(0).permutation(SLOTS * PAGES).reshape(SLOTS, PAGES)
        self.backend, self.draw = backend, partial(draw, rule=rule)
        self.recurrence = mamba if rule == "mamba" else recurrence

    def step(self, *rows):
        """A row is a slot, its sequence, its start and end, and how many tokens are behind and unsettled."""
        slots, _, starts, ends, behind, unsettled = zip(*rows, strict=True)
        bounds = np.pad(np.cumsum(np.subtract(ends, starts)), (1, 0))
        inputs = [
            np.concatenate([*(row[1][part][row[2] : row[3]] for row in rows), nothing * np.nan])[:TOKENS]
            for part, nothing in enumerate(self.draw(0))
        ]

        def column(values, mode="constant"):
            return np.pad(values, (0, SLOTS - len(rows)), mode).astype(np.int32)

        count, tables = np.array([len(rows)], np.int32), self.tables.astype(np.int32)
        layout = Rows(count, column(bounds, "edge"), column(ends), column(slots), tables)
        with pltpu.force_tpu_interpret_mode(STRICT):
            arguments = inputs, FILTERS, self.states, layout, column(behind), column(unsettled)
            result, self.states = jax.block_until_ready(compiled(self.backend)(*arguments))
        assert np.isfinite(result[bounds[-1] :]).all()
        return np.split(np.asarray(result), bounds[1:])[:-1]

    def check(self, *rows):
        for result, (_, sequence, start, end, *_) in zip(self.step(*rows), rows, strict=True):
            np.testing.assert_allclose(result, self.recurrence(*sequence)[start:end], atol=2e-5)


@pytest.fixture(params=list(product(Backend, DECAYS)), ids=" ".join)
def pool(request):
    return Pool(*request.param)


def test_prompts_and_decode_rows_share_a_step(pool):
    one, two, three = map(pool.draw, (1, 2, 3))
    pool.tables[0, [0, 1, 2, 3, 5, 6, 7]] = 0
    pool.check((2, two, 0, 15, 0, 0), (0, one, 0, 75, 0, 0), (1, three, 0, 1, 0, 0))
    pool.check((1, three, 1, 2, 0, 0), (0, one, 75, 170, 0, 0), (2, two, 15, 16, 0, 0))
    pool.check((0, one, 170, 171, 0, 0), (2, two, 16, 17, 0, 0), (1, three, 2, 40, 0, 0))


def test_rejected_drafts_leave_no_trace_and_snapshots_serve_another_sequence(pool):
    truth, start, behind = pool.draw(1), 10, 0
    pool.check((0, truth, 0, start, 0, 0))
    for accepted in (3, 3, 0, 1, 3, 2, 3, 0):
        guessed = [
            np.concatenate([own[: start + 1 + accepted], other])
            for own, other in zip(truth, pool.draw(start), strict=True)
        ]
        pool.check((0, guessed, start, start + 1 + DRAFTS, behind, DRAFTS))
        start, behind = start + 1 + accepted, accepted
    pool.tables[1, 0], pool.tables[2, 1] = pool.tables[0, :2]
    pool.check((1, truth, PAGE, 50, 0, 0), (2, truth, 2 * PAGE, 2 * PAGE + 1, 0, 0))


def test_a_last_token_that_is_left_unsettled_can_be_run_again(pool):
    one, two = pool.draw(1), pool.draw(2)
    pool.check((0, one, 0, 33, 0, 1), (1, two, 0, 20, 0, 0))
    pool.check((1, two, 20, 21, 0, 1))
    pool.check((0, one, 32, 34, 0, 0), (1, two, 20, 21, 0, 0))


@pytest.mark.parametrize(("backend", "rule"), list(product(Backend, ("gated delta", "kimi"))))
def test_a_long_run_of_one_token_stays_accurate(backend, rule):
    pool = Pool(backend, rule)
    projected, log_decays, rates = pool.draw(1)
    pool.tables[0, :6] = 0
    pool.check(
        (
            0,
            (projected[:1].repeat(TOKENS, 0), 0 * log_decays[:TOKENS], 0 * rates[:TOKENS] + 1),
            0,
            TOKENS,
            0,
            0,
        )
    )


def test_a_row_that_overflows_spoils_no_other(pool):
    good, bad = pool.draw(1), [part * np.inf for part in pool.draw(2)]
    pool.tables[:, 0] = 0
    first, _, last = pool.step((0, good, 0, 20, 0, 0), (1, bad, 0, 20, 0, 0), (2, good, 0, 20, 0, 0))
    np.testing.assert_allclose([first, last], [pool.recurrence(*good)[:20]] * 2, atol=2e-5)


@pytest.mark.parametrize("rule", DECAYS)
def test_native_gives_a_token_the_same_bits_alone_as_in_its_prompt(instruction_set, rule):
    pool, sequence = Pool(Backend.NATIVE, rule), draw(1, rule=rule)
    whole, _ = pool.step((0, sequence, 0, 40, 0, 0), (1, sequence, 0, 39, 0, 0))
    np.testing.assert_allclose(whole, pool.recurrence(*sequence)[:40], atol=2e-5)
    assert (pool.step((1, sequence, 39, 40, 0, 0))[0] == whole[39]).all()


def test_native_refuses_a_state_outside_the_pool():
    pool = Pool(Backend.NATIVE)
    pool.tables[0] = 1 + SLOTS * PAGES
    with pytest.raises(Exception, match="segment 0 is out of range"):
        pool.step((0, draw(1), 0, 5, 0, 0))


def at_full_size(tokens, drafts, pool_bytes):
    """One of eight shards of Qwen3.5-397B."""
    pool, channels = abstract_pool(describe_state(2, 4, 128, 128, TAPS - 1 + drafts), pool_bytes), 6 * 128
    inputs = [jax.ShapeDtypeStruct((tokens, 2, width), jnp.float32) for width in (channels, 4, 4)]
    rows = abstract_rows()
    return inputs, jax.ShapeDtypeStruct((TAPS, 2, channels), jnp.float32), pool, rows, rows.slots, rows.slots


@pytest.mark.parametrize("backend", [Backend.PLAIN, Backend.NATIVE])
def test_a_cpu_copies_no_part_of_the_pool(backend):
    arguments = at_full_size(16, DRAFTS, 4 << 30)
    memory = (
        jax.jit(partial(run, backend, DRAFTS), donate_argnums=2).lower(*arguments).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes < byte_count(arguments[2].tails) / 4


each_chip_and_step = pytest.mark.parametrize(
    ("generation", "tokens", "drafts"), [("v5e", 16, 0), ("v6e", 256, 0), ("7x", 2048, 3)]
)


@each_chip_and_step
def test_it_lowers_and_takes_over_the_pool(generation, tokens, drafts):
    step, arguments = partial(run, Backend.PALLAS, drafts), at_full_size(tokens, drafts, 8 << 30)
    lowered = tpu.lower_for(tpu.abstract_mesh(generation), step, *arguments, donate_argnums=2)
    assert tpu.kernels_in(lowered) == {"gated_delta_rule"} and tpu.donations(lowered) == 2


@pytest.mark.libtpu
@each_chip_and_step
def test_it_compiles_without_copying_the_pool(generation, tokens, drafts):
    step, arguments = partial(run, Backend.PALLAS, drafts), at_full_size(tokens, drafts, 8 << 30)
    memory = tpu.compile_for(tpu.mesh(generation), step, *arguments, donate_argnums=2).memory_analysis()
    assert memory.temp_size_in_bytes < byte_count(arguments[2].tails) / 2
