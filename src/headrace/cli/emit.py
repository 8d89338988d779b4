"""The text of each stage that a call goes through, for `explain --emit`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.cli.output import short_name
from headrace.errors import InvalidArgumentError, printable
from headrace.graph.model import ARGUMENT, Function, FunctionRef
from headrace.graph.traversal import reachable_nodes, topological_order
from headrace.ir.core import Program
from headrace.ir.text import to_text
from headrace.runtime.feeds import describe
from headrace.runtime.session import Session

STAGES = ("graph", "ir", "llvm", "asm")

_SHOWN_ELEMENTS = 8
_NODE = re.compile(r"(?<=  # ')[^']*")


def texts_of(
    stage: str, session: Session, call: Function, programs: Sequence[Program]
) -> list[str]:
    """One text for each function of the graph, or for each program."""
    if stage == "graph":
        main = session.prepare(call).function
        reached = (function for function, _ in reachable_nodes(main, session.graph.library))
        return ["\n".join(map(printable, _lines(f))) + "\n" for f in dict.fromkeys(reached)]
    if stage == "ir":
        return [_NODE.sub(lambda x: short_name(x[0]), to_text(program)) for program in programs]
    from headrace.backends.cpu.backend import NativeBackend
    from headrace.backends.cpu.codegen import toolchain

    backend = session.backend
    if not isinstance(backend, NativeBackend):
        raise InvalidArgumentError(f"only the native back end has the stage {stage!r}")
    modules = [backend.generate(program).text for program in programs]
    return modules if stage == "llvm" else [toolchain.assembly(m, backend.target) for m in modules]


def _lines(function: Function) -> Iterator[str]:
    nodes = list(topological_order(function))
    counts = Counter(short_name(node.name) for node in nodes)

    def shown(edge: object, mark: str = "") -> str:
        """Short, unless another node would then have the same name."""
        short = short_name(str(edge))
        return mark + (short if counts[short.partition(":")[0]] == 1 else str(edge))

    yield f"function {function.name}({', '.join(function.arguments)}) {{"
    for node in nodes:
        if node.op != ARGUMENT:
            operands = [*map(shown, node.inputs), *(shown(name, "^") for name in node.controls)]
            operands += (f"{k}={_attr(node.attrs[k])}" for k in node.attrs if k[:1] != "_")
            yield f"  {shown(node.name)} = {node.op}({', '.join(operands)})"
    ends = [*map(shown, function.results), *(shown(x, "^") for x in function.control_results)]
    yield f"  return {', '.join(ends)}"
    yield "}"


def _attr(value: Any) -> str:
    if isinstance(value, np.ndarray):
        is_short = value.size <= _SHOWN_ELEMENTS
        return f"{value.tolist()!r:.80}" if is_short else describe(value.dtype, value.shape)
    if isinstance(value, np.dtype):
        return dtypes.name(value)
    if isinstance(value, FunctionRef):
        return f"@{value.name}"
    return f"[{', '.join(map(_attr, value))}]" if isinstance(value, list) else f"{value!r:.80}"
