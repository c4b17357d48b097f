"""The steps of an update, for a server's address or for an `LLM`."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from podline.cluster.updating.tensors import (
    Arrays,
    Names,
    Tensor,
    arrange,
    as_stored,
    make_empty,
    write_checkpoint,
)
from podline.cluster.updating.upload import Upload, is_spread
from podline.runner.errors import SetupError
from podline.workers.protocol.link import Endpoint

Weights = str | os.PathLike[str] | Arrays
Post = Callable[[str, dict[str, Any], float], Any]  # with a route, its body and the seconds to wait


class UpdateFailed(RuntimeError):
    """With a `status`, the server has refused. Without one it gave no answer, and may have updated."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(kw_only=True)
class Update:
    """See `podline.cluster.training.update_weights`."""

    revision: str | None = None
    folder: str | os.PathLike[str] | None = None
    names: Names | None = None
    transpose: Collection[str] = ()
    label: str | None = None
    adapter: str | None = None
    adapter_config: Mapping[str, Any] | None = None
    timeout: float = 600
    hold_timeout: float = 120
    model: str | None = None

    def make(self, weights: Weights, post: Post) -> int:
        for name, value in (vars(self) | {"weights": weights}).items():
            if isinstance(value, str) and not value:  # As a path, it would stand for the working directory.
                raise ValueError(f"{name} is empty.")
        if isinstance(weights, str | os.PathLike):
            if self.folder or self.names or self.transpose or self.adapter_config:
                raise ValueError(
                    "folder, names, transpose and adapter_config go with arrays, and not with a checkpoint."
                )
            path = Path(weights).expanduser()
            return self._commit(post, path=str(path.resolve()) if path.is_dir() else os.fspath(weights))
        if self.revision is not None:
            raise ValueError("revision goes with a checkpoint, and not with arrays.")
        if (self.adapter is None) != (self.adapter_config is None):
            raise ValueError("An adapter's arrays need both adapter and adapter_config.")
        tensors = arrange(weights, self.names or {}, self.transpose)
        if self.folder is None:
            return self._upload(tensors, post)
        make_empty(folder := Path(self.folder).expanduser().resolve())
        if self.adapter:
            save_file({each.name: as_stored(each) for each in tensors}, folder / "adapter_model.safetensors")
            (folder / "adapter_config.json").write_text(self._config_text)
        else:
            write_checkpoint(folder, tensors)
        return self._commit(post, path=str(folder))

    @property
    def _config_text(self) -> str:
        return json.dumps(dict(self.adapter_config or {}), default=sorted)  # PEFT keeps its modules in a set.

    def _upload(self, tensors: Iterator[Tensor], post: Post) -> int:
        first = [next(tensors)]
        team = _Team(is_spread(first[0].array))
        begun = team.run(
            lambda: post("/admin/weights/uploads", self._body(timeout=self.timeout), self.timeout)
        )
        holders = [[Endpoint(**host) for host in stage] for stage in begun["holders"]]
        holders = holders[-1:] if self.adapter else holders
        with Upload(begun["id"], holders, self.timeout) as upload:
            rest = chain((first.pop() for _ in range(1)), tensors)
            names = team.run(lambda: _send(upload, rest, team.is_first), on_all=True)
            sent = {"id": begun["id"], "receiver": begun["receiver"], "names": names}
            sent |= {"adapter_config": self._config_text} if self.adapter else {}
            return team.run(lambda: self._commit(post, upload=sent))

    def _commit(self, post: Post, **source: Any) -> int:
        options = {
            name: getattr(self, name) for name in ("revision", "label", "adapter", "timeout", "hold_timeout")
        }
        answer = post(
            "/admin/weights", self._body(**source, **options), 2 * (self.timeout + self.hold_timeout)
        )
        return int(answer["weights_version"])

    def _body(self, **fields: Any) -> dict[str, Any]:
        return {name: value for name, value in (fields | {"model": self.model}).items() if value is not None}


def _send(upload: Upload, tensors: Iterator[Tensor], is_first: bool) -> str:
    try:
        return upload.send(tensors, sends_local=is_first)
    except (SetupError, ConnectionError, TimeoutError) as error:
        cause = f"A host that was to receive the arrays failed, so nothing has changed: {error}"
        raise UpdateFailed(cause, 503) from error


class _Team:
    """The processes of a trainer whose arrays are spread over several. Each of them makes the same call."""

    def __init__(self, has_several: bool) -> None:
        self._has_several, self.is_first = has_several, True
        if has_several:
            import jax

            self.is_first = jax.process_index() == 0

    def run(self, step: Callable[[], Any], on_all: bool = False) -> Any:
        """What the first process gets. If any fails, all do."""
        if not self._has_several:
            return step()
        try:
            own = {"result": step() if on_all or self.is_first else None}
        except UpdateFailed as error:
            own = {"error": (str(error), error.status)}
        except ValueError as error:
            own = {"error": (str(error), 400)}
        everyones = _gathered(own)
        if error_of := next((each["error"] for each in everyones if "error" in each), None):
            raise UpdateFailed(*error_of)
        return everyones[0]["result"]


def _gathered(own: Any) -> list[Any]:
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(own).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(1 << longest.bit_length()), np.uint8)
    return [json.loads(each.tobytes()) for each in process_allgather(padded)]
