"""A script that rewrites a PyTorch file of weights as safetensors. No code in the file is run."""

import os
import pickle
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import save_file


def convert(source: Path, target: Path) -> None:
    try:
        tensors = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        sys.exit("it is damaged, or holds more than tensors")
    sharers = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())

    def own(tensor: torch.Tensor) -> torch.Tensor:
        """Tied tensors share their memory, which safetensors refuses."""
        return (tensor.clone() if sharers[tensor.untyped_storage().data_ptr()] > 1 else tensor).contiguous()

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=target.parent, delete_on_close=False) as file:
        save_file({name: own(tensor) for name, tensor in tensors.items()}, file.name)
        os.replace(file.name, target)


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
