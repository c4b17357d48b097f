"""The cluster's shared state, in Ray's key-value store: everyone's records, and the standing orders."""

import pickle
from collections.abc import Callable
from dataclasses import replace

from ray.experimental import internal_kv

from podline.cluster.state.desired import Orders
from podline.cluster.state.records import Record

_NAMESPACE = b"podline"
_REVISIONS_KEPT = 32


class Registry:
    def __init__(self, application: str, fingerprint: str) -> None:
        self._prefix = f"{application}/{fingerprint}/".encode()
        self._records, self._revisions = self._prefix + b"records/", self._prefix + b"orders/"
        self._last_orders = Orders()

    def publish(self, record: Record) -> None:
        internal_kv._internal_kv_put(
            self._records + record.id.encode(), pickle.dumps(record), namespace=_NAMESPACE
        )

    def remove(self, record_id: str) -> None:
        internal_kv._internal_kv_del(self._records + record_id.encode(), namespace=_NAMESPACE)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)

    def clear_orders(self) -> None:
        internal_kv._internal_kv_del(self._revisions, del_by_prefix=True, namespace=_NAMESPACE)

    def read(self) -> list[Record]:
        keys = sorted(internal_kv._internal_kv_list(self._records, namespace=_NAMESPACE))
        values = (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys)
        return [pickle.loads(value) for value in values if value]

    def orders(self) -> Orders:
        keys, orders = internal_kv._internal_kv_list(self._revisions, namespace=_NAMESPACE), self._last_orders
        if not keys:
            return Orders()
        if (latest := max(keys)) != self._key(orders.revision):
            orders = pickle.loads(internal_kv._internal_kv_get(latest, namespace=_NAMESPACE))
            self._last_orders = orders
        return orders

    def amend(self, change: Callable[[Orders], Orders]) -> Orders:
        """The store can't compare and swap, but it lets only one writer create a revision's key.

        The others apply their change again, to what that one wrote.
        """
        while (changed := change(orders := self.orders())) != orders:
            changed = replace(changed, revision=orders.revision + 1)
            key, value = self._key(changed.revision), pickle.dumps(changed)
            taken = internal_kv._internal_kv_put(key, value, overwrite=False, namespace=_NAMESPACE)
            if not taken:
                if (old := changed.revision - _REVISIONS_KEPT) > 0:
                    internal_kv._internal_kv_del(self._key(old), namespace=_NAMESPACE)
                return changed
        return orders

    def _key(self, revision: int) -> bytes:
        return self._revisions + b"%012d" % revision
