"""Ends what is left of a release with another protocol, whose replicas only its own ingresses can reach."""

import logging

from podline.cluster.control.fleet import Fleet, Pulses
from podline.cluster.state.registry import Registry

logger = logging.getLogger("ray.serve")

_LOOK_SECONDS, _SILENT_LOOKS = 5, 5


class OtherReleases:
    """Serve stops their ingresses once ours are ready, and those first finish their streams."""

    def __init__(self, registry: Registry, fleet: Fleet) -> None:
        self._registry, self._fleet = registry, fleet
        self._pulses, self._due = Pulses(), 0.0

    def look(self, now: float) -> None:
        if now < self._due:
            return
        self._due, versions = now + _LOOK_SECONDS, self._registry.other_versions()
        self._pulses.hear({version: self._registry.ingresses_of(version) for version in versions}, now)
        for version in versions:
            if self._pulses.silence_of(version) >= _SILENT_LOOKS:  # A look counts for a second.
                logger.info("Ending the replicas of the release with protocol %d", version)
                self._fleet.kill_all(version)
                self._registry.clear(version)  # or a return to that release would take it for current
