"""A program as a pure JAX function.

XLA has no errors and no mutable state, so both become values. After a failed check the program
goes on, but its loops stop and its writes are dropped. That is safe because no primitive can fail.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from headrace import dtypes
from headrace.backends.xla import elementwise, gradients, structured
from headrace.backends.xla.trip_counts import trip_count
from headrace.errors import Error
from headrace.ir import sizes
from headrace.ir.core import Block, Instruction, Program, Role, Value

_RULES = elementwise.RULES | structured.RULES | gradients.RULES
_POOLED = frozenset({"add", "max", "min", "max_number"})
_REWRITTEN_AFTER = {
    "log": ("exp", "pow", "sqrt"),
    "sqrt": ("mul",),
    "pow": ("exp", "pow"),
    "div": ("div",),
}


class Verdict(NamedTuple):
    """Which check failed first."""

    status: Any
    """An int32: 0 for none, or else one more than the position in `Checks.all`."""
    details: tuple[Any, ...]
    """The scalars for its message. All checks share these slots."""


class Outcome(NamedTuple):
    results: list[Array]
    states: list[Array]
    """The last value of each state parameter."""
    verdict: Verdict | None
    """None if the program has no check."""


class Checks:
    """Numbers a program's checks, and finds slots for their details."""

    def __init__(self, program: Program) -> None:
        self.all = [each for each in program.body.walk() if each.op == "check"]
        self.status = {check: status for status, check in enumerate(self.all, 1)}
        self.slots: dict[Instruction, list[int]] = {}
        places: dict[tuple[int, np.dtype[Any]], int] = {}
        for check in self.all:
            kinds = enumerate(detail.dtype for detail in check.operands[1:])
            self.slots[check] = [places.setdefault(kind, len(places)) for kind in kinds]
        self._dtypes = [dtype for _, dtype in places]

    def passed(self) -> Verdict:
        return Verdict(jnp.zeros((), np.int32), tuple(jnp.zeros((), t) for t in self._dtypes))

    def exception(self, verdict: Verdict) -> Error:
        check = self.all[int(verdict.status) - 1]
        details = [np.asarray(verdict.details[slot]) for slot in self.slots[check]]
        error: Error = check.attrs["failure"].exception(details)
        return error


def trace(
    program: Program,
    checks: Checks,
    arguments: Mapping[Value, Any],
    symbols: Mapping[str, int],
    *,
    counts_trips: bool = False,
) -> Outcome:
    """`arguments` has every parameter, and any constant that is to stay out of the code.

    With `counts_trips`, a loop of a fixed length becomes a `scan`. The caller enables 64-bit types.
    """
    tracer = _Tracer(checks, arguments, symbols, counts_trips)
    results = tracer.block(program.body, ())
    parameters = zip(program.body.parameters, program.roles)
    states = [tracer.arrays[x] for x, role in parameters if role is Role.STATE]
    return Outcome(results, states, tracer.verdict)


class _Effects(NamedTuple):
    """What a loop or a branch carries beside its own values."""

    states: list[Array]
    verdict: Verdict | None


