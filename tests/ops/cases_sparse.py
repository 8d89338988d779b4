import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, f32, i32, i64, integers, normal, strings

raw = tf.raw_ops


def sparse(*shape, dtype=np.float32, seed=0, shuffle=False):
    """Indices, values and shape, with about half of the entries set and none in row 1."""
    rng = np.random.default_rng([seed, *shape])
    is_set = rng.random(shape) < 0.55
    is_set[1:2] = False
    indices = np.argwhere(is_set)
    values = normal(len(indices), seed=seed, dtype=np.complex128) * 3
    if dtype is bytes:
        values = strings([f"w{int(x.real)}" for x in values])
    else:
        values = (values if np.dtype(dtype).kind == "c" else values.real).astype(dtype)
    return rng.permutation(indices) if shuffle else indices, values, i64(shape)


def named(names, parts):
    return dict(zip(names.split(), parts, strict=True))


def prefixed(prefix, parts):
    return named(f"{prefix}indices {prefix}values {prefix}shape", parts)


MATRIX, CUBE, SHUFFLED = sparse(4, 5), sparse(3, 4, 5), sparse(4, 3, 2, shuffle=True)
WORDS, EMPTY = sparse(4, 5, dtype=bytes), sparse(3, 0)
OUTSIDE = i64([[0, 0], [4, 1]]), f32([1, 2]), i64([4, 5])


def structure():
    def reshape(label, x, new, make=Case):
        return make(
            "SparseReshape", label, input_indices=x[0], input_shape=x[2], new_shape=i64(new)
        )

    yield reshape("inferred", CUBE, [2, -1, 3, 1])
    yield reshape("flat", CUBE, [-1])
    yield reshape("empty", EMPTY, [-1, 7])
    yield reshape("size", CUBE, [7, -1], Refused)
    yield reshape("two_unknown", CUBE, [-1, -1], Refused)
    for label, x in {"shuffled": SHUFFLED, "strings": WORDS, "empty": EMPTY}.items():
        yield Case("SparseReorder", label, **prefixed("input_", x), options={"resize": False})
    fills = {"ordered": MATRIX, "shuffled": SHUFFLED, "empty": EMPTY, "strings": WORDS}
    for label, x in (fills | {"outside": OUTSIDE}).items():
        make, default = (
            Refused if x is OUTSIDE else Case,
            np.full((), WORDS[1][0] if x is WORDS else 9, x[1].dtype),
        )
        yield make(
            "SparseFillEmptyRows",
            label,
            **named("indices values dense_shape", x),
            default_value=default,
        )
        yield make(
            "RaggedFillEmptyRows",
            label,
            value_rowids=x[0][:, 0],
            values=x[1],
            nrows=x[2][0],
            default_value=default,
        )
    for op in ("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad"):
        yield Case(op, "some_filled", reverse_index_map=i64([3, 0, 1]), grad_values=normal(5))
        yield Refused(op, "outside", reverse_index_map=i64([5]), grad_values=normal(5))

    def concat(label, axis, *parts, make=Case):
        given = named("indices values shapes", map(list, zip(*parts)))
        return make("SparseConcat", label, concat_dim=axis, **given)

    yield concat("rows", 0, MATRIX, sparse(2, 5), MATRIX)
    yield concat("columns", -1, WORDS, sparse(4, 2, dtype=bytes))
    yield concat("shuffled", 1, SHUFFLED, SHUFFLED)
    yield concat("mismatch", 0, MATRIX, sparse(4, 2), make=Refused)
    for label, start, size in [("inside", [1, 1, 0], [2, 2, 4]), ("beyond", [2, 0, 9], [9, 2, 1])]:
        yield Case("SparseSlice", label, **prefixed("", CUBE), start=i64(start), size=i64(size))
    yield Refused("SparseSlice", "rank", **prefixed("", CUBE), start=i64([0]), size=i64([1]))
    yield Case(
        "SparseSliceGrad",
        "part",
        backprop_val_grad=f32([5, 6]),
        input_indices=i64([[0, 0], [1, 1], [1, 3], [2, 1]]),
        input_start=i64([1, 1]),
        output_indices=i64([[0, 0], [1, 0]]),
    )
    yield Case("SparseSplit", "uneven", split_dim=i64(-1), **prefixed("", CUBE), num_split=3)
    yield Case("SparseSplit", "rows", split_dim=i64(0), **prefixed("", WORDS), num_split=2)
    yield Refused("SparseSplit", "too_many", split_dim=i64(0), **prefixed("", CUBE), num_split=4)


