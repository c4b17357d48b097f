"""Who may come in."""

import hmac
import os

from podline.cluster.config.serve import ServeConfig
from podline.runner.errors import SetupError
from podline.workers.protocol.replica_messages import Refusal


class Keys:
    def __init__(self, config: ServeConfig) -> None:
        config = config.with_keys_from(os.environ)
        if config.require_api_key and not config.api_key:
            raise SetupError(
                "There is no API key, and require-api-key is set. Set VLLM_API_KEY where Ray starts."
            )
        self._keys = [os.fsencode(key) for key in config.api_key]
        self._admin_key = os.fsencode(config.admin_key or "")

    @property
    def has_admin_key(self) -> bool:
        return bool(self._admin_key)

    def check_key(self, offered: bytes) -> None:
        if self._keys and not _is_among(offered, [*self._keys, self._admin_key]):
            raise Refusal("This route needs a valid API key.", status=401)

    def check_admin_key(self, offered: bytes) -> None:
        if not _is_among(offered, [self._admin_key]):
            raise Refusal("This route needs the admin key.", status=401)


def _is_among(offered: bytes, keys: list[bytes]) -> bool:
    return any(key and hmac.compare_digest(offered, key) for key in keys)
