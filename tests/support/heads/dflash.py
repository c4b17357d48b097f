"""A tiny DFlash draft model in each published format. transformers' class for it is the oracle."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.cache_utils import DFlashCache

from benchmarks.tools import fit_dflash, fit_eagle
from support.heads.eagle import FITTED_PROMPTS
from support.models import load_reference

READ = [1, 2]
REDUCED = torch.arange(5, 305, 2)


class TinyDFlash:
    """Fitted just enough that some drafts for FITTED_PROMPTS are accepted and some are not."""

    def __init__(self, target_folder, folder):
        torch.manual_seed(0)
        self.target = AutoModelForCausalLM.from_pretrained(target_folder).requires_grad_(False)
        self.draft, self.folder = fit_dflash.new_draft(self.target, READ, layers=2, block=4), folder
        lessons = fit_eagle.record(self.target, FITTED_PROMPTS, 40, READ)
        fit_dflash.fit(self.draft, self.target, lessons, vocabulary_size=330, epochs=50)
        fit_dflash.save(folder, self.target, self.draft.requires_grad_(False))
        self.tokens = torch.arange(self.target.config.vocab_size)
        self.embedding, self.head = self.target.model.embed_tokens.weight, self.target.lm_head.weight

    def drafts(self, sequence, count):
        """The tokens that are guessed after `sequence`, and their logits. It keeps no cache."""
        states = self.target(torch.tensor([sequence[:-1]]), output_hidden_states=True).hidden_states
        block = self.embedding[[sequence[-1], *[self.draft.config.mask_token_id] * count]]
        context = torch.cat([states[layer] for layer in READ], dim=2)
        cache = DFlashCache(config=self.draft.config)
        cache.set_previous_accepted_tokens(context.shape[1])
        hidden = self.draft(block[None], context, cache=cache).last_hidden_state
        logits = hidden[0, 1:] @ self.head.T
        return self.tokens[logits.argmax(1)].tolist(), logits.numpy()

    def for_target(self, folder):
        other = copy.copy(self)
        other.target = load_reference(folder)
        other.embedding, other.head = other.target.get_input_embeddings().weight, other.target.lm_head.weight
        return other

    def as_speculators(self, folder):
        """With an embedding of its own, and a head for fewer tokens."""
        other, layer = copy.copy(self), json.loads((self.folder / "config.json").read_text())
        other.folder, other.tokens, other.head = folder, REDUCED, self.head[REDUCED]
        other.embedding = self.embedding + 0.01 * torch.randn(self.embedding.shape)
        own = {"embed_tokens.weight": other.embedding, "lm_head.weight": other.head}
        own |= {"d2t": REDUCED - torch.arange(len(REDUCED)), "t2d": torch.isin(self.tokens, REDUCED)}
        save_file(load_file(self.folder / "model.safetensors") | own, folder / "model.safetensors")
        config = {
            "architectures": ["DFlashSpeculator"],
            "speculators_model_type": "dflash",
            "aux_hidden_state_layer_ids": READ,
            "block_size": layer.pop("block_size"),
            "mask_token_id": layer.pop("dflash_config")["mask_token_id"],
            "draft_vocab_size": len(REDUCED),
            "transformer_layer_config": layer,
        }
        (folder / "config.json").write_text(json.dumps(config))
        return other

    def as_muse_assistant(self, folder):
        """As transformers saves it, here with a window."""
        other = copy.copy(self)
        config = copy.deepcopy(self.draft.config)
        config.layer_types, config.sliding_window = ["sliding_attention", "full_attention"], 12
        other.folder, other.draft = folder, type(self.draft)(config).requires_grad_(False)
        other.draft.load_state_dict(self.draft.state_dict())
        other.draft.save_pretrained(folder)
        return other
