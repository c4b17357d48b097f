"""Images in chat requests, from the URL to the answer."""

import functools
import http.server
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.runner.errors import SetupError
from support.clusters.client import DEFAULTS, events, eventually, stage_pid, together
from support.clusters.local import frozen
from support.families import FULL_SIZE
from support.images import (
    FAMILIES,
    REAL_IMAGE_MODEL,
    Shown,
    data_url,
    messages,
    picture,
    png,
    reference_model,
    save_tiny_image_model,
)
from support.tpu import pools_of, save_config

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
WHOLE_IMAGES = {"max_num_batched_tokens": 96, "num_gpu_blocks_override": 80}
SERVED = picture(100)
EXIF_IMAGE_ID = 0x800D


def chat(cluster, conversation, **options):
    return cluster.post("/v1/chat/completions", messages=conversation, **DEFAULTS | options)


def answer(cluster, shown, conversation=None, **options):
    """The response, once it has been compared with transformers'."""
    response = chat(cluster, conversation or shown.messages, **options)
    assert response.ok, response.text
    body = response.json()
    assert body["prompt_token_ids"] == shown.prompt
    shown.assert_greedy(body["choices"][0]["token_ids"])
    return body


def by_url(url, **more):
    return {"type": "image_url", "image_url": {"url": url}} | more


def crowd(cluster, model):
    """More images than the encoder's cache holds and more tokens than the pool, and one image in two."""
    asked = [
        Shown(model, f"{seed}", picture(seed), "and", picture(seed + 1, 24, 64)) for seed in range(10, 16)
    ]
    asked.append(Shown(model, "No image"))
    responses = together([functools.partial(chat, cluster, each.messages, max_tokens=60) for each in asked])
    for shown, response in zip(asked, responses, strict=True):
        assert response.ok, response.text
        shown.assert_greedy(response.json()["choices"][0]["token_ids"])


