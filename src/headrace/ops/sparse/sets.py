"""Sets and sequences that lie along the last axis of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from headrace import dtypes
from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, float32, routine, uint64
from headrace.ops.arrays.checks import coordinates
from headrace.ops.arrays.distinct import group_rows, text_labels
from headrace.ops.arrays.grouping import by_group
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.sparse.entries import Sparse, grouped, halves, sort_keys, sparse_tensor, union

T = TypeVar("T", bool, int, uint64, float32, float)

_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "a-b": lambda in_a, in_b: in_a & ~in_b,
    "b-a": lambda in_a, in_b: in_b & ~in_a,
    "intersection": lambda in_a, in_b: in_a & in_b,
    "union": lambda in_a, in_b: in_a | in_b,
}


def _check_operation(*, set_operation: str) -> None:
    if set_operation.lower() not in _OPERATIONS:
        raise InvalidArgumentError(f"{set_operation!r} is not one of {list(_OPERATIONS)}")


def _require_sets(rank: int) -> None:
    if rank < 2:
        raise InvalidArgumentError(f"sets need 2 axes or more, but have {rank}")


def _dense_sets(b: OpBuilder, dense: Value) -> Sparse:
    _require_sets(dense.rank)
    axes = [b.positions(dense.shape, axis, INT64) for axis in range(dense.rank)]
    indices = b.reshape(b.stack(axes, -1), [dense.size, dense.rank])
    return Sparse(indices, b.reshape(dense, [dense.size]), b.from_sizes(dense.shape, INT64))


def _sparse_sets(b: OpBuilder, parts: tuple[Value, ...], validate: bool) -> Sparse:
    sets = sparse_tensor(b, *parts).require_inside()
    _require_sets(sets.rank)
    if validate:
        is_in_place = b.equal(grouped(b, sets.indices).groups, b.iota(sets.values.size, INT64))
        b.check(b.all(is_in_place), "the indices must be in row-major order, with no repeats")
    return sets


def _members(b: OpBuilder, sets: Sparse) -> Value:
    """Indices that end in a value's key, so that those of equal members of a set are equal."""
    return b.concat([sets.indices[:, :-1], sort_keys(b, sets.values)[:, None]], 1)


def _combine(b: OpBuilder, x: Sparse, y: Sparse, operation: str) -> Sparse:
    if x.rank != y.rank:
        raise InvalidArgumentError(f"cannot combine sets of ranks {x.rank} and {y.rank}")
    outer = x.shape[:-1]
    b.check(b.all(b.equal(outer, y.shape[:-1])), "the shapes may differ only in the last axis")
    both = Sparse(b.concat([x.indices, y.indices]), b.concat([x.values, y.values]), x.shape)
    _, firsts, groups = grouped(b, _members(b, both))
    in_x, in_y = (
        b.scatter("set", b.zeros(firsts.shape, dtypes.BOOL), b.const(True), at, in_range=True)
        for at in halves(b, groups, x.values, y.values)
    )
    kept = b.nonzero(_OPERATIONS[operation.lower()](in_x, in_y))
    indices, values, _ = both.take(b.gather(firsts, kept, in_range=True))
    _, starts, owners = grouped(b, indices[:, :-1])
    places = b.iota(kept.size, INT64) - b.gather(starts, owners, in_range=True)
    largest = b.maximum(b.reduce("max", places), -1) + 1
    return Sparse(
        b.concat([indices[:, :-1], places[:, None]], 1), values, b.concat([outer, largest[None]])
    )


@lowering("DenseToDenseSetOperation", validate=_check_operation)
def dense_with_dense(b: OpBuilder, x: Value, y: Value, *, set_operation: str) -> Sparse:
    return _combine(b, _dense_sets(b, x), _dense_sets(b, y), set_operation)


@lowering("DenseToSparseSetOperation", validate=_check_operation)
def dense_with_sparse(
    b: OpBuilder, x: Value, *parts: Value, set_operation: str, validate_indices: bool
) -> Sparse:
    return _combine(b, _dense_sets(b, x), _sparse_sets(b, parts, validate_indices), set_operation)


@lowering("SparseToSparseSetOperation", validate=_check_operation)
def sparse_with_sparse(
    b: OpBuilder, *parts: Value, set_operation: str, validate_indices: bool
) -> Sparse:
    x, y = (_sparse_sets(b, each, validate_indices) for each in (parts[:3], parts[3:]))
    return _combine(b, x, y, set_operation)


@lowering("SetSize")
def set_size(b: OpBuilder, *parts: Value, validate_indices: bool) -> Value:
    sets = _sparse_sets(b, parts, validate_indices)
    owners = sets.take(grouped(b, _members(b, sets)).firsts).indices[:, :-1]
    zeros, one = b.zeros(b.sizes(sets.shape)[:-1], dtypes.INT32), b.const(1, dtypes.INT32)
    return b.scatter("add", zeros, one, *coordinates(b, owners), in_range=True)


@routine
def _levenshtein(
    guesses: Span[T],
    guess_splits: Span[int],
    truths: Span[T],
    truth_splits: Span[int],
    out: Vector[int],
) -> None:
    row: Vector[int] = Vector(INT64)
    for pair in range(len(guess_splits) - 1):
        truth = truths[truth_splits[pair] : truth_splits[pair + 1]]
        row.clear()
        for column in range(len(truth) + 1):
            row.append(column)
        for item in guesses[guess_splits[pair] : guess_splits[pair + 1]]:
            diagonal = row[0]
            row[0] += 1
            for column, other in enumerate(truth):
                substituted, diagonal = diagonal + int(item != other), row[column + 1]
                row[column + 1] = min(substituted, min(row[column], diagonal) + 1)
        out.append(row[len(truth)])


def _comparable(b: OpBuilder, x: Value) -> Value:
    """Real numbers that are equal where the elements are."""
    if dtypes.is_complex(x.dtype):
        parts = b.stack([b.real(x), b.imag(x)], 1)
        return b.routine(group_rows, parts, b.const(x.size, INT64), shapes=[None, x.shape])[1]
    return text_labels(b, x) if x.dtype == dtypes.STRING else b.widen(x)


@lowering("EditDistance")
def edit_distance(b: OpBuilder, *parts: Value, normalize: bool) -> Value:
    guess, truth = sparse_tensor(b, *parts[:3]), sparse_tensor(b, *parts[3:])
    if not 2 <= truth.rank == guess.rank:
        raise InvalidArgumentError("hypothesis and truth must have one rank, of 2 or more")
    shape = b.maximum(guess.shape, truth.shape)[:-1]
    indices, *places = union(b, guess.indices[:, :-1], truth.indices[:, :-1])
    inside = b.all((indices >= 0) & (indices < shape))
    b.check(inside, "a sequence lies outside the shape", error=OpInternalError)
    items = _comparable(b, b.concat([guess.values, truth.values]))
    sequences: list[Value] = []
    for values, owners in zip(halves(b, items, guess.values, truth.values), places):
        order, splits = by_group(b, owners, indices.shape[0])
        sequences += b.gather(values, order, in_range=True), splits
    (edits,) = b.routine(_levenshtein, *sequences, shapes=[indices.shape[:1]])
    distances = b.convert(edits, dtypes.FLOAT32)
    if normalize:
        distances /= b.convert(splits[1:] - splits[:-1], dtypes.FLOAT32)
    zeros = b.zeros(b.sizes(shape), dtypes.FLOAT32)
    return b.scatter("set", zeros, distances, *coordinates(b, indices), in_range=True)
