"""Values, instructions, blocks and programs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.ir import sizes
from headrace.ir.sizes import Shape, Size, Sym

if TYPE_CHECKING:
    from headrace.ir.builder import Builder
    from headrace.ir.guards import Guard

Operand: TypeAlias = "Value | Size | float | complex | bytes"
"""A plain number takes the dtype of the value that it is combined with."""

SMALL = 64

SIZE_LIMIT = 1 << 31
"""A value has fewer elements than this, so that an int32 can count them."""


class NotCompilable(Exception):
    """A node cannot be part of a compiled program. The runtime runs it on the host instead."""


class NeedsValue(NotCompilable):
    """A node needs to know a value that the program itself computes. A later program may do."""


class NeedsLibrary(NotCompilable):
    """A node's operands call for its host kernel. No later program would do better."""


class Value:
    """A tensor, defined once. The operators build primitives and broadcast as NumPy's do."""

    __slots__ = ("builder", "constant", "depth", "dtype", "producer", "shape")
    __array_ufunc__ = None  # so that `np.float32(2) * value` reaches `__rmul__`

    def __init__(
        self,
        builder: Builder,
        dtype: DType,
        shape: Shape,
        depth: int = 0,
        constant: Array | None = None,
    ) -> None:
        self.builder, self.dtype, self.shape = builder, dtype, shape
        self.depth = depth  # how many blocks enclose the definition
        self.constant = constant  # the elements, where they are known and few
        self.producer: Instruction | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    @property
    def op(self) -> str:
        """The primitive that defines it."""
        return self.producer.op if self.producer else "parameter"

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.producer.operands if self.producer else ()

    @property
    def attrs(self) -> dict[str, Any]:
        return self.producer.attrs if self.producer else {}

    def __repr__(self) -> str:
        return f"{dtypes.name(self.dtype)}[{', '.join(map(str, self.shape))}]"

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value until the program runs")

    def __getitem__(self, key: Any) -> Value:
        """NumPy's basic indexing: sizes, slices, None and Ellipsis."""
        return self.builder.index(self, key if isinstance(key, tuple) else (key,))

    def __add__(self, other: Operand) -> Value:
        return self.builder.elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.builder.elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.builder.elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        """On integers it truncates."""
        return self.builder.elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.elementwise("div", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        """Integers only."""
        return self.builder.elementwise("floordiv", self, other)

    def __mod__(self, other: Operand) -> Value:
        """Integers only. The result has the divisor's sign."""
        return self.builder.elementwise("mod", self, other)

    def __neg__(self) -> Value:
        return self.builder.elementwise("neg", self)

    def __and__(self, other: Operand) -> Value:
        return self.builder.elementwise("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.elementwise("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.elementwise("xor", self, other)

    def __invert__(self) -> Value:
        return self.builder.elementwise("not", self)

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.elementwise("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.elementwise("shift_right", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.elementwise("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.elementwise("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.elementwise("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.elementwise("le", other, self)

    def __matmul__(self, other: Value) -> Value:
        return self.builder.matmul(self, other)


class Token:
    """A point in a block's order of effects. Each effect takes one token and gives the next."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class Instruction:
    """One primitive, applied to operands."""

    op: str
    operands: tuple[Value, ...]
    attrs: dict[str, Any]
    results: tuple[Value, ...]
    node: str
    """The graph node that it came from."""
    blocks: tuple[Block, ...] = ()
    after: Token | None = None
    token: Token | None = None
    binds: tuple[Sym, ...] = ()
    """The run-time sizes that get their values here. A loop's hold inside its blocks too."""

    def needed_sizes(self) -> frozenset[str]:
        """The run-time sizes that it names itself, apart from its operands' shapes."""
        given = (tuple(block.sizes) for block in self.blocks)
        return sizes.computed_in((*self.attrs.values(), *(x.shape for x in self.results), *given))


@dataclass(slots=True, eq=False)
class Block:
    """Instructions in order. They may use any value of an enclosing block."""

    parameters: list[Value] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    entry: Token = field(default_factory=Token)
    sizes: list[Size] = field(default_factory=list)
    """What a loop's body or a branch gives to the sizes that its instruction binds."""

    def walk(self) -> Iterator[Instruction]:
        """Every instruction, each followed by those in its blocks."""
        for instruction in self.instructions:
            yield instruction
            for block in instruction.blocks:
                yield from block.walk()


class HostFunction(NamedTuple):
    """Python that a program calls. It takes arrays and gives vectors, as a routine does."""

    number: int
    operands: tuple[tuple[DType, int], ...]
    """The dtype and the rank of each."""
    results: tuple[DType, ...]

    def output_dtypes(self, operand_dtypes: Sequence[DType]) -> list[DType]:
        return list(self.results)

    def __repr__(self) -> str:
        return f"host.{self.number}"


class Role(Enum):
    """What a program may assume of a parameter."""

    INPUT = "input"
    WEIGHT = "weight"  # seldom changes, so work that depends on weights alone is done ahead
    STATE = "state"  # a mutable buffer, which only `read` and `write` may use


@dataclass(eq=False)
class Program:
    """What a back end compiles. Each parameter of `body` has a role."""

    body: Block
    roles: list[Role]
    symbols: Sequence[str] = ()
    """The symbolic sizes, in the order in which a call gives their values."""
    name: str = ""
    """The function that it is, or is part of."""
    guards: Sequence[Guard] = ()
    """What it assumes of the symbols. A back end launches it only where they hold."""

    def failed_guard(self, symbols: Mapping[str, int]) -> int | None:
        return next((i for i, guard in enumerate(self.guards) if not guard.holds(symbols)), None)
