"""One private server, as `LLM` and a batch use it."""

import asyncio
import contextlib
import io
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
import vllm
from safetensors.numpy import load_file
from tqdm import tqdm
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from podline.cluster.batch.command import answer_lines
from podline.cluster.batch.files import FileOutput
from podline.cluster.batch.ledger import Ledger
from podline.cluster.offline import LLM, SamplingParams
from support.adapters import expected_logprobs, save_adapter
from support.clusters.client import eventually, together
from support.clusters.offline import PODLINE, family, flags_of, jsonl, lines_in, request, rows_of
from support.models import assert_greedy, random_prompt, reference_logprobs, save_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]
LIMITS = {"max_num_batched_tokens": 16, "max_model_len": 128, "max_queued_requests": 2}


@pytest.fixture(scope="module")
def llm(tiny_settings):
    markers = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
    with LLM(**tiny_settings | LIMITS, tokenizer=None, reasoning_config=markers) as llm:
        yield llm
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("Hello")


def test_the_tokenizer_is_the_servers(llm):
    text = llm.get_tokenizer().apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    (result,) = llm.chat(HELLO, GREEDY)
    assert llm.get_tokenizer().encode(text, add_special_tokens=False) == result.prompt_token_ids


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda llm: llm.classify("a"), ValueError, "can't serve /classify. It generates"),
        (lambda llm: llm.classify("a", pooling_params=vllm.PoolingParams(task="embed")), ValueError, "task"),
        (lambda llm: llm.score("a", "b"), ValueError, "can't serve /v1/score"),
        (lambda llm: llm.score(["a", "b"], ["c"] * 3), ValueError, "needs 1 or the 3 of data_2"),
        (lambda llm: llm.score("a", [1, 2]), TypeError, "must be text"),
        (lambda llm: llm.score("a", "b", chat_template="{{ 1 }}"), ValueError, "Give it to LLM"),
    ],
)
def test_what_cannot_be_classified_or_scored_is_refused(llm, ask, error, message):
    with pytest.raises(error, match=message):
        ask(llm)


def test_every_form_of_prompt_gets_the_models_answer_in_its_order(llm, tiny_model):
    ids = transformers.AutoTokenizer.from_pretrained(tiny_model).encode("Hello")
    forms = ["Hello", {"prompt": "Hello", "cache_salt": "x"}, ids, {"prompt_token_ids": np.array(ids)}]
    others = [random_prompt(seed, 40 - seed) for seed in range(20)]
    results = llm.generate([*forms, *others], GREEDY)
    assert [each.prompt_token_ids for each in results] == [ids] * 4 + others
    assert [each.prompt for each in results[:4]] == ["Hello", "Hello", None, None]
    for result in results:
        assert_greedy(tiny_model, result.prompt_token_ids, result.outputs[0].token_ids)
    assert llm.generate(ids, GREEDY)[0].outputs == llm.generate("Hello", GREEDY)[0].outputs
    assert llm.generate([]) == [] and len(llm.generate("Hello")[0].outputs[0].token_ids) <= 16


