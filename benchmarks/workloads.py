"""A workload on disk: a SavedModel, inputs for it, and plain TensorFlow's answer."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Tensors = dict[str, np.ndarray]

VERSION = 1
_RECORD = "workload.json"
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Workload:
    folder: Path
    inputs: Tensors
    expected: np.ndarray
    """The output `out` of the first call."""
    is_stateful: bool = False
    """Whether later calls give other answers."""

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def write(self) -> None:
        plain = {k: x.astype(bytes) if x.dtype == object else x for k, x in self.inputs.items()}
        np.savez(self.folder / "inputs.npz", **plain)
        np.save(self.folder / "expected.npy", self.expected)
        record = {"version": VERSION, "is_stateful": self.is_stateful}
        (self.folder / _RECORD).write_text(json.dumps(record) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Workload:
        record = json.loads((folder / _RECORD).read_text())
        if record["version"] != VERSION:
            raise SystemExit(f"{folder} is of another version; make it again")
        with np.load(folder / "inputs.npz") as stored:
            inputs = {k: x.astype(object) if x.dtype.kind == "S" else x for k, x in stored.items()}
        return cls(folder, inputs, np.load(folder / "expected.npy"), record["is_stateful"])

    def agreement(self, got: np.ndarray) -> float:
        """The cosine of the two answers. For tokens, the share that are in the same place."""
        want, got = self.expected.ravel(), np.ravel(got)
        if want.dtype.kind != "f":
            length = min(got.size, want.size)
            return float(np.sum(got[:length] == want[:length]) / want.size)
        want, got = want.astype(float), got.astype(float)
        return float(want @ got / (np.linalg.norm(want) * np.linalg.norm(got)))

    def difference(self, got: np.ndarray) -> str | None:
        return difference(got, self.expected)


def difference(got: np.ndarray, want: np.ndarray) -> str | None:
    """Integers must be equal. Floats may be off by 0.1%, plus 0.1% of the answer's RMS."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    if want.dtype.kind == "f":
        scale = np.sqrt(np.mean(np.square(want, dtype=float)))
        same = np.isclose(got, want, _TOLERANCE, _TOLERANCE * scale, equal_nan=True)
    else:
        same = got == want
    return None if same.all() else f"{np.count_nonzero(~same)} of {same.size} elements differ"


def find(root: Path) -> Iterator[Path]:
    """The workload folders at or under `root`."""
    return (path.parent for path in sorted(root.rglob(_RECORD)))
