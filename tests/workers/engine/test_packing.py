import contextlib

import msgspec
import pytest
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.serial_utils import CUSTOM_TYPE_PICKLE

from podline.workers.engine.packing import Packer
from podline.workers.protocol.codec import BadMessage
from support.damage import Trap, damaged


def request_with(**options):
    return EngineCoreRequest("id", [1, 2, 3], None, SamplingParams(**options), None, 0.0, None, None, None)


def test_damage_gives_a_bad_message_and_nothing_else():
    packer = Packer()
    request = packer.pack_request(request_with(seed=2**64 - 1, logit_bias={1: 2.0}))
    outputs = packer.pack_outputs(EngineCoreOutputs(outputs=[EngineCoreOutput("id", [4, 5])]))
    assert list(packer.unpack_request(request).prompt_token_ids) == [1, 2, 3]
    assert packer.unpack_outputs(outputs).outputs[0].new_token_ids == [4, 5]
    for unpack, good in [(packer.unpack_request, request), (packer.unpack_outputs, outputs)]:
        for content in damaged(good, seed=0, count=500):
            with contextlib.suppress(BadMessage):
                assert isinstance(unpack(content), EngineCoreRequest | EngineCoreOutputs)


def test_no_variable_of_vllms_lets_a_pickle_in(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    packer, trap = Packer(), Trap(tmp_path)
    packed = packer.pack_request(
        request_with(extra_args={"a": msgspec.msgpack.Ext(CUSTOM_TYPE_PICKLE, trap.pickled)})
    )
    with pytest.raises(BadMessage, match="extension"):
        packer.unpack_request(packed)
    assert not trap.has_run
