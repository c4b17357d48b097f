"""Corners that few seeds reach."""

import numpy as np
from simulation.alone import Alone
from simulation.layouts import Model
from simulation.model import FORCED, budget_of
from simulation.traffic import plain_work, text

from podline.runner.batching.plan import PlacedImage
from podline.workers.protocol.replica_messages import ResetCache
from podline.workers.protocol.work import Finish, Image, PoolingOptions


def images_at(*places):
    return tuple(
        Image(PlacedImage(str(key), np.array(own)), np.full(len(own), key)) for key, own in enumerate(places)
    )


def test_a_row_takes_the_loaded_pages_of_a_senior_that_waits_for_its_slot():
    spec = Model().spec(max_model_len=96, block_size=4, max_num_seqs=1, kv_offloading_size=1)
    replica, work = Alone(spec, pages=25, host_pages=100), plain_work(text(0, 65))
    replica.ask(work)
    replica.settle()
    replica.hear(0, ResetCache(0, running_too=False, tiers_too=False))
    senior, junior = replica.ask(work), replica.ask(plain_work(text(1, 4), 80))
    replica.settle()
    assert senior.outcome == junior.outcome == Finish.LENGTH
    assert senior.start.loaded_tokens and senior.first_output_in > junior.first_output_in


def test_a_chunk_that_is_cut_to_one_tile_ends_with_its_image():
    replica = Alone(Model(images="tiles").spec(max_model_len=64), pages=8, has_slow_encoder=True)
    replica.ask(plain_work(text(0, 10), images=images_at([0, 1, 3, 4], [5, 6, 7, 8])))
    replica.settle()
    assert [plan.rows.counts.tolist() for plan in replica.plans] == [[4], [1], [4], [1]]


def test_a_model_that_reads_a_text_whole_refuses_more_images_than_its_cache_holds():
    spec = Model(images="tiles", pooling="MEAN").spec(max_model_len=64)
    replica, pooling = Alone(spec, pages=16, has_slow_encoder=True), PoolingOptions(use_activation=False)
    images = images_at(range(8), range(8, 16), range(16, 24))
    asks = [replica.ask(plain_work(text(0, 30), images=images[:count], pooling=pooling)) for count in (3, 2)]
    replica.settle()
    assert [ask.outcome for ask in asks] == ["failed", Finish.STOP]


def test_a_thinking_budget_asks_for_masks_only_at_the_start_and_where_it_is_spent():
    replica = Alone(Model().spec(max_model_len=96), pages=16)
    ask = replica.ask(plain_work(text(0, 5), 60, thinking=budget_of(40)))
    replica.settle()
    assert ask.outcome == Finish.LENGTH and ask.tokens[40] == FORCED
    # The step after each is planned before that one has given its token.
    assert [number for number, plan in enumerate(replica.plans) if plan.masked] == [0, 1, 40, 41]
