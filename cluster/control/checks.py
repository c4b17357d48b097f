"""Finds a config's files, and checks all that can be checked before anything is touched.

It runs in a process of its own, which may take minutes, load a user's plugins, or crash.
"""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray

from podline.cluster.config.file import read_config_text
from podline.cluster.config.parsing import build_config, flag_of
from podline.cluster.config.placement import ACTOR_OPTIONS, ON_THE_HEAD
from podline.cluster.config.pools import Files, Pools, require_room_on
from podline.cluster.config.revision import Recipe
from podline.cluster.config.serve import OF_THE_SERVER, LoraModule, ServeConfig
from podline.cluster.config.vetting import vet_adapter, vet_weights
from podline.cluster.state.calls import CHECK_SECONDS
from podline.cluster.state.catalog import StoredConfig
from podline.cluster.state.desired import DesiredState
from podline.cluster.tpu.discovery import discover
from podline.runner.errors import SetupError, describe_error
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.admin_tasks import WeightsTask


class Running(NamedTuple):
    """The server as it is."""

    server: ServeConfig
    recipes: Mapping[str, Recipe]
    desired: Mapping[str, DesiredState]
    is_one_host: bool
    has_tenants: bool = False


class Checked(NamedTuple):
    recipes: list[Recipe]
    tenants: tuple[Tenant, ...]
    notes: list[str]


Given = bytes | ServeConfig | StoredConfig  # the content of a file, a config, or an earlier one


def check(given: Given, folder: str | None, running: Running) -> Checked:
    task = ray.remote(max_calls=1, max_retries=0, **ACTOR_OPTIONS, **ON_THE_HEAD)(_check)
    outcome = task.remote(given, folder, running)
    try:
        if isinstance(checked := ray.get(outcome, timeout=CHECK_SECONDS), str):
            raise SetupError(checked)
        return checked
    except ray.exceptions.GetTimeoutError:
        ray.cancel(outcome, force=True)
        raise SetupError(f"The config's files could not be checked within {CHECK_SECONDS} s.") from None
    except ray.exceptions.RayError as error:
        raise SetupError(
            f"The check of the config has crashed: {str(error).strip().splitlines()[-1]}"
        ) from None


def _check(given: Given, folder: str | None, running: Running) -> Checked | str:
    notes: list[str] = []
    with contextlib.suppress(OSError):  # The caller may be on another machine.
        os.chdir(folder or ".")
    try:
        config = _parse(given, running.server, notes) if isinstance(given, bytes) else given
        wanted = config.recipes if isinstance(config, StoredConfig) else config.each_model
        if running.has_tenants and not config.tenants:
            _require_own_key(running.server)
        models = [_check_named(each, running, notes, len(wanted) > 1) for each in wanted]
        _require_distinct_names([recipe for recipe, _ in models], running)
        if running.is_one_host:
            require_room_on(
                host.slice_type if (host := discover()) else None, [pools for _, pools in models if pools]
            )
    except SetupError as error:
        return str(error)
    return Checked([recipe for recipe, _ in models], config.tenants, notes)


def _parse(content: bytes, server: ServeConfig, notes: list[str]) -> ServeConfig:
    config = build_config(read_config_text(content, "The config"), notes.append)
    for name in sorted(config.model_fields_set & OF_THE_SERVER - {"fresh"}):
        if getattr(config, name) != getattr(server, name):
            raise SetupError(
                f"{flag_of(name)[2:]} differs from what the server was started with, and a roll-out can't "
                "change it. Leave it out, or change it by `serve deploy` or a restart."
            )
    return config


def _require_own_key(server: ServeConfig) -> None:
    if not (server.with_keys_from(os.environ).api_key or server.no_api_key):
        raise SetupError(
            "This server has no API key of its own, so without `tenants` it would be open to all. "
            "That takes a start or a `serve deploy` with `no-api-key: true`."
        )


