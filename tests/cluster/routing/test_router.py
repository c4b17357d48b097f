from dataclasses import dataclass, field

from podline.cluster.routing.router import PrefixIndex, Router, prefix_keys

PROMPT = list(range(400))
KEYS = prefix_keys(PROMPT, None, 16)


@dataclass(eq=False)
class Replica:
    prefixes: PrefixIndex = field(default_factory=lambda: PrefixIndex(100))
    requests: int = 0
    slots: int = 32
    waiting_tokens: int = 0
    kv_usage: float = 0.0
    turn: int = 0


def test_a_key_stands_for_the_whole_prefix_and_its_salt():
    assert prefix_keys(PROMPT[:40], None, 16) == KEYS[:2]
    assert not set(prefix_keys([9, *PROMPT[1:]], None, 16)) & set(KEYS)
    assert not set(prefix_keys(PROMPT, "salt", 16)) & set(KEYS)


def test_the_index_is_bounded_and_forgets_the_ends_of_old_prompts_first():
    index = PrefixIndex(30)
    index.add(KEYS)
    index.add(prefix_keys(PROMPT[::-1], None, 16))
    assert (len(index), index.pages_cached(KEYS)) == (30, 5)


def test_a_cached_prefix_wins_until_the_replica_is_too_busy():
    for load, stays in [
        ({"requests": 5}, True),
        ({"requests": 32}, False),
        ({"waiting_tokens": 2000}, False),
        ({"kv_usage": 0.99}, False),
    ]:
        warm, cold = Replica(**load), Replica()
        warm.prefixes.add(KEYS)
        assert (Router(16).choose([cold, warm], len(PROMPT), KEYS) is warm) == stays


def test_equal_replicas_take_turns():
    router, replicas = Router(16), [Replica(), Replica(), Replica()]
    assert [router.choose(replicas, 5, []) for _ in range(6)] == 2 * replicas
