"""Compiles a call ahead of its first request, and leaves no trace in the model's state."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

from headrace import dtypes
from headrace.backends.interface import Cancellation
from headrace.errors import MODEL_ERRORS, ResourceExhaustedError
from headrace.graph import op_table
from headrace.graph.model import Port
from headrace.graph.traversal import reachable_nodes
from headrace.lower.deadness import LIVENESS
from headrace.lower.expectations import Place
from headrace.ops.registry import definitions
from headrace.runtime.call import Call
from headrace.runtime.session import CallState, Session

# Stand-ins for open sizes. Equal axes get equal ones, as inputs often have to agree, and an image
# must survive several halvings.
_BATCH, _LENGTH = 4, 64

PATIENCE_SECONDS = 2.0


def warm_up(
    session: Session, call: Call, types: Sequence[tuple[dtypes.DType, Sequence[int | None]]]
) -> None:
    plan, arguments = call.plan, []
    ports = plan.record.arguments
    for port, (dtype, shape) in zip(ports, call.in_own_order(types)):
        plan.open_now.update(Place(port, axis) for axis, n in enumerate(shape) if n is None)
        sizes = [(_LENGTH if axis else _BATCH) if n is None else n for axis, n in enumerate(shape)]
        try:
            arguments.append(dtypes.zeros(tuple(sizes), dtype))
        except (MemoryError, ValueError) as problem:
            raise ResourceExhaustedError(f"out of memory: {problem}") from None
    session.state.log, session.state.on_host = call.log, False
    first = plan.first
    if first and first.variants and not first.host_nodes:
        values = dict(zip(ports, arguments)) | {Port(p.node, LIVENESS): None for p in ports}
        variant, _ = first.variants.choose(values)
        variant.prepare()
        if variant.next is None:
            return
    # Later programs are found only by running the earlier ones.
    if not _has_lasting_effects(session, call):
        with session.store.lock:
            before = {v: v.read() for v in session.variables.values() if v.content is not None}
            try:
                # Zeros need not be valid inputs, and a loop need not end on them.
                with contextlib.suppress(*MODEL_ERRORS), _while_it_compiles(session, call):
                    plan.run(arguments)
            finally:
                for variable in list(session.variables.values()):
                    if variable.content is not before.get(variable):
                        variable.restore(before.get(variable))
                    if variable.initial:
                        variable.start_as(variable.initial)


@contextlib.contextmanager
def _while_it_compiles(session: Session, call: Call) -> Iterator[None]:
    """Cancels this thread's call once that has run for a while and built no new program."""
    cancellation, done = Cancellation(), threading.Event()

    def watch() -> None:
        built = call.log.count
        while not done.wait(PATIENCE_SECONDS):
            if session.compile_lock.acquire(blocking=False):  # or else it is compiling now
                session.compile_lock.release()
                if built == (built := call.log.count):
                    cancellation.cancel()

    session.state.cancellation = cancellation
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        session.state.cancellation = CallState.cancellation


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
