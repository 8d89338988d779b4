"""Measures this machine's peak arithmetic and memory bandwidth, for `bench --profile`."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from headrace.backends.cpu.codegen import toolchain
from headrace.backends.cpu.codegen.assembler import Function, Module
from headrace.backends.cpu.linker import link
from headrace.backends.cpu.target import host_target
from headrace.dtypes import FLOAT32

_CHAINS = 12  # enough independent sums to hide the latency of each
_STEPS = 2_000_000
_BYTES = 256 << 20  # more than the last cache holds


class Peaks(NamedTuple):
    flops: float
    """float32 operations a second, on registers."""
    bytes: float
    """Read from main memory in a second."""


def measure_peaks(threads: int) -> Peaks:
    target = host_target()
    module, lanes = Module(target), target.lanes(FLOAT32)
    for name in "multiply", "read":
        module.export(name, _sums(module, lanes, reads=name == "read"))
    library = link(toolchain.object_code(module.text(), target), ["multiply", "read"])
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    multiply, read = (kind(library.address(name)) for name in ("multiply", "read"))
    step_bytes = _CHAINS * lanes * FLOAT32.itemsize
    steps = _BYTES // threads // step_bytes
    parts = [np.ones(steps * _CHAINS * lanes, FLOAT32) for _ in range(threads)]
    return Peaks(
        threads * _STEPS * _CHAINS * lanes * 2 / _best_time(multiply, parts, _STEPS),
        threads * steps * step_bytes / _best_time(read, parts, steps),
    )


def _sums(module: Module, lanes: int, *, reads: bool) -> Function:
    f = Function(module, ["ptr", "i64"])
    data, steps = f.parameters
    sums = [f.load(f.at(data, "float", i * lanes), "float", lanes) for i in range(_CHAINS)]
    with f.loop(0, steps, 1, sums) as loop:
        row = f.at(data, "float", loop.index * (_CHAINS * lanes))
        loop.values = [
            x + f.load(f.at(row, "float", i * lanes), "float", lanes)
            if reads
            else f.fma(x, 0.5, 0.5)
            for i, x in enumerate(loop.values)
        ]
    f.store(sum(loop.values[1:], loop.values[0]), data)
    f.do("ret void")
    return f


def _best_time(function: Callable[[int, int], None], parts: list[Any], steps: int) -> float:
    times = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(lambda part: function(part.ctypes.data, steps), parts))
            times.append(time.perf_counter() - start)
    return min(times)
