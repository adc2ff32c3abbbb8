"""The instructions of an HLO module, from its text."""

import re
from dataclasses import dataclass
from math import prod

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,<=]*)\]")
_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
# No type has a space before a bracket, so the first such word is the opcode.
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
_NAME = re.compile(r"%([\w.-]+)")
_END_OF_OPERANDS = re.compile(r"\)(?:, (?=[a-z_]+=)|$)")


@dataclass(frozen=True)
class Array:
    dtype: str
    dimensions: tuple[int, ...]

    @property
    def elements(self) -> int:
        return prod(self.dimensions)

    @property
    def bits(self) -> int:
        width = re.search(r"\d+", self.dtype)
        return int(width[0]) if width else 8

    @property
    def bytes(self) -> int:
        return -(-self.elements * self.bits // 8)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dimensions))}]"


@dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    # Several if the result is a tuple.
    results: tuple[Array, ...]
    operands: tuple[str, ...]
    attributes: str

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found[1] if found else None

    @property
    def called(self) -> list[str]:
        """The computations that it runs whole, which a reduction's adder is not."""
        per_element = self.opcode not in ("call", "fusion", "while", "conditional", "async-start")
        computations, _, _ = self.attributes.partition("control-predecessors=")
        return [] if per_element else _NAME.findall(computations.partition("metadata=")[0])


@dataclass(frozen=True)
class Module:
    entry: str
    computations: dict[str, list[Instruction]]
    instructions: dict[str, Instruction]

    def operand(self, instruction: Instruction, position: int) -> Array:
        return self.instructions[instruction.operands[position]].results[0]


def arrays(text: str) -> tuple[Array, ...]:
    """A dynamic dimension, such as `<=8`, counts as its bound."""
    return tuple(
        Array(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
        for dtype, sizes in _ARRAY.findall(text)
    )


def parse(text: str) -> Module:
    entry = ""
    computations: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    for line in text.splitlines():
        if found := _INSTRUCTION.match(line):
            name, result, opcode, rest = found.groups()
            operands, *attributes = _END_OF_OPERANDS.split(rest, maxsplit=1)
            names = tuple(_NAME.findall(operands))
            current.append(Instruction(name, opcode, arrays(result), names, "".join(attributes)))
        elif found := _HEADER.match(line):
            current = computations[found[2]] = []
            entry = found[2] if found[1] else entry
    named = {one.name: one for computation in computations.values() for one in computation}
    return Module(entry, computations, named)
