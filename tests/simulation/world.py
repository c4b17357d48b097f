"""The clock, processes that can stand still, and links that can be slow or cut."""

import heapq
import itertools
import math
import random

PERIOD = 0.5  # of statuses and ticks
FAILURE_TIMEOUT = 3


class World:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.now = 1.0
        self.records = {}
        self._events = []
        self._order = itertools.count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def run_until(self, end):
        events = self._events
        while events and events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = end


class Process:
    def __init__(self, world):
        self.world = world
        self.awake_from = 0.0
        self.is_dead = False
        self._missed = []

    def later(self, seconds, action, *arguments):
        self.world.after(seconds, self.run, action, arguments, False)

    def run(self, action, arguments, is_message):
        if self.is_dead:
            return
        if self.world.now < self.awake_from or self._missed:
            self._missed.append((is_message, action, arguments))
        else:
            action(*arguments)

    def stall(self, seconds):
        self.awake_from = max(self.awake_from, self.world.now + seconds)
        self.world.at(self.awake_from, self._wake)

    def _wake(self):
        """Timers go before messages, which is the order in which a process would misjudge silence."""
        if self.world.now >= self.awake_from:
            missed, self._missed = self._missed, []
            for is_message, action, arguments in sorted(missed, key=lambda each: each[0]):
                self.run(action, arguments, is_message)


class Link:
    """Between one ingress and one epoch of a replica. Each direction keeps its order."""

    def __init__(self, world, ingress, replica):
        self.world, self.ingress, self.replica = world, ingress, replica
        self.latency = world.dice.uniform(0.0002, 0.003)
        self.served = self.handle = None  # its model and its replica, as the ingress knows them
        self.heard_by_replica = self.calm_from = world.now
        self.is_cut = False
        self.broken_by = None  # the poisonous prompt, or the fault, that ended it
        self._slow_until = self._delay = 0.0
        self._arrivals = {ingress: 0.0, replica: 0.0}

    def to_replica(self, message):
        self._send(self.replica, message)

    def to_ingress(self, message):
        self._send(self.ingress, message)

    def slow_down(self, delay, seconds):
        self._delay, self._slow_until = delay, self.world.now + seconds
        self.calm_from = max(self.calm_from, self._slow_until + delay)

    def cut(self):
        self.is_cut, self.calm_from = True, math.inf

    def _send(self, receiver, message):
        """None stands for the connection's end."""
        if not self.is_cut:
            now = self.world.now
            arrival = max(
                now + self.latency + self._delay * (now < self._slow_until), self._arrivals[receiver]
            )
            self._arrivals[receiver] = arrival
            self.world.at(arrival, receiver.run, receiver.receive, (self, message), True)
