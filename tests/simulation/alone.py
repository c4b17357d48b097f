"""One replica with no router before it, for the tests of the scheduler."""

import itertools
from collections import Counter

from podline.workers.config.replica_spec import line_up
from podline.workers.protocol import replica_messages as messages
from podline.workers.protocol.work import COUNT, NUMBER, Figures, Outputs
from podline.workers.scheduler.scheduler import Connected
from simulation.copies import Network
from simulation.engine import Engine
from simulation.model import INVALID, Answer
from simulation.world import World


class Ask(Answer):
    """An answer, with what else its client knows of it."""

    def __init__(self, number, client, work, max_model_len, sent_in):
        super().__init__(work, max_model_len)
        self.number, self.id, self.client = number, str(number), client
        self.sent_in = sent_in  # the number of steps that had finished by then
        self.first_output_in = self.outcome = None

    @property
    def steps_to_first_output(self):
        """With the steps that were already in flight when it came."""
        return self.first_output_in - self.sent_in


class Alone(Engine):
    def __init__(self, spec, pages, seed=0, clients=1, **options):
        super().__init__(World(seed), Network(), "", *line_up(spec), pages, **options)
        self.open, self.plans, self.events = {}, [], Counter()
        self.heard = []  # all other messages, each with its client
        self._numbers = itertools.count()
        for client in range(clients):
            self.put(Connected(client))

    def ask(self, work, client=0, is_owed=False):
        ask = Ask(next(self._numbers), client, work, self.spec.limits.max_model_len, len(self.plans))
        self.submit(ask, is_owed)
        return ask

    def submit(self, ask, is_owed=False):
        self.open[ask.number], version = ask, self.scheduler.weights_version
        message = messages.Submit(ask.id, ask.work, ask.number, tuple(ask.tokens), None, version)
        self.hear(ask.client, message._replace(is_owed=is_owed))

    def abort(self, ask):
        self.end(ask, "aborted")
        self.hear(ask.client, messages.Abort([ask.id]))

    def end(self, ask, outcome):
        if self.open.pop(ask.number, None):
            ask.outcome = outcome
            self.events[outcome] += 1

    def finish_step(self, plan, result):
        self.plans.append(plan)
        super().finish_step(plan, result)

    def send(self, client, message):
        match message:
            case Outputs(table=table, remarks=remarks):
                for row, (number, count) in enumerate(table[:, [NUMBER, COUNT]].tolist()):
                    if (ask := self.open.get(number)) and (count or number in remarks):
                        assert ask.client == client, "a client is sent another's tokens"
                        ask.take(message, row, remarks.get(number))
                        ask.first_output_in = ask.first_output_in or len(self.plans)
                        if ask.finish:
                            self.end(ask, ask.finish)
            case messages.Failed(request_id, reason) if ask := self.open.get(int(request_id)):
                is_too_large = self.spec.last.model.takes_whole_prompts and "--encoder-cache-size" in reason
                assert ask.work.grammar == INVALID or ask.is_at_dead_end or is_too_large, reason
                self.end(ask, "failed")
            case messages.Declined(request_id) if ask := self.open.get(int(request_id)):
                self.end(ask, "declined")
            case Figures(_, tally):
                self.events["preemptions"] += tally.preemptions
                self.events["hits"] += tally.hit_tokens
                self.events["loads"] += tally.loaded_tokens
                self.events["accepted drafts"] += sum(tally.accepted[1:])
            case _:
                self.heard.append((client, message))

    def run_until(self, is_done, seconds=600):
        deadline = self.world.now + seconds
        while not is_done():
            assert self.world.now < deadline, "the scheduler has stopped making progress"
            self.world.run_until(self.world.now + 0.01)

    def run_steps(self, count):
        end = len(self.plans) + count
        self.run_until(lambda: len(self.plans) >= end)

    def settle(self):
        self.run_until(lambda: not self.open)
        self.world.run_until(self.world.now + 1)
        deadline = self.world.now + 20
        while leak := self.find_leak():
            assert self.world.now < deadline, f"{leak} have leaked"
            self.world.run_until(self.world.now + 1)
        self.check_cached_pages()
