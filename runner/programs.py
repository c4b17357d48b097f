"""Compiled programs. Each is compiled when first met, until the table is frozen."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from podline.kernels.invariance import is_invariant
from podline.runner.compiling import check_kernels_fit, compiler_options
from podline.runner.sharding import BY_RANK, AnyMesh, platform_of, put, zeros

Key = tuple[str, int]  # a program's name and size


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
    On an abstract mesh it stops short of compiling, and fills `traced`.
    """

    def __init__(self, mesh: AnyMesh, abstract: bool = False, batch_invariant: bool = False) -> None:
        self.mesh = mesh
        self._batch_invariant = batch_invariant
        self.abstract = abstract
        self.compiled: dict[Key, jax.stages.Compiled] = {}
        self.traced: dict[Key, jax.stages.Traced] = {}
        self._frozen = False
        self._submit: Callable[[Key, jax.stages.Lowered], None] | None = None
        self._has_run_dry = False

    def freeze(self) -> None:
        self._frozen, self._has_run_dry = True, False
        self.traced.clear()

    def lower(self, key: Key) -> jax.stages.Lowered:
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return self.traced[key].lower(lowering_platforms=(platform_of(self.mesh),))

    @property
    def lowered(self) -> dict[Key, jax.stages.Lowered]:
        return {key: self.lower(key) for key in self.traced}

    @contextlib.contextmanager
    def dry_run(self, submit: Callable[[Key, jax.stages.Lowered], None]) -> Iterator[None]:
        """Within the block nothing runs, and `submit` gets each program that the table lacks.

        Callers are left with descriptions in the place of their state, which at start-up is all zeros.
        So until the table is frozen, a description stands for zeros, and the same calls restore the state.
        """
        self._submit, self._has_run_dry = submit, True
        try:
            yield
        finally:
            self._submit = None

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
            if (program := self.compiled.get(key := (name, size))) is None:
                if self._frozen:
                    raise LookupError(f"{name}[{size}] was not compiled at warm-up")
                if key in self.traced:
                    return self.traced[key].out_info
                self.traced[key] = self._trace(function, arguments, outputs, donate)
                if self._submit:
                    self._submit(key, self.lower(key))
                if self._submit or isinstance(self.mesh, AbstractMesh):
                    return self.traced[key].out_info
                try:
                    program = self.compiled[key] = self.lower(key).compile()
                finally:
                    del self.traced[key]
            if self.abstract or self._submit:
                return program.out_info
            if self._has_run_dry:
                arguments = jax.tree.map(_zeros_if_described, arguments)
            if spans_hosts:
                arguments = jax.tree.map(self._put_if_on_host, arguments)
            return program(*arguments)

        return call

    def put(self, whole: np.ndarray, spec: PartitionSpec = BY_RANK) -> Any:
        """For an argument that is split otherwise than by rank, or that several calls take."""
        if self.abstract:
            return jax.ShapeDtypeStruct(whole.shape, whole.dtype, sharding=NamedSharding(self.mesh, spec))
        return put(self.mesh, whole, spec)

    def zeros(self, described: Any) -> Any:
        return described if self.abstract else zeros(described)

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

    def _trace(
        self, function: Callable[..., Any], arguments: Any, outputs: Any, donate: tuple[int, ...]
    ) -> jax.stages.Traced:
        described = jax.tree.map(self._describe, arguments)
        inputs = jax.tree.map(lambda leaf: leaf.sharding.spec, described)
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), outputs)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh), is_invariant(self._batch_invariant):
            options = compiler_options(self.mesh)
            program = jax.jit(
                mapped, donate_argnums=donate, out_shardings=shardings, compiler_options=options
            )
            traced = program.trace(*described)
            if platform_of(self.mesh) == "tpu":
                check_kernels_fit(traced.jaxpr)
            return traced


def _zeros_if_described(leaf: Any) -> Any:
    return zeros(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
