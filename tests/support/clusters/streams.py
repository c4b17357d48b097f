"""Sixteen streams of every kind, and a disturbance once all of them are under way."""

import collections
import threading
from concurrent.futures import ThreadPoolExecutor

from support.clusters.client import PATIENCE, events
from support.models import EOS, random_prompt

KINDS = [
    {"logprobs": 1},
    {
        "temperature": 1,
        "seed": 5,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.3,
        "stop": ["never said"],
    },
    {
        "temperature": 1,
        "seed": 6,
        "structured_outputs": {"regex": "(a[0-9]{3}-b[x-z]{2},){9}"},
        "ignore_eos": False,
    },
    {
        "temperature": 1,
        "seed": 7,
        "n": 2,
        "min_tokens": 70,
        "logit_bias": {str(EOS): 50},
        "ignore_eos": False,
    },
]


def run_streams(client, disturb=lambda: None, prompt_seed=0):
    """What each choice of each stream said, and each stream's usage."""
    under_way = threading.Semaphore(0)

    def read(index):
        options = {"max_tokens": 100, "stream_options": {"include_usage": True}} | KINDS[index % len(KINDS)]
        choices = collections.defaultdict(lambda: {"token_ids": [], "text": "", "logprobs": 0})
        prompt = random_prompt(prompt_seed + index, 36 + index)
        for number, event in enumerate(events(client.stream(prompt, **options))):
            assert "error" not in event, event
            if number == 0:
                under_way.release()
            for choice in event["choices"]:
                said = choices[choice["index"]]
                said["token_ids"] += choice["token_ids"]
                said["text"] += choice["text"]
                said["logprobs"] += len((choice["logprobs"] or {}).get("token_logprobs", []))
        event["usage"].pop("prompt_tokens_details", None)  # A second run finds its prompts cached.
        return dict(choices), event["usage"]

    with ThreadPoolExecutor(16) as pool:
        streams = [pool.submit(read, index) for index in range(16)]
        for _ in range(8):
            assert under_way.acquire(timeout=PATIENCE)
        disturb()
        return [stream.result() for stream in streams]