class _Tracer:
    def __init__(
        self,
        checks: Checks,
        arguments: Mapping[Value, Any],
        symbols: Mapping[str, int],
        counts_trips: bool,
    ) -> None:
        self._checks, self._counts_trips = checks, counts_trips
        self._size_of = partial(sizes.evaluate, values=symbols)
        self.arrays: dict[Value, Array] = {x: jnp.asarray(a) for x, a in arguments.items()}
        """A state parameter stands for its content at this point."""
        self.verdict: Verdict | None = None
        """None until the first check."""

    def block(self, block: Block, arguments: Iterable[Array]) -> list[Array]:
        arrays = self.arrays
        arrays.update(zip(block.parameters, arguments))
        for each in block.instructions:
            operands = [arrays[x] for x in each.operands]
            arrays.update(zip(each.results, self._instruction(each, operands)))
        return [arrays[x] for x in block.results]

    def _instruction(self, each: Instruction, operands: list[Array]) -> Sequence[Array]:
        if each.op == "while":
            return self._loop(each, operands)
        if each.op == "case":
            return self._case(each, operands[0])
        if each.op == "read":
            return operands
        if each.op == "check":
            self._check(each, *operands)
        elif each.op == "write":
            old, new = operands
            if self.verdict:
                new = lax.select(self.verdict.status == 0, new, old)
            self.arrays[each.operands[0]] = new
        else:
            return [self._pure(each.results[0], operands)]
        return ()

    def _attrs(self, value: Value) -> dict[str, Any]:
        return {name: sizes.map_sizes(attr, self._size_of) for name, attr in value.attrs.items()}

    def _pure(self, value: Value, operands: list[Array]) -> Array:
        shape = tuple(map(self._size_of, value.shape))
        if 0 in shape:
            return jnp.zeros(shape, value.dtype)
        if value.op == "constant":
            return self.arrays[value] if value in self.arrays else _literal(value.attrs["value"])
        if value.op == "pad" and (fill := value.operands[1].constant) is not None:
            operands = [operands[0], jnp.asarray(fill)]  # XLA merges known zeros into a convolution
        if dtypes.is_float(value.dtype) and _would_be_rewritten(value):
            operands = [lax.optimization_barrier(operands[0]), *operands[1:]]
        if _is_pooling(value) and operands[0].size:
            windows, kind = value.operands[0], value.attrs["kind"]
            x, attrs = self.arrays[windows.operands[0]], self._attrs(windows)
            return structured.pool(x, kind=kind, window=attrs["window"], strides=attrs["strides"])
        result: Array = _RULES[value.op](*operands, **self._attrs(value))
        return result

    def _check(self, check: Instruction, holds: Array, *details: Array) -> None:
        status, before = self.verdict or self._checks.passed()
        is_first, slots = (status == 0) & ~holds, list(before)
        for slot, detail in zip(self._checks.slots[check], details):
            slots[slot] = lax.select(is_first, lax.stop_gradient(detail), slots[slot])
        status = jnp.where(is_first, np.int32(self._checks.status[check]), status)
        self.verdict = Verdict(status, tuple(slots))

    def _carrier(self, control: Instruction) -> _Carrier:
        inner = [each for block in control.blocks for each in block.walk()]
        has_checks = any(each.op == "check" for each in inner)
        if has_checks and not self.verdict:
            self.verdict = self._checks.passed()
        written = dict.fromkeys(each.operands[0] for each in inner if each.op == "write")
        return _Carrier(self, list(written), has_checks)

    def _case(self, case: Instruction, index: Array) -> list[Array]:
        carrier, last = self._carrier(case), len(case.blocks) - 1

        def branch(block: Block, effects: _Effects) -> tuple[list[Array], _Effects]:
            carrier.unpack(effects)
            return self.block(block, ()), carrier.pack()

        branches = [partial(branch, block) for block in case.blocks]
        results: list[Array]
        results, effects = lax.switch(jnp.where(index < 0, last, index), branches, carrier.pack())
        carrier.unpack(effects)
        return results

    def _loop(self, loop: Instruction, state: list[Array]) -> list[Array]:
        carrier, (test, step) = self._carrier(loop), loop.blocks
        # XLA's condition can change nothing, so one with effects runs at the end of the body.
        is_rotated = any(each.op in ("check", "write") for each in test.walk())

        def goes_on(carried: Any) -> Array:
            state, answer, effects = carried
            carrier.unpack(effects)
            more: Array = answer if is_rotated else self.block(test, state)[0]
            return more & (self.verdict.status == 0) if self.verdict else more

        def arrive(state: list[Array]) -> Any:
            return state, self.block(test, state)[0] if is_rotated else None, carrier.pack()

        def advance(carried: Any) -> Any:
            carrier.unpack(carried[2])
            return arrive(self.block(step, carried[0]))

        if self._counts_trips and (trips := trip_count(loop)) is not None:
            final, _ = lax.scan(lambda x, _: (advance(x), None), arrive(state), length=trips)
        else:
            final = lax.while_loop(goes_on, advance, arrive(state))
        state, _, effects = final
        carrier.unpack(effects)
        return list(state)


class _Carrier(NamedTuple):
    """Moves the effects that a loop or a branch may have across its borders."""

    tracer: _Tracer
    written: list[Value]
    has_checks: bool

    def pack(self) -> _Effects:
        states = [self.tracer.arrays[x] for x in self.written]
        return _Effects(states, self.tracer.verdict if self.has_checks else None)

    def unpack(self, effects: _Effects) -> None:
        self.tracer.arrays.update(zip(self.written, effects.states))
        if self.has_checks:
            self.tracer.verdict = effects.verdict


def _literal(array: dtypes.Array) -> Array:
    """XLA must not see a float: it takes `x + 0` for `x`, and `(x + c) - c` too."""
    literal = jnp.asarray(array)
    hidden: Array = lax.optimization_barrier(literal) if dtypes.is_float(array.dtype) else literal
    return hidden


def _would_be_rewritten(value: Value) -> bool:
    """Whether XLA has a rule for it that moves infinities, such as `log(exp(x))` to `x`."""
    sources = [x.op for x in value.operands]
    if value.op == "mul":
        return sources == ["exp", "exp"]
    return value.op in _REWRITTEN_AFTER and sources[0] in _REWRITTEN_AFTER[value.op]


def _is_pooling(value: Value) -> bool:
    if value.op != "reduce" or (windows := value.operands[0]).op != "windows":
        return False
    rank = len(windows.attrs["window"])
    return (
        value.attrs["kind"] in _POOLED
        and value.attrs["axes"] == tuple(range(1 + rank, 1 + 2 * rank))
        and all(sizes.same(dilation, 1) for dilation in windows.attrs["dilations"])
    )
