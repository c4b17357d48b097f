"""The changes that a model's listing goes through: it is aimed, its old revisions close, and they go."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from podline.cluster.control.scaling import carried_over
from podline.cluster.state.catalog import Listing, Outline


def aimed_at(listing: Listing, target: Outline | None, needs_proof: bool) -> Listing:
    """With `needs_proof`, even a pool that may be empty has to show one ready replica of a new build."""
    if target is None:
        return replace(listing, target=None, quota={})
    current = listing.wanted[listing.outline.build] if listing.outline else {}
    sizes = carried_over(listing.wanted.get(target.build, current), target)
    if listing.open_builds == {
        target.build
    }:  # Nothing is replaced, so it awaits no chips that load asks for.
        quota = {role: pool.least for role, pool in target.pools.items()}
    else:
        least = int(needs_proof and target.build not in listing.open_builds)
        quota = {role: max(size, least) for role, size in sizes.items()}
    return replace(
        listing,
        revisions=listing.revisions | {target.number: target},
        target=target.number,
        wanted=listing.wanted | {target.build: sizes},
        quota=quota,
        finishing={build: end for build, end in listing.finishing.items() if build != target.build},
    )


def closed(listing: Listing, numbers: Iterable[int], serial: int, now: float) -> Listing:
    """These revisions take no new calls. `serial` is that of the catalog that will say so."""
    if not (numbers := set(numbers).intersection(listing.open)):
        return listing
    still_open = tuple(number for number in listing.open if number not in numbers)
    staying = {listing.revisions[number].build for number in (*still_open, listing.target) if number}
    outlines = (listing.revisions[number] for number in sorted(numbers))
    finishing = {each.build: now + each.finish_timeout for each in outlines if each.build not in staying}
    return replace(listing, open=still_open, closed_in=serial, finishing=listing.finishing | finishing)


def without_unused(listing: Listing, running: Collection[str], settled: Outline | None) -> Listing:
    """An old revision stays while its build is `running`, since ingresses link only to listed ones.

    While none is open the settled one stays too, so that after an undo its front ends take calls at once.
    """
    used = {number for number in (*listing.open, listing.target) if number}
    builds = {*running, *listing.finishing} - {listing.revisions[number].build for number in used}
    if settled and listing.quota is not None and not listing.open:
        used.add(settled.number)
    revisions = {n: each for n, each in listing.revisions.items() if n in used or each.build in builds}
    if len(revisions) == len(listing.revisions):
        return listing
    wanted = {each.build: listing.wanted[each.build] for each in revisions.values()}
    return replace(listing, revisions=revisions, wanted=wanted)
