"""The experts that an answer says were chosen, and those that transformers chooses."""

import base64
import io

import numpy as np
import torch

from support.models import load_reference, loaded_once

_reference = loaded_once(load_reference)


def experts_in(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


def assert_routed_as_in_transformers(model, tokens, got, first=0):
    """`tokens` end with the last sampled one, which no layer has seen. The order of choices means nothing."""
    reference = _reference(str(model))
    expected = np.zeros((len(tokens) - 1, len(reference.model.layers), got.shape[2]), int)

    def note(layer):
        def hook(_, inputs):
            expected[:, layer] = inputs[1].numpy()

        return hook

    hooks = [
        each.mlp.experts.register_forward_pre_hook(note(layer))
        for layer, each in enumerate(reference.model.layers)
        if hasattr(each.mlp, "experts")
    ]
    reference(torch.tensor([tokens[:-1]]))
    for hook in hooks:
        hook.remove()
    assert got.dtype == np.uint8
    np.testing.assert_array_equal(np.sort(got), np.sort(expected[first:]))
