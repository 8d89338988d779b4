"""The targets that a C library can be compiled for, and its run-time check of the CPU."""

from __future__ import annotations

import platform

from headrace.backends.cpu.c_abi.c_function import BaselineModule, CFunction
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.target import Target, host_target
from headrace.errors import InvalidArgumentError, StatusCode

SYSTEMS = {"linux": "unknown-linux-gnu", "windows": "pc-windows-gnu", "macos": "apple-macosx11.0"}
"""With the end of each one's triple."""

_EBX, _ECX = 1, 2
_EXTENDED = 0x8000_0000

# What each level of the x86-64 ABI adds: for a leaf and a register of cpuid, the features' bits.
_LEVELS: dict[str, dict[tuple[int, int], dict[str, int]]] = {
    "x86-64": {},
    "x86-64-v2": {
        (1, _ECX): {"sse3": 0, "ssse3": 9, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "popcnt": 23},
        (_EXTENDED + 1, _ECX): {"sahf": 0},
    },
    "x86-64-v3": {
        (1, _ECX): {"avx": 28, "fma": 12, "movbe": 22, "xsave": 27, "f16c": 29},
        (7, _EBX): {"avx2": 5, "bmi": 3, "bmi2": 8},
        (_EXTENDED + 1, _ECX): {"lzcnt": 5},
    },
    "x86-64-v4": {
        (7, _EBX): {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31}
    },
}
_SAVED_REGISTERS = {"x86-64-v3": 0x06, "x86-64-v4": 0xE6}  # bits of XCR0

# LLVM has no intrinsic for these. They are called by System V's convention on every system.
_CPUID = bytes.fromhex(  # void(i32 leaf, ptr registers)
    "53 89f8 31c9 0fa2"  # push rbx; mov eax, edi; xor ecx, ecx; cpuid
    "8906 895e04 894e08"  # mov [rsi], eax; mov [rsi+4], ebx; mov [rsi+8], ecx
    "5b c3"  # pop rbx; ret
)
_XCR0 = bytes.fromhex("31c9 0f01d0 8906 c3")  # xor ecx, ecx; xgetbv; mov [rsi], eax; ret

NAMES = (*_LEVELS, "aarch64")


def host_name() -> str:
    """The highest level that this machine has."""
    host = host_target()
    if host.is_arm:
        return "aarch64"
    if not host.is_x86:
        raise InvalidArgumentError(f"there is no target for {platform.machine()}; choose one")
    has = set(host.features.split(","))
    return [level for level in _LEVELS if has.issuperset(_features(level))][-1]


def target_named(name: str, system: str) -> Target:
    if name not in NAMES:
        raise InvalidArgumentError(f"the target is one of {', '.join(NAMES)}, not {name!r}")
    if name == "aarch64" and system == "windows":
        raise InvalidArgumentError("for Windows, the target is one of the x86-64 levels")
    if name == "aarch64":
        return Target.of(f"aarch64-{SYSTEMS[system]}", "generic", "+neon")
    return Target.of(f"x86_64-{SYSTEMS[system]}", name, ",".join(_features(name)))


def _needs(level: str) -> list[tuple[int, int, str, int]]:
    levels = list(_LEVELS)
    return [
        (leaf, register, name, bit)
        for each in levels[: levels.index(level) + 1]
        for (leaf, register), bits in _LEVELS[each].items()
        for name, bit in bits.items()
    ]


def _features(level: str) -> list[str]:
    return [f"+{name}" for _, _, name, _ in _needs(level)]


def emit_cpu_test(module: BaselineModule) -> str:
    f, level = CFunction(module, []), module.target.cpu
    if needs := _needs(level) if module.target.is_x86 else []:
        module.machine_code("internal x86_64_sysvcc void @cpuid(i32 %leaf, ptr %out)", _CPUID)
        module.machine_code("internal x86_64_sysvcc void @xcr0(i32 %leaf, ptr %out)", _XCR0)
        built_for = f"the model was compiled for {level}, but"
        keys = dict.fromkeys((leaf, register) for leaf, register, _, _ in needs)
        found = {key: _cpuid(f, *key) for key in keys}
        for leaf, register, name, bit in needs:
            lacks = f.compare("eq", found[leaf, register] & (1 << bit), 0)
            f.fail_if(lacks, StatusCode.FAILED_PRECONDITION, f"{built_for} this CPU lacks {name}")
        if saved := _SAVED_REGISTERS.get(level):
            is_off = f.compare("ne", _ask(f, "xcr0", 0, 0) & saved, saved)
            problem = "the operating system has not enabled its vector registers"
            f.fail_if(is_off, StatusCode.FAILED_PRECONDITION, f"{built_for} {problem}")
    return module.add("test_cpu", f.finish())


def _cpuid(f: CFunction, leaf: int, register: int) -> Reg:
    """A CPU answers nonsense for a leaf beyond its last."""
    exists = f.compare("ge", _ask(f, "cpuid", leaf & _EXTENDED, 0), leaf, signed=False)
    return f.select(exists, _ask(f, "cpuid", leaf, register), 0)


def _ask(f: CFunction, routine: str, leaf: int, register: int) -> Reg:
    registers = f.alloca("i32", 3)
    f.do(f"call x86_64_sysvcc void @{routine}({f.const(leaf, 'i32')}, {registers})")
    return f.load(f.at(registers, "i32", register), "i32")
