"""The config's `tenants`: what they may say, and how a change to them is put in words."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from podline.workers.config.tenant import Tenant

MOST_TENANTS = 1000
ADMIN = Tenant("admin", highest_priority=None, monitors=True)


def _plain(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@:/-]{0,63}", name):
        raise ValueError("it must be up to 64 letters, digits and marks of _.@:/-")
    return name


_Name = Annotated[str, AfterValidator(_plain)]


class TenantEntry(BaseModel):
    """A tenant as it is written."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    name: _Name
    key_sha256: tuple[str, ...] = Field(max_length=32)
    weight: float = Field(1.0, ge=0.001, le=1e6)
    tokens_per_minute: int | None = Field(None, ge=1, le=10**15)
    models: tuple[str, ...] | None = Field(None, max_length=1024)
    highest_priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_scope: _Name | None = None
    monitors: bool = False

    @field_validator("key_sha256", "models", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("key_sha256")
    @classmethod
    def _check_digests(cls, digests: tuple[str, ...]) -> tuple[str, ...]:
        """The message quotes nothing, since what stands here by mistake is most often the key itself."""
        digests = tuple(dict.fromkeys(each.strip().lower() for each in digests))
        if not all(re.fullmatch("[0-9a-f]{64}", each) for each in digests):
            raise ValueError('each must be the 64 hex digits of `printf %s "$KEY" | sha256sum`')
        if any(each.startswith(("e3b0c44298fc1c14", "01ba4719c80b6fe9")) for each in digests):
            raise ValueError("one is the digest of an empty key")
        return digests

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name == ADMIN.name:
            raise ValueError("that is the name of the admin key")
        return name


def require_distinct(tenants: Sequence[Tenant]) -> None:
    if repeated := [name for name, count in Counter(each.name for each in tenants).items() if count > 1]:
        raise ValueError(f"Two of `tenants` are named {repeated[0]!r}.")
    owners: dict[str, str] = {}
    for tenant in tenants:
        for key in tenant.key_sha256:
            if (owner := owners.setdefault(key, tenant.name)) != tenant.name:
                raise ValueError(f"The tenants {owner!r} and {tenant.name!r} have the same key.")


def as_written(tenant: Tenant) -> dict[str, Any]:
    """Its keys that aren't at their defaults. The database keeps this, and every later release reads it."""
    plain = asdict(Tenant(""))
    own = {name: value for name, value in asdict(tenant).items() if value != plain[name]}
    own["key_sha256"] = tenant.key_sha256
    return {name.replace("_", "-"): list(each) if type(each) is tuple else each for name, each in own.items()}


def describe_tenant_changes(old: Sequence[Tenant], new: Sequence[Tenant]) -> Iterator[str]:
    if new and not old:
        yield "only the keys of `tenants` and the admin key are taken from now on, also for /metrics"
    if old and not new:
        yield "there are no more `tenants`, so the server's own API keys hold again, or none if it has none"
    before = {each.name: each for each in old}
    for tenant in new:
        earlier = before.pop(tenant.name, None)
        news = _differences(earlier, tenant) if earlier else ["is added"]
        yield from (f"tenant {tenant.name}: {line}" for line in news)
    yield from (f"tenant {name}: is removed, and its keys are revoked" for name in before)


def _differences(old: Tenant, new: Tenant) -> Iterator[str]:
    yield from (f"key {key[:8]}… is added" for key in new.key_sha256 if key not in old.key_sha256)
    yield from (f"key {key[:8]}… is revoked" for key in old.key_sha256 if key not in new.key_sha256)
    for name, before in asdict(old).items():
        if name != "key_sha256" and before != (after := getattr(new, name)):
            yield f"{name.replace('_', '-')} goes from {_shown(before)} to {_shown(after)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else f"[{', '.join(value)}]" if isinstance(value, tuple) else str(value)
