import random
from dataclasses import dataclass, field

from podline.cluster.routing.prefixes import PrefixIndex
from podline.cluster.routing.router import Router
from podline.workers.protocol.kv_tiers import Tier, page_key
from podline.workers.protocol.replica_messages import CacheNews
from podline.workers.scheduler.reports import Holdings

TOKENS, KEYS = 400, list(range(25))


@dataclass(eq=False)
class Replica:
    prefixes: PrefixIndex = field(default_factory=PrefixIndex)
    requests: int = 0
    slots: int = 32
    waiting_tokens: int = 0
    kv_usage: float = 0.0
    turn: int = 0

    def holding(self, keys, tier=Tier.DEVICE):
        self.prefixes.hear(CacheNews(tier, 1, keys, []))
        return self


def test_a_prompt_that_was_sent_counts_as_cached_only_until_the_replica_could_have_said_so():
    index = PrefixIndex()
    index.promise(KEYS)
    index.hear(CacheNews(Tier.DEVICE, 1, KEYS[:5], []))
    assert (index.expected(KEYS), index.reported(KEYS)) == ((25, 25), (5, 5))
    for now in 3, 6:
        index.age(now)
    assert index.expected(KEYS) == (5, 5)


def test_of_a_huge_tier_an_ingress_keeps_a_sample_that_still_finds_prefixes():
    dice, holdings, index = random.Random(0), Holdings(Tier.HOST, 300_000), PrefixIndex()
    hashes = [dice.randbytes(32) for _ in range(400_000)]
    for place, block_hash in enumerate(hashes):
        holdings.note((0, block_hash), True)
        if place >= 300_000:
            holdings.note((0, hashes[place - 300_000]), False)
        if place % 10_000 == 9_999:
            index.hear(holdings.take_changes())
    assert len(index) == len(holdings.everything().gained) < 1 << 15
    keys, unknown = list(map(page_key, hashes)), [dice.getrandbits(56) for _ in range(500)]
    assert 450 < index.reported(keys[-500:] + unknown).at_hand <= 500
    assert index.reported(keys[:500]) == (0, 0)


def test_a_prefix_on_the_devices_beats_one_in_host_memory_which_beats_none():
    replicas = [Replica(), Replica().holding(KEYS, Tier.HOST), Replica().holding(KEYS)]
    assert [Router(16).choose(replicas[:count], TOKENS, KEYS) for count in (2, 3)] == replicas[1:]


def test_a_peer_is_asked_only_for_a_prefix_that_is_worth_it():
    router, peers = Router(16), [Replica().holding(KEYS[:20]), Replica().holding(KEYS, Tier.HOST)]
    assert router.choose_lender(Replica(), peers, KEYS) is peers[1]
    assert router.choose_lender(Replica().holding(KEYS[:15]), peers, KEYS) is None


def test_a_cached_prefix_wins_until_the_replica_is_too_busy():
    for load, stays in [
        ({"requests": 5}, True),
        ({"requests": 32}, False),
        ({"waiting_tokens": 2000}, False),
        ({"kv_usage": 0.99}, False),
    ]:
        warm, cold = Replica(**load).holding(KEYS), Replica()
        assert (Router(16).choose([cold, warm], TOKENS, KEYS) is warm) == stays


def test_equal_replicas_take_turns():
    router, replicas = Router(16), [Replica(), Replica(), Replica()]
    assert [router.choose(replicas, 5, []) for _ in range(6)] == 2 * replicas
