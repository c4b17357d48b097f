"""The rules of a roll-out. A build is a letter, so "aab" is two old replicas and a new one."""

from podline.cluster.control import steering
from podline.cluster.control.steering import DONE, ROLLING, UNDOING, UNDONE, Steering
from podline.cluster.control.view import Standing
from podline.workers.config.replica_spec import Role
from support.steering import FINISH, PLACEMENT, STARTUP, Server, outline

READY, STARTING, WAITING, *_ = Standing
TWO_POOLS = Role.PREFILL, Role.DECODE


def rolling(replicas=1, **new):
    server = Server(m=outline(1, "a", replicas)).started()
    server.apply(m=outline(2, "b", replicas, **new))
    return server


def run_short(server, build):
    server.change(build, only=STARTING, standing=WAITING, detail="No chips.")
    server.wait(PLACEMENT + 1)


def test_replicas_are_replaced_one_at_a_time_and_new_before_old():
    server = rolling(3)
    for builds in "aaab", "aabb", "abbb":
        assert (server.builds(), server.builds(STARTING)) == (builds, "b")
        server.get_ready()
    assert (server.builds(), server.catalog.rollout.state) == ("bbb", DONE)
    assert list(server.catalog.listings["m"].revisions) == [2]


def test_a_quick_pool_does_not_run_ahead_of_a_slow_one():
    server = Server(m=outline(1, "a", 3, roles=TWO_POOLS)).started()
    server.apply(m=outline(2, "b", 3, roles=TWO_POOLS))
    server.get_ready(Role.DECODE)
    assert server.builds() == "aaaaaabb"
    server.get_ready(Role.PREFILL)
    assert server.builds() == "aaaabbbb"


def test_an_old_replica_stays_until_every_ingress_has_a_link_to_the_new_one():
    server = rolling()
    server.unlinked = {"b"}
    server.get_ready()
    assert (server.builds(), server.catalog.listings["m"].open) == ("ab", (1,))


def test_an_old_replica_stays_for_calls_that_need_it_but_not_past_the_finish_timeout():
    server = rolling()
    server.holds = frozenset("a")
    server.get_ready()
    server.wait(FINISH - 1)
    assert (server.builds(), server.catalog.rollout.state) == ("ab", DONE)
    server.wait(2)
    assert server.builds() == "b"


def test_a_change_of_the_front_end_touches_no_replica_and_awaits_none_that_load_asks_for():
    server = Server(m=outline(1, "a", 1, 2)).started()
    server.change("a", load=2)
    server.wait(60)
    before = list(server.members)
    server.apply(m=outline(2, "a", 1, 2))
    assert (server.members, server.builds(STARTING), server.catalog.rollout.state) == (before, "a", DONE)


def test_a_front_end_that_fails_undoes_the_roll_out_before_its_pool_has_shrunk():
    server = Server(m=outline(1, "a", 3)).started()
    server.errors = {"m": {2: "No such parser."}}
    server.apply(m=outline(2, "a", 1))
    rollout = server.catalog.rollout
    assert (rollout.state, rollout.cause, server.builds(READY)) == (UNDONE, "No such parser.", "aaa")


def test_a_replica_that_cannot_start_takes_every_model_back():
    server = Server(m=outline(1, "a"), n=outline(1, "x")).started()
    server.apply(m=outline(2, "b"), n=outline(2, "y"))
    assert server.builds() == "abx"
    server.get_ready()
    server.kill("y", "Bad weights.", could_not_start=True)
    assert (server.builds(), server.catalog.rollout.state) == ("abx", UNDOING)
    server.get_ready()
    rollout = server.catalog.rollout
    assert (server.builds(), rollout.state, rollout.cause) == ("ax", UNDONE, "n: Bad weights.")


def test_a_process_that_dies_without_a_word_gets_three_tries():
    server = rolling()
    for _ in range(3):
        assert server.catalog.rollout.state == ROLLING
        server.kill("b")
        server.wait(10)
    assert (server.builds(), server.catalog.rollout.state) == ("a", UNDONE)


def test_a_replica_that_never_gets_ready_is_the_cause_of_an_undo():
    server = rolling()
    server.change("b", detail="compiling")
    server.wait(PLACEMENT + STARTUP + 1)
    assert server.builds() == "a" and server.catalog.rollout.cause.endswith("300 s: compiling")


def test_a_model_that_sleeps_has_to_show_one_new_replica():
    server = Server(m=outline(1, "a", 0, 2)).started()
    server.apply(m=outline(2, "b", 0, 2))
    assert (server.builds(), server.catalog.rollout.state) == ("b", ROLLING)
    server.get_ready()
    assert (server.builds(), server.catalog.rollout.state) == ("", DONE)


def test_without_spare_chips_old_replicas_make_way_one_at_a_time():
    server = rolling(2)
    run_short(server, "b")
    assert (server.builds(), server.catalog.rollout.in_place) == ("ab", True)
    server.get_ready()
    run_short(server, "b")
    assert (server.builds(), server.catalog.listings["m"].open) == ("bb", (2,))


def test_the_settled_revision_keeps_its_front_ends_while_no_revision_is_open():
    server = rolling()
    run_short(server, "b")
    listing = server.catalog.listings["m"]
    assert (server.builds(), listing.open, list(listing.revisions)) == ("b", (), [1, 2])


def test_no_replica_is_given_up_for_one_that_would_still_not_fit():
    server = rolling(2, chips=4)
    run_short(server, "b")
    assert (server.builds(), server.catalog.rollout.cause) == ("aa", "No chips.")


def test_a_removed_model_goes_last_unless_its_chips_are_needed():
    server = Server(m=outline(1, "a")).started()
    server.apply(n=outline(2, "x"))
    assert server.builds() == "ax"
    run_short(server, "x")
    assert (server.builds(), list(server.catalog.listings)) == ("x", ["n"])


def test_a_model_that_shrinks_goes_before_one_that_grows():
    server = Server(m=outline(1, "a", 1), n=outline(1, "x", 2)).started()
    server.apply(m=outline(2, "a", 2), n=outline(2, "x", 1))
    assert (server.builds(READY), server.builds(STARTING)) == ("ax", "a")


def test_an_undo_waits_for_the_chips_that_another_model_is_about_to_free():
    server = Server(m=outline(1, "a"), n=outline(1, "x")).started()
    server.apply(m=outline(2, "b"), n=outline(2, "y"))
    server.get_ready()
    run_short(server, "y")
    server.catalog = steering.undo(server.catalog, "Called off.")
    server.wait()
    run_short(server, "x")
    assert (server.builds(), server.catalog.rollout.cause) == ("abx", "Called off.")


def test_a_new_controller_goes_on_where_the_last_one_stopped():
    server = rolling(2)
    server.get_ready()
    server.steering = Steering()
    server.wait()
    assert server.builds() == "abb"
    server.get_ready()
    assert (server.builds(), server.catalog.rollout.state) == ("bb", DONE)


def test_at_the_first_start_a_model_that_fails_is_reported_and_tried_again():
    server = Server(m=outline(1, "a"), n=outline(1, "x"))
    server.kill("x", "Bad weights.", could_not_start=True)
    server.change("a", standing=READY)
    rollout = server.catalog.rollout
    assert (rollout.state, rollout.cause, server.builds()) == (DONE, "n: Bad weights.", "ax")
