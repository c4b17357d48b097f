"""A model's files, pinned to the content that the server first saw, so that every host reads the same."""

import json
import re
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from podline.runner.errors import SetupError
from podline.runner.loading.checkpoint import SINGLE_FILE, Checkpoint, read_index, weight_files
from podline.runner.loading.files import Files
from podline.workers.host.caches import cache_home
from podline.workers.sources import hub, local, object_store
from podline.workers.sources.pins import (
    MODULES_FILE,
    QUANTIZERS,
    SUBFOLDERS,
    TORCH_FILE,
    Pin,
    choose_small,
    choose_weights,
    digest_of,
    is_module,
    is_sharded,
    small_patterns,
)
from podline.workers.sources.torch_files import as_safetensors

if TYPE_CHECKING:
    from podline.workers.sources.shards import ShardReader

__all__ = ["MODULES_FILE", "ModelSource", "is_url"]


def is_url(name: str) -> bool:
    return bool(re.match(r"\w+://", name))


@dataclass(frozen=True)
class ModelSource:
    """Each host keeps a copy of the small files. Weights are checked against their pins as they are read."""

    name: str
    commit: str | None = None  # on the Hub
    path: Path | None = None  # of a folder
    download_dir: str | None = None
    small_files: tuple[Pin, ...] = ()
    weight_files: tuple[Pin, ...] = ()

    @classmethod
    def find(
        cls, name: str, revision: str | None = None, download_dir: str | None = None, with_code: bool = False
    ) -> Self:
        if revision and (is_url(name) or Path(name).expanduser().is_dir()):
            raise SetupError(f"--revision has no meaning for the folder {name}.")
        download_dir = download_dir and str(Path(download_dir).expanduser().resolve())
        if is_url(name):
            source = cls(name.rstrip("/"), download_dir=download_dir)
            source = source._with_listed(object_store.list_files(source.name, SUBFOLDERS), with_code)
            if not (source.small_files or source.weight_files):
                raise SetupError(
                    f"There are no model files in {source.name}/. Name the folder that has them."
                )
            return source
        if (path := Path(name).expanduser()).is_dir():
            return cls(name, None, path.resolve(), download_dir)._with_hashed(path.resolve(), with_code)
        if name.startswith(("/", ".", "~")):
            raise SetupError(f"There is no folder {name}.")
        snapshot = hub.download_snapshot(name, revision, download_dir, small_patterns(with_code))
        source = cls(name, snapshot.name, None, download_dir)
        if listed := hub.list_files(name, snapshot):
            return source._with_listed(listed, with_code)
        return source._with_hashed(snapshot, with_code)

    def _with_listed(self, listed: Iterable[Pin], with_code: bool) -> Self:
        pins = {pin.name: pin for pin in listed}
        return self._with_pins(pins, lambda names: tuple(pins[name] for name in names), with_code)

    def _with_hashed(self, folder: Path, with_code: bool) -> Self:
        return self._with_pins(local.list_files(folder), partial(local.pin_files, folder), with_code)

    def _with_pins(
        self, names: Collection[str], pin: Callable[[Sequence[str]], tuple[Pin, ...]], with_code: bool
    ) -> Self:
        source = replace(self, small_files=pin(choose_small(names, with_code)))
        shards = set(read_index(source.folder()).values())
        return replace(source, weight_files=pin(choose_weights(names, shards)))

    @property
    def is_on_hub(self) -> bool:
        return self.commit is not None

    @property
    def identity(self) -> str:
        """The same for two sources only if every file that is read is the same."""
        return digest_of(self.small_files + self.weight_files)

    @property
    def weights_identity(self) -> str:
        """It outlasts a new chat template. Random weights have no files, and follow from the config."""
        return digest_of(self.weight_files or self.small_files)

    @property
    def cache_stamp(self) -> tuple[str, int]:
        """A miss is harmless, so caches also go by the times of files that were only sampled."""
        return self.weights_identity, sum(pin.modified_ns for pin in self.weight_files)

    def folder(self) -> Path:
        """Where this host has everything but the weights."""
        if self.commit:
            folder = hub.snapshot_of(self.name, self.commit, self.download_dir)
        else:
            folder = Path(self.download_dir or cache_home()) / "files" / digest_of(self.small_files)
        self._fetch(self.small_files, folder)
        return folder

    def read_config(self) -> dict[str, Any]:
        """With the quantization_config that some quantizers keep in a file or under a key of their own."""
        config = self.read_json("config.json")
        inline = config.get("quantization_config") or config.get("compression_config") or {}
        if isinstance(inline, dict) and "quant_method" not in inline:
            for name in [name for name in QUANTIZERS if self.has(name)][:1]:
                stated = self.read_json(name)
                inline = {"quant_method": QUANTIZERS[name]} | inline | stated.get("quantization", stated)
        return config | {"quantization_config": inline} if inline else config

    def has(self, name: str) -> bool:
        return (self.folder() / name).exists()

    def read_json(self, name: str, kind: type = dict) -> Any:
        try:
            return kind(json.loads((self.folder() / name).read_bytes()))
        except FileNotFoundError:
            raise SetupError(f"{self.name} has no {name}.") from None
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"{self.path or self.name}/{name} is damaged: {error}") from None

    def missing_files(self, tensors: Container[str] | None = None) -> list[str]:
        """Those that have to be downloaded. A folder's and an object store's are read where they are."""
        if not self.is_on_hub:
            return []
        folder, wanted = self.folder(), self._shards(tensors) or [SINGLE_FILE, TORCH_FILE]
        return [pin.name for pin in self._pins_of(wanted) if not (folder / pin.name).exists()]

    def tensor_names(self) -> Collection[str]:
        """From the index or a header, without a download. A model that has only its config has none."""
        if self._shards(None):
            return read_index(self.folder()).keys()
        if not self._pins_of([SINGLE_FILE, TORCH_FILE]):
            return ()
        if self.commit and self.missing_files() == [SINGLE_FILE]:
            return hub.tensor_names(self.name, self.commit, SINGLE_FILE)
        return self._own_checkpoint(None, None).names

    def checkpoint(
        self, tensors: Container[str] | None = None, shard_reader: "ShardReader | None" = None
    ) -> Checkpoint:
        """Opens only the files that hold `tensors`, if given, and those of sentence-transformers' modules."""
        checkpoint = self._own_checkpoint(tensors, shard_reader)
        modules = {pin.name.partition("/")[0] for pin in self.weight_files if is_module(pin.name)}
        for module in sorted(modules):
            name = f"{module}/{SINGLE_FILE}"
            checkpoint.add_module(name, Files(self.folder_of(name, f"{module}/{TORCH_FILE}")))
        return checkpoint

    def _own_checkpoint(
        self, tensors: Container[str] | None, shard_reader: "ShardReader | None"
    ) -> Checkpoint:
        if shards := self._shards(tensors):
            return Checkpoint(self.folder(), tensors, reader=self._reader(shards, shard_reader))
        if self._pins_of([TORCH_FILE]):
            return Checkpoint(self.folder_of(SINGLE_FILE, TORCH_FILE))
        reader = self._reader([SINGLE_FILE], shard_reader)
        return Checkpoint(self.folder(), files=[SINGLE_FILE], reader=reader)

    def folder_of(self, name: str, torch_name: str) -> Path:
        """A folder on this host that has the safetensors file `name`, which may have to be converted."""
        if not (pins := self._pins_of([name, torch_name])):
            raise SetupError(
                f"{self.path or self.name}/{name} is missing. Weights must be in safetensors files."
            )
        if folder := self.path:
            local.PinnedFiles(folder, self.weight_files, [pins[0].name])
        else:
            # Versions with the same small files share `folder()`, and must not share their weights.
            folder = self.folder() if self.is_on_hub else self.folder().with_name(digest_of(pins))
            self._fetch(pins, folder)
        return folder if pins[0].name == name else as_safetensors(folder / torch_name, name)

    def _pins_of(self, names: Collection[str]) -> list[Pin]:
        return [pin for pin in self.weight_files if pin.name in names]

    def _shards(self, tensors: Container[str] | None) -> list[str]:
        """The files that the index gives for `tensors`. A checkpoint in one file has none."""
        folder, names = self.folder(), [pin.name for pin in self.weight_files]
        if not is_sharded(names, set(read_index(folder).values())):
            return []
        return weight_files(folder, tensors) or weight_files(folder)

    def _reader(self, names: Sequence[str], shard_reader: "ShardReader | None") -> Files:
        if self.path:
            return local.PinnedFiles(self.path, self.weight_files, names)
        if self.is_on_hub:
            self._fetch(self._pins_of(names), self.folder())
            return Files(self.folder())
        from podline.workers.sources.shards import Fetcher, ShardReader, StoredFiles

        files = {pin.name: object_store.StoredFile.of(self.name, pin) for pin in self.weight_files}
        return StoredFiles(self.name, files, shard_reader or ShardReader(Fetcher()))

    def _fetch(self, pins: Iterable[Pin], folder: Path) -> None:
        if not (absent := [pin for pin in pins if not (folder / pin.name).exists()]):
            return
        if self.is_on_hub:
            hub.download_files(self.name, folder, absent)
        elif self.path is None:
            object_store.download_files(self.name, folder, absent)
        elif not self.path.is_dir():
            raise SetupError(f"The folder {self.path} must be on every host, and isn't on this one.")
        else:
            for pin in absent:
                local.copy_file(self.path, pin, folder / pin.name)
