"""What tenants have used. It holds counts and names, and nothing of any request."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(slots=True)
class Usage:
    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0  # of the input
    output_tokens: int = 0

    def counts(self) -> tuple[int, int, int, int]:
        return self.requests, self.input_tokens, self.cached_tokens, self.output_tokens


class UsageRow(NamedTuple):
    tenant: str
    model: str
    day: str  # in UTC, as 2027-01-31
    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
