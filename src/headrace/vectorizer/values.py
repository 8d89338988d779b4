"""How one element's tensor is represented while a function is vectorised."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from headrace import dtypes
from headrace.dtypes import DType
from headrace.graph.model import Node, PartialShape, Port


class Declined(Exception):
    """Why something cannot be done for a whole batch at once."""


class Fallback(NamedTuple):
    """A node that still runs once for each element."""

    node: str
    op: str
    reason: str


class Tensor(NamedTuple):
    """An output of the function that is being built."""

    port: Port
    dtype: DType


@dataclass(frozen=True)
class Value:
    """Shared by all rows, stacked along a new first axis, or ragged."""

    tensor: Tensor
    shape: PartialShape
    """Of one row."""
    is_stacked: bool
    lengths: Tensor | None = None
    """If ragged: the int64 first size of each row. `tensor` joins the rows along that axis."""
    parts: tuple[Value, ...] = ()
    """The scalars that a vector was packed from, of which some may be shared."""

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def sizes(self) -> tuple[int | None, ...]:
        if self.shape is None:
            raise Declined("the rank of an input is unknown")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)


def is_complete(shape: PartialShape) -> bool:
    return shape is not None and None not in shape


def is_opaque(dtype: DType) -> bool:
    return dtype in (dtypes.VARIANT, dtypes.RESOURCE)


def declared_shape(node: Node, output: int = 0) -> PartialShape:
    """What TensorFlow inferred when it traced the function."""
    shapes: list[PartialShape] = node.attrs.get("_output_shapes", [])
    return shapes[output] if output < len(shapes) else None
