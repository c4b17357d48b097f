"""Shared fixtures. The environment is set first, since JAX, Ray and libtpu read it on import."""

import os

os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"), with_tokenizer=True)
