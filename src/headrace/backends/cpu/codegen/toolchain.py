"""LLVM text to an object file, and an object file to functions in this process."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from headrace.backends.cpu.target import Target
from headrace.forking import new_lock

_library_numbers = itertools.count()
_lock = new_lock()  # a target machine serves one module at a time


@functools.cache
def _machine(target: Target) -> Any:
    if target.triple.startswith(llvm.get_process_triple()):
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(text: str, target: Target, thorough: bool = False, context: Any = None) -> Any:
    """Kernels arrive vectorised, unrolled and hoisted, so a short pipeline does as well as -O3.

    Routines do not, and need the `thorough` one, which is -O2.
    """
    machine = _machine(target)
    module = llvm.parse_assembly(text, context or llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(1 + thorough)
    options.loop_unrolling = False  # most loops of routines are short, and would only branch more
    builder = llvm.create_pass_builder(machine, options)
    if thorough:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    return module


@contextmanager
def _generating(target: Target) -> Iterator[None]:
    """LLVM's scheduler undoes our interleaving on x86, to save registers. The option is global."""
    with _lock:
        llvm.set_option("headrace", f"-enable-misched={not target.is_x86}")
        try:
            yield
        finally:
            llvm.set_option("headrace", "-enable-misched=True")


def object_code(text: str, target: Target, *, thorough: bool = False) -> bytes:
    with _generating(target):
        return bytes(_machine(target).emit_object(_optimized(text, target, thorough)))


def joined_code(
    texts: Sequence[str], thorough: Sequence[str], public: Container[str], target: Target
) -> bytes:
    """One object of several modules, in which all other symbols are private."""
    with _generating(target):
        context = llvm.create_context()
        whole, *others = (
            _optimized(text, target, is_thorough, context)
            for is_thorough, group in ((False, texts), (True, thorough))
            for text in group
        )
        for other in others:
            whole.link_in(other)
        for function in whole.functions:
            if not function.is_declaration and function.name not in public:
                function.linkage = "internal"
        return bytes(_machine(target).emit_object(whole))


def assembly(text: str, target: Target) -> str:
    with _generating(target):
        return str(_machine(target).emit_assembly(_optimized(text, target)))


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


class Library:
    """Linked code. It is unloaded when this object goes."""

    def __init__(self, code: bytes, exports: Sequence[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        with _lock:
            self._tracker = builder.link(_jit(), f"headrace{next(_library_numbers)}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])
