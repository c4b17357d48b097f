"""A tiny MTP head, as a dense torch model with no cache. Its block is transformers' own for the family."""

import copy
import tempfile

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.heads.eagle import FITTED_PROMPTS
from support.models import load_reference, randomize

_QWEN = {
    "layers.0": "mtp.layers.0",
    "projection": "mtp.fc",
    "token_norm": "mtp.pre_fc_norm_embedding",
    "hidden_norm": "mtp.pre_fc_norm_hidden",
    "norm": "mtp.norm",
}
_DEEPSEEK = {
    "layers.0": "",
    "projection": ".eh_proj",
    "token_norm": ".enorm",
    "hidden_norm": ".hnorm",
    "norm": ".shared_head.norm",
}


class DenseMtp(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        torch.manual_seed(0)
        target = load_reference(folder)
        config = copy.deepcopy(target.config.get_text_config())
        self._is_qwen, self._layer = config.model_type.startswith("qwen"), config.num_hidden_layers
        config.num_hidden_layers, config.first_k_dense_replace, config.mlp_only_layers = 1, 0, []
        for key, kind in {
            "layer_types": "full_attention",
            "mlp_layer_types": "sparse",
            "indexer_types": "full",
        }.items():
            if kinds := getattr(config, key, None):
                setattr(config, key, [kind] if kind in kinds else kinds[:1])
        self.body = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.projection = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.token_norm, self.hidden_norm = (copy.deepcopy(self.body.model.norm) for _ in range(2))
        randomize(self)
        self._target = [target]  # not a part of this module

    def forward(self, tokens, hidden):
        embedded = self.token_norm(self._target[0].get_input_embeddings()(tokens))
        joined = self.projection(torch.cat([embedded, self.hidden_norm(hidden)], dim=-1))
        hidden = self.body.model(inputs_embeds=joined, use_cache=False).last_hidden_state
        return hidden, self._target[0].lm_head(hidden)

    def _final_states(self, tokens):
        return self._target[0].model(tokens, use_cache=False).last_hidden_state

    def fit(self, epochs=30):
        """Just enough that some drafts for the first of FITTED_PROMPTS are accepted and some are not."""
        tokens = self._target[0].generate(
            torch.tensor(FITTED_PROMPTS[:1]), max_new_tokens=40, eos_token_id=None
        )
        states, optimizer = self._final_states(tokens), torch.optim.Adam(self.parameters(), 3e-3)
        for _ in range(epochs):
            hidden, loss = states[:, :-1], 0
            for depth in 1, 2:
                hidden, logits = self(tokens[:, depth:-1], hidden[:, :-1])
                loss += torch.nn.functional.cross_entropy(logits[0], tokens[0, depth + 1 :])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return self

    def add_to(self, folder):
        """Under the names that published checkpoints have."""
        with tempfile.TemporaryDirectory() as own:
            self.body.save_pretrained(own)
            saved = {
                name.partition("model.")[2].removeprefix("language_model."): t
                for name, t in load_file(f"{own}/model.safetensors").items()
            }
        saved |= {
            name: each.detach() for name, each in self.named_parameters() if not name.startswith("body")
        }
        names = (
            _QWEN
            if self._is_qwen
            else {part: f"model.layers.{self._layer}{name}" for part, name in _DEEPSEEK.items()}
        )
        head = {
            stored + name.removeprefix(part): tensor
            for name, tensor in saved.items()
            for part, stored in names.items()
            if name.startswith(f"{part}.")
        }
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
        return self

    @torch.no_grad()
    def drafts(self, sequence, count):
        """The tokens that are guessed after `sequence`, and their logits."""
        tokens, hidden, steps = list(sequence[1:]), self._final_states(torch.tensor([sequence[:-1]])), []
        for _ in range(count):
            own, logits = self(torch.tensor([tokens]), hidden)
            steps.append(logits[0, -1].numpy())
            tokens.append(int(steps[-1].argmax()))
            hidden = torch.cat([hidden, own[:, -1:]], dim=1)
        return tokens[-count:], np.array(steps)


def with_mtp_head(folder):
    DenseMtp(folder).fit().add_to(folder)
    return folder
