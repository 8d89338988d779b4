"""What goes into a C library beside its programs, and the record that describes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from headrace.backends.cpu.c_abi import areas, handle
from headrace.backends.cpu.c_abi.c_function import BaselineModule, CFunction, record_text
from headrace.backends.cpu.c_abi.cpu import emit_cpu_test
from headrace.backends.cpu.c_abi.interface import Library
from headrace.backends.cpu.c_abi.weights_file import Seal
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.convention import Context
from headrace.backends.cpu.compiler import Generated
from headrace.backends.cpu.routines.system import export_functions
from headrace.backends.cpu.schedule.arena import ALIGNMENT
from headrace.backends.cpu.target import Target

_CALLED_BY_GENERATED_CODE: list[Callable[..., Any]] = [
    *(handle.open_handle, handle.run_on_handle),
    *(areas.reserve, areas.keep, areas.encode_strings, areas.decode_strings),
]

# On Windows, a function with a large frame has each of its pages touched in turn. MSVC and MinGW
# give the function for that different names, so the object has its own. The size is in rax.
_STACK_PROBE = bytes.fromhex(
    "4c8d542408 4d89d3 4929c3"  # lea r10, [rsp+8]; mov r11, r10; sub r11, rax
    "4981ea00100000 4d39da 7205"  # next: sub r10, 4096; cmp r10, r11; jb last
    "418402 ebef"  # test [r10], al; jmp next
    "418403 c3"  # last: test [r11], al; ret
)


class State(NamedTuple):
    """A variable that some program writes. Each handle has its own copy."""

    name: str
    offset: int
    """In the weights file, which starts with the states."""
    bytes: int
    is_seed: bool


def system_text(name: str, target: Target) -> str:
    """The module of the system functions, with `NAME_close` and `NAME_variable`."""
    module = BaselineModule(target)
    functions = {_symbol(x): x for x in _CALLED_BY_GENERATED_CODE}
    functions[f"{name}_close"] = handle.close_handle
    functions[f"{name}_variable"] = handle.find_variable
    export_functions(module, functions)
    if target.system == "windows":
        module.machine_code("void @___chkstk_ms()", _STACK_PROBE)
    return module.text()


def _symbol(function: Callable[..., Any]) -> str:
    return f"system.{function.__name__}"


def call_system(f: CFunction, function: Callable[..., int], *arguments: Reg) -> None:
    """It gets `f`'s error as its last argument. If it fails, so does `f`."""
    f.leave_if_failed(f.call(_symbol(function), "i32", [*arguments, f.error]))


def export_run(module: BaselineModule, symbol: str, dispatcher: str) -> None:
    f = CFunction(module, ["ptr"] * 3)
    call_system(f, handle.run_on_handle, Reg(f, dispatcher, "ptr"), *f.parameters[:-1])
    module.export(symbol, f.finish())


def export_open(
    module: BaselineModule,
    symbol: str,
    seal: Seal,
    programs: Sequence[Generated],
    weight_offsets: Sequence[int],
    states: Sequence[State],
    area_count: int,
) -> None:
    variables: list[int | str] = []
    for state in sorted(states, key=lambda x: not x.is_seed):
        variables += module.string(state.name) if state.name else 0, state.offset, state.bytes
    end = max((state.offset + state.bytes for state in states), default=1)
    details = max((len(types) for x in programs for _, types in x.checks), default=0)
    fields: dict[int, int | str] = {
        Library.FILE_BYTES: seal.size,
        **dict(enumerate(_words(seal.identity), Library.IDENTITY)),
        **dict(enumerate(_words(seal.checksum), Library.CHECKSUM)),
        Library.TEST_CPU: emit_cpu_test(module),
        Library.IS_PARALLEL: any(x.is_parallel for x in programs),
        Library.CONTEXT_FIELDS: Context.DETAILS + 2 * details,
        Library.AREAS: area_count,
        Library.BLOCKS: max(x.blocks for x in programs),
        Library.WEIGHT_COUNT: len(weight_offsets),
        Library.WEIGHT_OFFSETS: module.record(weight_offsets),
        Library.VARIABLE_COUNT: len(states),
        Library.VARIABLES: module.record(variables),
        Library.VARIABLE_BYTES: end + -end % ALIGNMENT,
        Library.SEED_COUNT: sum(state.is_seed for state in states),
    }
    record = [fields.get(position, 0) for position in range(max(Library) + 1)]
    module.definitions.append(
        f"@library = internal global [{len(record)} x i64] {record_text(record)}"
    )
    f = CFunction(module, ["ptr", "i32", "ptr"])
    call_system(f, handle.open_handle, Reg(f, "@library", "ptr"), *f.parameters[:-1])
    module.export(symbol, f.finish())


def _words(content: bytes) -> list[int]:
    starts = range(0, len(content), 8)
    return [int.from_bytes(content[at : at + 8], "little", signed=True) for at in starts]