def arithmetic():
    pair = prefixed("a_", MATRIX) | prefixed("b_", sparse(4, 5, seed=1))
    mismatch = pair | prefixed("b_", sparse(4, 6))
    yield Case("SparseAdd", "all", **pair, thresh=f32(0))
    yield Case("SparseAdd", "threshold", **pair, thresh=f32(3))
    unordered = prefixed("a_", SHUFFLED) | prefixed("b_", sparse(4, 3, 2, seed=1))
    yield Case("SparseAdd", "unordered", **unordered, thresh=f32(0))
    yield Refused("SparseAdd", "shapes", **mismatch, thresh=f32(0))
    indices = named(
        "a_indices b_indices sum_indices", map(i64, ([[0], [2]], [[1], [2], [3]], [[0], [1], [3]]))
    )
    yield Case(
        "SparseAddGrad",
        "dropped",
        backprop_val_grad=normal(3),
        **indices,
        options={"resize": False},
    )
    for op in ("SparseSparseMaximum", "SparseSparseMinimum"):
        yield Case(op, "overlap", **pair)
        yield Refused(op, "shapes", **mismatch)
    for op in (
        "SparseReduceSum",
        "SparseReduceMax",
        "SparseReduceSumSparse",
        "SparseReduceMaxSparse",
    ):
        yield Case(op, "middle", **prefixed("input_", CUBE), reduction_axes=i32(1))
        yield Case(
            op, "kept", **prefixed("input_", SHUFFLED), reduction_axes=i32([-1, 1]), keep_dims=True
        )
        yield Case(
            op,
            "all",
            **prefixed("input_", sparse(3, 4, dtype=np.int32)),
            reduction_axes=i32([0, 1]),
        )
        yield Case(op, "empty", **prefixed("input_", EMPTY), reduction_axes=i32([1]))
        yield Refused(op, "axis", **prefixed("input_", MATRIX), reduction_axes=i32([2]))
    for label, x in {"cube": CUBE, "shuffled": SHUFFLED, "empty": EMPTY}.items():
        yield Case("SparseSoftmax", label, **prefixed("sp_", x))
    yield Refused("SparseSoftmax", "vector", **prefixed("sp_", sparse(6)))


def with_dense():
    op = "SparseTensorDenseMatMul"
    yield Case(op, "plain", **prefixed("a_", sparse(4, 5, shuffle=True)), b=normal(5, 19))
    complex_matrix = prefixed("a_", sparse(4, 5, dtype=np.complex64))
    yield Case(
        op,
        "adjoints",
        **complex_matrix,
        b=normal(3, 4, dtype=np.complex64),
        adjoint_a=True,
        adjoint_b=True,
    )
    yield Case(op, "empty", **prefixed("a_", EMPTY), b=normal(0, 2))
    yield Refused(op, "outside", **prefixed("a_", OUTSIDE), b=normal(5, 2))
    yield Refused(op, "shapes", **prefixed("a_", MATRIX), b=normal(4, 2))
    op = "SparseTensorDenseAdd"
    yield Case(op, "cube", **prefixed("a_", SHUFFLED), b=normal(4, 3, 2))
    yield Refused(op, "outside", **prefixed("a_", OUTSIDE), b=normal(4, 5))
    yield Refused(op, "no_broadcast", **prefixed("a_", MATRIX), b=normal(1, 5))
    for op in ("SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv"):
        yield Case(op, "broadcast", **prefixed("sp_", CUBE), dense=normal(4, 1))
        yield Case(op, "integers", **prefixed("sp_", sparse(4, 5, dtype=np.int32)), dense=i32([-2]))
        yield Refused(op, "larger", **prefixed("sp_", MATRIX), dense=normal(2, 4, 5))
    yield Refused("SparseDenseCwiseDiv", "zero", **prefixed("sp_", MATRIX), dense=f32([0]))


