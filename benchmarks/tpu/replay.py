"""Counts the HBM bytes of one device's traced program, without a compiler.

The program's integers are really computed, so that loops turn and kernels' grids and block specs run as they
would. Other numbers are unknown, and a router's choices are drawn evenly. What XLA does between the kernels
is a model: it fuses what is elementwise into the next operation that isn't, and keeps small results in VMEM.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from typing import Any

import numpy as np
from jax.extend.core import Literal

_STAYS_IN_VMEM = 4 << 20
_CALLS = {"jit", "shard_map", "custom_jvp_call", "closed_call"}
_VIEWS = {"reshape", "squeeze", "optimization_barrier", "stop_gradient"}
_SLICES = {"slice", "dynamic_slice", "split", "unstack"}
_COLLECTIVES = {"all_gather", "all_to_all", "psum", "reduce_scatter", "ragged_all_to_all"}
_UNFUSED = ("dot_general", "reduce_", "arg", "cum", "sort", "top_k")


@dataclass(eq=False)
class Value:
    size: int
    numbers: Any = None
    # The stored arrays from which it would be computed in passing, with the bytes that it takes from each.
    sources: dict[object, int] = field(default_factory=dict)
    is_stored: bool = False
    is_argument: bool = False

    @classmethod
    def in_hbm(cls, size: int, is_argument: bool = False) -> "Value":
        return cls(size, None, {object(): size}, True, is_argument)


def size_of(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)


class Replay:
    def __init__(self, experts: int, window: int | None) -> None:
        """`window` is that of every attention kernel that has no mask."""
        self.bytes = Counter[str]()  # by kernel, or by XLA's operation
        self._experts, self._window, self._dice = experts, window, np.random.default_rng(0)

    def run(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        constants = (Value(0, each) for each in getattr(jaxpr, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def look_up(variables: Any) -> list[Value]:
            return [Value(0, each.val) if isinstance(each, Literal) else values[each] for each in variables]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._apply(equation, look_up(equation.invars)), strict=True))
        return look_up(jaxpr.outvars)

    def _apply(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], operands)
        if name == "cond":
            return self.run(params["branches"][int(operands[0].numbers)], operands[1:])
        if name in ("while", "scan"):
            return self._loop(params, [self._store(each, "loops") for each in operands])
        sizes = [size_of(each.aval) for each in equation.outvars]
        results = self._move(equation, operands, sizes)
        for result, numbers in zip(results, self._compute(equation, operands), strict=False):
            result.numbers = numbers
        return results

    def _loop(self, params: Any, operands: list[Value]) -> list[Value]:
        if "length" in params:  # A scan here is a loop with a known count, over no array.
            fixed, carried = (
                operands[: -len(params["jaxpr"].outvars)],
                operands[-len(params["jaxpr"].outvars) :],
            )
            for _ in range(params["length"]):
                carried = [self._store(each, "loops") for each in self.run(params["jaxpr"], fixed + carried)]
            return carried
        tested, used = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carried = operands[used:]
        while self.run(params["cond_jaxpr"], operands[:tested] + carried)[0].numbers:
            turned = self.run(params["body_jaxpr"], operands[tested:used] + carried)
            carried = [self._store(each, "loops") for each in turned]
        return carried

    def _compute(self, equation: Any, operands: list[Value]) -> Sequence[Any]:
        """For device 0. Its peers are taken to do as it does, with other experts."""
        name, params, known = equation.primitive.name, equation.params, [each.numbers for each in operands]
        results = [each.aval for each in equation.outvars]
        if name == "axis_index":
            return [np.int32(0)]
        if name == "pallas_call" or all(each.dtype.kind not in "iub" for each in results):
            return []
        if known and known[0] is None and name in ("argmax", "gather") and results[0].dtype == np.int32:
            return [self._dice.integers(self._experts, size=results[0].shape, dtype=np.int32)]
        if name == "optimization_barrier":
            return known
        if any(each is None for each in known):
            return []
        if name == "all_gather" and not params["tiled"]:  # How many rows each device has for each expert.
            return [
                np.stack(
                    [known[0], *(self._dice.permutation(known[0]) for _ in range(params["axis_size"] - 1))]
                )
            ]
        if name == "all_gather":
            others = self._dice.integers(self._experts, size=results[0].shape, dtype=np.int32)
            return [np.where(np.resize(known[0], others.shape) < 0, -1, others)]
        if name in _COLLECTIVES:
            return known
        computed = equation.primitive.bind(*known, **_unsharded(params))
        return list(map(np.asarray, computed if equation.primitive.multiple_results else [computed]))

    def _move(self, equation: Any, operands: list[Value], sizes: list[int]) -> list[Value]:
        name = equation.primitive.name
        # XLA stores a weight in the order in which a kernel takes it.
        is_same = name in ("broadcast_in_dim", "pad") or (name == "transpose" and operands[0].is_argument)
        if name == "empty":
            return [Value.in_hbm(sizes[0])]
        if name in _VIEWS or (is_same and sizes[0] == operands[0].size):
            return [replace(each, numbers=None) for each in operands[: len(sizes)]]
        if name == "pallas_call":
            name = equation.params["name"] or "megablox"
            operands = [self._store(each, "kernels' operands") for each in operands]
            self.bytes[name] += _kernel_bytes(
                equation, operands, self._window if "attention" in name else None
            )
            return [Value.in_hbm(size) for size in sizes]
        if name in ("dynamic_update_slice", "scatter", "scatter-add"):
            whole, update = self._store(operands[0], name), operands[1 if name.startswith("dynamic") else 2]
            self.bytes[name] += sum(update.sources.values()) + update.size * bool(whole.sources)
            return [Value(whole.size, None, whole.sources, True)]
        if name == "gather":
            self.bytes[name] += sizes[0] * bool(self._store(operands[0], name).sources)
        elif name == "ragged_all_to_all":
            rows, into = (self._store(each, name) for each in operands[:2])
            row_bytes = rows.size // equation.invars[0].aval.shape[0]
            self.bytes[name] += 2 * row_bytes * int(operands[3].numbers.sum())
            return [into]
        elif name in _COLLECTIVES:
            self.bytes[name] += sum(sum(self._store(each, name).sources.values()) for each in operands)
        elif name.startswith(_UNFUSED):
            # XLA would sooner store a value than compute it again from much more.
            cheapest = (self._store(x, name) if sum(x.sources.values()) > 2 * x.size else x for x in operands)
            self.bytes[name] += sum(sum(each.sources.values()) for each in cheapest)
        else:
            sources = {source: size for each in operands for source, size in each.sources.items()}
            shares = [min(size / max(operands[0].size, 1), 1) if name in _SLICES else 1 for size in sizes]
            return [
                Value(
                    size,
                    None,
                    {(key, place) if share < 1 else key: int(part * share) for key, part in sources.items()},
                )
                for place, (size, share) in enumerate(zip(sizes, shares, strict=True))
            ]
        return [self._store(Value(size), name) for size in sizes]

    def _store(self, value: Value, cause: str) -> Value:
        if not value.is_stored:
            is_large = value.size > _STAYS_IN_VMEM
            self.bytes[cause] += sum(value.sources.values()) + value.size * is_large
            value.sources, value.is_stored = {object(): value.size} if is_large else {}, True
        return value


def _kernel_bytes(call: Any, operands: list[Value], window: int | None) -> int:
    """A block is copied whenever its index changes. The kernel itself copies from pools."""
    mapping, given = call.params["grid_mapping"], iter(operands)
    grid = [size if isinstance(size, int) else int(next(given).numbers) for size in mapping.grid]
    scalars = [next(given).numbers for _ in range(mapping.num_index_operands)]
    steps = np.array(list(product(*map(range, grid))), np.int32).reshape(-1, len(grid))
    total, pools = 0, []
    for block in mapping.block_mappings:
        if str(block.block_aval.memory_space) == "any":
            pools.append(block.array_aval)
        elif len(steps):
            places = np.column_stack(
                _places(block.index_map_jaxpr, [*steps.T, *scalars], len(steps))
            ).tolist()
            whole = math.prod(block.array_aval.shape) * block.array_aval.dtype.itemsize
            total += sum(1 for _ in groupby(places)) * min(size_of(block.block_aval), whole)
    window = None if any("masks" in block.origin for block in mapping.block_mappings) else window
    return total + (_copied(call.params["name"], scalars, pools, window) if pools else 0)


def _places(index_map: Any, arguments: list[Any], steps: int) -> list[Any]:
    """For all steps of the grid at once."""
    values = dict(zip(index_map.invars, arguments, strict=True))

    def look_up(variables: Any) -> list[Any]:
        return [np.full(steps, x.val, np.int32) if isinstance(x, Literal) else values[x] for x in variables]

    for equation in index_map.eqns:
        operands, primitive = look_up(equation.invars), equation.primitive
        if primitive.name == "get":
            results = [np.asarray(operands[0])[tuple(operands[1:])]]
        elif primitive.name == "jit":
            results = _places(equation.params["jaxpr"], operands, steps)
        else:
            results = [primitive.bind(*operands, **_unsharded(equation.params))]
        values.update(zip(equation.outvars, results, strict=True))
    return look_up(index_map.outvars)


def _unsharded(params: dict[str, Any]) -> dict[str, Any]:
    return {name: None if name.endswith("sharding") else value for name, value in params.items()}


def _copied(name: str, scalars: list[Any], pools: list[Any], window: int | None) -> int:
    block_bounds, bounds, *others = map(np.asarray, scalars[:5])
    count, each_bytes = block_bounds[-1], [size_of(pool) // pool.shape[0] for pool in pools]
    if name.endswith("_rule"):
        sources, targets = (part[:count] for part in others)
        return int(
            (sources >= 0).sum() * each_bytes[0] + ((sources > 0).sum() + (targets > 0).sum()) * each_bytes[1]
        )
    page_size = pools[0].shape[2]
    if name == "store_keys_and_values":  # A tile of 16 positions is read first, unless all of it is new.
        return int((1 + (np.diff(bounds)[:count] < 16)).sum()) * each_bytes[0] * 16 // page_size
    positions, ends = (part[:count] for part in others[:2])
    firsts = np.maximum(positions - window + 1, 0) if window else 0
    return int((-(-ends // page_size) - firsts // page_size).sum()) * sum(each_bytes)
