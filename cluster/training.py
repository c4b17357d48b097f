"""For a training loop: gives a running server new weights. It imports neither Ray, JAX nor vLLM."""

import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from podline.runner.loading.checkpoint import INDEX_FILE

_FILE_BYTES = 1 << 30
_MARGIN_SECONDS = 120

Names = Mapping[str, str] | Callable[[str], str]


class UpdateFailed(RuntimeError):
    """With a `status`, the server has refused. Without one it gave no answer, and may have updated."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def update_weights(
    url: str,
    weights: str | os.PathLike[str] | Mapping[str, Any],
    *,
    admin_key: str | None = None,
    revision: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    names: Names | None = None,
    transpose: Collection[str] = (),
    timeout: float = 600,
    hold_timeout: float = 120,
    model: str | None = None,
) -> int:
    """Returns the new version's number, once every new request gets that version.

    `weights` is a checkpoint's folder or Hugging Face name, or every tensor of the model as NumPy, JAX or
    torch arrays. Nested keys are joined with dots. `names` turns your names into the checkpoint's, and
    `transpose` lists those of yours that are [inputs, outputs]. Arrays are written to `folder`, which must
    be new or empty, and which every host must be able to read for as long as this version is current.
    `model` is needed where several generate.
    """
    for name, value in {
        "weights": weights,
        "admin_key": admin_key,
        "revision": revision,
        "folder": folder,
    }.items():
        if isinstance(value, str) and not value:  # As a path, it would stand for the working directory.
            raise ValueError(f"{name} is empty.")
    if not (key := admin_key or os.environ.get("PODLINE_ADMIN_KEY")):
        raise ValueError("Give admin_key, or set PODLINE_ADMIN_KEY.")
    if isinstance(weights, Mapping):
        if folder is None:
            raise ValueError("Arrays need a folder that every host can read.")
        if revision is not None:
            raise ValueError("revision goes with a checkpoint, and not with arrays.")
        if not (arrays := dict(_flatten(weights))):
            raise ValueError("weights has no arrays.")
        path = Path(folder).expanduser().resolve()
        _write_checkpoint(path, _arrange(arrays, names or {}, set(transpose)))
    elif folder or names or transpose:
        raise ValueError("folder, names and transpose go with arrays, and not with a checkpoint.")
    else:
        path = Path(weights).expanduser()
    where = str(path.resolve()) if path.is_dir() else os.fspath(weights)  # type: ignore[arg-type]
    body = {"path": where, "revision": revision, "timeout": timeout, "hold_timeout": hold_timeout}
    body |= {"model": model} if model is not None else {}
    answer = _post(f"{url.rstrip('/')}/admin/weights", key, body, 2 * timeout + hold_timeout)
    return int(answer["weights_version"])


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _arrange(arrays: dict[str, Any], names: Names, transpose: set[str]) -> dict[str, tuple[Any, bool]]:
    """By the checkpoint's names, each with whether it is to be transposed."""
    if unknown := transpose.union(() if callable(names) else names) - arrays.keys():
        raise ValueError(f"There is no array named {min(unknown)}.")
    arranged = {}
    for name, array in arrays.items():
        if (target := names(name) if callable(names) else names.get(name, name)) in arranged:
            raise ValueError(f"{name} and another array would both be {target}.")
        if name in transpose and len(array.shape) != 2:
            raise ValueError(f"{name} has the shape {tuple(array.shape)}. Only a matrix can be transposed.")
        arranged[target] = array, name in transpose
    return arranged


def _write_checkpoint(folder: Path, arranged: dict[str, tuple[Any, bool]]) -> None:
    """Only one file's tensors are in host memory at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. A replica may yet need what is in it, so use a new one.")
    homes: dict[str, str] = {}
    tensors: dict[str, np.ndarray] = {}
    for count, (name, (array, transposed)) in enumerate(arranged.items(), 1):
        tensor = _to_numpy(array)
        tensors[name] = np.ascontiguousarray(tensor.T if transposed else tensor)
        if count == len(arranged) or sum(tensor.nbytes for tensor in tensors.values()) >= _FILE_BYTES:
            file = f"model-{len(set(homes.values())) + 1:05}.safetensors"
            save_file(tensors, folder / file)
            homes |= dict.fromkeys(tensors, file)
            tensors.clear()
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": homes}))


def _to_numpy(array: Any) -> np.ndarray:
    if not hasattr(array, "detach"):
        return np.asarray(array)
    tensor = array.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":  # torch won't hand these to NumPy.
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.numpy()


def _post(url: str, key: str, body: dict[str, Any], seconds: float) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urllib.request.urlopen(request, timeout=seconds + _MARGIN_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        try:
            fault = json.load(error)["error"]
            message, is_about_model = fault["message"], fault.get("param") == "model"
        except (ValueError, KeyError, TypeError):
            message, is_about_model = None, False
        if error.code == 404 and not is_about_model:
            raise UpdateFailed(f"There is no {url}. The server needs --admin-key.", 404) from None
        if message is None:
            raise UpdateFailed(f"{url} answered {error.code} {error.reason}.") from None
        raise UpdateFailed(message, error.code) from None
    except (OSError, http.client.HTTPException) as error:
        raise UpdateFailed(f"{url} gave no answer: {getattr(error, 'reason', error)}") from None
