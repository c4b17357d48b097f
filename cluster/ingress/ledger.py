"""Brings an ingress's counts of usage into the database, and reads everyone's back.

It sends its totals for each day, and not what they have gained, so a row that arrives twice counts once.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, date, datetime, timedelta

from podline.cluster.routing.shares import Account, Shares
from podline.cluster.state.calls import ReadUsage, Reply, ToController, WriteUsage
from podline.cluster.state.usage import UsageRow
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

RECENT_DAYS = 30
_SAVE_SECONDS = 3
_RECENT_SECONDS = 10  # Any key can ask for these, and must not be able to keep the database busy.

_Counts = tuple[int, ...]
_NOTHING = 0, 0, 0, 0


def today() -> date:
    return datetime.now(UTC).date()


class Ledger:
    def __init__(
        self,
        ingress_id: str,
        models: Callable[[], Mapping[Shares, str]],
        ask_controller: Callable[[ToController], Awaitable[Reply]],
    ) -> None:
        self._id, self._models, self._ask_controller = ingress_id, models, ask_controller
        self._booked: dict[Shares, tuple[str, dict[Account, _Counts]]] = {}  # with the model's name
        self._rows: dict[tuple[str, str, str], UsageRow] = {}
        self._unsaved: dict[tuple[str, str, str], UsageRow] = {}
        self._saving, self._reading = asyncio.Lock(), asyncio.Lock()
        self._recent: tuple[UsageRow, ...] | Refusal = ()
        self._save_at = self._read_at = 0.0
        self._has_failed = False

    def owes_rows(self) -> bool:
        """It doesn't hold up a stop for a database that is away."""
        self._book()
        return bool(self._unsaved) and not self._has_failed

    async def keep_up(self, is_urgent: bool) -> None:
        for shares, name in self._models().items():
            self._booked.setdefault(shares, (name, {}))
        if is_urgent or time.monotonic() >= self._save_at:
            self._save_at = time.monotonic() + _SAVE_SECONDS
            await self.save()

    async def save(self) -> None:
        """What the database doesn't take is kept for the next time."""
        self._book()
        async with self._saving:
            if not (sent := dict(self._unsaved)):
                return
            try:
                await self._ask_controller(WriteUsage(self._id, tuple(sent.values())))
            except Refusal as refusal:
                if not self._has_failed:
                    logger.warning("Usage is kept in this ingress until it can be stored: %s", refusal)
                self._has_failed = True
                return
        self._has_failed, day = False, today().isoformat()
        self._unsaved = {key: row for key, row in self._unsaved.items() if row is not sent.get(key)}
        # Yesterday's stay too, in case the clock is set back over midnight.
        earliest = (date.fromisoformat(day) - timedelta(1)).isoformat()
        self._rows = {key: row for key, row in self._rows.items() if row.day >= earliest}

    async def read(self, first: date, last: date, by_model: bool = True) -> tuple[UsageRow, ...]:
        if not self._has_failed:
            await self.save()
        return (await self._ask_controller(ReadUsage(first.isoformat(), last.isoformat(), by_model))).usage

    async def recent(self) -> tuple[UsageRow, ...]:
        """Summed over the models, so that it stays small."""
        async with self._reading:
            if time.monotonic() >= self._read_at:
                try:
                    self._recent = await self.read(
                        today() - timedelta(RECENT_DAYS - 1), today(), by_model=False
                    )
                except Refusal:  # Its cause names the database, which is no tenant's business.
                    self._recent = Refusal("Usage can't be read at the moment.", status=503)
                self._read_at = time.monotonic() + _RECENT_SECONDS
        if isinstance(self._recent, Refusal):
            raise self._recent.with_traceback(None)
        return self._recent

    def _book(self) -> None:
        """A model that has been removed is looked at one last time."""
        served, day = self._models(), today().isoformat()
        known = {shares: (name, dict[Account, _Counts]()) for shares, name in served.items()} | self._booked
        for shares, (model, booked) in known.items():
            for tenant, account in shares.accounts.items():
                if (counts := account.usage.counts()) != (before := booked.get(account, _NOTHING)):
                    booked[account], key = counts, (tenant, model, day)
                    sums = zip(self._rows.get(key, UsageRow(*key))[3:], counts, before, strict=True)
                    row = UsageRow(*key, *(total + new - old for total, new, old in sums))
                    self._rows[key] = self._unsaved[key] = row
        self._booked = {shares: known[shares] for shares in served}
