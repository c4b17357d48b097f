"""Tenants on a `podline serve` with two ingresses. The tests share it, and follow each other."""

import hashlib
import json
import time
from collections import Counter

import openai
import pytest
import requests
from playwright.sync_api import expect

from podline.cluster.cli.main import main
from support.adapters import save_adapter
from support.clusters.browser import chromium, watched_page
from support.clusters.client import Client, events, eventually
from support.clusters.command import KEY, Command
from support.clusters.offline import family
from support.models import random_prompt

PROMPT, COUNTS = random_prompt(0, 40), ("requests", "input_tokens", "cached_tokens", "output_tokens")


def tenant(name, key=None, **options):
    digest = hashlib.sha256((key or f"{name}-secret").encode()).hexdigest()
    return {"name": name, "key-sha256": [digest]} | {k.replace("_", "-"): v for k, v in options.items()}


@pytest.fixture(scope="module")
def config(tiny_settings, tiny_model, tmp_path_factory):
    adapter = save_adapter(tiny_model, tmp_path_factory.mktemp("adapter"), 4, ["q_proj"])
    return {name.replace("_", "-"): value for name, value in tiny_settings.items()} | {
        "served-model-name": ["chat", "alias"],
        "enable-lora": True,
        "lora-modules": [f"sql={adapter}"],
        "enforce-eager": True,
        "ingress-replicas": 2,
        "scheduling-policy": "priority",
        "enable-prompt-tokens-details": True,
        "drain-timeout": 5,
        "tenants": [
            tenant("search", models=["chat"]),
            tenant("shop", models=["sql"], highest_priority=3),
            tenant("twin", cache_scope="search"),
            tenant("counted"),
            tenant("limited", tokens_per_minute=600),
            tenant("watcher", models=[], monitors=True),
        ],
    }


