"""Writing the functions that C calls: fields, calls of libc, and failing with a message."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from headrace.backends.native.llvm.assembler import Function, Module, Number, Reg
from headrace.backends.native.ship.interface import MESSAGE_BYTES, Status

NULL = "ptr null"


class BaselineModule(Module):
    """Its functions run on every CPU of the architecture, whatever the kernels need."""

    @property
    def _attributes(self) -> str:
        cpu = "x86-64" if self.target.is_x86 else "generic"
        return f'nounwind "target-cpu"="{cpu}" "target-features"=""'

    def constant(self, kind: str, count: int, initializer: str) -> str:
        """Define private data, unless equal data exists. Returns its name."""
        key = f"[{count} x {kind}] {initializer}"
        if key not in self._names:
            name = self._names[key] = f"data{len(self._names)}"
            self.definitions.append(f"@{name} = private constant {key}, align 8")
        return f"@{self._names[key]}"


class CFunction(Function):
    """It returns a `Status`. Its last parameter points to the room for a message, or is null."""

    module: BaselineModule

    def __init__(self, module: BaselineModule, parameters: Sequence[str]) -> None:
        super().__init__(module, [*parameters, "ptr"], "i32")
        self.error = self.parameters[-1]

    def data(self, content: bytes) -> Reg:
        return Reg(self, self.module.constant("i8", len(content), byte_string(content)), "ptr")

    def string(self, text: str) -> Reg:
        return self.data(c_bytes(text) + b"\0")

    def print_into(self, target: Reg, room: Number, template: str, values: Sequence[Reg]) -> Reg:
        self.module.declarations.add("declare i32 @snprintf(ptr, i64, ptr, ...)")
        listed = ", ".join(map(str, [target, *self.alike(room), self.string(template), *values]))
        return self.value(f"call i32 (ptr, i64, ptr, ...) @snprintf({listed})", "i32")

    def fail_if(self, condition: Reg, status: Status | Reg, template: str, *values: Reg) -> None:
        """`template` is printf's, so text from a model goes through `literal`."""
        with self.when(condition):
            self.fail(status, template, *values)

    def fail(self, status: Status | Reg, template: str, *values: Reg) -> None:
        room = self.select(is_null(self.error), 0, MESSAGE_BYTES)
        self.print_into(self.error, room, template, values)
        self.leave(status)

    def leave(self, status: Status | Reg) -> None:
        self.do(f"ret {status if isinstance(status, Reg) else f'i32 {status.value}'}")
        self.start(self.fresh("unreached"))

    def leave_if_failed(self, status: Reg) -> None:
        with self.when(self.compare("ne", status, 0)):
            self.leave(status)

    def call_own(self, name: str, *arguments: Any, kind: str = "i32") -> Reg:
        """Call a function that the object defines. `name` starts with its @."""
        return self.value(f"call {kind} {name}({', '.join(map(str, arguments))})", kind)

    def finish(self) -> CFunction:
        self.do("ret i32 0")
        return self


def byte_string(content: bytes) -> str:
    """Every byte is escaped, so that no content can end the string or look like a name."""
    return 'c"' + "".join(f"\\{byte:02X}" for byte in content) + '"'


def c_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace").replace(b"\0", b"\\x00")


def literal(text: str) -> str:
    """`text` as part of a template for printf."""
    return text.replace("%", "%%")


def is_null(pointer: Reg) -> Reg:
    return pointer.f.pure(f"icmp eq {pointer}, null", "i1")


def process(f: Function) -> Reg:
    return f.cast("sext", f.call("getpid", "i32", []), "i64")


def field(record: Reg, position: int | Reg) -> Reg:
    """The address of an 8-byte field."""
    return record.f.at(record, "i64", position if isinstance(position, Reg) else int(position))


def get(record: Reg, position: int | Reg, kind: str = "i64") -> Reg:
    return record.f.load(field(record, position), kind)


def put(record: Reg, position: int | Reg, value: Number) -> None:
    record.f.store(record.f.alike(value)[0], field(record, position))
