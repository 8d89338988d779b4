"""The `nonzero` kernel. It tests the mask by vectors, and visits only the bits that are set."""

from __future__ import annotations

from headrace.backends.cpu.codegen.assembler import Module, Reg
from headrace.backends.cpu.codegen.frame import Kernel, KernelFrame
from headrace.backends.cpu.schedule.loops import Nonzero

_LANES = 32


def nonzero_kernel(module: Module, step: Nonzero) -> Kernel:
    frame = KernelFrame(module)
    f, mask, target = frame.f, frame.pointer(step.mask), frame.pointer(step.target)
    length, count = frame.size(step.length), f.variable(f.const(0))

    def append(position: Reg) -> None:
        at = f.load(count, "i64")
        f.store(f.cast("trunc", position, "i32"), f.at(target, "i32", at))
        f.store(at + 1, count)

    f.call("llvm.memset.p0.i64", "void", [target, "i8 0", length * 4, "i1 0"])
    whole = length & -_LANES
    with f.loop(0, whole, _LANES) as vector:
        is_set = f.compare("ne", f.load(f.at(mask, "i8", vector.index), "i8", _LANES), 0)
        bits = f.cast("zext", f.value(f"bitcast {is_set} to i{_LANES}", f"i{_LANES}"), "i64")
        with f.loop(0, f.intrinsic("ctpop", bits), 1, [bits]) as each:
            (rest,) = each.values
            append(vector.index + f.call("llvm.cttz.i64", "i64", [rest, "i1 1"]))
            each.values = [rest & (rest - 1)]
    with (
        f.loop(whole, length) as single,
        f.when(f.compare("ne", f.load(f.at(mask, "i8", single.index), "i8"), 0)),
    ):
        append(single.index)
    return frame.finish("nonzero", 1, step.length)
