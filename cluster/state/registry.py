"""The cluster's shared state, in Ray's key-value store: records, the desired state and the history."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ray.experimental import internal_kv

from podline.cluster.config.pools import Fingerprint
from podline.cluster.state.desired import DesiredState
from podline.cluster.state.history import History
from podline.cluster.state.records import Record
from podline.runner.errors import SetupError
from podline.workers.protocol.codec import VERSION, BadMessage, Codec

_NAMESPACE = b"podline"
_REVISIONS_KEPT = 32
_RECORDS, _DESIRED = Codec[Record](Record), Codec[DesiredState](DesiredState)
_HISTORY = Codec[History](History)
_HEADER = b"podline %d\n" % VERSION

_get = partial(internal_kv._internal_kv_get, namespace=_NAMESPACE)
_put = partial(internal_kv._internal_kv_put, namespace=_NAMESPACE)
_list = partial(internal_kv._internal_kv_list, namespace=_NAMESPACE)
_delete = partial(internal_kv._internal_kv_del, namespace=_NAMESPACE)


class Registry:
    """During an update, two releases may share it. Each sees only the records of its own version."""

    def __init__(self, application: str, fingerprint: Fingerprint) -> None:
        self._application = f"{application}/".encode()
        self._prefix = f"{application}/{fingerprint.limits}/".encode()
        self._records = self._prefix + b"records-%d/" % VERSION
        self._revisions = f"{application}/{fingerprint.model}/orders/".encode()
        self._history = self._prefix + b"history-%d/" % VERSION
        self._last_desired = DesiredState()
        self._last_history = History()

    def publish(self, record: Record) -> None:
        _put(self._records + record.id.encode(), _RECORDS.encode(record))

    def remove(self, record_id: str) -> None:
        _delete(self._records + record_id.encode())

    def clear(self) -> None:
        _delete(self._prefix, del_by_prefix=True)
        self.clear_desired()

    def clear_desired(self) -> None:
        """Forgets the desired state of every model that the application has had, and its history."""
        for key in _list(self._application):
            if any(part in key.removeprefix(self._application) for part in (b"/orders/", b"/history-")):
                _delete(key)

    def read(self) -> list[Record]:
        keys = _list(self._records)
        values = internal_kv.internal_kv_get_gcs_client().internal_kv_multi_get(keys, _NAMESPACE)
        records = []
        for _, value in sorted(values.items()):
            with contextlib.suppress(BadMessage):  # One damaged record must not hide the others.
                records.append(_RECORDS.decode(value))
        return records

    def require_own_release(self) -> None:
        """An upgrade in place would otherwise serve the first weights again, and look healthy."""
        for key in _list(self._application):
            if b"/orders/" in key and (stored := _get(key)):
                _read_desired(stored)

    def desired(self) -> DesiredState:
        self._last_desired = desired = _latest(self._revisions, self._last_desired, _read_desired)
        return desired

    def amend(self, change: Callable[[DesiredState], DesiredState]) -> DesiredState:
        return _amend(self._revisions, self.desired, change, lambda each: _HEADER + _DESIRED.encode(each))

    def history(self) -> History:
        self._last_history = history = _latest(self._history, self._last_history, _HISTORY.decode)
        return history

    def amend_history(self, change: Callable[[History], History]) -> History:
        return _amend(self._history, self.history, change, _HISTORY.encode)


def _latest[Value: (DesiredState, History)](
    prefix: bytes, known: Value, decode: Callable[[bytes], Value]
) -> Value:
    if not (keys := _list(prefix)):
        return type(known)()
    return known if max(keys) == _key(prefix, known.revision) else decode(_get(max(keys)))


def _amend[Value: (DesiredState, History)](
    prefix: bytes,
    read: Callable[[], Value],
    change: Callable[[Value], Value],
    encode: Callable[[Value], bytes],
) -> Value:
    """The store can't compare and swap, but it lets only one writer create a revision's key.

    The others apply their change again, to what that one wrote.
    """
    while (changed := change(current := read())) != current:
        changed = replace(changed, revision=current.revision + 1)
        taken = _put(_key(prefix, changed.revision), encode(changed), overwrite=False)
        if not taken:
            if (old := changed.revision - _REVISIONS_KEPT) > 0:
                _delete(_key(prefix, old))
            return changed
    return current


def _key(prefix: bytes, revision: int) -> bytes:
    return prefix + b"%012d" % revision


def _read_desired(stored: bytes) -> DesiredState:
    """A state of another version can't be read, and to ignore it would undo what administrators loaded."""
    if not stored.startswith(_HEADER):
        raise SetupError(
            "Another release of Podline has loaded adapters or weights into this application. "
            "Delete the application, deploy it again, and load them anew."
        )
    return _DESIRED.decode(stored.removeprefix(_HEADER))
