"""The Python entry point on a head and two workers, through a node's drain notice and a config update."""

import pytest

from support.clusters import departures, tpu_nodes


@pytest.mark.slow
def test_streams_outlast_a_drain_notice_and_an_update(tiny_settings, monkeypatch):
    monkeypatch.setattr(tpu_nodes, "DEADLINE", 400)
    settings = tiny_settings | {"drain_timeout": 0, "ingress_replicas": 2}
    with tpu_nodes.driver(minimal=False) as run:
        for name in ("first", "second"):
            run(tpu_nodes.add_node, name)
        client, undisturbed = run(departures.deploy, settings)
        assert run(departures.drain_the_stages_node, client) == undisturbed
        assert run(departures.update, client, settings | {"max_num_seqs": 8}) == undisturbed
