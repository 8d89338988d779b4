"""The registry of custom ops."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from headrace.errors import InvalidArgumentError

if TYPE_CHECKING:  # every load looks at `REGISTERED`
    from headrace.graph.opdef import OpDef

F = TypeVar("F", bound=Callable[..., Any])

_OUTPUT = re.compile(r"(\w+)(?:\[(\w+)\])?")


class CustomOp(NamedTuple):
    function: Callable[..., Any]
    is_lowering: bool
    is_stateful: bool
    definition: OpDef | None
    """From `outputs`. It serves where neither TensorFlow's table nor the model defines the op."""


REGISTERED: dict[str, CustomOp] = {}


def register_op(
    op: str,
    *,
    lowering: bool = False,
    outputs: Sequence[str] | None = None,
    stateful: bool = False,
) -> Callable[[F], F]:
    """A decorator that supplies an op which headrace lacks, to the models loaded from now on.

    The function takes a node's inputs in order, and as keyword-only parameters the attrs that it
    wants. It returns the output, or a tuple of all outputs. It works on NumPy arrays; with
    `lowering` it takes a builder first and works on symbolic values, and is compiled.

    `outputs` names the outputs in order, with `name[attr]` for a list whose length is an attr. It
    is needed only for an op that has several and that the model's file does not define. `stateful`
    says that the function must run on every call, even if its inputs are constant.
    """
    if not isinstance(op, str) or not op:
        raise InvalidArgumentError('register_op takes the op\'s name: @register_op("MyOp")')
    if lowering and stateful:
        raise InvalidArgumentError("a lowering runs only while compiling, so it cannot be stateful")
    definition = None if outputs is None else _definition(op, outputs, stateful)

    def register(function: F) -> F:
        REGISTERED[op] = CustomOp(function, lowering, stateful, definition)
        return function

    return register


def _definition(op: str, outputs: Sequence[str], is_stateful: bool) -> OpDef:
    from headrace.graph.opdef import ArgDef, OpDef

    is_list = isinstance(outputs, list | tuple)
    found = [m for text in outputs if (m := _OUTPUT.fullmatch(str(text)))] if is_list else []
    if not is_list or len({match[1] for match in found}) != len(outputs):
        expected = "a list of distinct names, such as ['values', 'parts[N]']"
        raise InvalidArgumentError(f"outputs must be {expected}, not {outputs!r}")
    results = tuple(ArgDef(match[1], number_attr=match[2] or "") for match in found)
    return OpDef(op, (), results, {}, is_stateful, takes_any_attr=True)
