"""Arrays on top of a checkpoint, and weights that leave the devices for a time."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from podline.runner.loading.arrays import ArraysCheckpoint, Layered
from podline.runner.loading.checkpoint import SINGLE_FILE, Checkpoint
from support.clusters.checks import assert_matches_transformers
from support.families import TINY_FAMILIES
from support.models import load_reference, save_tiny_model
from support.stages import Ring


def in_memory(tensors):
    described = {name: (each.shape, "F32") for name, each in tensors.items()}
    return ArraysCheckpoint(described, lambda name, index: tensors[name][index])


def update(ring, folder, tensors):
    (stage,), arrays = ring.stages, in_memory(tensors)
    changed = stage.read_update(Layered([arrays, Checkpoint(folder)]), [arrays])
    count = len(changed)
    stage.apply_update(changed)
    return count


def test_a_trainers_stacks_of_experts_replace_a_checkpoints_single_ones(tmp_path):
    old, new = (
        save_tiny_model(tmp_path / str(seed), seed=seed, **TINY_FAMILIES["qwen3-moe"]) for seed in (0, 1)
    )
    tensors = {name: each.numpy() for name, each in load_reference(new).state_dict().items()}
    assert any(each.ndim == 3 for each in tensors.values())
    update(ring := Ring(old, tp=2), old, tensors)
    assert_matches_transformers(new, ring)


def test_only_what_has_come_is_read_and_a_tied_head_follows(tmp_path):
    old, new = (save_tiny_model(tmp_path / name, tie_word_embeddings=True) for name in "ab")
    tensors, name = load_file(old / SINGLE_FILE), "model.embed_tokens.weight"
    tensors[name] = np.roll(tensors[name], 1, axis=0)
    save_file(tensors, new / SINGLE_FILE)
    ring = Ring(old)
    assert update(ring, old, {name: tensors[name]}) == 1
    assert_matches_transformers(new, ring)


@pytest.mark.parametrize("keeps_copy", [True, False])
def test_sleep_frees_the_weights_and_the_pages(tiny_model, keeps_copy):
    (stage,) = (ring := Ring(tiny_model, tp=2)).stages
    arrays = jax.tree.leaves([stage.pages, [each.arrays for each in stage._modules]])
    stage.free_pages()
    stage.park_weights(keeps_copy)
    assert (
        sum(each.nbytes for each in arrays if not each.is_deleted())
        < sum(each.nbytes for each in arrays) / 100
    )
    assert stage.lacks_weights != keeps_copy
    stage.apply_update(stage.read_lacking(Checkpoint(tiny_model)))
    stage.unpark_weights()
    stage.restore_pages()
    assert_matches_transformers(tiny_model, ring)
