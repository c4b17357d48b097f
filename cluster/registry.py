"""Where replicas say who they are and how they are doing: a few keys in Ray's key-value store."""

import pickle

from ray.experimental import internal_kv

from podline.cluster.records import Record

_NAMESPACE = b"podline"


class Registry:
    def __init__(self, application: str, fingerprint: str) -> None:
        self._prefix = f"{application}/{fingerprint}/".encode()

    def publish(self, record: Record) -> None:
        internal_kv._internal_kv_put(
            self._prefix + record.id.encode(), pickle.dumps(record), namespace=_NAMESPACE
        )

    def remove(self, record_id: str) -> None:
        internal_kv._internal_kv_del(self._prefix + record_id.encode(), namespace=_NAMESPACE)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)

    def read(self) -> list[Record]:
        keys = sorted(internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE))
        values = (internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys)
        return [pickle.loads(value) for value in values if value]
