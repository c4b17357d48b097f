"""The cluster's shared state, in Ray's key-value store: everyone's records, and the desired state."""

import pickle
from collections.abc import Callable
from dataclasses import replace

from ray.experimental import internal_kv

from podline.cluster.state.desired import DesiredState
from podline.cluster.state.records import Record

_NAMESPACE = b"podline"
_REVISIONS_KEPT = 32


class Registry:
    def __init__(self, application: str, fingerprint: str) -> None:
        self._prefix = f"{application}/{fingerprint}/".encode()
        self._records, self._revisions = self._prefix + b"records/", self._prefix + b"orders/"
        self._last_desired = DesiredState()

    def publish(self, record: Record) -> None:
        internal_kv._internal_kv_put(
            self._records + record.id.encode(), pickle.dumps(record), namespace=_NAMESPACE
        )

    def remove(self, record_id: str) -> None:
        internal_kv._internal_kv_del(self._records + record_id.encode(), namespace=_NAMESPACE)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)

    def clear_desired(self) -> None:
        internal_kv._internal_kv_del(self._revisions, del_by_prefix=True, namespace=_NAMESPACE)

    def read(self) -> list[Record]:
        keys = sorted(internal_kv._internal_kv_list(self._records, namespace=_NAMESPACE))
        values = (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys)
        return [pickle.loads(value) for value in values if value]

    def desired(self) -> DesiredState:
        keys, desired = (
            internal_kv._internal_kv_list(self._revisions, namespace=_NAMESPACE),
            self._last_desired,
        )
        if not keys:
            return DesiredState()
        if (latest := max(keys)) != self._key(desired.revision):
            desired = pickle.loads(internal_kv._internal_kv_get(latest, namespace=_NAMESPACE))
            self._last_desired = desired
        return desired

    def amend(self, change: Callable[[DesiredState], DesiredState]) -> DesiredState:
        """The store can't compare and swap, but it lets only one writer create a revision's key.

        The others apply their change again, to what that one wrote.
        """
        while (changed := change(desired := self.desired())) != desired:
            changed = replace(changed, revision=desired.revision + 1)
            key, value = self._key(changed.revision), pickle.dumps(changed)
            taken = internal_kv._internal_kv_put(key, value, overwrite=False, namespace=_NAMESPACE)
            if not taken:
                if (old := changed.revision - _REVISIONS_KEPT) > 0:
                    internal_kv._internal_kv_del(self._key(old), namespace=_NAMESPACE)
                return changed
        return desired

    def _key(self, revision: int) -> bytes:
        return self._revisions + b"%012d" % revision
