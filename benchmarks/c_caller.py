"""Calls what `headrace compile` wrote, in a C program of its own. The tests use it too."""

from __future__ import annotations

import math
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from headrace import dtypes
from headrace.backends.cpu.c_abi.interface import MESSAGE_BYTES
from headrace.errors import StatusCode

_SOURCE = Path(__file__).with_name("caller.c")


class CallError(Exception):
    def __init__(self, status: StatusCode, message: str) -> None:
        super().__init__(f"{status.name}: {message}")
        self.status, self.message = status, message


def build(folder: Path, compiler: Sequence[str] = ("cc",), code: str = "model.o") -> Path:
    program = folder / "caller"
    sources = [_SOURCE, folder / code, f"-I{folder}", "-lm", "-pthread"]
    subprocess.run([*compiler, "-O1", *sources, "-o", program], check=True)
    return program


class Caller:
    """`report` is what `headrace compile --json` printed, and `command` starts caller.c."""

    def __init__(self, report: Mapping[str, Any], command: Sequence[str | Path]) -> None:
        [self._signature] = report["signatures"].values()
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            self._check_status()
        except CallError:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        if self._process.returncode:
            raise RuntimeError(f"the C program ended with status {self._process.returncode}")

    def __call__(self, /, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        return self.timed(inputs, 0)[1]

    def timed(
        self, inputs: Mapping[str, np.ndarray], seconds: float
    ) -> tuple[float, dict[str, np.ndarray]]:
        """Repeats the call for `seconds`. Gives the median time and the last outputs."""
        self._send(int(seconds * 1e9), len(self._signature["inputs"]))
        for name, declared in self._signature["inputs"].items():
            x = np.asarray(inputs[name], dtypes.from_name(declared["dtype"]))
            if x.ndim != len(declared["shape"]):  # in C the struct fixes the rank
                raise ValueError(f"input {name!r} has the wrong rank")
            count, content = 0, x.tobytes()
            if x.dtype == dtypes.STRING:
                records = np.array([(0, len(item)) for item in x.flat], np.int64)
                count, content = x.size, records.tobytes() + b"".join(x.flat)
            self._send(x.ndim, *x.shape, count, len(content))
            self._process.stdin.write(content)
        types = {
            name: (len(declared["shape"]), dtypes.from_name(declared["dtype"]))
            for name, declared in self._signature["outputs"].items()
        }
        self._send(len(types))
        for rank, dtype in types.values():
            self._send(rank, 0 if dtype == dtypes.STRING else dtype.itemsize)
        self._process.stdin.flush()
        self._check_status()
        median, outputs = self._read(()) / 1e9, {}
        for name, (rank, dtype) in types.items():
            outputs[name] = self._read(self._read([rank]).tolist(), dtype)
        return median, outputs

    def _send(self, *numbers: int) -> None:
        self._process.stdin.write(np.array(numbers, np.int64).tobytes())

    def _read(self, shape: Sequence[int], dtype: np.dtype = dtypes.INT64) -> np.ndarray:
        if dtype == dtypes.STRING:
            lengths = self._read([math.prod(shape), 2])[:, 1].tolist()
            items = [self._read([length], dtypes.UINT8).tobytes() for length in lengths]
            return np.array(items, object).reshape(shape)
        size = math.prod(shape) * dtype.itemsize
        if len(content := self._process.stdout.read(size)) < size:
            raise RuntimeError(f"the C program ended with status {self._process.wait()}")
        return np.frombuffer(content, dtype).reshape(shape)

    def _check_status(self) -> None:
        if status := int(self._read(())):
            message = self._read([MESSAGE_BYTES], dtypes.UINT8).tobytes().partition(b"\0")[0]
            raise CallError(StatusCode(status), message.decode(errors="replace"))
