"""Sets the processor's floating-point mode around generated code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.backends.cpu.codegen.assembler import Function


def flushing_subnormals(f: Function) -> AbstractContextManager[None]:
    """TensorFlow's floating-point mode: nearest, no traps, flush results and operands."""
    return _in_mode(f, x86=0x9FC0, arm=1 << 24)


def keeping_subnormals(f: Function) -> AbstractContextManager[None]:
    """The mode that a process starts in."""
    return _in_mode(f, x86=0x1F80, arm=0)


@contextmanager
def _in_mode(f: Function, *, x86: int, arm: int) -> Iterator[None]:
    """The caller's mode comes back afterwards."""
    if f.target.is_x86:
        saved, mode = f.alloca("i32", 1), f.alloca("i32", 1)
        f.call("llvm.x86.sse.stmxcsr", "void", [saved])
        f.store(f.const(x86, "i32"), mode)
        f.call("llvm.x86.sse.ldmxcsr", "void", [mode])
        yield
        f.call("llvm.x86.sse.ldmxcsr", "void", [saved])
    elif f.target.is_arm:
        saved = f.call("llvm.aarch64.get.fpcr", "i64", [])
        f.call("llvm.aarch64.set.fpcr", "void", [f.const(arm)])
        yield
        f.call("llvm.aarch64.set.fpcr", "void", [saved])
    else:
        yield
