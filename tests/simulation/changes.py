"""Draws a server's first config, and the changes that roll-outs make to it."""

import itertools

from simulation.cluster import FLAGS
from simulation.layouts import Model
from simulation.revisions import FLAWS, NO_FRONT_END, Wish

_SCALES = ["1", "1", "2", "2", "3", "1:2", "0:1", "0:2"]


class Changes:
    """Its public methods change `wishes`, which are a config's models by name."""

    def __init__(self, dice, can_prove):
        """Without chips to spare, a model that may be empty is taken unproved, so it gets no flaw."""
        self._dice, self._can_prove, self._numbers = dice, can_prove, itertools.count(1)

    def add_model(self, wishes, name):
        dice, number = self._dice, next(self._numbers)
        page = dice.choice([16, 32, 64])
        settings = FLAGS | {
            "block_size": page,
            "max_model_len": 480,
            "max_num_seqs": dice.choice([1, 2, 4, 8]),
            "max_loras": dice.choice([1, 2]),
            "kv_offloading_size": 1 if dice.random() < 0.2 else None,
            "kv_offloading_dir": "/pages" if dice.random() < 0.1 else None,
            "prefill_threshold": 64,
            "max_queued_requests": dice.choice([4, 64]),
            "upscale_delay": dice.choice([0, 1]),
            "downscale_delay": dice.choice([1, 3]),
            "drain_timeout": dice.choice([0, 0.3, 1.5]),
            "finish_timeout": dice.choice([1, 60, 60, 60]),
            "placement_timeout": 5,
            "startup_timeout": 12,
        }
        model = Model.drawn(dice, page)._replace(weights=number)
        wishes[name := f"model{number}"] = Wish(model, settings, dice.choice([1, 1.5, 4]))
        self._lay_out(wishes, name, has_two_pools=dice.random() < 0.25)

    def remove_model(self, wishes, name):
        if len(wishes) > 1:
            del wishes[name]

    def rename_model(self, wishes, name):
        wishes[f"model{next(self._numbers)}"] = wishes.pop(name)

    def change_front_end(self, wishes, name):
        wishes[name] = wishes[name].changed(stream_interval=1 + next(self._numbers))

    def change_count(self, wishes, name):
        scale = self._dice.choice(_SCALES)
        if decode := wishes[name].settings["decode"]:
            wishes[name] = wishes[name].changed(decode=decode | {"replicas": scale})
        else:
            wishes[name] = wishes[name].changed(replicas=scale)

    def change_layout(self, wishes, name):
        self._lay_out(wishes, name, has_two_pools=bool(wishes[name].settings["decode"]))

    def change_pools(self, wishes, name):
        self._lay_out(wishes, name, has_two_pools=not wishes[name].settings["decode"])

    def change_pages(self, wishes, name):
        wishes[name] = wishes[name].changed(block_size=self._dice.choice([16, 32, 64]))

    def change_limit(self, wishes, name):
        wishes[name] = wishes[name].changed(max_model_len=self._dice.choice([130, 400, 600]))

    def change_weights(self, wishes, name):
        wishes[name] = wishes[name]._replace(model=wishes[name].model._replace(weights=next(self._numbers)))

    def spoil(self, wishes, name):
        flaw, wish = self._dice.choice(FLAWS), wishes[name]
        scale = (wish.settings["decode"] or wish.settings)["replicas"]
        if flaw == NO_FRONT_END or (scale.startswith("0") and not self._can_prove):
            wish, flaw = wish.changed(stream_interval=1 + next(self._numbers)), NO_FRONT_END
        else:  # No sound revision may share its replicas.
            wish = wish.changed(step_timeout=1000 + next(self._numbers))
        wishes[name] = wish._replace(flaw=flaw)

    def _lay_out(self, wishes, name, has_two_pools):
        dice = self._dice

        def pool():
            return {
                "replicas": dice.choice(_SCALES),
                "pp": dice.choice([1, 1, 2]),
                "dp": dice.choice([1] * 5 + [2]),
            }

        if has_two_pools:
            layout = {"prefill": pool(), "decode": pool(), "replicas": "1"}
        else:
            replicas, pp, dp = pool().values()
            layout = {"prefill": None, "decode": None, "replicas": replicas}
            layout |= {"pipeline_parallel_size": pp, "data_parallel_size": dp}
        wishes[name] = wishes[name].changed(**layout, max_num_batched_tokens=dice.choice([128, 512]))


CHANGES = [method for name, method in vars(Changes).items() if not name.startswith("_")]
