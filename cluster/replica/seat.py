"""A replica's one trial seat, for a request that is suspected of crashing replicas. Ingresses take turns."""

from collections.abc import Callable

from podline.workers.protocol.replica_messages import SeatGranted


class Seat:
    def __init__(self, send: Callable[[int, SeatGranted], None]) -> None:
        self._send = send
        self.claims: list[int] = []  # The first of these clients has it.

    def claim(self, client: int) -> None:
        self.claims.append(client)
        if len(self.claims) == 1:
            self._send(client, SeatGranted())

    def free(self, client: int) -> None:
        """Also withdraws a claim that still waits."""
        if client in self.claims:
            had_it = self.claims[0] == client
            self.claims.remove(client)
            if had_it and self.claims:
                self._send(self.claims[0], SeatGranted())
