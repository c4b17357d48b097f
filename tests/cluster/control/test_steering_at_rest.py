"""How the keeper holds a pool at its size outside a roll-out."""

from podline.cluster.control.view import Standing
from support.steering import DOWNSCALE, Server, outline

READY, STARTING, _, FAULTY, _ = Standing


def test_a_replica_that_keeps_dying_is_replaced_at_once_and_then_ever_more_slowly():
    server = Server(m=outline(1, "a")).started()
    server.kill("a")
    for seconds in 2, 4, 8:
        server.kill("a")
        server.wait(seconds - 1)
        assert server.builds() == ""
        server.wait(1)
        assert server.builds() == "a"


def test_a_faulty_replica_keeps_its_chips_until_its_pool_has_been_whole_for_a_minute():
    server = Server(m=outline(1, "a", 2)).started()
    server.change("a", count=1, standing=FAULTY)
    server.wait(600)
    server.get_ready()
    assert (server.builds(READY), server.builds(FAULTY)) == ("aa", "a")
    server.wait(61)
    assert server.builds() == server.builds(READY) == "aa"


def test_a_third_faulty_replica_gets_no_successor():
    server = Server(m=outline(1, "a")).started()
    for _ in range(3):
        server.change("a", only=READY, standing=FAULTY)
        server.get_ready()
    assert server.builds() == server.builds(FAULTY) == "aaa"


def test_a_replica_on_a_draining_node_stays_until_its_successor_is_ready():
    server = Server(m=outline(1, "a")).started()
    server.change("a", leave_by=server.now + 30)
    assert (server.builds(READY), server.builds(STARTING)) == ("a", "a")
    server.get_ready()
    assert [each.leave_by for each in server.members] == [None]


def test_it_does_not_stay_past_its_nodes_deadline():
    server = Server(m=outline(1, "a")).started()
    server.change("a", leave_by=server.now + 30)
    server.wait(31)
    assert server.builds() == server.builds(STARTING) == "a"


def test_a_pool_that_shrinks_gives_up_a_replica_that_is_down_before_one_that_works():
    server = Server(m=outline(1, "a", 1, 2)).started()
    server.change("a", load=2)
    server.wait(60)
    server.change("a", load=0)
    server.wait(DOWNSCALE)
    assert server.builds() == server.builds(READY) == "a"


def test_it_gives_up_one_that_an_ingress_has_yet_to_reach_before_one_that_all_use():
    server = Server(m=outline(1, "a", 2, 2)).started()
    unreached, used = server.members
    server.unlinked = {unreached.id}
    server.apply(m=outline(2, "a", 1))
    assert server.members == [used]


def test_a_call_wakes_a_model_that_has_no_replica_and_it_sleeps_again():
    server = Server(m=outline(1, "a", 0, 2)).started()
    assert server.builds() == ""
    server.is_busy = True
    server.get_ready()
    assert server.builds() == "a"
    server.is_busy = False
    server.get_ready()
    server.wait(DOWNSCALE)
    assert server.builds() == ""
