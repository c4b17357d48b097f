"""Streams a completion over gRPC: python examples/grpc_client.py 127.0.0.1:9000 "Once upon a time"

Where Podline isn't installed, generate the two message classes from cluster/generate.proto.
"""

import os
import sys

import grpc

from podline.cluster.generate_pb2 import GenerateRequest, GenerateResponse


def main(address: str, prompt: str) -> None:
    key = os.environ.get("VLLM_API_KEY")
    metadata = [("authorization", f"Bearer {key}")] if key else []
    with grpc.insecure_channel(address) as channel:
        generate = channel.unary_stream(
            "/podline.v1.Podline/GenerateStream",
            GenerateRequest.SerializeToString,
            GenerateResponse.FromString,
        )
        request = GenerateRequest(text=prompt, sampling={"max_tokens": 48, "temperature": 0})
        for response in generate(request, metadata=metadata, timeout=60):
            print("".join(choice.text for choice in response.choices), end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