def counting():
    indices, _, shape = MATRIX
    values, weights, none = integers(0, 6, len(indices)), normal(len(indices)), f32([])
    splits = i64([0, 3, 3, len(values), len(values)])
    in_rows = {"indices": indices, "dense_shape": shape}
    layouts = {"SparseBincount": in_rows, "RaggedBincount": {"splits": splits}}
    for op, rows in layouts.items():
        yield Case(op, "weighted", **rows, values=values, size=i32(4), weights=weights)
        yield Case(op, "counts", **rows, values=values, size=i32(7), weights=i64([]))
        yield Case(
            op, "binary", **rows, values=values, size=i32(7), weights=none, binary_output=True
        )
        yield Refused(op, "negative_size", **rows, values=values, size=i32(-1), weights=none)
    vector = {"indices": i64([[0], [2], [3]]), "dense_shape": i64([5]), "values": i64([1, 1, 0])}
    yield Case("SparseBincount", "vector", **vector, size=i64(3), weights=none)
    yield Refused(
        "RaggedBincount", "splits", splits=splits[:2], values=values, size=i32(3), weights=none
    )
    layouts = {"Dense": {}, "Sparse": in_rows, "Ragged": {"splits": splits}}
    for kind, rows in layouts.items():
        op = f"{kind}CountSparseOutput"
        yield Case(
            op, "weighted", **rows, values=values, weights=weights, binary_output=False, maxlength=4
        )
        yield Case(
            op, "binary", **rows, values=values, weights=none, binary_output=True, minlength=9
        )
        yield Refused(op, "negative", **rows, values=values - 9, weights=none, binary_output=False)
    yield Case(
        "DenseCountSparseOutput",
        "rows",
        values=integers(0, 4, 3, 5),
        weights=i32([]),
        binary_output=False,
    )


def sets():
    first, second = sparse(3, 2, 6, dtype=np.int32), sparse(3, 2, 4, dtype=np.int32, seed=1)
    dense = integers(-2, 3, 3, 2, 3)
    for operation in ("a-b", "b-a", "intersection", "union"):
        both = prefixed("set1_", first) | prefixed("set2_", second)
        yield Case("SparseToSparseSetOperation", operation, **both, set_operation=operation)
    op = "DenseToDenseSetOperation"
    yield Case(op, "integers", set1=dense, set2=dense[..., :1], set_operation="a-b")
    yield Case(
        op,
        "strings",
        set1=strings([["b", "é", "a"]]),
        set2=strings([["", "a"]]),
        set_operation="union",
    )
    yield Refused(op, "groups", set1=dense, set2=dense[:2], set_operation="union")
    yield Case(
        "DenseToSparseSetOperation",
        "mixed",
        set1=dense,
        **prefixed("set2_", first),
        set_operation="b-a",
    )
    yield Case("SetSize", "integers", **prefixed("set_", first))
    yield Case("SetSize", "strings", **prefixed("set_", WORDS))
    yield Refused(
        "SetSize", "unordered", **prefixed("set_", sparse(4, 5, dtype=np.int32, shuffle=True))
    )
    pair = prefixed("hypothesis_", first) | prefixed(
        "truth_", sparse(4, 2, 5, dtype=np.int32, seed=2)
    )
    yield Case("EditDistance", "normalised", **pair)
    words = prefixed("hypothesis_", WORDS) | prefixed("truth_", sparse(3, 9, dtype=bytes))
    yield Case("EditDistance", "strings", **words, normalize=False)
    yield Refused(
        "EditDistance", "ranks", **prefixed("hypothesis_", CUBE), **prefixed("truth_", MATRIX)
    )


