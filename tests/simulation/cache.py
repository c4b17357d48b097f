"""A replica's prefix cache, in two tiers. It holds the shared beginnings of prompts, by topic."""

from podline.workers.protocol.kv_tiers import Tier
from podline.workers.protocol.replica_messages import CacheNews

PAGE = 64
_TOPICS = {Tier.DEVICE: 1, Tier.HOST: 2}  # that each has room for


def keys_of(topic, tokens):
    return [1000 * topic + page for page in range(tokens // PAGE)]


class Cache:
    def __init__(self, tell):
        self._tell = tell
        self._tokens = {tier: {} for tier in _TOPICS}  # by topic, the least recently used first

    def keys(self, tier):
        return {key for each in self._tokens[tier].items() for key in keys_of(*each)}

    def everything(self):
        return [CacheNews(tier, 1, sorted(self.keys(tier)), []) for tier in _TOPICS]

    def tokens(self, prompt, tier=Tier.HOST):
        return min(self._tokens[tier].get(prompt.topic, 0), prompt.shared_tokens)

    def add(self, prompt):
        for tier, held in self._tokens.items() if prompt.shared_tokens else ():
            before = self.keys(tier)
            held[prompt.topic] = max(held.pop(prompt.topic, 0), prompt.shared_tokens)
            if len(held) > _TOPICS[tier]:
                del held[next(iter(held))]
            if (after := self.keys(tier)) != before:
                self._tell(CacheNews(tier, 1, sorted(after - before), sorted(before - after)))
