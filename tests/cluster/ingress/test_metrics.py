from prometheus_client.parser import text_string_to_metric_families

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.cluster.ingress.metrics import Metrics, merge_shares
from podline.cluster.routing.admission import Admission
from podline.cluster.routing.dispatcher import Dispatcher
from podline.cluster.routing.replica_set import ReplicaSet


def test_a_page_has_each_ingresss_own_counts_and_the_replicas_once(tiny_settings):
    config = parse_config(tiny_settings)
    pools, shares = Pools.of(config), []
    for name, rejected in [("a", 1), ('b "\n', 2)]:
        replicas = ReplicaSet(pools)
        admission = Admission(replicas, config.max_queued_requests)
        admission.rejected, replicas.counters["kv_transfers"] = rejected, 5 + rejected
        shares.append(Metrics(replicas, Dispatcher(config, pools, replicas, None), admission).share(name))
    families = text_string_to_metric_families(merge_shares(shares).decode())
    page = {family.name: [(s.labels, s.value) for s in family.samples] for family in families}
    assert page["podline:requests_rejected"] == [({"ingress": "a"}, 1), ({"ingress": 'b "\n'}, 2)]
    assert page["podline:kv_transfers"] == [({}, 6)]
