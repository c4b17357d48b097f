"""These fail when an upgrade of vLLM adds a sampling parameter that nobody has decided about."""

import pytest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from podline.workers.engine.frontend import screening


def test_every_sampling_field_is_implemented_or_refused():
    lists = screening.ON_THE_DEVICE, screening.IN_VLLM, screening.REFUSED_PARAMS
    public = [name for name in SamplingParams.__struct_fields__ if not name.startswith("_")]
    assert sorted(public) == sorted(name for names in lists for name in names)


@pytest.mark.parametrize("name", sorted(screening.REFUSED_PARAMS))
def test_refused_fields_are_refused(name):
    params = SamplingParams()
    screening.check_params(params, 20)
    setattr(params, name, 1)
    with pytest.raises(VLLMValidationError, match=name):
        screening.check_params(params, 20)
