"""XlaCallModule, which is all that jax2tf and Keras on JAX export."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from headrace.formats.stablehlo.bytecode import read_module
from headrace.formats.stablehlo.model import TOKEN, TensorType
from headrace.graph.model import FunctionRef
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.xla.interpreter import Interpreter
from headrace.ops.xla.rules import Caller, require

_OLDEST, _NAMES_PLATFORMS, _NEWEST = 4, 6, 10  # versions of the op's calling convention


def _check_attrs(*, version: int, platforms: list[str], dim_args_spec: list[str]) -> None:
    if version > _NEWEST:
        raise UnimplementedError(
            f"it is of version {version}, and headrace runs up to {_NEWEST}: upgrade headrace, or "
            f"export with JAX_EXPORT_CALLING_CONVENTION_VERSION={_NEWEST}"
        )
    if version < _OLDEST or dim_args_spec:
        raise InvalidArgumentError("it is older than portable modules; export it with a newer JAX")
    require(platforms or version < _NAMES_PLATFORMS, "it names no platform")


def _platform_index(platforms: list[str], disabled_checks: list[str]) -> int:
    if "CPU" in platforms:
        return platforms.index("CPU")
    if platforms and "platform" not in disabled_checks:
        raise NotFoundError(
            f"the module is only for {', '.join(platforms)}; "
            "export it with 'cpu' among its native_serialization_platforms"
        )
    return 0


@lowering("XlaCallModule", validate=_check_attrs)
def call_module(
    b: OpBuilder,
    args: list[Value],
    *,
    module: str,
    Tout: list[DType],
    platforms: list[str],
    function_list: list[FunctionRef],
    disabled_checks: list[str],
) -> list[Value]:
    index = _platform_index(platforms, disabled_checks)
    functions = b.context.host.resource(
        ("module", module), lambda: read_module(module.encode(errors="surrogateescape"))
    )
    types = [name.type for name in functions["main"].arguments]
    if len(platforms) > 1:
        kind = types[0] if types else None
        is_int64 = isinstance(kind, TensorType) and kind.dtype == dtypes.INT64
        args = [b.const(index, dtypes.INT64 if is_int64 else dtypes.INT32), *args]
    if len(args) != (count := len(types) - types.count(TOKEN)):
        raise InvalidArgumentError(f"the module takes {count} arguments, not {len(args)}")
    require(all(isinstance(x, Value) for x in args), "its inputs must be tensors")
    given = iter(args)
    arguments = [TOKEN if kind == TOKEN else next(given) for kind in types]
    caller = Caller(function_list, "shape_assertions" not in disabled_checks)
    returned = Interpreter(functions, caller).call("main", b, arguments)
    results = [x for x in returned if x is not TOKEN]
    if not all(isinstance(x, Value) for x in results) or [x.dtype for x in results] != Tout:
        wanted = ", ".join(map(dtypes.name, Tout))
        raise InvalidArgumentError(f"the module gives {results}, but the node is to give {wanted}")
    return results
