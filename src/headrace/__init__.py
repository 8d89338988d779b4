"""Run TensorFlow models as native code, without TensorFlow.

Only the names in `__all__` are public. The subpackages are internal and may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from headrace.errors import (
    AlreadyExistsError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnimplementedError,
)

if TYPE_CHECKING:
    from headrace import data
    from headrace.graph.custom import register_op
    from headrace.model import Model, load
    from headrace.signature import RaggedArray, Signature, SparseArray
    from headrace.tf_jit.function import jit
    from headrace.traced.function import Function

__all__ = [
    "AlreadyExistsError",
    "CancelledError",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "Function",
    "InternalError",
    "InvalidArgumentError",
    "Model",
    "NotFoundError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "RaggedArray",
    "ResourceExhaustedError",
    "Signature",
    "SparseArray",
    "UnimplementedError",
    "data",
    "jit",
    "load",
    "register_op",
]

# Imported on first use, so that `import headrace` loads neither NumPy nor LLVM.
_MODULE_OF = {
    "Function": "traced.function",
    "Model": "model",
    "jit": "tf_jit.function",
    "load": "model",
    "register_op": "graph.custom",
    "RaggedArray": "signature",
    "Signature": "signature",
    "SparseArray": "signature",
}


def __getattr__(name: str) -> Any:
    if name == "data":
        return importlib.import_module("headrace.data")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(importlib.import_module(f"headrace.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
