"""Summaries for TensorBoard. TF1's are tensors, and TF2's go to a writer."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.dtypes import Array
from headrace.errors import DataLossError, InvalidArgumentError
from headrace.formats import schema
from headrace.formats.messages import parse_binary
from headrace.graph.model import Node
from headrace.ir.core import NotCompilable
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.registry import host_kernel, lowering


def summary_of(values: list[Any]) -> bytes:
    serialized: bytes = schema.new("Summary", value=values).SerializeToString()
    return serialized


@host_kernel("ScalarSummary", shapes=host_shapes.scalar)
def scalar_summary(tags: Array, values: Array) -> bytes:
    if tags.shape != values.shape:
        raise InvalidArgumentError(f"tags {list(tags.shape)} do not match {list(values.shape)}")
    pairs = zip(tags.flat, values.astype(np.float32).flat)
    return summary_of([{"tag": tag, "simple_value": float(value)} for tag, value in pairs])


@functools.cache
def _bucket_limits() -> Array:
    """Steps of a tenth from 1e-12 to 1e20, on both sides of zero."""
    limits = [1e-12]
    while limits[-1] < 1e20:
        limits.append(limits[-1] * 1.1)
    positive = np.array([*limits[:-1], np.finfo(np.float64).max])
    return np.concatenate([-positive[::-1], [0], positive])


@host_kernel("HistogramSummary", shapes=host_shapes.scalar)
def histogram_summary(tag: Array, values: Array) -> bytes:
    x, limits = values.astype(np.float64).ravel(), _bucket_limits()
    if tag.ndim:
        raise InvalidArgumentError("the tag must be a scalar")
    if not np.isfinite(x).all():
        raise InvalidArgumentError(f"the histogram {tag.item()!r} has a NaN or an infinity")
    counts = np.bincount(np.searchsorted(limits[:-1], x, side="right"), minlength=len(limits))
    kept = (counts > 0) | np.append(counts[1:] > 0, True)  # a run of empty buckets becomes one
    histogram = {
        "min": x.min(initial=limits[-1]),
        "max": x.max(initial=limits[0]),
        "num": x.size,
        "sum": x.sum(),
        "sum_squares": (x * x).sum(),
        "bucket_limit": limits[kept].tolist(),
        "bucket": counts[kept].tolist(),
    }
    return summary_of([{"tag": tag.item(), "histo": histogram}])


@host_kernel("MergeSummary", shapes=host_shapes.scalar)
def merge_summary(inputs: list[Array]) -> bytes:
    try:
        parsed = [parse_binary("Summary", x, "a summary") for part in inputs for x in part.flat]
    except DataLossError as error:
        raise InvalidArgumentError(str(error)) from None
    values = [value for summary in parsed for value in summary.value]
    tags = [value.tag for value in values if value.tag]
    if len(set(tags)) < len(tags):
        raise InvalidArgumentError(f"the tag {max(tags, key=tags.count)!r} occurs twice")
    return summary_of(values)


class Writer(ABC):
    """One that the user's own program has opened."""

    @abstractmethod
    def run(self, node: Node, inputs: Sequence[Array]) -> None:
        """Do what the node asks. The inputs are those after the writer."""


_OF_THE_MODEL = object()
_ON_A_WRITER = (
    "CreateSummaryFileWriter",
    "FlushSummaryWriter",
    "CloseSummaryWriter",
    "WriteSummary",
    "WriteScalarSummary",
    "WriteHistogramSummary",
    "WriteImageSummary",
    "WriteAudioSummary",
    "WriteGraphSummary",
    "WriteRawProtoSummary",
)


@lowering("SummaryWriter")
def summary_writer(b: OpBuilder) -> object:
    return _OF_THE_MODEL


@lowering(*_ON_A_WRITER, forwards=True)
def drop_summary(b: OpBuilder, writer: Any, *inputs: Any) -> None:
    """A model may not write files, and a training step that logs should run all the same."""
    if writer is not _OF_THE_MODEL:
        raise NotCompilable("its writer lives on the host")


@host_kernel(*_ON_A_WRITER, forwards=True)
def write_summary(context: Context, writer: Any, *inputs: Any) -> None:
    if isinstance(writer, Writer):
        writer.run(context.node, inputs)
