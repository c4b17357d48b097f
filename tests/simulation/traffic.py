"""Draws prompts and options, such that requests often have pages in common."""

import numpy as np

from podline.runner.batching.plan import PlacedImage, Sampling
from podline.workers.protocol.work import Image, PoolingOptions, Repetition, Work
from simulation.layouts import IMAGE_TOKENS
from simulation.model import DEAD_END, INVALID, OPEN, VOCABULARY, WORDS, budget_of

_IMAGE_TOKEN = WORDS


def text(topic, length):
    """Texts on one topic begin alike."""
    return np.random.default_rng(topic).integers(WORDS + 1, VOCABULARY, length, np.int32)


def plain_work(prompt, max_tokens=1, adapter=0, salt=0, **options):
    return Work(prompt, max_tokens, adapter=adapter, scope=f"{adapter} {salt}".encode(), **options)


def drawn_work(dice, model, prompt, max_tokens, adapters=(), **options):
    def sometimes(share, value, default):
        return value if dice.random() < share else default

    prompt, images = _with_images(dice, prompt) if model.images and dice.random() < 0.6 else (prompt, ())
    options |= {"images": images, "adapter": dice.choice([0, *adapters]), "salt": sometimes(0.1, 1, 0)}
    if model.pooling:
        return plain_work(prompt, pooling=PoolingOptions(use_activation=False), **options)
    logprobs, prompt_logprobs = sometimes(0.1, dice.randint(1, 3), 0), sometimes(0.07, dice.randint(1, 3), 0)
    return plain_work(
        prompt,
        max_tokens,
        sampling=Sampling(
            seed=dice.randrange(3), logprobs=bool(logprobs), score_prompt=bool(prompt_logprobs)
        ),
        end_token=sometimes(0.3, 0, None),
        stop_tokens=sometimes(0.1, (dice.randrange(WORDS),), ()),
        repetition=sometimes(0.05, Repetition(range(1, 4), 2), None),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        grammar=sometimes(0.15, dice.choice([OPEN] * 6 + [DEAD_END, INVALID]), None),
        thinking=budget_of(len(prompt) % 13) if max_tokens % 7 == 0 else None,
        constraints="its grammar",
        **options,
    )


def _with_images(dice, prompt):
    """Images of one size have the same tokens, so only their keys tell them apart. Some have a gap."""
    prompt, images, start = prompt.copy(), [], dice.choice([0, 3, 4, 13])
    for _ in range(dice.randint(1, 3)):
        key = dice.randrange(6)
        places = start + np.array([range(IMAGE_TOKENS), range(4), (0, 1, 3, 4)][key % 3])
        if places[-1] < len(prompt):
            prompt[places] = _IMAGE_TOKEN
            images.append(Image(PlacedImage(str(key), places), np.full(len(places), key)))
        start = places[-1] + 1 + dice.choice([0, 2, 9])
    return prompt, tuple(images)
