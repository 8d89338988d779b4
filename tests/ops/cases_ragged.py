import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, f32, i32, i64, normal, strings

raw = tf.raw_ops
OUTER, INNER = i64([0, 2, 2, 5]), i64([0, 1, 1, 4, 6, 7])
WORDS = strings(list("abcde"))


def ranges():
    yield Case(
        "RaggedRange",
        "integers",
        starts=i32([0, 9, 4]),
        limits=i32([5, 0, 2]),
        deltas=i32([2, -4, 1]),
    )
    yield Case(
        "RaggedRange",
        "floats",
        starts=f32(0.5),
        limits=f32([90, 0, 1, 1]),
        deltas=f32(0.1),
        Tsplits=tf.int32,
    )
    yield Case(
        "RaggedRange", "wide", starts=i64(-(2**62)), limits=i64(2**62 - 1), deltas=i64(2**61)
    )
    yield Case("RaggedRange", "no_rows", starts=i64([]), limits=i64(1), deltas=i64(1))
    yield Refused("RaggedRange", "zero_delta", starts=i32(0), limits=i32(1), deltas=i32(0))
    yield Refused("RaggedRange", "lengths", starts=i32([0]), limits=i32([1, 2]), deltas=i32(1))


def gathers():
    def gather(label, splits, values, indices, make=Case):
        rank = np.ndim(indices) - 1 + len(splits)
        given = {"params_nested_splits": splits, "params_dense_values": values}
        return make("RaggedGather", label, **given, indices=i32(indices), OUTPUT_RAGGED_RANK=rank)

    yield gather("nested", [OUTER, INNER], normal(7, 2), [2, 1, 0, 2])
    yield gather("matrix", [i32(OUTER)], WORDS, [[2, 0], [1, 1], [0, 0]])
    yield gather("scalar", [OUTER, INNER], normal(7), 2)
    yield gather("none", [OUTER], WORDS, [])
    yield gather("outside", [OUTER], WORDS, [3], Refused)


def conversions():
    op = "RaggedTensorToSparse"
    yield Case(op, "strings", rt_nested_splits=[i32(OUTER)], rt_dense_values=WORDS)
    yield Case(op, "nested", rt_nested_splits=[OUTER, INNER], rt_dense_values=normal(7, 2, 3))
    yield Case(op, "no_rows", rt_nested_splits=[i64([0])], rt_dense_values=f32([]))
    yield Refused(op, "splits", rt_nested_splits=[OUTER], rt_dense_values=normal(4))

    def padded(label, shape, values, default, *partitions, kinds=None, make=Case):
        return make(
            "RaggedTensorToTensor",
            label,
            shape=i64(shape),
            values=values,
            default_value=default,
            row_partition_tensors=list(partitions),
            row_partition_types=kinds or ["ROW_SPLITS"] * len(partitions),
        )

    by_ids = ["FIRST_DIM_SIZE", "VALUE_ROWIDS"]
    yield padded("strings", -1, WORDS, strings("_"), OUTER)
    yield padded("cropped", [2, -1, 2, -1], normal(7, 2), f32([8, 9]), OUTER, INNER)
    yield padded("grown", [5, 4], normal(5), f32(1), OUTER)
    yield padded("row_ids", [-1, 2], WORDS, strings(""), i64(4), i64([0, 0, 0, 2, 2]), kinds=by_ids)
    yield padded("no_values", -1, f32([]), f32(0), i64(2), i64([]), kinds=by_ids)
    yield padded("rank", [3], WORDS, strings(""), OUTER, make=Refused)


def variants():
    def round_trip(label, batched, *parts, input_rank=None):
        rank = len(parts) - 1

        def build(*parts):
            encoded = raw.RaggedTensorToVariant(
                rt_nested_splits=parts[:-1], rt_dense_values=parts[-1], batched_input=batched
            )
            return raw.RaggedTensorFromVariant(
                encoded_ragged=encoded,
                input_ragged_rank=rank - batched if input_rank is None else input_rank,
                output_ragged_rank=rank,
                Tvalues=parts[-1].dtype,
            )

        return Program(
            "RaggedTensorFromVariant RaggedTensorToVariant", label, build, [parts], resize=False
        )

    yield round_trip("whole", False, OUTER, INNER, normal(7))
    yield round_trip("rows", True, OUTER, WORDS)
    yield round_trip("nested_rows", True, OUTER, INNER, normal(7, 2), input_rank=-1)
    yield round_trip("no_rows", True, i64([0]), f32([]))

    def mapped(values, splits):
        rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        result = tf.map_fn(lambda row: row[1:] * row[:-1], rows)
        return result.values, result.row_splits, tf.gradients(result.values, values)

    ops = "RaggedTensorToVariantGradient RaggedTensorToVariant RaggedTensorFromVariant"
    yield Program(ops, "map_fn", mapped, [(normal(5), OUTER)], resize=False)


CASES = [*ranges(), *gathers(), *conversions(), *variants()]