def test_vllms_own_params_are_taken_one_for_each_prompt(llm):
    params = [
        vllm.SamplingParams(n=3, seed=1, max_tokens=3, ignore_eos=True, detokenize=False),
        vllm.SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"])),
        vllm.SamplingParams(logit_bias={7: 100}, stop_token_ids=[7]),
    ]
    several, chosen, stopped = llm.generate(["Hello"] * 3, params, use_tqdm=False)
    assert [(each.index, each.text, len(each.token_ids)) for each in several.outputs] == [
        (index, "", 3) for index in range(3)
    ]
    assert chosen.outputs[0].text in ("yes", "no")
    assert (stopped.outputs[0].finish_reason, stopped.outputs[0].stop_reason) == ("stop", 7)


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_logprobs_have_vllms_shape(llm, tiny_model, method):
    params = SamplingParams(seed=0, max_tokens=8, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    (result,) = getattr(llm, method)(HELLO if method == "chat" else "Hello", params)
    (output,), prompt = result.outputs, result.prompt_token_ids
    expected = reference_logprobs(tiny_model, prompt + output.token_ids)[len(prompt) - 1 :]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    for token, table, row in zip(output.token_ids, output.logprobs, expected, strict=False):
        best = np.argsort(-row)[:2].tolist()
        assert set(table) == {token, *best} and [table[each].rank for each in best] == [1, 2]
        assert table[token].logprob == pytest.approx(row[token], abs=2e-3)
        assert table[token].decoded_token == tokenizer.decode([token])
    assert output.cumulative_logprob == pytest.approx(expected[range(8), output.token_ids].sum(), abs=1e-2)
    assert result.prompt_logprobs[0] is None and result.prompt_logprobs[1][prompt[1]].rank >= 1


def test_a_sampled_token_displaces_none_of_the_most_logprobs(llm):
    params = SamplingParams(seed=0, temperature=2, max_tokens=8, ignore_eos=True, logprobs=20)
    tables = llm.chat(HELLO, params)[0].outputs[0].logprobs
    assert max(map(len, tables)) == 21
    assert all({each.rank for each in table.values()} - {None} == set(range(1, 21)) for table in tables)


def test_chat_applies_the_template_or_the_callers_own(llm, tiny_model):
    first, second = llm.chat([HELLO, HELLO * 2], GREEDY)
    assert first.prompt == "user: Hello\nassistant: " and second.prompt.count("Hello") == 2
    assert_greedy(tiny_model, first.prompt_token_ids, first.outputs[0].token_ids)
    tools, template = (
        [{"type": "function", "function": {"name": "add"}}],
        "{{ tools[0].function.name }}{{ x }}",
    )
    (own,) = llm.chat(HELLO, GREEDY, chat_template=template, tools=tools, chat_template_kwargs={"x": "!"})
    assert own.prompt == "add!"


@pytest.mark.parametrize("max_tokens", [None, 100, 5000])
def test_an_answer_stops_at_the_end_of_the_context(llm, max_tokens):
    params, text = SamplingParams(max_tokens=max_tokens, ignore_eos=True), "Hello " * 18
    for result in llm.generate(text, params) + llm.chat([{"role": "user", "content": text}], params):
        assert len(result.prompt_token_ids) + len(result.outputs[0].token_ids) == 128


@pytest.mark.slow
def test_each_prompt_gets_its_own_adapter_even_under_one_name(tiny_settings, tiny_model, tmp_path):
    paths = [str(save_adapter(tiny_model, tmp_path / str(seed), 4, ["q_proj"], seed)) for seed in (1, 2)]
    adapters = [LoRARequest("adapter", number, path) for number, path in enumerate(paths, 1)]
    params = SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True)
    with LLM(**tiny_settings, enable_lora=True) as llm:
        results = llm.generate(["Hello"] * 3, params, lora_request=[*adapters, None])
    for result, path in zip(results, [*paths, None], strict=True):
        (output,) = result.outputs
        expected = expected_logprobs(result.prompt_token_ids, output.token_ids, tiny_model, path)
        assert output.cumulative_logprob == pytest.approx(expected.sum(), abs=1e-2)
    assert results[1].lora_request is adapters[1]


@pytest.mark.parametrize("params", [SamplingParams, vllm.SamplingParams])
def test_a_thinking_budget(llm, params):
    (result,) = llm.generate("<think>", params(temperature=0, thinking_token_budget=0))
    assert result.outputs[0].text.startswith("</think>")


def test_it_sleeps_and_takes_weights(llm, tiny_model, tmp_path):
    prompt, other = random_prompt(0, 20), save_tiny_model(tmp_path, seed=1)
    llm.sleep(level=2)
    with pytest.raises(RuntimeError, match="asleep"):
        llm.generate("Hello")
    llm.update_weights(load_file(other / "model.safetensors"), label="other")
    assert not llm.wake_up(["weights"]) and llm.wake_up()
    (output,) = llm.generate([prompt], GREEDY)[0].outputs
    assert_greedy(other, prompt, output.token_ids)
    assert [(each.version, each.end) for each in output.weight_versions] == [("other", 6)]
    llm.pause_generation(mode="keep")
    with ThreadPoolExecutor(1) as pool:
        kept = pool.submit(llm.generate, [prompt], GREEDY)
        llm.update_weights(tiny_model)
        llm.resume_generation()
        assert_greedy(tiny_model, prompt, kept.result()[0].outputs[0].token_ids)


