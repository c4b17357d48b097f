"""Adapters saved by PEFT, and PEFT in float32 as their oracle."""

import numpy as np
import peft
import torch
import transformers

from support.clusters.checks import CLOSE
from support.models import loaded_once


def load(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)


def adapt(model, folder, seed=0, spread=0.15, **settings):
    """Gives the model a random adapter, which is also saved."""
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, spread)
    adapted.save_pretrained(folder)
    return adapted.eval().requires_grad_(False)


def save_adapter(checkpoint, folder, rank, targets, seed=0):
    adapt(load(checkpoint), folder, seed, r=rank, lora_alpha=8, target_modules=targets)
    return folder


@loaded_once
def _reference(checkpoint, adapter):
    model = load(checkpoint)
    if adapter is None:
        return model
    head = model.lm_head.weight
    own = head.detach().clone()
    adapted = peft.PeftModel.from_pretrained(model, adapter)
    head.data = own  # PEFT has restored the head that the adapter was saved with, from before any update.
    return adapted


def expected_logprobs(prompt, output, checkpoint, adapter=None):
    with torch.no_grad():
        logits = _reference(checkpoint, adapter)(torch.tensor([prompt + output[:-1]])).logits[0]
    return logits.log_softmax(-1).numpy()[len(prompt) - 1 :][range(len(output)), output]


def comes_from(prompt, choice, checkpoint, adapter=None):
    """Whether every logprob of the choice is that of these weights."""
    expected = expected_logprobs(prompt, choice["token_ids"], checkpoint, adapter)
    return np.allclose(choice["logprobs"]["token_logprobs"], expected, **CLOSE)
