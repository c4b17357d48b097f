"""A tenant: whoever holds one of its keys. Requests are limited, shared out, cached and counted by it."""

from dataclasses import dataclass, replace
from typing import Self

BATCH_PRIORITY = 2**63  # of a batch's lines. It is less urgent than any that a client can ask for.


@dataclass(frozen=True)
class Tenant:
    name: str
    key_sha256: tuple[str, ...] = ()
    weight: float = 1.0
    tokens_per_minute: int | None = None
    models: tuple[str, ...] | None = None  # the names that its requests may give. None allows all.
    highest_priority: int | None = 0  # the lowest number that it may ask for. None allows any.
    cache_scope: str | None = None  # Tenants with the same one share cached prefixes. None is its name.
    monitors: bool = False  # It may see what all tenants do.

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def in_a_batch(self) -> Self:
        return replace(self, highest_priority=BATCH_PRIORITY)

    @property
    def is_in_a_batch(self) -> bool:
        return self.highest_priority == BATCH_PRIORITY

    def priority_for(self, wanted: int) -> int:
        """A request that names none asks for 0, which may be more than its tenant is allowed."""
        return wanted if self.highest_priority is None else max(wanted, self.highest_priority)


# The one user of a server that has at most one key.
DEFAULT = Tenant("default", highest_priority=None)
