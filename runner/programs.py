"""Compiled programs. Each is compiled when first met, until the table is frozen."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding

from podline.runner.sharding import BY_RANK, AnyMesh, platform_of, put


class Flat[Module: nnx.Module]:
    """A module taken apart once, since walking its tree on every call would cost more than a step."""

    def __init__(self, module: Module) -> None:
        self.arrays, self._tree = jax.tree.flatten(module)

    def rebuild(self, arrays: list[jax.Array]) -> Module:
        return jax.tree.unflatten(self._tree, arrays)

    def replace(self, old: jax.Array, new: jax.Array) -> None:
        self.arrays[:] = [new if array is old else array for array in self.arrays]


class Programs:
    """The table of one stage.

    An abstract table compiles and runs nothing: it returns descriptions of the results. That is how
    memory is measured before the KV pool exists, and how a stage is compiled for a TPU that isn't here.
    On an abstract mesh it stops short of compiling, and fills `lowered`.
    """

    def __init__(self, mesh: AnyMesh, abstract: bool = False) -> None:
        self.mesh = mesh
        self.abstract = abstract
        self.compiled: dict[tuple[str, int], jax.stages.Compiled] = {}
        self.lowered: dict[tuple[str, int], jax.stages.Lowered] = {}
        self._frozen = False
        self._observers: list[Callable[[tuple[str, int]], None]] = []

    def freeze(self) -> None:
        self._frozen = True

    @contextlib.contextmanager
    def observed(self, observer: Callable[[tuple[str, int]], None]) -> Iterator[None]:
        """`observer` gets the key of each program that is compiled within the block, before it first runs."""
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    def define(
        self,
        function: Callable[..., Any],
        outputs: Any = BY_RANK,
        donate: tuple[int, ...] = (),
        name: str = "",
    ) -> Callable[..., Any]:
        """`function` is written for one device. The result is called with its size, then its arguments.

        Arrays keep their own sharding, and NumPy arguments are split by rank.
        """
        name = name or function.__name__.lstrip("_")
        spans_hosts = not self.abstract and self.mesh.is_multi_process

        def call(size: int, *arguments: Any) -> Any:
            if (program := self.compiled.get((name, size))) is None:
                if self._frozen:
                    raise LookupError(f"{name}[{size}] was not compiled at warm-up")
                lowered = self._lower(function, arguments, outputs, donate)
                if isinstance(self.mesh, AbstractMesh):
                    self.lowered[name, size] = lowered
                    return lowered.out_info
                program = self.compiled[name, size] = lowered.compile()
                for observer in self._observers:
                    observer((name, size))
            if self.abstract:
                return program.out_info
            if spans_hosts:
                arguments = jax.tree.map(self._put_if_on_host, arguments)
            return program(*arguments)

        return call

    def scratch_bytes(self) -> int:
        """What one step needs on each device besides weights and pages, if all of its programs overlap."""
        needs: dict[str, int] = {}
        for (name, _), program in self.compiled.items():
            memory: Any = program.memory_analysis()
            need = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
            needs[name] = max(needs.get(name, 0), need)
        return sum(needs.values())

    def _put_if_on_host(self, leaf: Any) -> Any:
        return put(self.mesh, leaf) if isinstance(leaf, np.ndarray) else leaf

    def _describe(self, leaf: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self.mesh, BY_RANK) if isinstance(leaf, np.ndarray) else leaf.sharding
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    def _lower(
        self, function: Callable[..., Any], arguments: Any, outputs: Any, donate: tuple[int, ...]
    ) -> jax.stages.Lowered:
        described = jax.tree.map(self._describe, arguments)
        inputs = jax.tree.map(lambda leaf: leaf.sharding.spec, described)
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), outputs)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            traced = jax.jit(mapped, donate_argnums=donate, out_shardings=shardings).trace(*described)
            return traced.lower(lowering_platforms=(platform_of(self.mesh),))
