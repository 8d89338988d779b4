import ctypes
import math
import sys

import pytest

from headrace.backends.cpu.codegen import toolchain
from headrace.backends.cpu.linker import Image, link
from headrace.backends.cpu.target import host_target

# A constant, a variable, a table of addresses, a call into libm and a libm function's address.
TEXT = """
@calls = global double 0.0
@table = internal global [1 x ptr] [ptr @twice]
@chosen = global ptr null
declare double @cos(double)
declare double @sin(double)
define internal double @twice(double %x) {
  %y = fmul double %x, 2.5
  ret double %y
}
define double @f(double %x) {
  %old = load double, ptr @calls
  %new = fadd double %old, 1.0
  store double %new, ptr @calls
  store volatile ptr @sin, ptr @chosen
  %sine = load volatile ptr, ptr @chosen
  %scale = load volatile ptr, ptr @table
  %a = call double @cos(double %x)
  %b = call double %sine(double %a)
  %c = call double %scale(double %b)
  ret double %c
}
"""


@pytest.mark.parametrize("linker", [link, toolchain.Library])
def test_linked_code_runs(linker):
    if linker is not link and sys.platform == "win32":
        pytest.skip("LLVM's linker is not used on Windows")
    library = linker(toolchain.object_code(TEXT, host_target()), ["f", "calls"])
    f = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("f"))
    assert [f(0.5), f(2)] == [2.5 * math.sin(math.cos(x)) for x in (0.5, 2)]
    assert ctypes.c_double.from_address(library.address("calls")).value == 2
    if linker is link and host_target().is_x86 and sys.platform != "darwin":
        assert isinstance(library, Image)


def test_a_symbol_that_the_process_lacks_is_left_to_llvm():
    code = toolchain.object_code(TEXT.replace("@cos", "@no_such_function"), host_target())
    with pytest.raises(NotImplementedError):
        Image(code)
