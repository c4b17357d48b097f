"""These fail when vLLM or an official client gains a field, a variant or a value that nobody has classed."""

import pkgutil
import re
from typing import Literal

import pydantic
import pytest
from fastapi.routing import APIRoute
from vllm.config import ModelConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

from podline.cluster.generate_pb2 import GenerateRequest, Sampling
from podline.cluster.grpc_api import _completion_request
from podline.workers.engine.frontend import screening
from podline.workers.engine.frontend.fields import ROUTES, settle_fields
from podline.workers.engine.frontend.fields.rules import (
    HONOURED,
    NO_EFFECT,
    Feature,
    Object,
    Refused,
    Requires,
    Server,
    Variants,
    fields,
    words,
)
from podline.workers.protocol.replica_messages import Refusal
from support.front_end import objects_of

EVERYTHING = Server(set(Feature), {"mood"})
# These are handed on whole: to a grammar, to Harmony, or to the lookup of served names.
OPAQUE = re.compile(r"\.(input_schema|previous_input_messages|model)$")


def unclassed(annotation, rule):
    """The places in a type that a rule says nothing about."""
    root = pydantic.TypeAdapter(annotation).json_schema()
    seen = set()

    def alternatives(schema):
        if "$ref" in schema:
            yield from alternatives(root["$defs"][schema["$ref"].rpartition("/")[2]])
        elif (
            members := schema.get("anyOf")
            or schema.get("oneOf")
            or [schema.get("items")] * ("items" in schema)
        ):
            for member in members:
                yield from alternatives(member)
        else:
            yield schema

    def literals(schema):
        values = (value for each in alternatives(schema) for value in each.get("enum") or [each.get("const")])
        return [value for value in values if isinstance(value, str)]

    def keys(rule):
        return set(getattr(getattr(rule, "rule", rule), "fields", ()))

    def walk(schema, rule, place):
        rule = rule.rule if isinstance(rule, Requires) else rule
        if rule is NO_EFFECT or isinstance(rule, Refused) or OPAQUE.search(place):
            return
        for each in alternatives(schema):
            if (id(each), id(rule)) in seen:
                continue
            seen.add((id(each), id(rule)))
            properties = each.get("properties") or {}
            if isinstance(rule, Variants):
                tags = literals(properties.get(rule.tag, {}) if properties else each)
                for word in tags or [rule.word_of(dict.fromkeys(properties))] * bool(properties):
                    if variant := rule.rules.get(word) or rule.other:
                        own = properties.keys() - {rule.tag}
                        if len(tags) > 1:  # One class holds all variants' fields, and each has only some.
                            own -= route_names - keys(variant)
                        kept.append(rest := {"properties": {name: properties[name] for name in own}})
                        yield from walk(rest, variant, f"{place}.{word}")
                    else:
                        yield f"{place}={word}"
                continue
            yield from (f"{place}={word}" for word in literals(each))
            for name, value in properties.items():
                if isinstance(rule, Object) and name in rule.fields:
                    yield from walk(value, rule.fields[name], f"{place}.{name}")
                else:
                    yield f"{place}.{name}"

    route_names = {name for each in objects_of(rule) for name in each.fields}
    kept = []  # so that no id in `seen` is used again
    return sorted(set(walk(root, rule, "")))


def test_the_walk_finds_a_new_field_variant_and_value():
    class Old(pydantic.BaseModel):
        type: Literal["old"]
        size: Literal["small", "huge"]
        colour: str

    class New(pydantic.BaseModel):
        type: Literal["new"]

    class Request(pydantic.BaseModel):
        parts: list[Old | New] | None
        mode: Literal["fast"]
        extra: int

    rule = fields("mode", parts=words(old=fields(size=words("small"))))
    found = [".extra", ".mode=fast", ".parts.old.colour", ".parts.old.size=huge", ".parts=new"]
    assert unclassed(Request, rule) == found


@pytest.fixture(scope="module")
def vllm_routes(tiny_model):
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(["--enable-scale-out"])
    pooling = ModelConfig(str(tiny_model), runner="pooling", hf_overrides={"num_labels": 1})
    tasks = {"generate": None, "embed": pooling, "classify": pooling}
    return {
        route.path: route for task in tasks for route in build_app(arguments, (task,), tasks[task]).routes
    }


