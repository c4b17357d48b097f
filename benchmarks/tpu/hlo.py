"""Counts what a program compiled for a TPU reads from HBM and writes to it.

XLA's own "bytes accessed" includes arrays that never leave VMEM, and takes the dearest branch of every
conditional. The compiled text says where each array lies, so the traffic to HBM alone can be added up.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{$(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{[^}]*\})?")
_FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier")
_FREE_CALLS = re.compile(r'custom_call_target="(AllocateBuffer|ConcatBitcast)"')
_HOST = re.compile(r" (infeed|outfeed|send|recv)\(|S\(5\)|custom_call_target=\"[^\"]*(callback|Host)")


class Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    operands: list[str]
    attributes: str

    def computations(self, key: str) -> list[str]:
        found = re.search(rf"\b{key}=(\{{[^}}]*\}}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []


class Access(NamedTuple):
    instruction: Instruction
    read: int
    written: int
    times: int


def array_bytes(types: str, *, in_hbm: bool = True) -> list[int]:
    """Of each array in a type. A layout names the memory space, unless that is HBM."""
    return [
        math.prod(int(size) for size in shape.split(",") if size) * int(bits or 8) // 8
        for bits, shape, layout in _ARRAY.findall(types)
        if not (in_hbm and "S(" in layout)
    ]


def touches_host(text: str) -> bool:
    return bool(_HOST.search(text))


class Program:
    def __init__(self, text: str) -> None:
        computations = _COMPUTATION.findall(text)
        self._bodies = {name: body for _, name, body in computations}
        self._entry = next(name for is_entry, name, _ in computations if is_entry)

    def accesses(self, *, branch: int = 0) -> Iterator[Access]:
        """Of every instruction that runs, if each conditional takes this branch."""
        return self._accesses(self._entry, branch, 1)

    def _instructions(self, computation: str) -> list[Instruction]:
        return [
            Instruction(name, result, opcode, re.findall(r"%([\w.-]+)", operands), attributes)
            for name, result, opcode, operands, attributes in _INSTRUCTION.findall(self._bodies[computation])
        ]

    def _accesses(self, computation: str, branch: int, times: int) -> Iterator[Access]:
        types: dict[str, str] = {}
        for instruction in self._instructions(computation):
            name, types[name], opcode, _, attributes = instruction
            if opcode == "conditional":
                yield from self._accesses(
                    instruction.computations("branch_computations")[branch], branch, times
                )
            elif opcode == "while":
                (condition,), (body,) = map(instruction.computations, ("condition", "body"))
                limit = re.search(r"constant\((\d+)\)", self._bodies[condition])
                if not limit:
                    raise ValueError(f"The number of turns of {name} is not a constant")
                yield from self._accesses(body, branch, times * int(limit[1]))
            elif not _FREE.fullmatch(opcode) and not _FREE_CALLS.search(attributes):
                yield Access(instruction, *self._moved(instruction, types), times)

    def _moved(self, instruction: Instruction, types: dict[str, str]) -> tuple[int, int]:
        """An asynchronous instruction reads when it starts, and writes when it is done."""
        slices = self._sliced_operands(instruction)
        reads = [
            slices.get(index, size)
            for index, operand in enumerate(instruction.operands)
            for size in array_bytes(types[operand])
        ]
        written, results = sum(array_bytes(instruction.result)), array_bytes(instruction.result, in_hbm=False)
        if instruction.opcode == "slice-start":
            return (results[1] if reads else 0), 0
        if instruction.opcode.endswith("-start"):
            return sum(reads), 0
        if instruction.opcode.endswith("-done"):
            return 0, written
        if instruction.opcode in ("slice", "dynamic-slice") or self._is_gather(instruction):
            reads = [min(size, sum(results)) for size in reads]
        return sum(reads), written

    def _sliced_operands(self, fusion: Instruction) -> dict[int, int]:
        """The bytes that a fusion reads of each operand from which it only takes slices."""
        sliced = {}
        for computation in fusion.computations("calls"):
            body = self._instructions(computation)
            for name, index in re.findall(r"%(\S+) = .*? parameter\((\d+)\)", self._bodies[computation]):
                users = [each for each in body if name in each.operands]
                if all(user.opcode == "dynamic-slice" and user.operands[0] == name for user in users):
                    sliced[int(index)] = sum(sum(array_bytes(user.result, in_hbm=False)) for user in users)
        return sliced

    def _is_gather(self, fusion: Instruction) -> bool:
        """A gather reads no more of its table than it returns."""
        bodies = (self._bodies[name] for name in fusion.computations("calls"))
        return "kind=kCustom" in fusion.attributes and any(" gather(" in body for body in bodies)
