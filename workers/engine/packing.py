"""vLLM's requests and outputs on our links, in the encoding that vLLM uses between its own processes."""

import sys
import warnings
from typing import Any

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.serial_utils import CUSTOM_TYPE_RAW_VIEW, MsgpackDecoder, MsgpackEncoder

from podline.workers.engine.hooks import hook
from podline.workers.protocol.codec import BadMessage
from podline.workers.protocol.replica_messages import EngineRequest, PackedOutputs

# vLLM copies such a tensor at once.
warnings.filterwarnings("ignore", "The given buffer is not writable", module="vllm.v1.serial_utils")


class _Decoder(MsgpackDecoder):
    @hook(MsgpackDecoder)
    def ext_hook(self, code: int, data: memoryview) -> memoryview:
        """vLLM would unpickle the other kinds, if a variable allowed it."""
        if code != CUSTOM_TYPE_RAW_VIEW:
            raise BadMessage(f"an extension of type {code}")
        return data


class Packer:
    """For one thread."""

    def __init__(self) -> None:
        self._encoder = MsgpackEncoder(size_threshold=sys.maxsize)  # Arrays then stay within the message.
        self._requests, self._outputs = _Decoder(EngineCoreRequest), _Decoder(EngineCoreOutputs)

    def pack_request(self, request: EngineCoreRequest) -> EngineRequest:
        tokens = np.array(request.prompt_token_ids, np.int32)
        try:
            return EngineRequest(
                self._encoder.encode(msgspec.structs.replace(request, prompt_token_ids=tokens))[0]
            )
        except (UnicodeError, OverflowError) as error:
            raise VLLMValidationError(f"An option holds broken text or too large a number: {error}") from None

    def unpack_request(self, packed: EngineRequest) -> EngineCoreRequest:
        return _unpack(self._requests, packed)

    def pack_outputs(self, outputs: EngineCoreOutputs) -> PackedOutputs:
        return PackedOutputs(self._encoder.encode(outputs)[0])

    def unpack_outputs(self, packed: PackedOutputs) -> EngineCoreOutputs:
        return _unpack(self._outputs, packed)


def _unpack(decoder: _Decoder, packed: bytes) -> Any:
    try:
        return decoder.decode(packed)
    except Exception as error:  # vLLM's hooks raise errors of many types.
        raise BadMessage(f"{type(error).__name__}: {error}") from None
