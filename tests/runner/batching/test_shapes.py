from dataclasses import replace

import jax
import numpy as np

from podline.runner.batching.buckets import Buckets
from podline.runner.batching.page_tables import PageTables
from podline.runner.batching.plan import Admission, NewPages, Sampling
from podline.runner.config import Limits, StageConfig
from podline.runner.programs import Programs
from podline.runner.sampling.history import TokenHistory, uploads
from podline.runner.sharding import BY_RANK, make_mesh
from support.models import config_of
from support.stages import Ring


def test_a_decode_step_is_padded_by_less_than_32_rows_or_a_quarter(tiny_model):
    config = StageConfig(config_of(tiny_model), range(1), Limits(1024, 4096, 128))
    for drafts in 0, 3:
        buckets = Buckets(replace(config, drafts=drafts))
        for rows in range(1, 1025):
            tokens, sampled, _ = buckets.fit(rows * (1 + drafts), rows)
            assert 0 <= sampled - rows < max(32, rows / 4) and 0 <= tokens / (1 + drafts) - rows < max(
                32, rows / 4
            )


def test_page_tables_take_any_number_of_new_entries_in_uploads_of_one_small_size(tiny_model):
    config = StageConfig(config_of(tiny_model), range(1), Limits(4, 64, 16 * 1000), dp=2)
    programs = Programs(make_mesh(jax.devices()[:2], 2, 1))
    tables, expected = PageTables(config, programs), np.zeros((8, 1, 1000), np.int32)
    tables.add([NewPages(1, 0, 0, list(range(1, 701))), NewPages(6, 0, 998, [7, 8, 9])], rehearsal=False)
    tables.add([NewPages(1, 0, 700, [5])], rehearsal=False)
    expected[1, 0, :701], expected[6, 0, 998:] = [*range(1, 701), 5], (7, 8)
    np.testing.assert_array_equal(tables.ids, expected)
    (program,) = programs.compiled.values()
    (_, upload), _ = program.args_info
    assert (
        upload.shape == (2 * 256, 4) and program.memory_analysis().alias_size_in_bytes == expected.nbytes // 2
    )


def test_steps_that_repeat_their_rows_make_the_same_tokens_as_steps_that_change(tiny_model):
    """A repeated step reuses its uploads, a lone row has a program of its own, and slots are used again."""
    ring, sampling = Ring(tiny_model), Sampling(temperature=1.0, seed=7)
    prompt = np.arange(3, 12, dtype=np.int32)
    ring.generate(list(range(20, 60)), 4, sampling)
    alone, _ = ring.generate(prompt, 8, sampling)
    assert ("lone_row", 1) in ring.stages[0].programs.compiled
    admissions = [Admission(slot, prompt, len(prompt), sampling) for slot in range(3)]
    (samples,) = ring.step([(slot, 0, len(prompt), 0, 1) for slot in range(3)], admissions).samples
    made = dict(enumerate(samples.tokens.tolist()))
    for slots in [(0, 1)] * 3 + [(1, 0), (0, 2), (1, 2), (1, 2), (1, 2), (0,), (2,)]:
        (samples,) = ring.step([(slot, len(prompt) + len(made[slot]) - 1, 1, 0, 1) for slot in slots]).samples
        for slot, tokens in zip(slots, samples.tokens.tolist(), strict=True):
            made[slot] += tokens
    assert made == {0: alone[:7], 1: alone, 2: alone[:6]}


def test_the_history_takes_any_number_of_tokens_in_uploads_of_one_size(tiny_model):
    config = StageConfig(config_of(tiny_model), range(1), Limits(2, 64, 5000), dp=2)
    programs, empty = Programs(make_mesh(jax.devices()[:2], 2, 1)), np.zeros((4, 5001), np.int32)
    history, take_in = TokenHistory(programs.put(empty, BY_RANK)), programs.define(TokenHistory.take_in)
    lengths = {0: 5000, 1: 3, 3: 128}
    admissions = [
        Admission(slot, slot + np.arange(n, dtype=np.int32), n, Sampling()) for slot, n in lengths.items()
    ]
    for pieces in uploads(admissions, config, at_least=0):
        history = take_in(0, history, pieces)
    for request in admissions:
        np.testing.assert_array_equal(history.tokens[request.slot, : len(request.tokens)], request.tokens)
    assert not history.tokens[2].any()