class Pictures(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hosts.append(self.headers["Host"].partition(":")[0])
        port = self.server.server_port
        moves = {"/moved": "/picture", "/away": f"http://localhost:{port}/picture", "/loop": "/loop"}
        self.send_response(302 if self.path in moves else 200 if self.path == "/picture" else 404)
        self.send_header("Location", moves.get(self.path, ""))
        self.end_headers()
        self.wfile.write(png(SERVED))

    def log_message(self, *_):
        pass


@pytest.fixture
def website():
    with http.server.HTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.hosts = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_tiny_image_model(tmp_path_factory.mktemp("qwen"), "Qwen2_5_VL")


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    return tmp_path_factory.mktemp("album")


@pytest.fixture(scope="module")
def running(start_cluster, qwen, album):
    with start_cluster(
        model=str(qwen),
        pipeline_parallel_size=2,
        max_model_len=256,
        num_gpu_blocks_override=20,
        max_num_batched_tokens=16,
        encoder_cache_size=80,
        limit_mm_per_prompt={"image": 4},
        allowed_media_domains=["127.0.0.1"],
        allowed_local_media_path=str(album),
        enable_prompt_tokens_details=True,
    ) as cluster:
        yield cluster
        cluster.assert_clean()


def test_answers_hold_under_preemption_and_eviction(running, qwen):
    crowd(running, qwen)
    assert running.metric("vllm:num_preemptions_total") > 0


def test_a_cached_prefix_may_end_inside_an_image_or_after_it(running, qwen):
    image = picture(1, 64, 64)
    answer(running, Shown(qwen, image, "What is it?"))
    answer(running, Shown(qwen, picture(2, 64, 72), "This takes its room."))
    for text, where in [("Another question", "inside"), ("What is it?", "after")]:
        shown = Shown(qwen, image, text)
        cached = answer(running, shown)["usage"]["prompt_tokens_details"]["cached_tokens"]
        places = shown.plan_entries()[0][0].places
        assert cached > places[0]
        assert (cached <= places[-1]) == (where == "inside")


def test_no_id_that_a_client_chooses_makes_two_images_one(running, qwen):
    exif = Image.Exif()
    exif[EXIF_IMAGE_ID] = "12345678-1234-5678-1234-567812345678"
    for seed in (3, 4):
        part = by_url(data_url(png(picture(seed), exif=exif)), uuid="same")
        body = answer(running, Shown(qwen, picture(seed), "?"), messages(part, "?"))
        assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_deep_greys_are_read_as_their_8_bit_copy(running, qwen):
    ramp = np.tile(np.linspace(0, 255, 64).astype(np.uint8), (16, 1))
    shown = Shown(qwen, Image.fromarray(ramp).convert("RGB"), "?")
    deep = Image.fromarray(ramp.astype(np.uint16) * 257)
    scores = [
        answer(running, shown, messages(image, "?"), logprobs=True)["choices"][0]["logprobs"]["content"][0][
            "logprob"
        ]
        for image in (deep, Image.fromarray(ramp))
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_prompt_logprobs(running, qwen):
    shown = Shown(qwen, "Before", picture(5), "after")
    scores = answer(running, shown, prompt_logprobs=0)["prompt_logprobs"]
    found = [row[str(token)]["logprob"] for row, token in zip(scores[1:], shown.prompt[1:], strict=True)]
    np.testing.assert_allclose(found, shown.logprobs()[np.arange(len(found)), shown.prompt[1:]], atol=1e-3)


def test_urls_are_fetched_only_from_listed_domains(running, qwen, website):
    site = f"http://127.0.0.1:{website.server_port}"
    answer(running, Shown(qwen, SERVED), messages(by_url(f"{site}/moved")))
    for url, cause in [
        (f"{site}/away", "--allowed-media-domains"),
        (f"http://localhost:{website.server_port}/picture", "--allowed-media-domains"),
        (f"{site}/loop", "redirects"),
        (f"{site}/missing", "404"),
    ]:
        assert_refused(chat(running, messages(by_url(url))), cause)
    assert set(website.hosts) == {"127.0.0.1"}


def test_files_are_read_only_from_the_allowed_folder(running, qwen, album, tmp_path):
    for folder in (album, tmp_path):
        (folder / "picture.png").write_bytes(png(SERVED))
    (album / "link.png").symlink_to(tmp_path / "picture.png")
    answer(running, Shown(qwen, SERVED), messages(by_url(f"file://{album}/picture.png")))
    for path, cause in [
        (tmp_path / "picture.png", "--allowed-local-media-path"),
        (album / "link.png", "--allowed-local-media-path"),
        (album / "missing.png", "No such file"),
    ]:
        assert_refused(chat(running, messages(by_url(f"file://{path}"))), cause)


def assert_refused(response, cause):
    assert response.status_code == 400, response.text
    assert cause in response.json()["error"]["message"]


REFUSED = {
    "damaged, or in a format": lambda: [by_url(data_url(b"no image"))],
    "damaged: ": lambda: [by_url(data_url(png(SERVED)[:2000]))],
    "base64": lambda: [by_url("data:image/png;base64,%%%")],
    "9000 x 9000 pixels": lambda: [Image.new("1", (9000, 9000))],
    "needs 81 tokens, and the most is 80": lambda: [picture(0, 72, 72)],
    "detail 'low'": lambda: [
        {"type": "image_url", "image_url": {"url": data_url(png(SERVED)), "detail": "low"}}
    ],
    "aspect ratio": lambda: [picture(0, 300, 1)],
    "need 320 tokens": lambda: [picture(0, 80, 64)] * 4,
    "At most 4 image": lambda: [picture(0, 8, 8)] * 5,
    "uuid": lambda: [{"type": "image_url", "image_url": None, "uuid": "same"}],
    "data, http, https or file": lambda: [by_url("picture.png")],
    "'video_url'": lambda: [{"type": "video_url", "video_url": {"url": data_url(b"")}}],
    "'input_audio'": lambda: [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}],
    "'image_embeds'": lambda: [{"image_embeds": "AAAA"}],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(running, cause):
    assert_refused(chat(running, messages(*REFUSED[cause]())), cause)


def test_an_image_keeps_its_place_when_the_text_before_it_is_cut(running):
    kept = chat(running, messages("QQQ", SERVED, "What is it?")).json()
    length = {"truncate_prompt_tokens": len(kept["prompt_token_ids"])}
    cut = chat(running, messages("ZZZZZZZQQQ", SERVED, "What is it?"), **length).json()
    assert cut["prompt_token_ids"] == kept["prompt_token_ids"]
    assert cut["choices"][0]["token_ids"] == kept["choices"][0]["token_ids"]


def test_a_prompt_that_was_cut_before_its_image_is_refused(running):
    conversation = messages(SERVED, "A text that is long enough to be all that is left.")
    assert_refused(
        chat(running, conversation, truncate_prompt_tokens=8, truncation_side="left"), "placeholder"
    )


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"mm_processor_kwargs": {"do_resize": False}}, "do_resize"),
        ({"mm_processor_kwargs": {"max_pixels": "many"}}, "max_pixels"),
        ({"limit_mm_per_prompt": {"video": 1}}, "video"),
        ({"allowed_local_media_path": "/no/such/folder"}, "/no/such/folder"),
        ({"allowed_media_domains": ["https://example.com"]}, "a host's name"),
    ],
    ids=str,
)
def test_bad_image_flags_stop_the_start(qwen, options, cause):
    with pytest.raises(SetupError, match=cause):
        Pools.of(parse_config({"model": str(qwen)} | options))


