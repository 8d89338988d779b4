"""Ops that work along axes of a row."""

from __future__ import annotations

from headrace.graph.model import Node
from headrace.vectorizer import families
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import Declined, Tensor, Value


@rule(*families.REDUCTIONS, "ArgMax", "ArgMin", "ReduceJoin", "ReverseV2")
@rule("Cumsum", "Cumprod", "CumulativeLogsumexp")
def along_axes(b: Batch, node: Node, x: Value, axes: Value) -> list[Tensor]:
    return b.copy(node, x, b.shifted(axes, x))


@rule("Roll")
def roll(b: Batch, node: Node, x: Value, distances: Value, axes: Value) -> list[Tensor]:
    return b.copy(node, x, b.shared(distances, "shift"), b.shifted(axes, x))


def _on_last_axes(least_rank: int, ops: str) -> None:
    @rule(*ops.split())
    def on_last_axes(b: Batch, node: Node, x: Value, *settings: Value) -> list[Tensor]:
        """These take any leading axes as a batch already."""
        if x.rank < least_rank:
            raise Declined(f"its input has fewer than {least_rank} axes")
        return b.copy(node, x, *(b.shared(setting, "other inputs") for setting in settings))


_on_last_axes(1, "Softmax LogSoftmax TopKV2 NthElement RGBToHSV HSVToRGB FFT IFFT RFFT IRFFT")
_on_last_axes(2, "FFT2D IFFT2D RFFT2D IRFFT2D MatrixBandPart MatrixDiagPartV3")
_on_last_axes(2, "MatrixInverse MatrixDeterminant Cholesky")
_on_last_axes(3, "AdjustHue AdjustSaturation")