def _check_named(
    wanted: ServeConfig | Recipe, running: Running, notes: list[str], is_one_of_several: bool
) -> tuple[Recipe, Pools | None]:
    config = wanted.config if isinstance(wanted, Recipe) else wanted
    try:
        return _check_model(config, wanted if isinstance(wanted, Recipe) else None, running, notes)
    except Exception as error:  # vLLM and a user's plugins raise errors of any kind.
        raise SetupError(f"{config.names[0]}: " * is_one_of_several + describe_error(error)) from None


def _check_model(
    config: ServeConfig, earlier: Recipe | None, running: Running, notes: list[str]
) -> tuple[Recipe, Pools | None]:
    name = config.names[0]
    current, desired = running.recipes.get(name), running.desired.get(name, DesiredState())
    try:
        pools = Pools.of(config, earlier.files if earlier else _kept_from(current, config))
        recipe = earlier or Recipe.of(config, pools, _updated_weights(desired, current, pools))
    except SetupError as error:
        if not (current and current.settings == config.settings):
            raise
        notes.append(f"{name} stays as it is, since its files can't be used now: {error}")
        return current, None  # One broken model must not block the changes of all others.
    if current and recipe.numbered(0, current) is current:
        return recipe, pools
    notes += pools.notes
    spec, tuning = pools.generating, desired.on(recipe.base)
    if not (spec.has_dummy_weights or spec.source.missing_files()):
        vet_weights(spec)
    for adapter in (each for each in tuning.adapters.values() if each.name not in tuning.modules):
        try:
            if not config.enable_lora:
                raise SetupError("The config lacks enable-lora.")
            if not adapter.arrays:
                module = LoraModule(name=adapter.name, path=adapter.source.name)
                vet_adapter(module, spec, tuning.weights, adapter.source)
        except SetupError as error:
            raise SetupError(f"The adapter {adapter.name!r} is loaded. {error} Unload it first.") from None
    asyncio.run(_try_front_end(pools))
    return recipe, pools


def _updated_weights(desired: DesiredState, current: Recipe | None, pools: Pools) -> WeightsTask | None:
    source = current and current.files.model
    return (
        desired.weights
        if source and source.weights_identity == pools.generating.source.weights_identity
        else None
    )


def _kept_from(current: Recipe | None, config: ServeConfig) -> Files:
    """A branch of the Hub may have moved on, and only a change of `revision` is a wish to follow it."""
    if current is None:
        return Files()

    def kept(source: Any, *keys: str) -> Any:
        keys = (*keys, "download_dir", "trust_remote_code")
        is_same = all(getattr(config, key) == getattr(current.config, key) for key in keys)
        return source if source and source.is_on_hub and is_same else None

    files = current.files
    return Files(
        kept(files.model, "model", "revision"),
        kept(files.tokenizer, "model", "tokenizer", "tokenizer_revision"),
        kept(files.draft, "speculative_config"),
    )


async def _try_front_end(pools: Pools) -> None:
    """vLLM checks parsers, templates and the tokenizer only by loading them."""
    from podline.workers.engine.frontend.app import build_front_end
    from podline.workers.engine.frontend.outputs import OutputQueue

    await build_front_end(pools.generating, None, OutputQueue(1))  # type: ignore[arg-type]


def _require_distinct_names(recipes: Sequence[Recipe], running: Running) -> None:
    """The config has seen to its own names, and knows nothing of adapters that were loaded by the route."""
    owners = {name: each.name for each in recipes for name in each.config.names}
    owners |= {adapter.name: each.name for each in recipes for adapter in each.adapters}
    for recipe in recipes:
        tuning = running.desired.get(recipe.name, DesiredState()).on(recipe.base)
        for name in tuning.adapters.keys() - tuning.modules.keys():
            if owners.setdefault(name, recipe.name) != recipe.name:
                raise SetupError(
                    f"{name!r} is the name of an adapter of {recipe.name}, and can't be used again."
                )
