"""Writes LLVM text. Building strings is several times quicker than llvmlite's IR objects."""

from __future__ import annotations

import operator
import struct
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from headrace.backends.cpu.target import Target

Number: TypeAlias = "Reg | int | float"

_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}
_FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "ne": "une"}


def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


class Reg:
    """A register or a constant. `str` gives it with its type. Operators are signed and exact."""

    __slots__ = ("f", "kind", "lanes", "name", "number")

    def __init__(self, f: Function, name: str, kind: str, lanes: int = 1, number: Any = None):
        self.f, self.name, self.kind, self.lanes, self.number = f, name, kind, lanes, number

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    @property
    def mangled(self) -> str:
        return ("" if self.lanes == 1 else f"v{self.lanes}") + _MANGLED.get(self.kind, self.kind)

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "double")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _arithmetic(self, op: str, a: Number, b: Number) -> Reg:
        return self.f.binary(f"f{op}" if self.is_float else op, a, b)

    def __add__(self, other: Number) -> Reg:
        return self._arithmetic("add", self, other)

    def __sub__(self, other: Number) -> Reg:
        return self._arithmetic("sub", self, other)

    def __rsub__(self, other: Number) -> Reg:
        return self._arithmetic("sub", other, self)

    def __mul__(self, other: Number) -> Reg:
        return self._arithmetic("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Number) -> Reg:
        return self.f.binary("fdiv", self, other)

    def __rtruediv__(self, other: Number) -> Reg:
        return self.f.binary("fdiv", other, self)

    def __neg__(self) -> Reg:
        return self.f.pure(f"fneg {self}", self.kind, self.lanes) if self.is_float else 0 - self

    def __and__(self, other: Number) -> Reg:
        return self.f.binary("and", self, other)

    def __or__(self, other: Number) -> Reg:
        return self.f.binary("or", self, other)

    def __xor__(self, other: Number) -> Reg:
        return self.f.binary("xor", self, other)

    def __invert__(self) -> Reg:
        return self ^ -1

    def __lshift__(self, other: Number) -> Reg:
        return self.f.binary("shl", self, other)

    def __rshift__(self, other: Number) -> Reg:
        return self.f.binary("ashr", self, other)

    def __lt__(self, other: Number) -> Reg:
        return self.f.compare("lt", self, other)

    def __le__(self, other: Number) -> Reg:
        return self.f.compare("le", self, other)

    def __gt__(self, other: Number) -> Reg:
        return self.f.compare("gt", self, other)

    def __ge__(self, other: Number) -> Reg:
        return self.f.compare("ge", self, other)


@dataclass
class Loop:
    """`values` holds what is carried: set it in the body, and read the final values after it."""

    index: Reg
    values: list[Reg]


@dataclass
class Module:
    target: Target
    threads: int = 1
    """How many its kernels are split for."""
    declarations: set[str] = field(default_factory=set)
    definitions: list[str] = field(default_factory=list)
    _names: dict[str, str] = field(default_factory=dict)

    @property
    def enough_tasks(self) -> int:
        """With several each, threads end together even if some are slow."""
        return 4 * max(self.threads, 4)

    @property
    def _attributes(self) -> str:
        # Or LLVM splits 512-bit vectors on the processors where it prefers 256.
        return f'nounwind "min-legal-vector-width"="{8 * self.target.vector_bytes}"'

    def export(self, name: str, function: Function) -> None:
        self.definitions.append(f"define {function.text(name, self._attributes)}")

    def add(self, stem: str, function: Function, *, optimize: bool = True) -> str:
        """Define a private function, unless an equal one exists. Returns its name."""
        key = function.text("", "")
        if key not in self._names:
            name = self._names[key] = f"{stem}{len(self._names)}"
            attributes = self._attributes if optimize else f"noinline optnone {self._attributes}"
            self.definitions.append(f"define internal {function.text(name, attributes)}")
        return f"@{self._names[key]}"

    def text(self) -> str:
        return "\n".join([*sorted(self.declarations), *self.definitions])


class Function:
    def __init__(self, module: Module, parameters: Sequence[str], returns: str = "void") -> None:
        self.module, self.target, self._returns = module, module.target, returns
        self.parameters = [Reg(self, f"%p{i}", kind) for i, kind in enumerate(parameters)]
        self.known: dict[Hashable, Any] = {}
        """What has been computed at this point of the code. A loop or branch restores it."""
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._label = "entry"

    def text(self, name: str, attributes: str) -> str:
        head = f"{self._returns} @{name}({', '.join(map(str, self.parameters))}) {attributes} {{"
        return "\n".join([head, "entry:", *self._prologue, *self._lines, "}"])

    @property
    def length(self) -> int:
        return len(self._lines)

    def fresh(self, stem: str = "%v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def value(self, instruction: str, kind: str, lanes: int = 1) -> Reg:
        result = Reg(self, self.fresh(), kind, lanes)
        self._lines.append(f"  {result.name} = {instruction}")
        return result

    def pure(self, instruction: str, kind: str, lanes: int = 1) -> Reg:
        found: Reg | None = self.known.get(instruction)
        if found is None:
            found = self.known[instruction] = self.value(instruction, kind, lanes)
        return found

    def const(self, number: Any, kind: str = "i64", lanes: int = 1) -> Reg:
        if kind in ("float", "double"):
            exact = float(np.float32(number)) if kind == "float" else float(number)
            text = f"0x{struct.pack('>d', exact).hex()}"
        else:
            bits = int(kind[1:])
            number = (int(number) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
            text = str(number)
        return Reg(self, text if lanes == 1 else f"splat ({kind} {text})", kind, lanes, number)

    def address_of(self, symbol: str) -> Reg:
        return Reg(self, symbol, "ptr")

    def vector(self, numbers: Sequence[int], kind: str = "i64") -> Reg:
        if len(numbers) == 1:
            return self.const(numbers[0], kind)
        return Reg(self, f"<{', '.join(f'{kind} {n}' for n in numbers)}>", kind, len(numbers))

    def splat(self, x: Reg, lanes: int) -> Reg:
        if x.lanes == lanes:
            return x
        if x.number is not None:
            return self.const(x.number, x.kind, lanes)
        whole = type_name(x.kind, lanes)
        first = self.pure(f"insertelement {whole} poison, {x}, i32 0", x.kind, lanes)
        mask = f"<{lanes} x i32> zeroinitializer"
        return self.pure(f"shufflevector {first}, {whole} poison, {mask}", x.kind, lanes)

    def alike(self, *numbers: Number) -> list[Reg]:
        """Constants take the registers' type, and scalars their width."""
        registers = [x for x in numbers if isinstance(x, Reg)]
        kind = registers[0].kind if registers else "i64"
        lanes = max((x.lanes for x in registers), default=1)
        return [
            self.splat(x, lanes) if isinstance(x, Reg) else self.const(x, kind, lanes)
            for x in numbers
        ]

    def binary(self, op: str, a: Number, b: Number) -> Reg:
        x, y = self.alike(a, b)
        if op in _FOLDED and x.number is not None and y.number is not None:
            return self.const(_FOLDED[op](int(x.number), int(y.number)), x.kind, x.lanes)
        if op in ("add", "mul") and (op == "mul") in (x.number, y.number):
            return x if y.number == (op == "mul") else y
        return self.pure(f"{op} {x}, {y.name}", x.kind, x.lanes)

    def compare(self, test: str, a: Number, b: Number, *, signed: bool = True) -> Reg:
        x, y = self.alike(a, b)
        if x.is_float:
            return self.pure(f"fcmp {_FLOAT_TESTS[test]} {x}, {y.name}", "i1", x.lanes)
        prefix = "" if test in ("eq", "ne") else "s" if signed else "u"
        return self.pure(f"icmp {prefix}{test} {x}, {y.name}", "i1", x.lanes)

    def select(self, condition: Reg, a: Number, b: Number) -> Reg:
        x, y = self.alike(a, b)
        lanes = max(x.lanes, condition.lanes)
        operands = (self.splat(value, lanes) for value in (condition, x, y))
        return self.pure(f"select {', '.join(map(str, operands))}", x.kind, lanes)

    def cast(self, op: str, x: Reg, kind: str) -> Reg:
        if x.kind == kind:
            return x
        return self.pure(f"{op} {x} to {type_name(kind, x.lanes)}", kind, x.lanes)

    def call(self, name: str, kind: str, arguments: Sequence[Any], lanes: int = 1) -> Reg:
        """Call a function from outside the module. An argument is anything that prints typed."""
        returns, listed = type_name(kind, lanes), ", ".join(map(str, arguments))
        types = (x.type if isinstance(x, Reg) else x.split()[0] for x in arguments)
        self.module.declarations.add(f"declare {returns} @{name}({', '.join(types)})")
        if kind != "void":
            return self.value(f"call {returns} @{name}({listed})", kind, lanes)
        self.do(f"call void @{name}({listed})")
        return Reg(self, "", kind)

    def intrinsic(self, name: str, *numbers: Number) -> Reg:
        """One whose operands and result all have one type."""
        operands = self.alike(*numbers)
        key = name, *(x.name for x in operands), operands[0].type
        if key not in self.known:
            x = operands[0]
            self.known[key] = self.call(f"llvm.{name}.{x.mangled}", x.kind, operands, x.lanes)
        found: Reg = self.known[key]
        return found

    def fma(self, a: Number, b: Number, c: Number) -> Reg:
        """Fused where the target can."""
        return self.intrinsic("fma" if self.target.has_fma else "fmuladd", a, b, c)

    def lane(self, x: Reg, position: int) -> Reg:
        return x if x.lanes == 1 else self.pure(f"extractelement {x}, i32 {position}", x.kind)

    def from_lanes(self, scalars: Sequence[Reg]) -> Reg:
        if len(scalars) == 1:
            return scalars[0]
        result = Reg(self, "poison", scalars[0].kind, len(scalars))
        for position, x in enumerate(scalars):
            result = self.value(
                f"insertelement {result}, {x}, i32 {position}", x.kind, result.lanes
            )
        return result

    def shuffle(self, x: Reg, positions: Sequence[int]) -> Reg:
        if len(positions) == 1:
            return self.lane(x, positions[0])
        mask = self.vector(positions, "i32")
        return self.pure(f"shufflevector {x}, {x.type} poison, {mask}", x.kind, len(positions))

    def join(self, a: Reg, b: Reg) -> Reg:
        order = self.vector(range(2 * a.lanes), "i32")
        return self.pure(f"shufflevector {a}, {b}, {order}", a.kind, 2 * a.lanes)

    def concat(self, parts: list[Reg]) -> Reg:
        """Of vectors of one type. The last is repeated, up to a power of two."""
        while len(parts) > 1:
            parts = [self.join(a, b) for a, b in zip(parts[::2], [*parts[1::2], parts[-1]])]
        return parts[0]

    def alloca(self, kind: str, count: int) -> Reg:
        pointer = Reg(self, self.fresh(), "ptr")
        self._prologue.append(f"  {pointer.name} = alloca [{count} x {kind}], align 64")
        return pointer

    def variable(self, constant: Reg) -> Reg:
        """A place that holds the constant from the start of the function."""
        place = self.alloca(constant.kind, 1)
        self._prologue.append(f"  store {constant}, {place}")
        return place

    def load_on_entry(self, table: Reg, position: int, kind: str) -> Reg:
        """An 8-byte entry of a parameter's table, in a register that is valid everywhere."""
        slot, result = self.fresh(), Reg(self, self.fresh(), kind)
        self._prologue.append(f"  {slot} = getelementptr i64, {table}, i64 {position}")
        self._prologue.append(f"  {result.name} = load {kind}, ptr {slot}")
        return result

    def at(self, pointer: Reg, kind: str, offset: Number) -> Reg:
        (index,) = self.alike(offset)
        if index.number == 0 and index.lanes == 1:
            return pointer
        return self.pure(f"getelementptr {kind}, {pointer}, {index}", "ptr", index.lanes)

    def load(self, pointer: Reg, kind: str, lanes: int = 1, *, in_order: bool = False) -> Reg:
        """`in_order` keeps LLVM from gathering neighbouring loads, which takes registers."""
        load = "load volatile" if in_order else "load"
        return self.value(f"{load} {type_name(kind, lanes)}, {pointer}, align 1", kind, lanes)

    def store(self, x: Reg, pointer: Reg) -> None:
        self.do(f"store {x}, {pointer}, align 1")

    def start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: Reg, if_true: str, if_false: str) -> None:
        self.do(f"br {condition}, label %{if_true}, label %{if_false}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For code that may not run, so that nothing after it uses its registers."""
        outer, self.known = self.known, dict(self.known)
        yield
        self.known = outer

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        inside, after = self.fresh("then"), self.fresh("endif")
        self.branch(condition, inside, after)
        self.start(inside)
        with self.scope():
            yield
        self.jump(after)
        self.start(after)

    @contextmanager
    def loop(
        self, start: Number, stop: Number, step: int = 1, carried: Sequence[Reg] = ()
    ) -> Iterator[Loop]:
        first, limit = self.alike(start, stop)
        body, after, before = self.fresh("loop"), self.fresh("done"), self._label
        is_certain = None not in (first.number, limit.number) and first.number < limit.number
        if is_certain:
            self.jump(body)
        else:
            self.branch(first < limit, body, after)
        self.start(body)
        phis_at = len(self._lines)
        initial = [first, *carried]
        current = [Reg(self, self.fresh(), x.kind, x.lanes) for x in initial]
        loop = Loop(current[0], current[1:])
        with self.scope():
            yield loop
            following = [self.binary("add nsw", loop.index, step), *loop.values]
            self.branch(following[0] < limit, body, after)
        last = self._label
        self._lines[phis_at:phis_at] = [
            f"  {x.name} = phi {x.type} [{a.name}, %{before}], [{b.name}, %{last}]"
            for x, a, b in zip(current, initial, following, strict=True)
        ]
        self.start(after)
        if not is_certain:
            loop.values = [
                self.value(
                    f"phi {a.type} [{a.name}, %{before}], [{b.name}, %{last}]", a.kind, a.lanes
                )
                for a, b in zip(carried, loop.values)
            ]
