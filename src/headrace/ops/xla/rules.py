"""The decorators that say how a StableHLO op is lowered, and the checks that such rules share.

A rule takes the builder and the operands, and as keywords the attributes that it wants. It may also
ask for `results` (their declared types), `result` (the first of them), `regions`, and `caller`.
A module is data, so a rule checks all that it relies on. The graph's `Xla*` ops call rules too.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.formats.stablehlo.model import TensorType
from headrace.graph.model import FunctionRef
from headrace.ir.builder import Builder
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder

F = TypeVar("F", bound=Callable[..., Any])
Ints = Sequence[int]

_PLAIN_KINDS = {"int": int, "bool": int, "str": str, "TensorType": TensorType}


class Caller(NamedTuple):
    """What the node that holds a module says of it."""

    functions: Sequence[FunctionRef] = ()
    checks_shapes: bool = True


class Rule:
    def __init__(self, function: Callable[..., Any], forwards: bool) -> None:
        self._function, self._forwards = function, forwards

    @functools.cached_property
    def _parameters(self) -> tuple[range, list[inspect.Parameter]]:
        """How many operands it takes, and its keywords."""
        _, *rest = inspect.signature(self._function).parameters.values()
        keywords = [x for x in rest if x.kind is x.KEYWORD_ONLY]
        operands = [x for x in rest if x.kind is x.POSITIONAL_OR_KEYWORD]
        is_variadic = len(operands) + len(keywords) < len(rest)
        least = sum(x.default is x.empty for x in operands)
        return range(least, 1 << 31 if is_variadic else len(operands) + 1), keywords

    def apply(self, b: OpBuilder, operands: Sequence[Any], offered: Mapping[str, Any]) -> list[Any]:
        counts, keywords = self._parameters
        if len(operands) not in counts:
            raise InvalidArgumentError(f"it cannot take {len(operands)} operands")
        if not (self._forwards or all(isinstance(x, Value) for x in operands)):
            raise InvalidArgumentError("its operands must be tensors")
        given = {x.name: offered.get(x.name, x.default) for x in keywords}
        for x in keywords:
            kind = _PLAIN_KINDS.get(x.annotation, object)
            if given[x.name] is x.empty or not isinstance(given[x.name], kind):
                raise InvalidArgumentError(f"its {x.name} is missing or of the wrong kind")
        returned = self._function(b, *operands, **given)
        return [returned] if isinstance(returned, Value) else list(returned)


OPS: dict[str, Rule] = {}
CUSTOM_CALLS: dict[str, Rule] = {}


def rule(*ops: str, forwards: bool = False) -> Callable[[F], F]:
    """With `forwards`, the operands may also be tokens and tuples."""
    return _register(OPS, ops, forwards)


def custom_call(*targets: str) -> Callable[[F], F]:
    """Its attributes are those of its configuration, and its `regions` are what it calls."""
    return _register(CUSTOM_CALLS, targets, False)


def _register(table: dict[str, Rule], names: Sequence[str], forwards: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(names, Rule(function, forwards)))
        return function

    return register


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidArgumentError(problem)


def other_axes(rank: int, axes: Iterable[int]) -> list[int]:
    """The axes that are left, once these are seen to be distinct and in range."""
    taken = list(axes)
    rest = [axis for axis in range(rank) if axis not in taken]
    require(len(rest) + len(taken) == rank, f"{taken} are not distinct axes of rank {rank}")
    return rest


def one_for_each(count: int, **lists: Sequence[Any]) -> None:
    for name, items in lists.items():
        require(len(items) == count, f"its {name} must have {count} elements, not {len(items)}")


def common_shape(values: Sequence[Value]) -> Shape:
    require(values, "it has too few operands")
    for x in values[1:]:
        if x.rank != values[0].rank or x.shape != values[0].shape:
            raise InvalidArgumentError(f"{values[0]} and {x} must have one shape")
    return values[0].shape


def fixed_shape(result: TensorType) -> Shape:
    require(result.shape is not None and None not in result.shape, "its result has no fixed shape")
    return tuple(size or 0 for size in result.shape or ())


def picked(shape: Sequence[Size], axes: Iterable[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def as_indices(b: Builder, x: Value) -> Value:
    """As int32 or int64. One that is out of any tensor's range stays so."""
    require(dtypes.is_integer(x.dtype), f"indices must be integers, not {x}")
    if x.dtype == dtypes.UINT64:
        x = b.minimum(x, 1 << 62)
    is_wide = x.dtype.itemsize == 8 or x.dtype == dtypes.UINT32
    return b.convert(x, dtypes.INT64 if is_wide else dtypes.INT32)
