"""Compiles a call ahead of its first request, and leaves no trace in the model's state."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from headrace import dtypes
from headrace.artifact.input_guards import InputDim
from headrace.backends.interface import Deadline
from headrace.errors import MODEL_ERRORS, translate_errors
from headrace.graph import op_table
from headrace.graph.traversal import called_functions, reachable_nodes
from headrace.ops.registry import definitions
from headrace.runtime.call import Call
from headrace.runtime.call_context import NO_DEADLINE
from headrace.runtime.session import Session

# Stand-ins for open sizes. Equal axes get equal ones, as inputs often have to agree, and an image
# must survive several halvings.
_BATCH, _LENGTH = 4, 64

PATIENCE_SECONDS = 2.0


def typical_shape(shape: Sequence[int | None]) -> tuple[int, ...]:
    return tuple((_LENGTH if axis else _BATCH) if n is None else n for axis, n in enumerate(shape))


@translate_errors()
def warm_up(call: Call, types: Sequence[tuple[dtypes.DType, Sequence[int | None]]]) -> None:
    session, function = call.session, call.compiled
    arguments, open_sizes = [], list[InputDim]()
    for port, (dtype, shape) in zip(function.record.arguments, types):
        open_sizes += (InputDim(port, axis) for axis, n in enumerate(shape) if n is None)
        arguments.append(dtypes.zeros(typical_shape(shape), dtype))
    session.state.log, session.state.on_host = call.log, False
    first, *_ = function.first.compile_ahead(arguments, open_sizes, NO_DEADLINE)
    # Other programs, after this one or in a loop on the host, are found only by running.
    has_more = first.rest or any(
        called_functions(x.node, session.graph.library) for x in first.host_calls.values()
    )
    if has_more and not _has_lasting_effects(session, call):
        with session.store.lock if function.record.writes else contextlib.nullcontext():
            _run_and_undo(call, arguments)
    session.save_records()


def _run_and_undo(call: Call, arguments: Sequence[dtypes.Array]) -> None:
    session, variables = call.session, call.session.variables
    writes = call.compiled.record.writes
    before = {
        x: x.read()
        for x in list(variables.values())
        if x.content is not None and (writes or x.initial)
    }
    session.state.deadline = Deadline(PATIENCE_SECONDS)
    try:
        # Zeros need not be valid inputs, and a loop need not end on them.
        with contextlib.suppress(*MODEL_ERRORS):
            call.compiled.run(arguments, is_warm_up=True)
    finally:
        session.state.deadline = NO_DEADLINE
        for variable in list(variables.values()):
            if (writes or variable.initial) and variable.content is not before.get(variable):
                if variable.initial and variable not in before:
                    variable.start_again()
                else:
                    variable.restore(before.get(variable))


def _has_lasting_effects(session: Session, call: Call) -> bool:
    """Effects other than on variables, which can be put back."""
    for _, node in reachable_nodes(call.function, session.graph.library):
        if custom := session.graph.library.registered_ops.get(node.op):
            defined = session.graph.library.find_op(node.op)
            if custom.is_stateful or (defined and defined.stateful):
                return True
        opdef, found = op_table.find(node.op), definitions().get(node.op, ())
        has_state = opdef and (opdef.stateful or any(arg.is_ref for arg in opdef.inputs))
        if has_state and all(d.on_host and not d.harmless for d in found):
            return True
    return False