def crosses():
    numbers = sparse(4, 3, dtype=np.int64)
    columns = named("indices values shapes", map(list, zip(WORDS, numbers)))
    dense = [strings([["p", "q"]] * 4), i64([[1], [-2], [3], [2**40]])]
    columns["dense_inputs"] = dense

    def cross(label, out_type, num_buckets=0, make=Case, **changes):
        hashed = out_type == tf.int64
        attrs = {"hashed_output": hashed, "out_type": out_type, "internal_type": tf.int64}
        return make(
            "SparseCross",
            label,
            **columns | changes,
            **attrs,
            num_buckets=num_buckets,
            hash_key=956888297470,
        )

    yield cross("joined", tf.string)
    yield cross("hashed", tf.int64)
    yield cross("buckets", tf.int64, 100, indices=[], values=[], shapes=[])
    yield cross("batch_sizes", tf.string, make=Refused, dense_inputs=[dense[0][:3]])
    yield Case("SparseCrossV2", "separator", **columns, sep=strings("+"))
    for strong, count in [(False, 0), (True, 1000), (False, 7)]:
        hashing = {
            "num_buckets": i64(count),
            "strong_hash": np.bool_(strong),
            "salt": i64([137, -1]),
        }
        # TensorFlow crashes on a strong hash of dense integers.
        inputs = columns | {"dense_inputs": dense[:1] if strong else dense}
        yield Case("SparseCrossHashed", f"strong_{strong}_{count}", **inputs, **hashing)
    for out_type in (tf.string, tf.int64):
        yield Case(
            "RaggedCross",
            out_type.name,
            ragged_values=[strings(["a", "b", "c", "d"])],
            ragged_row_splits=[i32([0, 2, 3, 3, 4])],
            **named("sparse_indices sparse_values sparse_shape", ([part] for part in numbers)),
            dense_inputs=dense,
            input_order="DRSD",
            hashed_output=out_type == tf.int64,
            num_buckets=0,
            hash_key=5,
            out_values_type=out_type,
            out_row_splits_type=tf.int32,
        )


def packing():
    yield Case("SerializeSparse", "strings", **prefixed("sparse_", WORDS))
    yield Case("SerializeManySparse", "rows", **prefixed("sparse_", CUBE))
    yield Refused("SerializeManySparse", "unordered", **prefixed("sparse_", SHUFFLED))

    def round_trip(pack, unpack, out_type=tf.string):
        def build(*parts):
            packed = getattr(raw, pack)(**prefixed("sparse_", parts), out_type=out_type)
            return getattr(raw, unpack)(serialized_sparse=packed, dtype=parts[1].dtype)

        return Program(f"{unpack} {pack}", f"{pack}_{out_type.name}", build, [CUBE], resize=False)

    for pack in ("SerializeSparse", "SerializeManySparse"):
        yield round_trip(pack, "DeserializeSparse")
        yield round_trip(pack, "DeserializeSparse", tf.variant)
    yield round_trip("SerializeManySparse", "DeserializeManySparse")
    parts = [tf.make_tensor_proto(part).SerializeToString() for part in (*MATRIX, *sparse(2, 7))]
    grid = strings(parts * 2).reshape(2, 2, 3)
    yield Case("DeserializeSparse", "grid", serialized_sparse=grid, dtype=tf.float32)
    yield Refused("DeserializeManySparse", "dtype", serialized_sparse=grid[0], dtype=tf.int32)

    def shelve(*parts):
        whole = raw.AddSparseToTensorsMap(**prefixed("sparse_", parts), shared_name="whole")
        rows = raw.AddManySparseToTensorsMap(**prefixed("sparse_", parts), shared_name="rows")
        return [
            raw.TakeManySparseFromTensorsMap(
                sparse_handles=handles, dtype=tf.float32, shared_name=name
            )
            for name, handles in {"whole": whole[None], "rows": rows[::-1]}.items()
        ]

    ops = "AddSparseToTensorsMap AddManySparseToTensorsMap TakeManySparseFromTensorsMap"
    yield Program(ops, "round_trip", shelve, [CUBE, CUBE], resize=False)


CASES = [*structure(), *arithmetic(), *with_dense(), *counting(), *sets(), *crosses(), *packing()]
