"""The cluster's shared state, in Ray's key-value store. All of it is rebuilt after a restart."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

from ray.experimental import internal_kv

from podline.cluster.config.revision import Recipe
from podline.cluster.state.catalog import Catalog, Listing, Rollout, RolloutState, StoredConfig
from podline.cluster.state.desired import DesiredState
from podline.cluster.state.history import History
from podline.cluster.state.records import Record
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.codec import VERSION, BadMessage, Codec

_NAMESPACE = b"podline"
_SERIALS_KEPT = 32
_RECORDS, _RECIPES = Codec[Record](Record), Codec[Recipe](Recipe)
_CODECS = {kind: Codec[Any](kind) for kind in (Catalog, DesiredState, History)}

_get = partial(internal_kv._internal_kv_get, namespace=_NAMESPACE)
_put = partial(internal_kv._internal_kv_put, namespace=_NAMESPACE)
_list = partial(internal_kv._internal_kv_list, namespace=_NAMESPACE)
_delete = partial(internal_kv._internal_kv_del, namespace=_NAMESPACE)


def _get_all(keys: list[bytes]) -> dict[bytes, bytes]:
    return internal_kv.internal_kv_get_gcs_client().internal_kv_multi_get(keys, _NAMESPACE)


def _part(name: str) -> bytes:
    return quote(name, safe="").encode() + b"/"


class Cell[Value: (Catalog, DesiredState, History)]:
    """A value that several processes change. Each change has the next serial, and a key of its own."""

    def __init__(self, prefix: bytes, kind: type[Value]) -> None:
        self._prefix = prefix
        self.value: Value = kind()  # as last read

    def read(self) -> Value:
        known = self.value
        if not (keys := _list(self._prefix)):
            known = type(known)()
        elif max(keys) != self.key(known.serial):
            known = _CODECS[type(known)].decode(_get(max(keys)))
        self.value = known
        return known

    def amend(self, change: Callable[[Value], Value]) -> Value:
        """The store can't compare and swap, but it lets only one writer create a key.

        The others apply their change again, to what that one wrote.
        """
        while (changed := change(current := self.read())) != current:
            changed = replace(changed, serial=current.serial + 1)
            if not _put(self.key(changed.serial), _CODECS[type(changed)].encode(changed), overwrite=False):
                if (old := changed.serial - _SERIALS_KEPT) > 0:
                    _delete(self.key(old))
                self.value = changed
                return changed
        return current

    def key(self, serial: int) -> bytes:
        return self._prefix + b"%012d" % serial


def refresh(cells: Iterable[Cell[Any]]) -> None:
    """In one call, unless some have changed. It misses one that is far behind, which `read` doesn't."""
    awaited = {cell.key(cell.value.serial + 1): cell for cell in cells}
    for key in _get_all(list(awaited)):
        awaited[key].read()


class Registry:
    """Releases that speak different versions of the protocol see nothing of each other's."""

    def __init__(self, application: str) -> None:
        self.application = application
        self._prefix = _part(application) + b"%d/" % VERSION
        self._records = self._prefix + b"records/"
        self._decoded: dict[bytes, Record] = {}  # Most records are as they were at the last read.
        self.catalog = Cell(self._prefix + b"catalog/", Catalog)

    def desired(self, model: str) -> Cell[DesiredState]:
        return Cell(self._of(model) + b"desired/", DesiredState)

    def history(self, model: str) -> Cell[History]:
        return Cell(self._of(model) + b"history/", History)

    def put_recipe(self, recipe: Recipe) -> None:
        _put(self._recipe_key(recipe.name, recipe.number), _RECIPES.encode(recipe))

    def list_fixed(self, recipes: Sequence[Recipe], tenants: tuple[Tenant, ...] = ()) -> None:
        """For a server with no controller, whose replicas are started by hand."""
        config = StoredConfig(1, None, list(recipes), tenants).outlined()
        listings = {name: Listing({each.number: each}, each.number) for name, each in config.models.items()}
        for recipe in recipes:
            self.put_recipe(recipe)
        rollout = Rollout(config, RolloutState.DONE)
        self.catalog.amend(lambda now: replace(now, settled=config, rollout=rollout, listings=listings))

    def recipe(self, model: str, number: int) -> Recipe:
        return _RECIPES.decode(_get(self._recipe_key(model, number)))

    def remove_recipe(self, model: str, number: int) -> None:
        _delete(self._recipe_key(model, number))

    def publish(self, record: Record) -> None:
        _put(self._record_key(record), _RECORDS.encode(record))

    def remove(self, record: Record) -> None:
        _delete(self._record_key(record))

    def read(self, model: str | None = None) -> list[Record]:
        """All records, or those of one model's replicas."""
        keys, known = _list(self._records + (b"" if model is None else _part(model))), self._decoded
        decoded = {}
        for _, value in sorted(_get_all(keys).items()):
            with contextlib.suppress(BadMessage):  # One damaged record must not hide the others.
                decoded[value] = known.get(value) or _RECORDS.decode(value)
        self._decoded = decoded
        return list(decoded.values())

    def ingresses_of(self, version: int) -> dict[bytes, bytes]:
        """Another version's records can't be read, but they keep changing while their processes live."""
        return _get_all(_list(_part(self.application) + b"%d/records//" % version))

    def other_versions(self) -> set[int]:
        """Of the protocol, whose releases have a catalog here too."""
        keys = (key.split(b"/") for key in _list(_part(self.application)))
        return {int(parts[1]) for parts in keys if parts[2:3] == [b"catalog"]} - {VERSION}

    def has_tunings_without_database(self) -> bool:
        """Podline 0.1.0 kept adapters and weights only here."""
        keys = (key.split(b"/") for key in _list(_part(self.application)))
        return any(parts[2:3] == [b"orders"] for parts in keys)

    def clear(self, version: int | None = None) -> None:
        _delete(_part(self.application) + (b"%d/" % version if version else b""), del_by_prefix=True)

    def _of(self, model: str) -> bytes:
        return self._prefix + b"models/" + _part(model)

    def _recipe_key(self, model: str, number: int) -> bytes:
        return self._of(model) + b"recipes/%d" % number

    def _record_key(self, record: Record) -> bytes:
        return self._records + _part(record.model) + record.id.encode()
