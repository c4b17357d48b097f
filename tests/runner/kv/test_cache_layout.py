"""How many bytes a token takes, and how layers are divided among cache groups, arrays and stages."""

from collections import Counter

import numpy as np
import pytest

from podline.kernels.backend import Backend
from podline.runner.config import Limits, StageConfig, split_layers
from podline.runner.errors import SetupError
from podline.runner.kv.cache import PageLayout
from podline.runner.kv.spec import Reach, numbers_on_device
from podline.runner.models.families import parse_model_config
from support.families import FULL_SIZE
from support.tpu import LLAMA_8B

LIMITS = Limits(slots=4, step_tokens=64, max_model_len=8192, page_size=128)


def whole(raw, **options):
    model = parse_model_config(raw)
    return StageConfig(model, range(model.layers), LIMITS, **options)


def bytes_per_token(config, backend):
    return PageLayout.of(config, backend).bytes / LIMITS.page_size


@pytest.mark.parametrize(("latent", "padded"), [(512, 512 + 128), (448, 512 + 128), (256, 256 + 128)])
@pytest.mark.parametrize("tp", [1, 8])
def test_a_token_takes_one_latent_a_layer(latent, padded, tp):
    config = whole(FULL_SIZE["deepseek-v3"] | {"kv_lora_rank": latent}, tp=tp)
    assert bytes_per_token(config, Backend.PALLAS) == 61 * padded * 2
    assert bytes_per_token(config, Backend.NATIVE) == 61 * (latent + 64) * 2


@pytest.mark.parametrize("backend", Backend)
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_8_bit_pages_hold_nearly_twice_the_tokens(backend, dtype):
    raw = LLAMA_8B | {"head_dim": 64}
    assert bytes_per_token(whole(raw), backend) / bytes_per_token(whole(raw, kv_dtype=dtype), backend) >= 1.8


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_groups_share_arrays_and_no_two_layers_of_a_group_do(stages):
    model = parse_model_config(FULL_SIZE["gemma-3-27b"])
    for layers in split_layers(model, stages):
        config = StageConfig(model, layers, LIMITS)
        assert config.cache_groups.reaches == (Reach(), *[Reach(1024)] * 5)
        layout = PageLayout.of(config, Backend.PALLAS)
        assert len(set(layout.places.values())) == len(layers)
        assert len(layout.entries) == max(Counter(place.group for place in layout.places.values()).values())
        assert len(layout.entries) <= len(layers) // 6 + 1


def test_layers_that_share_kv_have_no_pages_and_stay_with_their_source():
    config = whole(FULL_SIZE["gemma-4-e2b"])
    places = PageLayout.of(config, Backend.PALLAS).places
    assert len(set(places.values())) == 15
    assert {places[layer] for layer in range(15, 35)} == {places[13], places[14]}
    assert split_layers(config.model, 3)[-1] == range(13, 35)
    with pytest.raises(SetupError, match="allows 14 pipeline stages, not 15"):
        split_layers(config.model, 15)


@pytest.mark.parametrize("tp", [1, 2, 4, 8])
@pytest.mark.parametrize("name", ["gemma-4-e2b", "gemma-4-26b", "gemma-4-31b"])
def test_pages_of_two_shapes_share_all_of_the_pool(name, tp):
    """A full group fills its pages. A sliding one falls short only where whole layers can't add up to one."""
    config = whole(FULL_SIZE[name], tp=tp)
    used = Counter()
    for layer in config.cache_groups.layers.values():
        used[layer.group] += numbers_on_device(layer.spec, tp) * 2
    shares = [size / bytes_per_token(config, Backend.PALLAS) for _, size in sorted(used.items())]
    assert shares[0] == 1
    assert np.mean(shares[1:]) >= (1 if name != "gemma-4-26b" or tp == 4 else 0.75)
