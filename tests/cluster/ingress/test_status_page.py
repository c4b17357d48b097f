"""The status page in a real browser: first before a real cluster, and then before made-up ones."""

import os
import queue
import re
import signal
import time
from dataclasses import asdict, replace

import pytest
import requests
from playwright.sync_api import expect
from starlette.responses import JSONResponse, Response

from podline.cluster.cli.main import main
from podline.cluster.config.revision import Revision
from podline.cluster.ingress.overview import describe_unserved
from podline.cluster.ingress.status_page import PAGE_ROUTES
from podline.cluster.state.catalog import Config, Listing, Rollout, RolloutState
from podline.cluster.state.desired import DesiredState, PauseMode
from podline.cluster.state.history import Failure, History
from podline.cluster.state.records import State, Totals
from podline.workers.config.replica_spec import Role
from podline.workers.protocol.admin_tasks import AdapterTask, Outcome, WeightsTask
from podline.workers.protocol.replica_messages import Loss
from support.clusters.browser import chromium, watched_page
from support.clusters.client import stage_pid
from support.clusters.made_up import MadeUpCluster, View, event, made_up_status, status_of

KEY = "clé-1"
MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"
PHONE = {"viewport": {"width": 375, "height": 667}, "color_scheme": "dark", "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def send(page, prompt):
    page.locator("[name=prompt]").fill(prompt)
    page.keyboard.press("Control+Enter")


def row(page, name):
    return page.locator(".replica").filter(has=page.get_by_text(name, exact=True))


def readings(page, title):
    return page.locator(".plot", has_text=title).locator("b")


def assert_markup_is_text(page):
    assert page.locator("body script, img:not([alt=Podline])").count() == 0


@pytest.fixture(scope="class")
def cluster(browser, start_cluster):
    """After the browser, so that none is started for tests that are skipped."""
    with start_cluster(served_model_name=[MARKUP], api_key=["plain", KEY], root_path="/llm") as cluster:
        yield cluster


class TestARealCluster:
    @pytest.fixture
    def page(self, browser, cluster):
        with watched_page(browser, f"{cluster.url}/llm") as page:
            page.goto(f"{cluster.url}/llm")
            yield page

    def test_only_the_pages_own_files_need_no_key(self, cluster):
        for route in PAGE_ROUTES:
            answer = requests.get(f"{cluster.url}/llm{route}", timeout=60)
            assert answer.ok and "default-src 'none'" in answer.headers["Content-Security-Policy"]
        assert requests.get(f"{cluster.url}/llm/static/other.js", timeout=60).status_code == 401

    def test_a_wrong_key_is_refused_and_the_right_one_lasts_for_the_tab(self, page):
        enter_key(page, "wrong")
        expect(page.get_by_text("The server refused that key.")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()
        assert page.evaluate("sessionStorage.length") == 0

        enter_key(page, KEY)
        expect(page.locator("#health")).to_have_text("Healthy")
        page.reload()
        expect(page.locator("h1")).to_have_text(MARKUP)
        assert_markup_is_text(page)
        assert page.context.storage_state() == {"cookies": [], "origins": []}

        page.get_by_text("Forget key").click()
        expect(page.locator("#health")).to_have_text("Key needed")
        assert page.evaluate("sessionStorage.length") == 0

    def test_answers_stream_and_are_text(self, page):
        def steer(route):
            """A random model says only what it is made to."""
            forced = {"structured_outputs": {"choice": [MARKUP]}}
            route.continue_(post_data=route.request.post_data_json | forced)

        page.route("**/v1/chat/completions", steer)
        enter_key(page, KEY)
        with page.expect_response("**/v1/chat/completions") as response:
            send(page, "Hello")
        assert response.value.headers["content-type"].startswith("text/event-stream")
        expect(page.locator("#try-note")).to_contain_text("first after")
        expect(page.locator("#answer")).to_have_text(MARKUP)
        assert_markup_is_text(page)
        expect(readings(page, "Output")).to_have_text(re.compile("[1-9]"))

        page.get_by_label("Completion").check()
        page.get_by_label("Max tokens").fill("100000")
        send(page, "Hello")
        expect(page.locator("#try-error")).to_contain_text("100000")
        page.get_by_label("Max tokens").fill("1")
        send(page, "Hello")
        expect(page.locator("#try-note")).to_contain_text("1 token")

    def test_a_request_counts_once_however_many_sequences_it_has(self, cluster):
        before = replace(cluster.model.dispatcher.totals)
        assert len(cluster.choices([[3], [4], [5]], n=2, temperature=1, max_tokens=1)) == 6
        (after,) = cluster.get("/cluster").json()["ingresses"]
        assert (after["requests"] - before.requests, after["sequences"] - before.sequences) == (1, 6)

    def test_the_command_takes_the_same_key(self, cluster, capsys):
        assert main(["status", f"{cluster.url}/llm", "--api-key", KEY]) == 0
        assert main(["status", f"{cluster.url}/llm", "--api-key", "wrong"]) == 1
        assert "refused the key" in capsys.readouterr().err
        for name, code in (MARKUP, 0), ("a b&c", 1):
            assert main(["status", f"{cluster.url}/llm", "--api-key", KEY, "--model", name]) == code
        assert "The model `a b&c` does not exist." in capsys.readouterr().err

    def test_a_killed_replica_fails_and_returns(self, page, cluster):
        enter_key(page, KEY)
        (victim,) = cluster.replicas()
        replica = row(page, victim["id"])
        replica.locator("summary").press("Enter")
        expect(replica).to_contain_text(f"pid {stage_pid(victim, 0)}")

        os.kill(stage_pid(victim, 0), signal.SIGKILL)
        expect(replica.locator(".state")).to_have_text(re.compile("failed|restarting"))
        expect(replica.locator(".host")).to_contain_text(re.compile(f"failed.*pid {stage_pid(victim, 0)}"))
        expect(page.locator("#health")).to_have_text("Not serving")
        expect(page.locator("#banner button:visible")).to_have_text(victim["id"])
        expect(replica.locator(".state")).to_have_text("ready")
        expect(page.locator("#health")).to_have_text("Healthy")
        expect(replica).to_contain_text(f"pid {stage_pid(cluster.replicas()[0], 0)}")
        (failure,) = cluster.get("/cluster").json()["failures"]
        expect(page.locator("#failures .cause")).to_have_text([failure["cause"]])
        assert failure["cause"] == cluster.replicas()[0]["last_failure"] and failure["seconds_ago"] < 600

        with cluster.another_ingress("later") as later:
            (inherited,) = later.get("/cluster").json()["failures"]
            assert inherited | {"seconds_ago": 0} == failure | {"seconds_ago": 0}
            assert later.metric("podline:replica_restarts_total") == 1


@pytest.fixture(scope="module")
def made_up_server():
    with MadeUpCluster().running() as server:
        yield server


@pytest.fixture
def made_up(made_up_server):
    made_up_server.status, made_up_server.posted = made_up_status(both=2), []
    return made_up_server


@pytest.fixture
def page(browser, made_up):
    with watched_page(browser, made_up.url, **PHONE) as page:
        yield page


def poll_now(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def failure_of(replica, cause):
    return {"replica": replica, "time": 1.0, "seconds_ago": 0, "cause": cause}


def crash(view, name):
    view.lose(name)
    view.publish(name, state=State.FAILED, detail=MARKUP, last_failure=MARKUP, epoch=1, endpoint=None)
    view.replicas.history = History(failures=(Failure(name, 0, time.time(), MARKUP),))


def restart(view, name):
    crash(view, name)
    view.publish(name, state=State.STARTING, detail="placing stages")


def wish(view, **fields):
    view.replicas.desired = DesiredState(**fields)


def header_cases(settings):
    """Takes clusters through all that the header can say. Each case has its reasons, or their beginnings."""
    no_replica, short = "The pool has no replica that takes requests.", "The pool has 1 of the 2 replicas"
    restarting = f"a is restarting (placing stages) after a failure: {MARKUP}"
    view = View(settings | {"replicas": "2:3"})
    yield view, "Starting", [no_replica]
    view.publish("a", detail="loading layers")
    view.serve("b")
    yield view, "Starting", [short, "a is starting: loading layers"]
    view.serve("a")
    yield view, "Healthy", []
    view.publish("c", detail="placing stages")
    yield view, "Healthy", []  # It grows.
    crash(view, "a")
    yield view, "Degraded", [short, f"a has failed: {MARKUP}", "c is starting: placing stages"]
    view.publish("a", state=State.STARTING, detail="placing stages")
    view.serve("c")
    yield view, "Healthy", []  # Its replacement is ready.
    view.publish("c", state=State.DRAINING)
    yield view, "Degraded", [short, restarting, "c is draining."]
    view.lose("b")
    yield view, "Not serving", [no_replica, "b has failed: closed its link", restarting, "c is draining."]
    view.records.clear()
    view.publish("d", detail="placing stages")
    yield view, "Not serving", [no_replica, "d is starting"]  # All were lost, so this is no first start.

    view, weights = View(settings | {"replicas": "1:2"}), WeightsTask(view.pools.generating.source, 1)
    view.serve("a")
    view.serve("b")
    for mode, effect in zip(PauseMode, ["were aborted", "may finish", "requests wait"], strict=True):
        wish(view, pause=mode)
        yield view, "Paused", [re.compile(f'Paused in the mode "{mode}".* {effect}')]
    wish(view, weights=weights, pause_for=weights, proposals={weights: time.time() + 600})
    yield view, "Updating", ["The weights are being swapped."]
    wish(view, weights=weights)
    yield view, "Not serving", [no_replica, "a has version 0 of the weights", "b has version 0"]
    view.serve("a", weights_version=1)
    yield view, "Degraded", ["b has version 0 of the weights and not 1"]
    wish(view, adapters={"sql": (adapter := AdapterTask("sql", weights.source, "digest"))})
    view.publish("b", outcomes={adapter.id: Outcome(adapter.id, "no such file")})
    yield view, "Degraded", ["b lacks the adapter sql: no such file"]
    wish(view, stop_at=0.0)
    yield view, "Stopping", ["The server is stopping."]
    wish(view)
    yield view, "Healthy", []
    view.fault = "watch has ended with Traceback\nKeyError: 3\n"
    yield view, "Not serving", ["The ingress that answered has failed: KeyError: 3"]

    view = View(settings | {"prefill": "pp=1", "decode": "pp=1", "ingress_replicas": 2})
    view.serve("a", Role.PREFILL)
    view.serve("b", Role.DECODE)
    yield view, "Degraded", [ingresses := "The server has 1 of the 2 ingresses"]
    view.lose("a", Loss.DRAIN)
    del view.records["a"]
    view.read()
    wish(view, pause=PauseMode.KEEP)
    yield view, "Paused", ["Paused", "The prefill pool has no replica", ingresses]
    wish(view)
    yield view, "Degraded", ["The prefill pool has no replica", ingresses]
    view.serve("c", Role.PREFILL)
    crash(view, "b")
    yield view, "Not serving", ["The decode pool has no replica", "b has failed", ingresses]

    view = View(settings | {"replicas": "0:2"})
    yield view, "Idle", ["The model has scaled to zero."]
    view.publish("a", detail="placing stages")
    yield view, "Starting", [no_replica, "a is starting: placing stages"]
    view.serve("a")
    restart(view, "a")
    yield view, "Not serving", [no_replica, restarting]

    view = View(settings | {"replicas": 200})
    for number in range(200):
        view.publish(f"r{number}", detail="placing stages")
    for name in "r0", "r1", "a":
        view.serve(name, has_served=True)
    restart(view, "a")
    culprits = [restarting, "r2 is starting", "r3 is starting", "The pool has 196 more"]
    yield view, "Degraded", ["The pool has 2 of the 200 replicas that it needs.", *culprits]


def test_the_header_and_the_command_say_how_the_server_is_and_why(page, made_up, tiny_settings, capsys):
    tones = {"Healthy": "good", "Not serving": "bad", "Stopping": "bad", "Idle": "calm"}
    page.goto(made_up.url)
    for view, health, reasons in header_cases(tiny_settings):
        made_up.status = status_of([view.describe()])
        poll_now(page)
        patterns = [re.compile(f"^{re.escape(each)}") if isinstance(each, str) else each for each in reasons]
        expect(page.locator("#banner p:visible")).to_have_text(patterns)
        expect(page.locator("#health")).to_have_text(health)
        expect(page.locator("#health")).to_have_attribute("data-tone", tones.get(health, "warn"))
        assert page.title().startswith(health)

        assert main(["status", made_up.url]) == (not made_up.status["healthy"])
        first, *lines = capsys.readouterr().out.splitlines()
        assert first.endswith(f" is {health.lower()}")
        said = [line.removeprefix("  ! ") for line in lines if line.startswith("  ! ")]
        assert said == page.locator("#banner p").all_text_contents()
        assert page.locator("#models:visible, #rollout:visible").count() == 0

    assert_markup_is_text(page)
    page.locator("#banner").get_by_role("button", name="a", exact=True).click()
    expect(row(page, "a").locator("summary")).to_be_focused()
    expect(row(page, "a").locator(".detail")).to_have_text([MARKUP, "placing stages"])


def test_the_command_prints_a_cause_as_text_and_names_what_is_wrong(made_up, capsys):
    made_up.status["failures"] = [failure_of("replica-0", "bad \x1b[2J\nname")]
    assert main(["status", made_up.url]) == 0
    assert capsys.readouterr().out.endswith("  replica-0, 0:00:00 ago: bad \\x1b[2J\\nname\n")
    assert main(["status", made_up.url, "--api-key", " "]) == 1
    assert "key is empty" in capsys.readouterr().err
    made_up.status = ["something", "else"]
    assert main(["status", made_up.url]) == 1
    assert "no server of this release" in capsys.readouterr().err


def test_the_key_form_outlasts_outages_and_keys_that_cannot_be_sent(page, made_up):
    def guarded(request):
        key = request.headers.get("authorization", "")
        return status if key == "Bearer right" else Response(status_code=431 if len(key) > 999 else 401)

    status, made_up.status = made_up.status, guarded
    page.goto(made_up.url)
    for unfit in "k" * 2000, "k" * 300_000, "a\x00b":
        enter_key(page, unfit)
        expect(page.locator("#key-error")).to_contain_text("may be too long")
        expect(page.locator("#health")).to_have_text("Key needed")
    assert page.evaluate("sessionStorage.length") == 0

    # The page sees by itself that the server has gone, and leaves what is being typed alone.
    page.get_by_label("API key").fill("wro")
    made_up.status = Response(status_code=502)
    expect(page.locator("#health")).to_have_text("No answer")
    expect(page.get_by_label("API key")).to_have_value("wro")
    enter_key(page, "wrong")
    enter_key(page, "right")
    made_up.status = guarded
    expect(page.locator("#health")).to_have_text("Healthy")

    page.get_by_text("Forget key").click()
    expect(page.locator("h1")).to_have_text("Podline")
    made_up.status = status  # It is started again, without a key.
    expect(page.locator("#key-form")).to_be_hidden()


def test_nothing_of_the_previous_server_or_of_a_pause_stays(page, made_up):
    made_up.status |= {"paused": "keep", "failures": [failure_of("replica-0", "an old cause")]}
    made_up.answers["/v1/chat/completions"] = pieces = queue.Queue()
    page.goto(made_up.url)
    send(page, "Once")
    expect(page.locator("#try-note")).to_have_text("The server is paused…")
    made_up.status["paused"] = None
    poll_now(page)
    pieces.put(event(choices=[{"delta": {"content": "an old answer"}}]))
    expect(page.locator("#try-note")).to_have_text("Answering…")
    expect(page.locator("main")).to_contain_text(re.compile("an old cause.*an old answer", re.S))

    made_up.status = made_up_status(both=1) | {"served_model_name": "new", "model": "new", "started_at": 2.0}
    poll_now(page)
    expect(page.locator("h1")).to_have_text("new")
    assert not re.search("an old|made/up|Answering", page.locator("body").text_content())
    assert page.locator(".marks").first.get_attribute("d") == ""

    made_up.status = Response(status_code=401)
    poll_now(page)
    expect(page).to_have_title("Key needed · Podline")
    expect(page.locator("#facts")).to_be_empty()


def test_plots_outlast_a_visit_elsewhere_and_answer_a_tap(page, made_up):
    def load(running):
        for replica in made_up.status["replicas"]:
            replica["running"] = running

    load(111)
    page.goto(made_up.url)
    expect(running := readings(page, "Sequences").first).to_have_text("222")
    with page.expect_popup():
        page.get_by_role("link", name="Metrics").click()
    page.goto(f"{made_up.url}/cluster")
    load(1)
    page.go_back()
    expect(running).to_have_text("2")

    page.locator(".plot", has_text="Sequences").locator("svg").tap(position={"x": 3, "y": 10})
    expect(running).to_have_text("222")
    expect(page.locator("#moment")).to_contain_text("at ")
    page.locator("h1").tap()
    expect(running).to_have_text("2")


def test_200_replicas_on_a_phone(page, made_up):
    made_up.status = made_up_status(prefill=40, decode=160) | {"served_model_name": "long" * 40}
    replicas = made_up.status["replicas"]
    replicas[150] |= {"state": "failed", "detail": MARKUP + "x" * 300, "stages": []}
    for replica in made_up.status, *replicas[:7], *replicas[8:]:
        replica["weights_version"] = 1
    replicas[90] |= {"state": "starting", "detail": "loading layers 0 to 39", "stages": []}
    made_up.status["failures"] = [failure_of("replica-150", MARKUP + "x" * 300)]
    made_up.status |= {"condition": "degraded", "reasons": [{"replica": "replica-150", "text": "x" * 300}]}
    page.goto(made_up.url)
    decode = page.locator(".pool", has_text="Decode pool")
    expect(decode.locator(".id")).to_have_text(["replica-150", "replica-90", "replica-40", "replica-41"])
    expect(decode.locator(".counts span")).to_have_text(["1 failed", "1 starting", "158 ready"])
    expect(row(page, "replica-90")).to_contain_text("loading layers 0 to 39")
    expect(page.locator(".cell")).to_have_count(200)
    expect(row(page, "replica-7").locator(".state")).to_have_text("behind")
    expect(page.locator("#facts")).to_contain_text("197 replicas ready")

    page.locator("#failures button").press("Enter")
    row(page, "replica-150").get_by_text("pid 4150").select_text()
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert_markup_is_text(page)

    # It recovers, and so sorts far beyond the rows that are shown.
    replicas[150] |= {"state": "ready", "detail": ""}
    poll_now(page)
    expect(decode.locator(".id").last).to_have_text("replica-150")
    expect(row(page, "replica-150").locator("summary")).to_be_focused()
    assert "pid 4150" in page.evaluate("getSelection().toString()")

    decode.get_by_text("Show all 160").press("Enter")
    expect(decode.locator(".replica")).to_have_count(160)
    page.get_by_label("Filter replicas").fill("10.0.177.")
    expect(page.locator("#replicas .id")).to_have_text(["replica-177"])


def test_rates_add_up_over_ingresses_that_lag_come_and_go(page, made_up):
    def totals(name, time, tokens, seconds=0):
        counters = asdict(Totals())
        made = {"output_tokens": tokens, "later_tokens": tokens, "later_token_seconds": seconds}
        return counters | made | {"id": name, "time": time, "queued": 1}

    polls = [
        (0, [totals("a", 10, 1000), totals("b", 500, 0)]),
        (2, [totals("a", 12, 1200, 2), totals("b", 504, 1200, 36)]),
        (3, [totals("a", 11, 1100, 1), totals("b", 504, 1200, 36), totals("c", 7, 9999)]),  # older, and new
        (4, [totals("a", 14, 1400, 4), totals("c", 9, 10099)]),  # b has left
        (6, [totals("a", 16, 5), totals("c", 11, 10199)]),  # a has started again
        (20, [totals("a", 30, 145), totals("c", 11, 10199)]),  # c is silent
    ]
    script = """async ([polls, cluster]) => {
        const history = new (await import("./static/history.js")).History();
        for (const [seconds, ingresses] of polls) history.add({...cluster, ingresses}, seconds * 1000);
        const samples = [...history.samples];
        for (let second = 100; second < 5000; second++) history.add(cluster, second * 1000);
        return [samples, history.samples.length];
    }"""
    page.goto(made_up.url)
    samples, kept = page.evaluate(script, [[list(poll) for poll in polls], made_up.status])
    assert [sample["output"] for sample in samples] == [None, 400, 400, 150, 50, 10]
    assert [sample["queued"] for sample in samples] == [2, 2, 3, 2, 2, 1]
    assert samples[1]["laterToken"] == pytest.approx((100 * 0.01 + 300 * 0.03) / 400)
    assert kept == 15 * 60 + 1


def test_a_server_that_stops_answering_and_comes_back_paused(page, made_up):
    page.goto(made_up.url)
    expect(page.locator("#health")).to_have_text("Healthy")
    page.context.set_offline(True)
    poll_now(page)
    expect(page.locator("#banner")).to_contain_text("not answering (no connection). What you see is from")
    assert page.title() == "No answer · made/up"

    status, made_up.status = made_up.status, Response("<h1>No servers</h1>", 503)
    page.context.set_offline(False)
    poll_now(page)
    expect(page.locator("#banner")).to_contain_text("HTTP 503")

    made_up.status = status | {"condition": "paused"}
    poll_now(page)
    expect(page.locator("#health")).to_have_text("Paused")
    expect(page.locator(".stale")).to_have_count(0)


def test_without_a_chat_template_a_completion_streams_piece_by_piece(page, made_up):
    refusal = {
        "error": {"message": "... you must provide a chat template if the tokenizer does not define one."}
    }
    made_up.answers["/v1/chat/completions"] = JSONResponse(refusal, 400)
    made_up.answers["/v1/completions"] = pieces = queue.Queue()
    page.goto(made_up.url)
    send(page, "Once")
    second = event(choices=[{"text": " é"}])
    cut = second.index("é".encode()) + 1
    pieces.put(event(choices=[{"text": "upon"}]) + second[:cut])
    expect(page.locator("#answer")).to_have_text("upon")
    pieces.put(second[cut:])
    expect(page.locator("#answer")).to_have_text("upon é")
    pieces.put(b"data: [DONE]\n\n")
    pieces.put(None)
    expect(page.locator("#try-note")).to_contain_text("no chat template")
    expect(page.get_by_label("Completion")).to_be_checked()

    for ending, said in [(None, "broke off"), (event(error={"message": MARKUP, "code": 500}), MARKUP)]:
        made_up.answers["/v1/completions"] = pieces = queue.Queue()
        pieces.put(ending)
        pieces.put(None)
        send(page, "Once")
        expect(page.locator("#try-error")).to_contain_text(said)


def test_an_answer_that_was_ended_early_never_looks_finished(page, made_up):
    def begin():
        made_up.answers["/v1/chat/completions"] = pieces = queue.Queue()
        pieces.put(event(choices=[{"delta": {"content": "Once"}}]))
        page.locator("[name=prompt]").fill("Tell a tale")
        page.get_by_role("button", name="Send").dblclick(delay=30)
        page.get_by_label("Max tokens").press("Enter")
        expect(page.locator("#answer")).to_have_text("Once")
        return pieces

    def end(pieces, reason):
        pieces.put(event(choices=[{"delta": {}, "finish_reason": reason}]) + b"data: [DONE]\n\n")
        pieces.put(None)

    page.goto(made_up.url)
    end(begin(), "stop")
    expect(page.locator("#try-note")).to_contain_text("first after")
    assert page.locator("#answer").text_content() == "Once" and len(made_up.posted) == 1

    end(begin(), "abort")
    expect(page.locator("#try-error")).to_contain_text("aborted")
    expect(page.locator("#answer")).to_have_text("Once [unfinished]")

    begin()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#try-note")).to_have_text("Stopped")
    expect(page.locator("#answer")).to_have_text("Once [unfinished]")


def test_an_embedders_inputs_are_not_requests(page, made_up):
    def growing(request):
        seconds = time.monotonic()
        totals = Totals(seconds, requests=2 * seconds, sequences=64 * seconds)
        return made_up_status(both=1) | {"task": "embed", "ingresses": [{"id": "a"} | asdict(totals)]}

    made_up.status = growing
    page.goto(made_up.url)
    expect(page.locator("#moment")).to_have_text("2 requests/s")
    expect(readings(page, "a second")).to_have_text("64")


def test_the_box_embeds_reranks_and_classifies(page, made_up):
    made_up.status["task"] = "embed"
    made_up.answers["/v1/embeddings"] = {"data": [{"embedding": [0.6, -0.8]}], "usage": {"prompt_tokens": 3}}
    page.goto(made_up.url)
    send(page, "A text")
    expect(page.locator("#answer")).to_have_text("[0.6000, -0.8000]")
    expect(page.locator("#try-note")).to_contain_text("2 dimensions · norm 1.000")

    made_up.status["task"] = "score"
    results = [{"index": 1, "relevance_score": 0.9}, {"index": 0, "relevance_score": 0.1}]
    made_up.answers["/v1/rerank"] = {"results": results}
    poll_now(page)
    page.get_by_label("Documents").fill(f"first\n\n{MARKUP}\n")
    send(page, "Which?")
    expect(page.locator(".ranked")).to_have_text([f"0.9000{MARKUP}", "0.1000first"])

    made_up.status["task"] = "classify"
    made_up.answers["/classify"] = {"data": [{"label": MARKUP, "probs": [0.2, 0.7, 0.1]}]}
    poll_now(page)
    page.get_by_label("Text to classify").fill("Good")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".ranked")).to_have_text([f"0.7000{MARKUP}", "0.2000label 0", "0.1000label 2"])
    assert made_up.posted == [
        {"model": "made/up", "input": "A text"},
        {"model": "made/up", "query": "Which?", "documents": ["first", MARKUP]},
        {"model": "made/up", "input": "Good"},
    ]


def model_row(page, name):
    return page.locator(".model").filter(has=page.get_by_text(name, exact=True))


def named(settings, name, *replicas, **more):
    view = View(settings | {"served_model_name": name} | more)
    for replica in replicas:
        view.serve(replica)
    return view


def test_a_server_of_several_models_is_judged_by_all_of_them(tiny_settings):
    def verdict(*views, **catalog):
        status = status_of([each.describe() for each in views], **catalog)
        return status["condition"], [(each["model"], each["text"][:18]) for each in status["reasons"]]

    chat, lazy = named(tiny_settings, "chat", "a"), named(tiny_settings, "lazy", replicas="0:1")
    assert verdict(chat, lazy) == ("healthy", [])
    lazy.publish("b")
    assert verdict(chat, lazy) == ("healthy", [])  # It wakes.
    assert verdict(chat, lazy, rollout=Rollout())[0] == "starting"
    assert verdict(chat, lazy, rollout=Rollout(state=RolloutState.ROLLING))[0] == "updating"
    assert verdict(chat, lazy, database_fault="It is away.") == ("degraded", [(None, "It is away. Reques")])

    crash(chat, "a")
    assert verdict(chat, lazy) == (
        "degraded",
        [("chat", "The pool has no re"), ("chat", "has failed: <scrip")],
    )
    leaving = {"chat": Listing(), "lazy": Listing(target=1)}
    assert verdict(chat, lazy, listings=leaving) == ("healthy", [])
    lazy.serve("b")
    crash(lazy, "b")
    assert verdict(chat, lazy)[0] == "not_serving"
    for view in chat, lazy:
        wish(view, stop_at=0.0)
        view.replicas.history = History(failures=(Failure("ingress", 0, 5.0, "silent"),))
    assert verdict(chat, lazy) == ("stopping", [(None, "The server is stop")])

    models = [each.describe() for each in (chat, lazy)]
    for model, tokens in zip(models, (3, 4), strict=True):
        model["ingresses"][0]["output_tokens"] = tokens
    whole, one = status_of(models), status_of(models, only="lazy")
    assert [(each["replica"], each["model"]) for each in whole["failures"]] == [("ingress", None)]
    assert [each["ingresses"][0]["output_tokens"] for each in (whole, one)] == [7, 4]
    assert [each["id"] for each in one["replicas"]] == ["b"] and one["models"] == whole["models"]


def test_50_models_on_a_phone(page, made_up, tiny_settings, capsys):
    views = [named(tiny_settings, f"m{number}", f"r{number}") for number in range(47)]
    views += named(tiny_settings, MARKUP, "odd"), named(tiny_settings, "lazy", replicas="0:1")
    views[7].serve("r7", running=77)
    for number in range(40, 44):
        crash(views[number], f"r{number}")
    models = [*(each.describe() for each in views), describe_unserved("broken", "no such parser")]
    models[7]["task"] = "embed"
    made_up.status = status_of(models)
    made_up.answers["/v1/embeddings"] = {"data": [{"embedding": [1]}], "usage": {"prompt_tokens": 3}}
    page.goto(made_up.url)
    expect(page).to_have_title("Degraded · 50 models")
    expect(page.locator("#model-counts span")).to_have_text(["5 not serving", "44 healthy", "1 idle"])
    assert page.locator(".model .text").all_text_contents()[:6] == [
        "m40",
        "m41",
        "m42",
        "m43",
        "broken",
        "m0",
    ]
    banner = page.locator("#banner p").all_text_contents()
    assert banner[1] == f"m40: r40 has failed: {MARKUP}" and banner[6:] == [
        "2 more of the models are not healthy."
    ]
    expect(page.locator("#replicas .id")).to_have_text(["r0"])

    model_row(page, "m7").click()
    expect(readings(page, "Inputs under way").first).to_have_text("77")
    send(page, "A text")
    expect(page.locator("#answer")).to_have_text("[1.0000]")
    assert made_up.posted == [{"model": "m7", "input": "A text"}]
    model_row(page, "m7").get_by_role("radio").press("ArrowDown")
    expect(page.locator("#replicas .id")).to_have_text(["r8"])
    expect(page.locator("#answer")).to_be_empty()
    page.reload()
    expect(page.locator("#chosen")).to_have_text("m8")
    page.locator("#model-rows").scroll_into_view_if_needed()
    expect(model_row(page, "m8")).to_be_in_viewport()

    model_row(page, "broken").click()
    expect(page.locator("#banner p").last).to_have_text("broken: no such parser")
    expect(page.locator("#try")).to_be_hidden()
    page.locator("#failures").get_by_role("button", name="m43: r43").click()
    expect(row(page, "r43").locator("summary")).to_be_focused()
    page.get_by_label("Filter models").fill("alert healthy")
    expect(page.locator(".model .text")).to_have_text([MARKUP])
    model_row(page, MARKUP).click()
    expect(page.locator("#chosen")).to_have_text(MARKUP)
    assert_markup_is_text(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 375

    assert main(["status", made_up.url]) == 0
    first, *lines = capsys.readouterr().out.splitlines()
    assert first == f"The server of 50 models at {made_up.url} is degraded"
    assert [line.removeprefix("  ! ") for line in lines[:7]] == banner
    at = lines.index(f"m7 ({tiny_settings['model']}) is healthy")
    assert lines[at + 1].startswith("  r7 (both) ready: 77 running")
    assert lines[lines.index("broken is not serving") + 1] == "  ! no such parser"

    made_up.status = status_of(models[:1])  # The chosen model is removed, with all others but one.
    poll_now(page)
    expect(page.locator("h1")).to_have_text("m0")
    expect(page.locator("#models")).to_be_hidden()


def test_a_roll_out_shows_both_revisions_and_why_it_was_undone(page, made_up, tiny_settings, capsys):
    def show(state, refusal="", **fields):
        rollout = Rollout(Config(2), state, (f"chat: chat-template goes from unset to {MARKUP}",), **fields)
        made_up.status = status_of([view.describe()], rollout=rollout, refusal=refusal)
        poll_now(page)
        main(["status", made_up.url])
        return capsys.readouterr().out

    view, split = (
        named(tiny_settings, "chat", "a"),
        named(tiny_settings, "chat", prefill="pp=1", decode="pp=2"),
    )
    known = {1: view.replicas.revisions.lead, 2: Revision(split.config, split.pools, 2, "new")}
    view.replicas.follow_listing(Listing(target=2, open=(1,), quota={}, has_started=True), known)
    view.publish("p", Role.PREFILL, build="new", detail="loading layers")
    view.publish("x", Role.DECODE, build="unknown")
    page.goto(made_up.url)
    said = show(RolloutState.ROLLING, progress="chat has 0 of 2 replicas")
    titles = ["Prefill pool · revision 2", "Decode pool · revision 2", "Pool · revision 1", "Decode pool"]
    expect(page.locator(".pool h3")).to_have_text(titles)
    assert [each.locator(".id").all_text_contents() for each in page.locator(".pool").all()] == [
        ["p"],
        [],
        ["a"],
        ["x"],
    ]
    expect(page.locator("#health")).to_have_text("Updating")
    expect(page.locator("#rollout summary")).to_have_text("Config 2 is rolling out.chat has 0 of 2 replicas")
    expect(page.locator("#rollout li:visible")).to_contain_text([MARKUP])
    assert "  a (both, revision 1) ready" in said and "  p (prefill, revision 2) starting" in said
    assert said.endswith(f"unset to {MARKUP}\n  Progress: chat has 0 of 2 replicas\n")

    page.locator("#rollout summary").click()
    said = show(RolloutState.UNDONE, cause=f"{MARKUP}\n\x1b[2J")
    expect(page.locator("#rollout-summary")).to_have_text(
        "Config 2 has been undone, and config 1 is serving."
    )
    expect(page.locator("#rollout-cause:visible")).to_contain_text(MARKUP)
    assert said.endswith(f"  Cause: {MARKUP}\n    \\x1b[2J\n")

    assert show(RolloutState.DONE).endswith("Config 2 is serving.\n")
    expect(page.locator("#rollout li")).to_be_hidden()
    assert show(RolloutState.DONE, "no such parser").endswith(
        "  A later config was refused: no such parser\n"
    )
    expect(page.get_by_text("A later config was refused: no such parser")).to_be_visible()
    assert_markup_is_text(page)
