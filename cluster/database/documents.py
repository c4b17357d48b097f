"""Pinned files as the database's JSON. Every later release reads it, so it follows no class of ours."""

from pathlib import Path
from typing import Any

from podline.cluster.config.pools import Files
from podline.cluster.config.revision import Chips, Recipe
from podline.workers.config.generation import GenerationDefaults
from podline.workers.config.replica_spec import Role
from podline.workers.config.tenant import Tenant
from podline.workers.protocol.admin_tasks import AdapterTask, Arrays, WeightsTask
from podline.workers.sources.pins import Pin
from podline.workers.sources.source import ModelSource

Json = dict[str, Any]
_SOURCES = "model", "tokenizer", "draft"


def from_source(source: ModelSource) -> Json:
    place = {"name": source.name, "commit": source.commit, "path": source.path and str(source.path)}
    pins = {"small_files": source.small_files, "weight_files": source.weight_files}
    return place | {"download_dir": source.download_dir} | pins


def to_source(stored: Json) -> ModelSource:
    small, weights = (tuple(Pin(*each) for each in stored[kind]) for kind in ("small_files", "weight_files"))
    path = stored["path"] and Path(stored["path"])
    return ModelSource(stored["name"], stored["commit"], path, stored["download_dir"], small, weights)


def from_adapter(adapter: AdapterTask) -> Json:
    names = {"name": adapter.name, "base_model_name": adapter.base_model_name}
    return names | {"source": _source_of(adapter), "digest": adapter.digest}


def to_adapter(stored: Json, **identity: int) -> AdapterTask:
    source, (label, arrays) = to_source(stored["source"]), _extras(stored["source"])
    name, digest, base = stored["name"], stored["digest"], stored["base_model_name"]
    return AdapterTask(name, source, digest, base, label, arrays, **identity)


def from_weights(weights: WeightsTask) -> Json:
    return {"version": weights.version, "source": _source_of(weights)}


def to_weights(stored: Json) -> WeightsTask:
    return WeightsTask(to_source(stored["source"]), stored["version"], *_extras(stored["source"]))


def _source_of(task: AdapterTask | WeightsTask) -> Json:
    """Arrays don't outlast their replicas. That they are due is kept, so that no older weights stand in."""
    arrays = task.arrays and {"files_version": task.arrays.files_version, "names": task.arrays.names}
    return from_source(task.source) | {
        key: each for key, each in (("label", task.label), ("arrays", arrays)) if each
    }


def _extras(source: Json) -> tuple[str, Arrays | None]:
    return source.get("label", ""), Arrays(**source["arrays"]) if "arrays" in source else None


def to_tenant(stored: Json) -> Tenant:
    keys = {
        key.replace("-", "_"): tuple(each) if isinstance(each, list) else each for key, each in stored.items()
    }
    return Tenant(**keys)  # type: ignore[arg-type]


def from_recipe(recipe: Recipe) -> Json:
    files, generation = recipe.files, recipe.files.generation
    sources = {name: from_source(source) for name in _SOURCES if (source := getattr(files, name))}
    return {
        "model": recipe.name,
        "number": recipe.number,
        "release": recipe.release,
        "build": recipe.build,
        "settings": recipe.settings,
        "files": sources | {"generation": generation and generation.model_dump(exclude_defaults=True)},
        "adapters": list(map(from_adapter, recipe.adapters)),
        "chips": recipe.chips,
    }


def to_recipe(stored: Json) -> Recipe:
    files = stored["files"]
    sources = {name: to_source(files[name]) for name in _SOURCES if name in files}
    return Recipe(
        stored["settings"],
        Files(**sources, generation=GenerationDefaults(**files["generation"] or {})),
        tuple(to_adapter(each, id=0) for each in stored["adapters"]),
        {Role(role): Chips(*chips) for role, chips in stored["chips"].items()},
        stored["number"],
        stored["release"],
        stored["build"],
    )
