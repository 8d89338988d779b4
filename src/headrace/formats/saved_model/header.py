"""A model's signatures and other metadata, in a form that needs no protobuf."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headrace.dtypes import Array, DType
from headrace.graph.model import PartialShape


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a signature."""

    name: str
    """A tensor of the graph, or empty where there are components."""
    dtype: DType
    """That of the values, where there are components. Variant for a type that headrace lacks."""
    shape: PartialShape
    kind: str = "dense"
    """One of dense, sparse, ragged and composite."""
    components: tuple[TensorInfo, ...] = ()
    """Sparse: indices, values, dense shape. Ragged: flat values, then row splits from outermost."""


def tensor_names(infos: Iterable[TensorInfo]) -> Iterator[str]:
    for info in infos:
        yield info.name
        yield from tensor_names(info.components)


@dataclass(frozen=True)
class SignatureDef:
    """The named inputs and outputs of one way to call a model."""

    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    defaults: dict[str, Array] = field(default_factory=dict)
    """Values for the inputs that a caller may leave out."""
    constants: tuple[str, ...] = ()
    """The parameters of a traced function that are no tensors in this trace."""


class Restore(NamedTuple):
    """Feed `prefix` to `filename_tensor`, then run `restore_op`, or `save_tensor` to save."""

    filename_tensor: str
    restore_op: str
    save_tensor: str
    prefix: Path