def test_a_text_model_takes_no_flags_for_images(tiny_model):
    with pytest.raises(SetupError, match=r"--allowed-media-domains .* takes only text"):
        Pools.of(parse_config({"model": str(tiny_model), "allowed_media_domains": ["example.com"]}))


def test_a_step_has_room_for_gemmas_image_beside_all_other_rows(tmp_path):
    model = save_config(tmp_path, FULL_SIZE["gemma-4-31b"])
    limits = pools_of(model, speculative_config=NGRAM).generating.limits
    assert (limits.step_tokens, limits.largest_image) == (544, 280)
    assert pools_of(model, max_num_batched_tokens=288).generating.limits.largest_image == 288 - 64 - 2
    assert pools_of(model, tpu="v6e-4").generating.least_microbatch == 280 + 2 + 256
    with pytest.raises(SetupError, match="--max-num-batched-tokens 626"):
        pools_of(model, max_num_batched_tokens=512, mm_processor_kwargs={"max_soft_tokens": 560})


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decode_with_shards_ranks_and_drafts(
    start_cluster, tiny_eagle, tmp_path, family, website
):
    model = save_tiny_image_model(tmp_path, family)
    eagle = {"method": "eagle3", "model": str(tiny_eagle), "num_speculative_tokens": 2}
    with start_cluster(
        model=str(model),
        prefill="tp=2,dp=2",
        decode="pp=2",
        encoder_cache_size=80,
        **WHOLE_IMAGES if family == "Gemma4" else {},
        speculative_config=NGRAM if family == "Qwen2_5_VL" else eagle,
    ) as cluster:
        crowd(cluster, model)
        assert cluster.metric("podline:kv_transfers_total") >= 6
        assert cluster.metric("vllm:spec_decode_num_draft_tokens_total") > 0
        url = f"http://127.0.0.1:{website.server_port}/picture"
        assert_refused(chat(cluster, messages(by_url(url))), "--allowed-media-domains")
        assert_refused(
            chat(cluster, messages(by_url(f"file://{tmp_path}/a.png"))), "--allowed-local-media-path"
        )
        assert not website.hosts
        cluster.assert_clean()

        # Without the prefill pool, the decode replica encodes for itself.
        os.kill(stage_pid(cluster.replicas(role="prefill")[0], 0), signal.SIGKILL)
        answer(cluster, Shown(model, picture(20), picture(21)))


@pytest.mark.slow
def test_gemmas_images_stay_within_a_step(start_cluster, tmp_path):
    model = save_tiny_image_model(tmp_path, "Gemma4")
    with start_cluster(model=str(model), long_prefill_token_threshold=70, **WHOLE_IMAGES) as cluster:
        asked = [
            Shown(model, "so " * 9 * seed, picture(seed % 2, 40, 40), picture(1, 40, 40)) for seed in range(5)
        ]
        responses = together([functools.partial(chat, cluster, shown.messages) for shown in asked])
        for shown, response in zip(asked, responses, strict=True):
            shown.assert_greedy(response.json()["choices"][0]["token_ids"])
        assert answer(cluster, asked[1])  # from a prefix that ends within an image
        assert_refused(chat(cluster, messages(picture(0, 100, 70))), "--long-prefill-token-threshold")
        cluster.assert_clean()


