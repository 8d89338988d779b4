"""Helpers for generating a model's own C functions: constants, record fields and errors."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.backends.cpu.c_abi.interface import fail
from headrace.backends.cpu.codegen.assembler import Function, Module, Number, Reg
from headrace.backends.cpu.system.raw import to_word
from headrace.errors import StatusCode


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

    def record(self, fields: Sequence[int | str]) -> str:
        """Define a constant one. Returns its name."""
        return self.constant("i64", len(fields), record_text(fields))

    def machine_code(self, head: str, code: bytes) -> None:
        """Define a function by its bytes, since llvmlite assembles only for its host."""
        self.definitions.append(
            f"define {head} naked noinline nounwind optnone"
            f" prologue [{len(code)} x i8] {byte_string(code)} {{\n  ret void\n}}"
        )

    def string(self, text: str) -> str:
        content = text.encode(errors="backslashreplace").replace(b"\0", b"\\x00") + b"\0"
        return self.constant("i8", len(content), byte_string(content))


class CFunction(Function):
    """It returns a status code. Its last parameter points to the room for a message, or is null."""

    module: BaselineModule

    def __init__(self, module: BaselineModule, parameters: Sequence[str]) -> None:
        super().__init__(module, [*parameters, "ptr"], "i32")
        self.error = self.parameters[-1]

    def string(self, text: str) -> Reg:
        return Reg(self, self.module.string(text), "ptr")

    def routine(self, symbol: str) -> Reg:
        """Its address. Another module defines it."""
        self.module.declarations.add(f"declare i32 @{symbol}(ptr, ptr)")
        return Reg(self, f"@{symbol}", "ptr")

    def fail_if(
        self, condition: Reg, status: StatusCode | Reg, template: str, *values: Reg
    ) -> None:
        """`template` is printf's, so text from a model goes through `literal`."""
        with self.when(condition):
            self.fail(status, template, *values)

    def fail(self, status: StatusCode | Reg, template: str | Reg, *values: Reg) -> None:
        text = self.string(template) if isinstance(template, str) else template
        fail.emit(self, to_word(self.error), self.const(0), to_word(text), *values)
        self.leave(status)

    def leave(self, status: StatusCode | Reg) -> None:
        self.do(f"ret {status if isinstance(status, Reg) else f'i32 {status.value}'}")
        self.start(self.fresh("unreached"))

    def leave_if_failed(self, status: Reg) -> None:
        with self.when(self.compare("ne", status, 0)):
            self.leave(status)

    def finish(self) -> CFunction:
        self.do("ret i32 0")
        return self


def byte_string(content: bytes) -> str:
    """Every byte is escaped, so that no content can end the string or look like a name."""
    return 'c"' + "".join(f"\\{byte:02X}" for byte in content) + '"'


def record_text(fields: Sequence[int | str]) -> str:
    """A str is the name of a global, and stands for its address."""
    words = (f"ptrtoint (ptr {x} to i64)" if isinstance(x, str) else int(x) for x in fields)
    return f"[{', '.join(f'i64 {word}' for word in words)}]"


def literal(text: str) -> str:
    """`text` as part of a template for printf."""
    return text.replace("%", "%%")


def is_null(pointer: Reg) -> Reg:
    return pointer.f.pure(f"icmp eq {pointer}, null", "i1")


def field(record: Reg, position: int | Reg) -> Reg:
    """The address of an 8-byte field."""
    return record.f.at(record, "i64", position if isinstance(position, Reg) else int(position))


def get(record: Reg, position: int | Reg, kind: str = "i64") -> Reg:
    return record.f.load(field(record, position), kind)


def put(record: Reg, position: int | Reg, value: Number) -> None:
    record.f.store(record.f.alike(value)[0], field(record, position))
