"""Checks that a program is well formed, before a back end trusts it with memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from headrace import dtypes
from headrace.errors import InternalError
from headrace.ir import primitives, sizes
from headrace.ir.core import Block, Instruction, Program, Role, Value
from headrace.ir.sizes import Size


def verify(program: Program) -> None:
    """Raises InternalError.

    Sizes that a call gives are compared at their hints. Those that the program computes must be
    bound before they are used; whether they fit, the reference back end tests as it runs.
    """
    parameters = program.body.parameters
    states = {x for x, role in zip(parameters, program.roles, strict=True) if role is Role.STATE}
    _block(program.body, set(), states, set())


class _AnySize(int):
    """Stands for a run-time size."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return True


def _hint(size: Size) -> int:
    return _AnySize() if sizes.computed(size) else sizes.hint(size)


def _may_be_negative(size: Size) -> bool:
    """In this call. Guards, which bounds know nothing of, cover the sizes that it gives."""
    if sizes.low(size) >= 0:
        return False
    at_hints = sizes.map_atoms(size, lambda x: None if x.names & sizes.computed(size) else x.hint)
    return sizes.low(at_hints) < 0


def _hints(value: Value) -> tuple[int, ...]:
    return tuple(map(_hint, value.shape))


def _alike(these: Sequence[Value], those: Sequence[Value]) -> bool:
    return [(x.dtype, _hints(x)) for x in these] == [(x.dtype, _hints(x)) for x in those]


def _is_scalar(value: Value, dtype: dtypes.DType) -> bool:
    return value.dtype == dtype and not value.shape


def _block(block: Block, visible: set[Value], states: set[Value], bound: set[str]) -> None:
    bound = set(bound)
    defined, token = [x for x in block.parameters if x not in states], block.entry
    visible.update(defined)
    for instruction in block.instructions:
        op, operands = instruction.op, instruction.operands
        problem = None
        if op in ("read", "write"):
            problem = None if operands[0] in states else "takes no state parameter"
            operands = operands[1:]
        if not visible.issuperset(operands):
            problem = "uses a value that is not defined before it"
        if op not in primitives.PURE and op != "bind":
            if instruction.after is not token or instruction.token is None:
                problem = "breaks the chain of tokens"
            token = instruction.token or token
        own = {symbol.key for symbol in instruction.binds}
        if not own.isdisjoint(bound):
            problem = "binds a size again"
        for inner in instruction.blocks:
            _block(inner, visible, states, bound | own if op == "while" else bound)
        bound |= own
        if (
            not sizes.computed_in(
                (*instruction.attrs.values(), *(x.shape for x in instruction.results))
            )
            <= bound
        ):
            problem = "uses a size that is not bound before it"
        if problem is None and not _is_well_typed(instruction):
            problem = f"cannot take {list(instruction.operands)} to {list(instruction.results)}"
        if problem:
            raise InternalError(f"{op} from node {instruction.node!r} {problem}")
        defined += instruction.results
        visible.update(instruction.results)
    if not visible.issuperset(block.results) or not sizes.computed_in(tuple(block.sizes)) <= bound:
        raise InternalError("a block returns a value that is not defined in or around it")
    visible.difference_update(defined)


def _is_well_typed(instruction: Instruction) -> bool:
    op, operands, results = instruction.op, instruction.operands, instruction.results
    if op == "check":
        return _is_scalar(operands[0], dtypes.BOOL) and not any(x.shape for x in operands)
    if op == "call":
        kinds = instruction.attrs["callee"].output_dtypes([x.dtype for x in operands])
        return [x.dtype for x in results] == kinds and len(instruction.binds) == len(kinds)
    if op == "bind":
        return _is_scalar(operands[0], dtypes.INT64) and len(instruction.binds) == 1
    if op in ("while", "case") and not _gives_all_sizes(instruction):
        return False
    if op in ("read", "write"):
        return _alike(operands[:1], results or operands[1:])
    if op == "while":
        test, step = instruction.blocks
        carried = test.parameters, step.parameters, step.results, results
        return all(_alike(operands, values) for values in carried) and (
            len(test.results) == 1 and _is_scalar(test.results[0], dtypes.BOOL)
        )
    if op == "case":
        return _is_scalar(operands[0], dtypes.INT32) and all(
            _alike(results, block.results) for block in instruction.blocks
        )
    if op not in primitives.PURE:
        return False
    dtype, shape = primitives.result_type(op, operands, instruction.attrs)
    declared = results[0]
    if (dtype, tuple(map(_hint, shape))) != (declared.dtype, _hints(declared)):
        return False
    if any(map(_may_be_negative, shape)):
        return False
    is_computed = sizes.computed_in((*instruction.attrs.values(), *(x.shape for x in operands)))
    return bool(is_computed and op not in primitives.ELEMENTWISE) or _operands_fit(declared)


def _gives_all_sizes(control: Instruction) -> bool:
    blocks = control.blocks[control.op == "while" :]
    given = [block.sizes for block in blocks] + [*control.attrs.values()]
    return all(len(each) == len(control.binds) for each in given)


def _operands_fit(result: Value) -> bool:
    op, operands, attrs, shape = result.op, result.operands, result.attrs, _hints(result)
    shapes = [_hints(x) for x in operands]
    if op in primitives.ELEMENTWISE:
        data = operands[1:] if op == "select" else operands
        return all(s == shape for s in shapes) and all(x.dtype == data[0].dtype for x in data)
    if op == "broadcast":
        return shapes[0] == tuple(shape[axis] for axis in attrs["axes"])
    if op == "reshape":
        return math.prod(shapes[0]) == math.prod(shape)
    if op == "slice":
        spans = zip(map(sizes.hint, attrs["starts"]), shape, attrs["steps"], shapes[0], strict=True)
        return 0 in shape or all(0 <= a < n and 0 <= a + (c - 1) * s < n for a, c, s, n in spans)
    if op == "concat":
        axis = attrs["axis"]
        return len({s[:axis] + s[axis + 1 :] for s in shapes}) == 1
    if op in ("dynamic_slice", "dynamic_update_slice"):
        part = shape if op == "dynamic_slice" else shapes[1]
        return all(a <= b for a, b in zip(part, shapes[0], strict=True))
    if op in ("gather", "scatter"):
        indices = operands[1 if op == "gather" else 2 :]
        covered = _hints(indices[0]) + shapes[0][len(indices) :]
        return covered == (shape if op == "gather" else shapes[1]) and all(
            dtypes.is_integer(x.dtype) and _hints(x) == _hints(indices[0]) for x in indices
        )
    if op == "dot":
        (a, b), batch, contract = shapes, attrs["batch"], attrs["contract"]
        return a[:batch] + a[len(a) - contract :] == b[: batch + contract]
    if op == "fourier":
        length = shapes[0][attrs["axes"][-1]]
        return all(isinstance(operands[0].shape[axis], int) for axis in attrs["axes"]) and (
            attrs["kind"] != "to_real" or length == attrs["length"] // 2 + 1
        )
    if op == "conv":
        return bool(shapes[0][-1] == shapes[1][-2] * attrs["groups"])
    return True
