import jax
import numpy as np
import pytest

from podline.runner.batching.batch import SampleBatch
from podline.runner.batching.plan import Sampling
from podline.runner.sampling.draws import apply_masks, draw

VOCABULARY, DRAWS = 700, 4000
LOGITS = np.random.default_rng(0).normal(0, 2.5, VOCABULARY).astype(np.float32)
jitted_draw = jax.jit(draw)


def batch_of(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    options = (Sampling(temperature, top_k, top_p, min_p, seed=row) for row in range(rows))
    return SampleBatch(np.array([(row, row, *each.packed) for row, each in enumerate(options)], np.int32))


def chances(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """By sorting, which the sampler avoids."""
    order = np.argsort(-LOGITS)
    mass = np.exp((LOGITS[order] - LOGITS.max()) / temperature).astype(np.float64)
    mass[(mass < min_p) | (np.arange(VOCABULARY) >= (top_k or VOCABULARY))] = 0
    mass[np.cumsum(mass) - mass >= top_p * mass.sum()] = 0
    return (mass / mass.sum())[np.argsort(order)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.7},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.05},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.01},
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_they_should_be(options):
    logits = np.broadcast_to(LOGITS, (DRAWS // 4, 4, VOCABULARY))
    drawn = jitted_draw(
        logits, np.broadcast_to(np.arange(4), logits.shape[:2]), batch_of(DRAWS // 4, **options)
    )
    expected = chances(**options)
    assert (np.isfinite(drawn.logits[0, 0]) == (expected > 0)).all()
    counts = np.bincount(np.ravel(drawn.tokens), minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - DRAWS * expected) <= 4.5 * np.sqrt(DRAWS * expected) + 3).all()


def test_a_draw_depends_on_its_seed_and_position_alone():
    logits, positions = np.broadcast_to(LOGITS, (8, 4, VOCABULARY)), np.broadcast_to(np.arange(4), (8, 4))
    crowd = batch_of(8, temperature=2.0)
    crowd.temperature[0], crowd.top_k[1] = 0, 3
    together = np.asarray(jitted_draw(logits, positions, crowd).tokens)
    alone = jitted_draw(logits[:1, :1], positions[:1, 2:3], jax.tree.map(lambda column: column[5:6], crowd))
    assert alone.tokens[0, 0] == together[5, 2]
    assert (together[0] == LOGITS.argmax()).all()


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(value):
    batch = batch_of(2, top_k=3, top_p=0.5)
    batch.temperature[0] = 0
    tokens = jitted_draw(
        np.full((2, 1, VOCABULARY), value, np.float32), np.zeros((2, 1), np.int32), batch
    ).tokens
    assert ((tokens >= 0) & (tokens < VOCABULARY)).all()


def test_masks_are_little_endian_bits():
    allowed = np.random.default_rng(1).random(704) < 0.5
    bits = np.packbits(allowed, bitorder="little").view(np.int32)
    assert (np.isfinite(apply_masks(LOGITS, bits)) == allowed[:VOCABULARY]).all()