VLLMS_ROUTES = [path for path in ROUTES if path != "/v1/responses/input_tokens"]


def test_every_route_is_served_or_refused(vllm_routes):
    of_the_ingress = {"/health", "/metrics", "/v1/models"}
    of_the_ingress |= {"/v1/responses/{response_id}", "/v1/responses/{response_id}/cancel"}
    assert vllm_routes.keys() == screening.SERVED_ROUTES | of_the_ingress | screening.REFUSED_ROUTES
    served = (vllm_routes[path] for path in screening.SERVED_ROUTES)
    assert {route.path for route in served if isinstance(route, APIRoute) and route.body_field} == set(
        VLLMS_ROUTES
    )


@pytest.mark.parametrize("path", VLLMS_ROUTES)
def test_all_that_vllm_takes_is_classed(vllm_routes, path):
    assert unclassed(vllm_routes[path].body_field.field_info.annotation, ROUTES[path].body) == []


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (
            "/v1/chat/completions",
            "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming",
        ),
        ("/v1/completions", "openai.types.completion_create_params:CompletionCreateParamsStreaming"),
        ("/v1/embeddings", "openai.types.embedding_create_params:EmbeddingCreateParams"),
        ("/v1/responses", "openai.types.responses.response_create_params:ResponseCreateParamsStreaming"),
        (
            "/v1/responses/input_tokens",
            "openai.types.responses.input_token_count_params:InputTokenCountParams",
        ),
        ("/v1/messages", "anthropic.types.message_create_params:MessageCreateParamsStreaming"),
        ("/v1/messages", "anthropic.types.beta.message_create_params:MessageCreateParamsStreaming"),
        (
            "/v1/messages/count_tokens",
            "anthropic.types.beta.message_count_tokens_params:MessageCountTokensParams",
        ),
    ],
)
def test_all_that_the_official_clients_send_is_classed(path, name):
    assert unclassed(pkgutil.resolve_name(name), ROUTES[path].body) == []


@pytest.mark.parametrize("field", Sampling.DESCRIPTOR.fields, ids=lambda field: field.name)
def test_every_grpc_option_becomes_one_that_completions_honour(field):
    value = {"logit_bias": {1: 1}, "stop": ["a"], "stop_token_ids": [1], "json_schema": "{}", "regex": "a"}
    assert {each.name for each in GenerateRequest.DESCRIPTOR.fields} == {
        "text",
        "tokens",
        "model",
        "sampling",
    }
    plain = _completion_request(GenerateRequest(text="a"), stream=False)
    body = _completion_request(
        GenerateRequest(text="a", sampling={field.name: value.get(field.name, 1)}), False
    )
    settle_fields("/v1/completions", body, EVERYTHING)
    [name] = body.keys() - plain.keys()
    assert name == "structured_outputs" or ROUTES["/v1/completions"].body.fields[name] is HONOURED


def refusable(rule, wrap=lambda value: value, name=""):
    """For each thing that a rule refuses: a word that names it, and a value that has it."""
    rule = rule.rule if isinstance(rule, Requires) else rule
    if isinstance(rule, Refused):
        yield name, wrap("something")
    elif isinstance(rule, Object):
        yield "misspelt", wrap({"misspelt": 1})
        for key, inner in rule.fields.items():
            yield from refusable(inner, lambda value, key=key: wrap({key: value}), key)
    elif isinstance(rule, Variants):
        for word, inner in rule.rules.items():

            def tagged(value, word=word):
                return wrap([(value if isinstance(value, dict) else {}) | {rule.tag: word}])

            yield from refusable(inner, tagged, word)


@pytest.mark.parametrize("path", ROUTES)
def test_what_is_refused_or_unknown_is_named_at_any_depth(path):
    for name, body in refusable(ROUTES[path].body):
        with pytest.raises(Refusal, match=f"'{name}'"):
            settle_fields(path, body, EVERYTHING)
