"""The locks of `tf.CriticalSection`.

Taking one counts as a write to a variable, and that is all it needs. A call that writes holds the
model's lock. Within a call, writes come in an order that ends one section before it starts the
next, and wait for earlier nodes that take the same variable.
"""

from __future__ import annotations

from typing import Any

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.state.resources import Variable


@lowering("MutexV2")
def mutex(b: OpBuilder) -> Variable:
    """It never holds a value."""
    return b.context.host.variable(b.context.shared_key("mutex") or ("mutex",), "", dtypes.BOOL)


def _require_mutex(handle: Any) -> Variable:
    if not isinstance(handle, Variable) or handle.name:
        raise InvalidArgumentError("its input is not a mutex")
    return handle


@lowering("MutexLock", writes=True)
def lock(b: OpBuilder, handle: Any) -> Variable:
    return _require_mutex(handle)


@lowering("ConsumeMutexLock")
def unlock(b: OpBuilder, handle: Any) -> None:
    _require_mutex(handle)
