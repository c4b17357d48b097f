"""For a training loop: gives a running server new weights. It imports neither Ray, JAX nor vLLM."""

import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Collection, Mapping
from typing import Any

from podline.cluster.updating.tensors import Names
from podline.cluster.updating.update import Update, UpdateFailed, Weights

__all__ = ["UpdateFailed", "update_weights"]

_MARGIN_SECONDS = 120


def update_weights(
    url: str,
    weights: Weights,
    *,
    admin_key: str | None = None,
    revision: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    names: Names | None = None,
    transpose: Collection[str] = (),
    timeout: float = 600,
    hold_timeout: float = 120,
    model: str | None = None,
    label: str | None = None,
    adapter: str | None = None,
    adapter_config: Mapping[str, Any] | None = None,
) -> int:
    """Returns the number of the weights' version, once every new request gets the update.

    weights         a checkpoint's folder or Hugging Face name, or some or all of its tensors as NumPy, JAX
                    or torch arrays: a mapping, whose nested keys are joined with dots, or a generator of
                    (name, array)
    folder          makes arrays durable, which then must be all. It must be new or empty, and every host must
                    be able to read it until another checkpoint is current.
    names           turns your names into the checkpoint's
    transpose       those of yours that are [inputs, outputs]
    label           what answers call this version, in the place of its number
    adapter         the name of a LoRA adapter, which is then what is loaded or replaced
    adapter_config  for an adapter's arrays, what PEFT saves as adapter_config.json
    model           is needed where several generate
    """
    if admin_key == "":
        raise ValueError("admin_key is empty.")
    if not (key := admin_key or os.environ.get("PODLINE_ADMIN_KEY")):
        raise ValueError("Give admin_key, or set PODLINE_ADMIN_KEY.")
    update = Update(
        revision=revision,
        folder=folder,
        names=names,
        transpose=transpose,
        label=label,
        adapter=adapter,
        adapter_config=adapter_config,
        timeout=timeout,
        hold_timeout=hold_timeout,
        model=model,
    )
    return update.make(weights, lambda route, *rest: _post(f"{url.rstrip('/')}{route}", key, *rest))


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
