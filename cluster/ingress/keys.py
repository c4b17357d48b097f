"""Who may come in, and as which tenant."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace

from podline.cluster.config.serve import ServeConfig
from podline.cluster.config.tenants import ADMIN
from podline.runner.errors import SetupError
from podline.workers.config.tenant import DEFAULT, Tenant
from podline.workers.protocol.replica_messages import Refusal


class Keys:
    """Only digests are compared, so the time that it takes tells nothing of a key."""

    def __init__(self, config: ServeConfig) -> None:
        require_key(config)
        config = config.with_keys_from(os.environ)
        keys = set(map(os.fsencode, config.api_key))
        self._own = {_digest(key): DEFAULT if len(keys) == 1 else _tenant_for(key) for key in keys}
        self._admin = config.admin_key and _digest(os.fsencode(config.admin_key))
        # One that has no key of its own stays closed, even if the catalog has lost its tenants.
        self._needs_tenants = bool(config.tenants) and not (keys or config.no_api_key)
        self.tenants: tuple[Tenant, ...] = ()  # those of the config
        self._by_digest, self.restricts_models = self._own, False
        self.follow(config.tenants)

    def follow(self, tenants: tuple[Tenant, ...]) -> bool:
        """Says whether they are new."""
        if self._needs_tenants and not tenants:
            return False
        if tenants == self.tenants:
            self.tenants = tenants  # The next comparison is then one of identities.
            return False
        self.tenants, listed = tenants, {key: each for each in tenants for key in each.key_sha256}
        self._by_digest = listed if tenants else self._own
        self.restricts_models = any(each.models is not None for each in tenants)
        return True

    @property
    def has_admin_key(self) -> bool:
        return bool(self._admin)

    def find(self, offered: bytes) -> Tenant | None:
        if (digest := _digest(offered)) == self._admin:
            return ADMIN
        return self._by_digest.get(digest) if self.tenants or self._own else DEFAULT

    def named(self, name: str) -> Tenant | None:
        """Unless it has no key that gets in."""
        tenants = [ADMIN] * bool(self._admin) + (
            list(self._by_digest.values()) or [DEFAULT] * (not self.tenants)
        )
        return next((each for each in tenants if each.name == name), None)

    def check_key(self, offered: bytes) -> Tenant:
        if (tenant := self.find(offered)) is None:
            raise Refusal("This route needs a valid API key.", status=401)
        return tenant

    def check_admin_key(self, offered: bytes) -> None:
        if self.find(offered) is not ADMIN:
            raise Refusal("This route needs the admin key.", status=401)

    def shows_sums_to(self, tenant: Tenant | None) -> bool:
        """Whether it may see the load, the replicas and the models of the whole server."""
        return not self.tenants or bool(tenant and tenant.monitors)

    def shows_tenants_to(self, tenant: Tenant | None) -> bool:
        """Whether it may see what each tenant does. A lone one has nobody to hide from."""
        return bool(tenant and tenant.monitors) or not (self.tenants or len(self._own) > 1)


def require_key(config: ServeConfig, exposed: Sequence[str] = ()) -> None:
    """No server is open unasked. `exposed` has the addresses at which other machines can reach it."""
    if config.with_keys_from(os.environ).api_key or config.tenants:
        return
    remedy = "Set VLLM_API_KEY where Ray starts"
    if config.require_api_key:
        raise SetupError(f"There is no API key, and require-api-key is set. {remedy}.")
    if exposed and not config.no_api_key:
        raise SetupError(
            f"There is no API key, and Ray Serve listens on {' and '.join(exposed)}. {remedy}, "
            "or let everyone in with `no-api-key: true` (--no-api-key)."
        )


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _tenant_for(key: bytes) -> Tenant:
    """Its name is shown and stored, and a quick hash would help to guess a weak key."""
    tag = hashlib.scrypt(key, salt=b"podline tenant", n=1 << 12, r=8, p=1, dklen=6).hex()
    return replace(DEFAULT, name=f"key-{tag}")
