"""Appends primitives to blocks, folding, sharing and hoisting them on the way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import Error, InternalError, InvalidArgumentError
from headrace.ir import primitives, sizes, strings
from headrace.ir.core import (
    SIZE_LIMIT,
    Block,
    HostFunction,
    Instruction,
    NeedsValue,
    NotCompilable,
    Program,
    Role,
    Token,
    Value,
)
from headrace.ir.evaluate import evaluate
from headrace.ir.facts import Facts
from headrace.ir.failure import Failure, named
from headrace.ir.routine.containers import TooLong, vectors_up_to
from headrace.ir.simplify import simplify, splat
from headrace.ir.sizes import Shape, Size, Sym
from headrace.subnormals import flushing

if TYPE_CHECKING:
    from headrace.ir.builder import Builder
    from headrace.ir.routine import Routine

FOLD_LIMIT = 4096
"""The most elements folded while building. Larger constant work is left to the prepare step."""

_LONGEST_FOLDED = 16 * FOLD_LIMIT  # of a routine's vectors: small operands can ask for any length
_SHARED_BY_CONTENT = 64
_SHAPE_LENGTH = 8
_LIKELY_SIZE = 64
_EXTENTS = frozenset({"shape", "low", "high", "count", "window"})  # attrs that are never negative


@dataclass
class _Scope:
    block: Block
    token: Token
    is_loop: bool = False
    shared: dict[Any, Any] = field(default_factory=dict)
    """Values by their primitives, sizes by their names and sources, and checked conditions."""
    has_checks: bool = False


class Mark(NamedTuple):
    instructions: int
    shared: int
    token: Token
    facts: int


class Emitter:
    """With `eager`, every primitive is evaluated at once and no program is built."""

    computes_sizes = False
    """Whether a lowering may make sizes that have no value until the program runs."""

    def __init__(self, *, eager: bool = False) -> None:
        self.eager = eager
        self.node = ""
        self.node_op = ""
        self._builder = cast("Builder", self)
        self._roles: list[Role] = []
        body = Block()
        self._scopes = [_Scope(body, body.entry)]
        self._stored: dict[Value, Value] = {}  # what each state parameter is known to hold
        self.facts = Facts()
        self.encoded: dict[Value, tuple[Array, Array]] = {}
        """The spans and the bytes of constant strings."""
        self._symbol_count = 0
        self._has_computed_sizes = False

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def loop_depths(self) -> list[int]:
        """The depths of the enclosing blocks that repeat, from the outermost in."""
        return [depth for depth, scope in enumerate(self._scopes) if scope.is_loop]

    @property
    def is_in_branch(self) -> bool:
        return not all(scope.is_loop for scope in self._scopes[1:])

    def parameter(self, dtype: DType, shape: Shape, role: Role = Role.INPUT) -> Value:
        value = Value(self._builder, dtype, shape)
        self._scopes[0].block.parameters.append(value)
        self._roles.append(role)
        return value

    def finish(self, results: Sequence[Value], symbols: Sequence[str] = ()) -> Program:
        body = self._scopes[0].block
        body.results = list(results)
        return Program(body, self._roles, symbols)

    def constant(self, array: Array) -> Value:
        if self.eager:
            return Value(self._builder, array.dtype, array.shape, constant=array)
        if array.ndim and array.size and _is_uniform(array):
            first = self.constant(array.flat[:1].reshape(()))
            return self.emit("broadcast", [first], shape=array.shape, axes=())
        by_content = array.size <= _SHARED_BY_CONTENT and array.dtype != dtypes.STRING
        key = array.dtype, array.shape, array.tobytes() if by_content else id(array)
        if (value := self._scopes[0].shared.get(key)) is None:
            value = Value(self._builder, array.dtype, array.shape, constant=array)
            self._append(0, key, "constant", (), {"value": array}, value)
        return value

    def emit(self, op: str, operands: Sequence[Value], **attrs: Any) -> Value:
        """One pure primitive, on operands of exactly the types that it takes."""
        arrays: list[Any] = [operand.constant for operand in operands]
        if self.eager:
            return self.constant(evaluate(op, arrays, attrs))
        if self._has_computed_sizes:
            attrs = _with_safe_extents(op, attrs)
        dtype, shape = primitives.result_type(op, operands, attrs)
        count = sizes.product(map(sizes.hint, shape))
        folded = None
        if count <= FOLD_LIMIT and op != "copy" and _can_fold(operands, attrs, shape):
            with np.errstate(all="ignore"):
                folded = flushing(evaluate)(op, arrays, attrs)
            if op not in ("broadcast", "iota") or not shape:
                return self.constant(folded)
        elif any(x.dtype == dtypes.STRING for x in operands):
            if not self.computes_sizes:
                raise NotCompilable("it works on strings")
            return strings.emit(self._builder, op, operands, attrs)
        self._admit(op, operands, shape)
        if (simpler := simplify(self._builder, op, operands, attrs, shape)) is not None:
            return simpler
        key = op, *map(id, operands), *attrs.values()
        if (value := self._shared(key)) is not None:
            return cast(Value, value)
        depth = self.depth
        needed = max((operand.depth for operand in operands), default=0)
        if self._has_computed_sizes:
            shapes = (operand.shape for operand in operands)
            needed = max(needed, self._depth_for(sizes.computed_in((*attrs.values(), *shapes))))
        # Shape arithmetic leaves branches too, so that what passes out of them is still known.
        is_slight = dtypes.is_integer(dtype) and sizes.high(sizes.product(shape)) <= _SHAPE_LENGTH
        while depth > needed and (is_slight or self._scopes[depth].is_loop):
            depth -= 1
        value = Value(self._builder, dtype, shape, depth, folded)
        self._append(depth, key, op, tuple(operands), attrs, value)
        return value

    def _admit(self, op: str, operands: Sequence[Value], shape: Shape) -> None:
        """A chance to refuse a value for its size."""

    def _shared(self, key: Any) -> Any:
        for scope in self._scopes:
            if key in scope.shared:
                return scope.shared[key]
        return None

    def _depth_for(self, names: frozenset[str]) -> int:
        """Work on run-time sizes stays behind the checks and branches that it may rely on."""
        if not names:
            return 0
        if not self.defines(names):
            raise NotCompilable("it needs a size outside the loop or branch that computes it")
        return max(
            depth
            for depth, scope in enumerate(self._scopes)
            if scope.has_checks or not scope.is_loop or any(name in scope.shared for name in names)
        )

    def defines(self, names: frozenset[str]) -> bool:
        """Whether these run-time sizes have values at this point."""
        return all(self._shared(name) is not None for name in names)

    def as_defined(self, size: Size) -> Size:
        """A size from an inner block, without what only that block knows of its symbols."""
        symbols = {name: self._shared(name) for name in sizes.computed(size)}
        return self.facts.refined(sizes.substitute(size, symbols))

    def new_symbol(
        self, *, low: float = 0, high: float = SIZE_LIMIT - 1, hint: int = _LIKELY_SIZE
    ) -> Sym:
        """A run-time size, for an instruction to bind."""
        if not self.computes_sizes:
            raise NeedsValue("a size depends on computed data")
        self._symbol_count += 1
        likely = int(min(max(hint, low), high))
        return sizes.computed_symbol(f"r{self._symbol_count}", likely, self.facts, low, high)

    def _define(self, depth: int, symbols: Sequence[Sym]) -> None:
        self._scopes[depth].shared.update((symbol.key, symbol) for symbol in symbols)
        self._has_computed_sizes |= bool(symbols)

    def as_size(self, scalar: Value, **bounds: Any) -> Size:
        """An integer scalar as a size, clamped to bounds like those of `new_symbol`."""
        if scalar.constant is not None:
            return int(scalar.constant)
        key = "bind", id(scalar), *bounds.items()
        if (symbol := self._shared(key)) is None:
            symbol = self.new_symbol(**bounds)
            self.bind(symbol, scalar)
            self._scopes[scalar.depth].shared[key] = symbol
        return self.facts.refined(symbol)

    def bind(self, symbol: Sym, scalar: Value) -> None:
        wide = self.emit("convert", [scalar], dtype=dtypes.INT64)
        instruction = Instruction("bind", (wide,), {}, (), self.node, binds=(symbol,))
        self._scopes[wide.depth].block.instructions.append(instruction)
        self._define(wide.depth, [symbol])

    def refined(self, x: Value) -> Value:
        """The same value, with all that checks and branches have shown of its sizes."""
        if not sizes.computed_in(x.shape):
            return x
        return self.emit("reshape", [x], shape=tuple(map(self.facts.refined, x.shape)))

    def _append(
        self,
        depth: int,
        key: Any,
        op: str,
        operands: tuple[Value, ...],
        attrs: dict[str, Any],
        value: Value,
    ) -> None:
        value.producer = Instruction(op, operands, attrs, (value,), self.node)
        self._scopes[depth].block.instructions.append(value.producer)
        self._scopes[depth].shared[key] = value

    def _ordered(
        self,
        op: str,
        /,
        operands: Sequence[Value],
        like: Sequence[Value] = (),
        blocks: Sequence[Block] = (),
        binds: Sequence[Sym] = (),
        **attrs: Any,
    ) -> list[Value]:
        """Append an instruction to the block's chain of effects."""
        scope = self._scopes[-1]
        results = tuple(Value(self._builder, x.dtype, x.shape, self.depth) for x in like)
        instruction = Instruction(op, tuple(operands), attrs, results, self.node, tuple(blocks))
        instruction.binds = tuple(binds)
        self._define(self.depth, binds)
        instruction.after, scope.token = scope.token, Token()
        instruction.token = scope.token
        for result in results:
            result.producer = instruction
        scope.block.instructions.append(instruction)
        return list(results)

    def check(
        self,
        condition: Value,
        message: str,
        *details: Value,
        error: type[Error] = InvalidArgumentError,
    ) -> None:
        """Fail the call unless the scalar `condition` holds. Scalar `details` fill each `{}`."""
        self.fail_unless(condition, Failure(error, message, self.node, self.node_op), details)

    def fail_unless(self, condition: Value, failure: Failure, details: Sequence[Value]) -> None:
        if splat(condition):
            return
        if self.eager:
            raise failure.exception([detail.constant for detail in details])
        if any(detail.dtype == dtypes.STRING for detail in details):
            raise NotCompilable("its message holds strings")
        if self._shared(key := ("check", id(condition))) is None:
            self._ordered("check", [condition, *details], failure=failure)
            self._scopes[-1].shared[key], self._scopes[-1].has_checks = condition, True

    def routine(
        self,
        routine: Routine,
        *operands: Value,
        shapes: Sequence[Sequence[Size] | None] = (),
        names: Sequence[str] = (),
    ) -> list[Value]:
        """A vector for each of its outputs, of a run-time length. `shapes` has those known.

        In its errors, `#0` and so on stand for `names`.
        """
        if routine.changes_operands:
            raise InternalError(f"the routine {routine} would change a value")
        arrays: list[Any] = [operand.constant for operand in operands]
        key, results = (routine, *map(id, operands)), None
        if self.eager or all(x is not None and x.size <= FOLD_LIMIT for x in arrays):
            try:
                with suppress(TooLong), vectors_up_to(math.inf if self.eager else _LONGEST_FOLDED):
                    results = [self.constant(x) for x in self._run_routine(routine, arrays)]
            except Error as error:
                raise type(error)(named(str(error), names)) from None
        if results is None and (results := self._shared(key)) is None:
            results = self._scopes[-1].shared[key] = self.invoke(routine, operands, names=names)
        return [
            self.refined(x) if shape is None else self.shaped(x, shape)
            for x, shape in itertools.zip_longest(results, shapes)
        ]

    def _run_routine(self, routine: Routine, arrays: Sequence[Array]) -> list[Array]:
        return routine.run(arrays)

    def invoke(
        self,
        callee: Routine | HostFunction,
        operands: Sequence[Value],
        lengths: Sequence[Sym] | None = None,
        names: Sequence[str] = (),
    ) -> list[Value]:
        kinds = callee.output_dtypes([operand.dtype for operand in operands])
        lengths = [self.new_symbol() for _ in kinds] if lengths is None else lengths
        like = [self.placeholder(dtype, (length,)) for dtype, length in zip(kinds, lengths)]
        self._scopes[-1].has_checks = True
        attrs: dict[str, Any] = {"callee": callee, "op": self.node_op}
        attrs |= {"names": tuple(names)} if names else {}
        return self._ordered("call", operands, like, binds=lengths, **attrs)

    def shaped(self, vector: Value, shape: Sequence[Size]) -> Value:
        """A callee's result in the shape that it is meant to have."""
        b, shape = self._builder, tuple(shape)
        have, wanted = (b.const(n, dtypes.INT64) for n in (vector.size, sizes.product(shape)))
        problem = "a bug in headrace: it gives {} elements, not {}"
        self.check(b.equal(have, wanted), problem, have, wanted, error=InternalError)
        return self.emit("reshape", [vector], shape=shape)

    def read_state(self, state: Value) -> Value:
        if state not in self._stored:
            self._stored[state] = self._ordered("read", [state], [state])[0]
        return self._stored[state]

    def write_state(self, state: Value, value: Value) -> None:
        self._ordered("write", [state, value])
        self._stored[state] = value

    @contextmanager
    def nested(
        self, like: Sequence[Value] = (), *, is_loop: bool = False, binds: Sequence[Sym] = ()
    ) -> Iterator[Block]:
        """Build a block whose parameters have the types of `like`; the caller sets its results."""
        block = Block([Value(self._builder, x.dtype, x.shape, self.depth + 1) for x in like])
        stored, self._stored = self._stored, {} if is_loop else dict(self._stored)
        origin, fact_count = (self.node, self.node_op), self.facts.count
        self._scopes.append(_Scope(block, block.entry, is_loop))
        self._define(self.depth, binds)
        try:
            yield block
        finally:
            self._scopes.pop()
            self.facts.forget(fact_count)
            self._stored = stored
            self.node, self.node_op = origin

    @contextmanager
    def detached(self, like: Sequence[Value]) -> Iterator[Block]:
        """Like `nested`, for a block that can be copied to any place in the program."""
        scopes, stored = self._scopes, self._stored
        self._scopes, self._stored = scopes[:1], {}
        try:
            with self.nested(like) as block:
                yield block
        finally:
            self._scopes, self._stored = scopes, stored

    def _control(
        self,
        op: str,
        operands: Sequence[Value],
        like: Sequence[Value],
        blocks: Sequence[Block],
        binds: Sequence[Sym],
        **attrs: Any,
    ) -> list[Value]:
        for block in blocks:
            if any(x.dtype == dtypes.STRING for x in (*block.parameters, *block.results)):
                raise NotCompilable("it passes strings")
            for instruction in block.walk():
                if instruction.op == "write":
                    self._stored.pop(instruction.operands[0], None)
        return self._ordered(op, operands, like, blocks, binds, **attrs)

    def while_loop(
        self,
        condition: Callable[..., Value],
        body: Callable[..., Sequence[Value]],
        initial: Sequence[Value],
    ) -> list[Value]:
        """Both callbacks take the state as their arguments. The body keeps its types."""
        if self.eager:
            state = list(initial)
            while splat(condition(*state)):
                state = list(body(*state))
            return state
        with self.nested(initial, is_loop=True) as test:
            test.results = [condition(*test.parameters)]
        with self.nested(initial, is_loop=True) as step:
            step.results = list(body(*step.parameters))
        return self.loop_of(test, step, initial)

    def loop_of(
        self,
        test: Block,
        step: Block,
        initial: Sequence[Value],
        binds: Sequence[Sym] = (),
        starts: Sequence[Size] = (),
    ) -> list[Value]:
        """The sizes in `binds` begin as `starts`, and each iteration sets them to `step.sizes`."""
        attrs = {"starts": tuple(starts)} if binds else {}
        return self._control("while", initial, step.parameters, [test, step], binds, **attrs)

    def case(self, index: Value, branches: Sequence[Callable[[], Sequence[Value]]]) -> list[Value]:
        """Run the branch at an int32 index, or the last if that is out of range."""
        if (known := splat(index)) is not None:
            return list(branches[known if 0 <= known < len(branches) else -1]())
        blocks = []
        for branch in branches:
            with self.nested() as block:
                block.results = list(branch())
            blocks.append(block)
        return self.case_of(index, blocks)

    def case_of(
        self,
        index: Value,
        blocks: Sequence[Block],
        like: Sequence[Value] | None = None,
        binds: Sequence[Sym] = (),
    ) -> list[Value]:
        """The results have the types of `like`, in which `binds` are the chosen block's `sizes`."""
        like = blocks[0].results if like is None else like
        return self._control("case", [index], like, blocks, binds)

    def placeholder(self, dtype: DType, shape: Shape) -> Value:
        """A value that only stands for a type."""
        return Value(self._builder, dtype, shape)

    def mark(self) -> Mark:
        scope = self._scopes[-1]
        return Mark(len(scope.block.instructions), len(scope.shared), scope.token, self.facts.count)

    def undo(self, mark: Mark) -> None:
        """Drop what was added to the current block since `mark`."""
        scope = self._scopes[-1]
        del scope.block.instructions[mark.instructions :]
        while len(scope.shared) > mark.shared:
            scope.shared.popitem()
        scope.token = mark.token
        self.facts.forget(mark.facts)
        self._stored = {}

    def has_written_since(self, mark: Mark) -> bool:
        added = Block(instructions=self._scopes[-1].block.instructions[mark.instructions :])
        return any(instruction.op == "write" for instruction in added.walk())


def _with_safe_extents(op: str, attrs: dict[str, Any]) -> dict[str, Any]:
    """A check has shown that they are not negative. This lets their bounds show it too."""

    def safe(size: Sym) -> Size:
        return sizes.maximum(size, 0) if size.computed else size

    return {
        name: sizes.map_sizes(attr, safe) if name in _EXTENTS or op == "iota" else attr
        for name, attr in attrs.items()
    }


def _is_uniform(array: Array) -> bool:
    if not any(array.strides):
        return True
    if array.size > FOLD_LIMIT or array.dtype == dtypes.STRING:
        return False
    data = array.tobytes()
    return data == data[: array.itemsize] * array.size


def _can_fold(operands: Sequence[Value], attrs: dict[str, Any], shape: Shape) -> bool:
    return (
        all(operand.constant is not None for operand in operands)
        and sizes.is_static(shape)
        and all(sizes.is_static(a if type(a) is tuple else (a,)) for a in attrs.values())
    )