@pytest.mark.slow
def test_a_request_moves_to_another_replica_with_its_images(start_cluster, qwen):
    shown = Shown(qwen, picture(0), "and", picture(1, 24, 64))
    with start_cluster(model=str(qwen), replicas=2) as cluster:
        stream = events(chat(cluster, shown.messages, max_tokens=400, stream=True))
        chunks = [next(stream) for _ in range(3)]
        (request,) = cluster.model.dispatcher.requests.values()
        os.kill(stage_pid(cluster.replicas(id=request.replica.record.id)[0], 0), signal.SIGKILL)
        output = [
            token for chunk in [*chunks, *stream] for token in chunk["choices"][0].get("token_ids") or ()
        ]
        assert len(output) == 400
        shown.assert_greedy(output)
        eventually(lambda: cluster.metric("podline:requests_migrated_total") == 1, 10)


FEW_TILES = {"size": {"longest_edge": 512}}


@pytest.fixture(scope="module")
def smolvlm_answers():
    """By the prompt's length: one image in one chunk, one that a chunk ends in, and two."""
    red, blue = Image.new("RGB", (320, 240), "white"), Image.new("RGB", (200, 300), "yellow")
    red.paste("red", (60, 40, 220, 200))
    blue.paste("blue", (0, 0, 100, 300))
    long_text = "Please look closely at the picture that follows, and take all the time you need. " * 3
    questions = [
        (red, "Describe this image."),
        (long_text, blue, "Which colours does it have?"),
        (blue, red, "How do these two images differ?"),
    ]
    asked = [Shown(REAL_IMAGE_MODEL, *parts, **FEW_TILES) for parts in questions]
    places = asked[1].plan_entries()[0][0].places
    assert len(asked[0].prompt) <= 96
    assert places[0] < 96 <= places[-1]
    generate = functools.partial(
        reference_model(REAL_IMAGE_MODEL).generate, max_new_tokens=12, do_sample=False
    )
    return [(shown, generate(**shown.inputs)[0, len(shown.prompt) :].tolist()) for shown in asked]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{}, {"pipeline_parallel_size": 2}, {"prefill": "pp=1", "decode": "pp=1"}], ids=str
)
def test_smolvlm_answers_as_in_transformers(start_cluster, smolvlm_answers, layout):
    limits = {"max_model_len": 512, "max_num_seqs": 1, "max_num_batched_tokens": 96}
    with start_cluster(model=REAL_IMAGE_MODEL, mm_processor_kwargs=FEW_TILES, **limits | layout) as cluster:
        for shown, expected in smolvlm_answers:
            body = chat(cluster, shown.messages, ignore_eos=False).json()
            assert body["prompt_token_ids"] == shown.prompt
            assert body["choices"][0]["token_ids"] == expected
            print(body["choices"][0]["message"]["content"])
        if "prefill" in layout:
            eventually(lambda: cluster.metric("podline:kv_transfers_total") == 3, 10)
        cluster.assert_clean()


@pytest.mark.slow
def test_text_goes_on_between_the_tiles_of_an_image(start_cluster, tmp_path, monkeypatch):
    """With so long a pause, the second tile comes only when the text has ended."""
    model = save_tiny_image_model(tmp_path)
    monkeypatch.setattr("podline.workers.scheduler.images.STEPS_BETWEEN_TILES", 1 << 30)
    with start_cluster(model=str(model)) as cluster, ThreadPoolExecutor(1) as pool:
        text = events(cluster.stream([4], max_tokens=200))
        next(text)
        with frozen(stage_pid(cluster.replicas()[0], 0)):
            image = pool.submit(answer, cluster, Shown(model, picture(0)), max_tokens=1)
            eventually(lambda: len(cluster.model.dispatcher.requests) == 2)
        image.result()
        assert cluster.metric("vllm:generation_tokens_total") == 201