@pytest.fixture(scope="module")
def server(config, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PODLINE_ADMIN_KEY", KEY)
        with family() as ours:
            (command := Command(ours, tmp_path_factory.mktemp("tenants"), config)).start()
            command.of = lambda name: Client(command.url, f"{name}-secret")
            yield command


def complete(client, prompt=PROMPT, **options):
    return client.post("/v1/completions", prompt=prompt, **{"max_tokens": 4, "ignore_eos": True} | options)


def usage_of(server, name):
    rows = [row for row in server.admin.get("/admin/usage").json()["data"] if row["tenant"] == name]
    return [sum(row[count] for row in rows) for count in COUNTS]


def test_a_tenant_has_only_its_own_models_and_priorities(server):
    search, shop = server.of("search"), server.of("shop")
    assert complete(Client(server.url)).status_code == complete(server.of("nobody")).status_code == 401
    listed = [[each["id"] for each in client.get("/v1/models").json()["data"]] for client in (search, shop)]
    assert listed == [["chat", "alias"], ["sql"]]
    assert complete(search).ok and complete(search, model="alias").ok and complete(shop, model="sql").ok
    for client, name in (search, "sql"), (shop, "chat"), (shop, "alias"):
        for ask in (
            lambda name, client=client: complete(client, model=name),
            lambda name, client=client: client.post("/tokenize", model=name, prompt="a"),
            lambda name, client=client: client.get(f"/v1/models/{name}"),
            lambda name, client=client: client.get(f"/cluster?model={name}"),
        ):
            theirs, missing = ask(name), ask("missing")
            assert (theirs.status_code, theirs.text.replace(name, "missing")) == (404, missing.text)
    assert "must name one" in complete(shop).text
    headers = search.headers | {"Content-Type": "application/json"}
    for body in (
        rb'{"model": "chat", "prompt": "a", "mod\u0065l": "sql"}',
        rb'{"user": "\ud800", "user": null, "model": "sql", "prompt": "a", "\ud86d\udc6fdel": null}',
    ):
        disguised = requests.post(f"{server.url}/v1/completions", body, headers=headers, timeout=60)
        assert disguised.status_code in (400, 404)

    refused = complete(shop, model="sql", priority=2)
    assert refused.status_code == 403 and "a priority of 3 or more" in refused.text
    assert complete(shop, model="sql", priority=3).ok and complete(search, priority=-1).status_code == 403


def test_a_prefix_is_cached_for_one_scope(server):
    def cached(name):
        answer = complete(server.of(name), random_prompt(1, 40)).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert list(map(cached, ["search", "search", "limited", "twin"])) == [0, 32, 0, 32]


def test_usage_is_what_the_answers_said_and_an_aborted_stream_counts_once(server, capsys):
    client, said = server.of("counted"), Counter()
    for options in {}, {}, {"n": 3}, {"prompt": [PROMPT[:5], PROMPT[5:9]]}:
        usage = complete(client, **options).json()["usage"]
        said.update(requests=1, input_tokens=usage["prompt_tokens"], output_tokens=usage["completion_tokens"])
    said["cached_tokens"] = 2 * 32
    eventually(lambda: usage_of(server, "counted") == [said[count] for count in COUNTS], 10)
    assert (
        server.admin.metric("podline:tenant_output_tokens_total", tenant="counted") == said["output_tokens"]
    )

    with client.stream(PROMPT[:7], max_tokens=400) as stream:
        next(events(stream))
    assert complete(client, PROMPT[:9], n=2, use_beam_search=True).ok
    eventually(lambda: usage_of(server, "counted")[:2] == [6, said["input_tokens"] + 7 + 9], 10)
    assert main(["usage", "--url", server.url]) == 0
    assert ["counted", "chat", "6"] in [line.split()[1:4] for line in capsys.readouterr().out.splitlines()]
    assert main(["usage", "--url", server.url, "--start", "yesterday"]) == 1
    assert "'start': Input should be a valid date" in capsys.readouterr().err


def test_a_limit_holds_at_both_ingresses_and_its_retry_after_is_true(server):
    client = server.of("limited")
    assert complete(client, max_tokens=1).headers["x-ratelimit-limit-tokens"] == "600"
    assert complete(client, 16 * [PROMPT], max_tokens=1).ok
    time.sleep(1.5)  # for the other ingress to hear of it
    refusals = [complete(client) for _ in range(6)]
    assert {each.status_code for each in refusals} == {429} and complete(server.of("search")).ok
    last = refusals[-1]
    assert last.headers["x-ratelimit-remaining-tokens"] == "0" and "600 tokens a minute" in last.text
    official = openai.OpenAI(base_url=f"{server.url}/v1", api_key="limited-secret", max_retries=0)
    with pytest.raises(openai.RateLimitError):
        official.chat.completions.create(model="chat", messages=[{"role": "user", "content": "a"}])
    time.sleep(int(last.headers["Retry-After"]) + 0.5)
    assert complete(client).ok


def test_only_the_admin_and_a_monitor_see_other_tenants(server):
    search, watcher = server.of("search"), server.of("watcher")
    statuses = [each.get("/metrics").status_code for each in (Client(server.url), search, watcher)]
    assert statuses == [401, 403, 200] and 'tenant="shop"' in watcher.get("/metrics").text
    assert [
        each.get(path).status_code for each in (search, watcher) for path in ("/admin/usage", "/admin/config")
    ] == 4 * [401]
    own, whole = search.get("/cluster").json(), watcher.get("/cluster").json()
    assert (own["tenant"], own["healthy"], own["replicas"], own["ingresses"]) == ("search", True, [], [])
    assert "sql" not in json.dumps(own) and "sql" in json.dumps(whole)
    assert main(["status", server.url, "--api-key", "shop-secret"]) == 0
    assert {row["tenant"] for row in search.get("/usage").json()["data"]} == {"search"}

    with chromium() as browser:
        for key, names in (
            ("search-secret", ["search"]),
            (KEY, ["counted", "limited", "search", "shop", "twin"]),
        ):
            with watched_page(browser, server.url) as page:
                page.goto(server.url)
                page.get_by_label("API key").fill(key)
                page.keyboard.press("Enter")
                expect(rows := page.locator("#usage-tenants th")).to_have_count(len(names))
                assert sorted(rows.all_inner_texts()) == names and page.locator("#usage .day").count() == 30
                assert page.locator("#usage .day:last-child .first").bounding_box()["height"] > 10
                assert (
                    page.locator("#traffic").is_visible() == (key == KEY)
                    and page.locator("#try").is_visible()
                )


def test_apply_rotates_a_key_with_no_restart_and_a_crash_loses_nothing(server, config, capsys):
    pids, others = server.pids(), config["tenants"][1:]
    stream = server.of("search").stream(PROMPT, max_tokens=300)
    assert server.apply(config | {"tenants": [tenant("search", "new-secret"), *others]}) == 0
    assert "tenant search: key" in capsys.readouterr().out and server.pids() == pids

    def statuses():
        return [
            {server.of(name).get("/v1/models").status_code for _ in range(6)} for name in ("search", "new")
        ]

    assert (
        statuses() == [{401}, {200}] and list(events(stream))[-1]["choices"][0]["finish_reason"] == "length"
    )
    assert server.apply(server.admin.get("/admin/config").json()["config"]) == 0
    assert "has this config already" in capsys.readouterr().out
    assert server.apply({key: value for key, value in config.items() if key != "tenants"}) == 1
    assert "it would be open to all" in capsys.readouterr().err

    made = server.admin.metric("podline:tenant_output_tokens_total", tenant="search")
    eventually(lambda: usage_of(server, "search")[-1] == made > 300, 10)
    server.kill_all()
    server.start()
    assert statuses() == [{401}, {200}] and usage_of(server, "search")[-1] == made
    assert main(["undo", "--url", server.url]) == 0 and statuses() == [{200}, {401}]


@pytest.mark.slow
def test_an_orderly_end_stores_the_usage_of_the_requests_that_it_waits_for(server):
    before, stream = usage_of(server, "twin"), events(server.of("twin").stream(PROMPT, max_tokens=200))
    first = next(stream)
    server.process.terminate()
    made = sum(len(each["choices"][0]["token_ids"]) for each in (first, *stream))
    assert server.process.wait(90) == 0
    server.start()
    assert usage_of(server, "twin")[-1] == before[-1] + made == before[-1] + 200
