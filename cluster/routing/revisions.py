"""A model's revisions at one ingress, and whose replicas can run whose requests.

A request belongs to the revision whose front end took it in. It runs on that one's replicas, or on those of
any revision that covers it, so a stream crosses a change of layout as it crosses the loss of a replica.
"""

from collections.abc import Iterable, Mapping

from podline.cluster.config.revision import Revision
from podline.cluster.state.catalog import Listing
from podline.workers.config.replica_spec import Role

Pool = tuple[str, Role | None]  # with its build


class Revisions:
    def __init__(self, first: Revision) -> None:
        self._learn({first.number: first})
        self._target: Revision | None = first
        self.lead = first  # whose settings hold for the model as a whole
        self.open = [first.number]
        self.is_rolling = False
        self.stranded: set[int] = set()  # No replica that could run their requests is left, or will come.

    def follow(self, listing: Listing, known: Mapping[int, Revision]) -> None:
        self._learn(known)
        self._target = known.get(listing.target or 0)
        self.open = [number for number in listing.open or [listing.target or 0] if number in known]
        self.lead = self._target or known[self.open[-1] if self.open else max(known)]
        self.is_rolling = listing.quota is not None and listing.has_started
        listed = {outline.build for outline in listing.revisions.values()}
        self.stranded = {number for number in known if listed.isdisjoint(self._builds_for(number))}

    def _learn(self, known: Mapping[int, Revision]) -> None:
        self.known = dict(known)
        self.by_build = {each.build: each for _, each in sorted(known.items())}
        self.suiting: dict[int, set[Pool]] = {
            number: {(own.build, Role.PREFILL)}
            | {(each.build, each.pools.generating.role) for each in known.values() if each.covers(own)}
            for number, own in known.items()
        }

    def _builds_for(self, number: int) -> set[str]:
        return {build for build, _ in self.suiting[number]}

    def holds(self, with_calls: Iterable[int]) -> frozenset[str]:
        """The builds that must stay for the calls of these revisions, since the target's can't run them."""
        needs = map(self._builds_for, with_calls)
        return frozenset().union(
            *(each for each in needs if not (self._target and self._target.build in each))
        )

    @property
    def may_idle(self) -> bool:
        """With no replica the model is then not down, and a request wakes it."""
        pools = (self.known[number].pools for number in self.open)
        return any(not each.scales[each.generating.role].least for each in pools)
