"""The cluster's shared state, in Ray's key-value store: everyone's records, and the desired state."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ray.experimental import internal_kv

from podline.cluster.config.pools import Fingerprint
from podline.cluster.state.desired import DesiredState
from podline.cluster.state.records import Record
from podline.runner.errors import SetupError
from podline.workers.protocol.codec import VERSION, BadMessage, Codec

_NAMESPACE = b"podline"
_REVISIONS_KEPT = 32
_RECORDS, _DESIRED = Codec[Record](Record), Codec[DesiredState](DesiredState)
_HEADER = b"podline %d\n" % VERSION


class Registry:
    """During an update, two releases may share it. Each sees only the records of its own version."""

    def __init__(self, application: str, fingerprint: Fingerprint) -> None:
        self._prefix = f"{application}/{fingerprint.limits}/".encode()
        self._records = self._prefix + b"records-%d/" % VERSION
        self._revisions = f"{application}/{fingerprint.model}/orders/".encode()
        self._last_desired, self._knows_other_releases = DesiredState(), False

    def publish(self, record: Record) -> None:
        internal_kv._internal_kv_put(
            self._records + record.id.encode(), _RECORDS.encode(record), namespace=_NAMESPACE
        )

    def remove(self, record_id: str) -> None:
        internal_kv._internal_kv_del(self._records + record_id.encode(), namespace=_NAMESPACE)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)
        self.clear_desired()

    def clear_desired(self) -> None:
        internal_kv._internal_kv_del(self._revisions, del_by_prefix=True, namespace=_NAMESPACE)

    def read(self) -> list[Record]:
        keys = internal_kv._internal_kv_list(self._records, namespace=_NAMESPACE)
        values = internal_kv.internal_kv_get_gcs_client().internal_kv_multi_get(keys, _NAMESPACE)
        records = []
        for _, value in sorted(values.items()):
            with contextlib.suppress(BadMessage):  # One damaged record must not hide the others.
                records.append(_RECORDS.decode(value))
        return records

    def desired(self) -> DesiredState:
        desired = self._last_desired
        keys = internal_kv._internal_kv_list(self._revisions, namespace=_NAMESPACE)
        if not (keys or self._knows_other_releases):  # The first kept it beside its records.
            keys = internal_kv._internal_kv_list(self._prefix + b"orders/", namespace=_NAMESPACE)
            self._knows_other_releases = not keys
        if not keys:
            return DesiredState()
        if (latest := max(keys)) != self._key(desired.revision):
            desired = _read_desired(internal_kv._internal_kv_get(latest, namespace=_NAMESPACE))
            self._last_desired = desired
        return desired

    def amend(self, change: Callable[[DesiredState], DesiredState]) -> DesiredState:
        """The store can't compare and swap, but it lets only one writer create a revision's key.

        The others apply their change again, to what that one wrote.
        """
        while (changed := change(desired := self.desired())) != desired:
            changed = replace(changed, revision=desired.revision + 1)
            key, value = self._key(changed.revision), _HEADER + _DESIRED.encode(changed)
            taken = internal_kv._internal_kv_put(key, value, overwrite=False, namespace=_NAMESPACE)
            if not taken:
                if (old := changed.revision - _REVISIONS_KEPT) > 0:
                    internal_kv._internal_kv_del(self._key(old), namespace=_NAMESPACE)
                return changed
        return desired

    def _key(self, revision: int) -> bytes:
        return self._revisions + b"%012d" % revision


def _read_desired(stored: bytes) -> DesiredState:
    """To start without it would silently undo what administrators have loaded."""
    if not stored.startswith(_HEADER):
        raise SetupError(
            "Another release of Podline has loaded adapters or weights into this application. "
            "Delete the application, deploy it again, and load them anew."
        )
    return _DESIRED.decode(stored.removeprefix(_HEADER))
