"""Diagonals and bands of matrices."""

from __future__ import annotations

from dataclasses import dataclass

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import require_min_rank, require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


@dataclass(frozen=True)
class Band:
    """The diagonals `lowest` to `highest` of a matrix, packed as rows with the highest first."""

    rows: Size
    columns: Size
    lowest: int
    highest: int
    align: str
    """At which end of its row a short diagonal sits: above the main one, then below it."""

    @property
    def count(self) -> int:
        return self.highest - self.lowest + 1

    @property
    def longest(self) -> Size:
        return sizes.minimum(self.rows + min(self.highest, 0), self.columns - max(self.lowest, 0))

    @property
    def packed_shape(self) -> Shape:
        return (self.longest,) if self.count == 1 else (self.count, self.longest)

    def require_inside(self) -> None:
        for offset in self.lowest, self.highest:
            if offset and not -self.rows < offset < self.columns:
                matrix = f"{self.rows} by {self.columns} matrix"
                raise InvalidArgumentError(f"a {matrix} has no diagonal {offset}")

    def _margin(self, b: OpBuilder, offset: Value) -> Value | int:
        """How much padding comes before each diagonal in its row."""
        if self.count == 1 or self.align == "LEFT_LEFT":
            return 0
        length = b.minimum(b.minimum(offset, 0) + self.rows, self.columns - b.maximum(offset, 0))
        spare = self.longest - length
        if self.align == "RIGHT_RIGHT":
            return spare
        return b.select(offset > 0 if self.align == "RIGHT_LEFT" else offset < 0, spare, 0)

    def pack(self, b: OpBuilder, x: Value, padding: Value) -> Value:
        offset = self.highest - b.iota(self.count)[:, None]
        along = b.positions((self.count, self.longest), 1) - self._margin(b, offset)
        row, column = along - b.minimum(offset, 0), along + b.maximum(offset, 0)
        batch = x.shape[:-2]
        flat = b.reshape(x, (*batch, self.rows * self.columns))
        packed = b.take(flat, row * self.columns + column, -1)
        if self.count > 1:
            inside = (along >= 0) & (row < self.rows) & (column < self.columns)
            packed = b.select(inside, packed, padding)
        return b.reshape(packed, batch + self.packed_shape)

    def unpack(self, b: OpBuilder, packed: Value, background: Value) -> Value:
        row, column = (b.positions((self.rows, self.columns), axis) for axis in (0, 1))
        offset = column - row
        along = b.minimum(row, column) + self._margin(b, offset)
        batch = packed.shape[: packed.rank - len(self.packed_shape)]
        flat = b.reshape(packed, (*batch, self.count * self.longest))
        if self.count > 1:
            along += (self.highest - offset) * self.longest
        inside = (offset >= self.lowest) & (offset <= self.highest)
        return b.select(inside, b.take(flat, along, -1), background)


def _offsets(b: OpBuilder, k: Value | None) -> tuple[int, int]:
    offsets = [0] if k is None else b.integers(k)
    if (k is not None and k.rank > 1) or len(offsets) not in (1, 2) or offsets[0] > offsets[-1]:
        raise InvalidArgumentError(f"k must be a diagonal or a rising pair, but is {offsets}")
    return offsets[0], offsets[-1]


def _band_of(b: OpBuilder, x: Value, k: Value | None, align: str) -> Band:
    rows, columns = require_min_rank(x, 2, "the input").shape[-2:]
    band = Band(rows, columns, *_offsets(b, k), align)
    band.require_inside()
    return band


def _padding(b: OpBuilder, x: Value, given: Value | None) -> Value:
    return b.zeros((), x.dtype) if given is None else require_rank(given, 0, "padding_value")


@lowering("BatchMatrixDiagPart", "MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(
    b: OpBuilder,
    x: Value,
    k: Value | None = None,
    padding: Value | None = None,
    *,
    align: str = "LEFT_LEFT",
) -> Value:
    return _band_of(b, x, k, align).pack(b, x, _padding(b, x, padding))


@lowering("BatchMatrixSetDiag", "MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(
    b: OpBuilder, x: Value, diagonal: Value, k: Value | None = None, *, align: str = "LEFT_LEFT"
) -> Value:
    band = _band_of(b, x, k, align)
    require_shape(diagonal.shape, x.shape[:-2] + band.packed_shape, "the diagonal")
    return band.unpack(b, diagonal, x)


@lowering("BatchMatrixDiag", "MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(
    b: OpBuilder,
    diagonal: Value,
    k: Value | None = None,
    num_rows: Value | None = None,
    num_cols: Value | None = None,
    padding: Value | None = None,
    *,
    align: str = "LEFT_LEFT",
) -> Value:
    lowest, highest = _offsets(b, k)
    longest = require_min_rank(diagonal, 1, "the diagonal").shape[-1]
    if lowest < highest:
        require_shape(diagonal.shape[-2:-1], [highest - lowest + 1], "the count of diagonals")
    least_rows, least_columns = longest - min(highest, 0), longest + max(lowest, 0)
    rows, columns = (_optional_size(b, size) for size in (num_rows, num_cols))
    if rows is None and columns is None:
        rows = columns = longest + max(-highest, lowest, 0)
    rows = least_rows if rows is None else rows
    columns = least_columns if columns is None else columns
    if sizes.minimum(rows - least_rows, columns - least_columns) != 0:
        matrix = f"{rows} by {columns} matrix"
        raise InvalidArgumentError(f"diagonals of length {longest} do not fit a {matrix}")
    band = Band(rows, columns, lowest, highest, align)
    return band.unpack(b, diagonal, _padding(b, diagonal, padding))


def _optional_size(b: OpBuilder, given: Value | None) -> Size | None:
    size = -1 if given is None else b.size(require_rank(given, 0, "num_rows or num_cols"))
    return None if size < 0 and size == -1 else size


@lowering("Diag")
def diag(b: OpBuilder, diagonal: Value) -> Value:
    flat = b.reshape(require_min_rank(diagonal, 1, "the diagonal"), [diagonal.size])
    return b.reshape(matrix_diag(b, flat), diagonal.shape * 2)


@lowering("DiagPart")
def diag_part(b: OpBuilder, x: Value) -> Value:
    half = require_min_rank(x, 2, "the input").shape[: x.rank // 2]
    require_shape(x.shape, half * 2, "the input")
    return b.reshape(matrix_diag_part(b, b.reshape(x, [sizes.product(half)] * 2)), half)


@lowering("BatchMatrixBandPart", "MatrixBandPart")
def matrix_band_part(b: OpBuilder, x: Value, num_lower: Value, num_upper: Value) -> Value:
    matrix = require_min_rank(x, 2, "the input").shape[-2:]
    below = b.positions(matrix, 0) - b.positions(matrix, 1)

    def within(distance: Value, given: Value, name: str, size: Size) -> Value:
        count, most = b.convert(require_rank(given, 0, name), dtypes.INT64), b.const(size)
        b.check(count <= most, name + " is {}, but must be at most {}", count, most)
        return (count < 0) | (distance <= b.convert(count, dtypes.INT32))

    lower = within(below, num_lower, "num_lower", matrix[0])
    upper = within(-below, num_upper, "num_upper", matrix[1])
    return b.select(lower & upper, x, b.zeros((), x.dtype))