def test_what_cannot_be_honoured_is_refused_by_name(llm, tmp_path):
    for name, call in {
        "extra_args": lambda: llm.generate("a", vllm.SamplingParams(extra_args={"a": 1})),
        "skip_reading_prefix": lambda: llm.generate("a", vllm.SamplingParams(skip_reading_prefix_cache=True)),
        "multi_modal_data": lambda: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}),
        "token_type_ids": lambda: llm.generate({"prompt_token_ids": [1], "token_type_ids": [0]}),
        "mm_processor_kwargs": lambda: llm.chat(HELLO, mm_processor_kwargs={"size": 1}),
        "padding": lambda: llm.generate("a", tokenization_kwargs={"padding": True}),
        "priority": lambda: llm.generate("a", priority=3),
        "content_format": lambda: llm.chat(HELLO, chat_template_content_format="openai"),
        "2 prompts, and sampling_params has 1": lambda: llm.generate(["a", "b"], [GREEDY]),
        "Prompt 1: .*128": lambda: llm.generate(["a", random_prompt(0, 200)]),
        "Prompt 0: .*temperature": lambda: llm.generate("a", SamplingParams(temperature=-1)),
        "must be SamplingParams": lambda: llm.generate("a", {"n": 2}),
        "list of messages": lambda: llm.chat("Hello"),
        "enable-lora": lambda: llm.generate("a", lora_request=LoRARequest("mine", 9, str(tmp_path))),
        "no folder": lambda: llm.generate("a", lora_request=LoRARequest("gone", 10, "/no/such/adapter")),
        "hf_overrides": lambda: LLM("model", hf_overrides=lambda config: config),
    }.items():
        with pytest.raises((ValueError, TypeError), match=name):
            call()


def test_it_works_in_a_running_loop_from_threads_and_after_an_interrupt(llm):
    async def cell():
        return llm.generate("Hello", GREEDY)[0].outputs

    class Interrupting(tqdm):
        def update(self):
            super().update()
            if self.n == 1:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    expected = asyncio.run(cell())
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["Hello"] * 100_000, GREEDY, use_tqdm=Interrupting)
    assert together([lambda: asyncio.run(cell())] * 3) == [expected] * 3


def test_a_batch_gets_each_routes_answer_or_error_although_the_queue_overflows(llm, tmp_path):
    lines = [
        request("chat", "/v1/chat/completions", messages=HELLO, max_tokens=2),
        request("responses", "/v1/responses", input="Hello", max_output_tokens=2),
        request("typo", prompt="Hello", max_token=2),
        request("stranger", prompt="Hello", model="another"),
        b"{",
        *(request(number, prompt="Hello", n=3, max_tokens=2) for number in range(6)),
    ]
    ledger = Ledger(io.BytesIO(jsonl(lines)), "in")
    with contextlib.closing(FileOutput(str(tmp_path / "out"))) as output:
        answer_lines(ledger.remaining(), ledger, output, llm._client)
    rows = {row["custom_id"]: row for row in rows_of((tmp_path / "out").read_bytes())}
    assert (ledger.done, ledger.failed, len(rows)) == (11, 3, 11)
    kinds = [rows[name]["response"]["body"]["object"] for name in ("chat", "responses", "5")]
    assert kinds == ["chat.completion", "response", "text_completion"]
    assert rows["typo"]["error"]["message"] == "Line 3: /v1/completions has no option 'max_token'."
    assert [rows[name]["response"]["status_code"] for name in ("typo", "stranger")] == [400, 404]


def test_a_killed_batch_leaves_no_process_and_is_resumed_with_each_id_once(llm, tiny_settings, tmp_path):
    """The command finds its programs compiled, and the server that is already here does the rest."""
    source, target, count = tmp_path / "in", tmp_path / "out", 300
    source.write_bytes(jsonl(request(number, prompt="Once", max_tokens=2) for number in range(count)))
    with family() as ours:
        flags = *flags_of(tiny_settings | LIMITS), "--max-inflight=1"
        command = ours.start(*PODLINE, "run-batch", *flags, "-i", source, "-o", target)
        eventually(lambda: command.poll() is not None or lines_in(target) > 2, 400)
        command.send_signal(signal.SIGSTOP)
        assert len(ours.members()) > 5
        command.kill()
        assert command.wait() == -signal.SIGKILL
        ours.await_end()
    target.write_bytes(target.read_bytes()[:-50])  # A kill seldom tears a line by itself.
    kept = lines_in(target)

    ledger = Ledger(io.BytesIO(source.read_bytes()), "in")
    with contextlib.closing(FileOutput(str(target))) as output:
        ledger.take_in(output.earlier_rows(), "out")
        assert 0 < ledger.done == kept < count
        answer_lines(ledger.remaining(), ledger, output, llm._client)
    assert sorted(int(row["custom_id"]) for row in rows_of(target.read_bytes())) == list(range(count))
    assert ledger.failed == 0
