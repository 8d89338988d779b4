"""Every dataset op, by its own name. tests/data holds whole pipelines against TensorFlow."""

import struct
from dataclasses import replace
from functools import partial

import tensorflow as tf
from op_cases import Program, i64, scratch_file

from headrace.formats.encoding import masked_crc

raw, Dataset = tf.raw_ops, tf.data.Dataset

SCALARS = {"output_types": [tf.int64], "output_shapes": [[]]}
VECTORS = {"output_types": [tf.int64], "output_shapes": [[None]]}
TEXTS = {"output_types": [tf.string], "output_shapes": [[]]}
CALLS = [(i64([5, 3, 8, 1, 0, 9, 4]),), (i64([2, 2, 6, 7, 3, 3, 1]),)]


def function(body, count=1):
    return tf.function(body, autograph=False).get_concrete_function(
        *[tf.TensorSpec([], tf.int64)] * count
    )


def source(x):
    return raw.TensorSliceDataset(components=[x], output_shapes=[[]])


def drained(handle, kind=SCALARS):
    """All elements as one tensor. Vectors come joined, each followed by -1."""
    if kind is VECTORS:
        join = tf.function(lambda rest, v: tf.concat([rest, v, [-1]], 0), autograph=False)
        f = join.get_concrete_function(*[tf.TensorSpec([None], tf.int64)] * 2)
        return raw.ReduceDataset(
            input_dataset=handle, initial_state=[i64([])], other_arguments=[], f=f, **kind
        )
    whole = kind | {"output_shapes": [[None]]}
    return raw.DatasetToSingleElement(
        dataset=raw.BatchDataset(input_dataset=handle, batch_size=99, **whole), **whole
    )


def stage(op, kind=SCALARS, before=source, also="", **arguments):
    """An argument that needs the graph is given as a function of nothing."""

    def build(x):
        given = {key: value() if callable(value) else value for key, value in arguments.items()}
        return drained(getattr(raw, op)(input_dataset=before(x), **given, **kind), kind)

    return Program(f"{op} {also}", "stage", build, CALLS, resize=False)


def applying(op, body, key="f", **arguments):
    kind = arguments.pop("kind", SCALARS)
    return stage(op, kind, other_arguments=[], **{key: partial(function, body)}, **arguments)


def rows(x):
    spread = function(lambda v: tf.range(v % 3))
    return raw.MapDataset(input_dataset=source(x), other_arguments=[], f=spread, **VECTORS)


def failing(x):
    return raw.MapDataset(
        input_dataset=source(x), other_arguments=[], f=function(lambda v: 12 // v), **SCALARS
    )


def padded(op, **arguments):
    def build(x):
        kind = {"output_shapes": [[None, None]]}
        fill = {"padded_shapes": [i64([-1])], "padding_values": [i64(-7)]}
        handle = getattr(raw, op)(input_dataset=rows(x), batch_size=7, **fill, **arguments, **kind)
        return raw.DatasetToSingleElement(dataset=handle, output_types=[tf.int64], **kind)

    return Program(op, "ragged_rows", build, CALLS, resize=False)


def sources():
    def listed(x):
        return drained(raw.ListDataset(tensors=[x[0], x[2]], **SCALARS))

    def counted(x):
        return drained(raw.RangeDataset(start=x[0], stop=-3, step=-2, **SCALARS))

    def whole(x):
        return drained(raw.TensorDataset(components=[x], output_shapes=[[None]]), VECTORS)

    yield Program("ListDataset DatasetToSingleElement", "two", listed, CALLS)
    yield Program("RangeDataset", "downwards", counted, CALLS)
    yield Program("TensorDataset ReduceDataset", "one_element", whole, CALLS)

    def framed(data):
        return data + struct.pack("<I", masked_crc(data))

    records = b"".join(framed(struct.pack("<Q", len(x))) + framed(x) for x in (b"ab", b"", b"c"))
    files = {"TFRecordDataset": records, "TextLineDataset": b"ab\r\n\nc"}
    for op, content in (files | {"TFRecordDatasetV2": records}).items():
        extra = {"byte_offsets": i64(18)} if op.endswith("V2") else {}

        def read(x, op=op, content=content, extra=extra):
            name = scratch_file(op, content)
            return drained(
                getattr(raw, op)(filenames=name, compression_type="", buffer_size=0, **extra), TEXTS
            )

        yield Program(op, "file", read, CALLS[:1])


def stages():
    yield Program("BatchDataset TensorSliceDataset", "all", lambda x: drained(source(x)), CALLS)
    yield stage("BatchDatasetV2", VECTORS, batch_size=3, drop_remainder=True)
    yield stage(
        "ParallelBatchDataset", VECTORS, batch_size=2, num_parallel_calls=2, drop_remainder=False
    )
    yield padded("PaddedBatchDataset")
    yield padded("PaddedBatchDatasetV2", drop_remainder=True)
    yield from (stage(op, before=rows) for op in ("UnbatchDataset", "ExperimentalUnbatchDataset"))
    yield from (
        stage(op, before=failing)
        for op in ("IgnoreErrorsDataset", "ExperimentalIgnoreErrorsDataset")
    )
    yield from (stage(op, count=2) for op in ("TakeDataset", "SkipDataset", "RepeatDataset"))
    yield stage("ShardDataset", num_shards=3, index=1)
    yield stage("ConcatenateDataset", another_dataset=lambda: source(i64([11, 12])))
    yield stage("AssertCardinalityDataset", cardinality=7)
    yield stage("CacheDataset", filename="")
    yield stage("CacheDatasetV2", also="DummyMemoryCache", filename="", cache=raw.DummyMemoryCache)

    yield stage("PrefetchDataset", buffer_size=2)
    yield stage("MaxIntraOpParallelismDataset", max_intra_op_parallelism=1)
    yield stage("PrivateThreadPoolDataset", num_threads=1)
    yield stage("OptionsDataset", serialized_options=b"")
    # These change no element. TensorFlow crashes on the first always, and on the second when its
    # tuning thread loses a race, so they are held against their input.
    for op in "FinalizeDataset", "ModelDataset":
        yield replace(stage(op), equivalent=lambda x: drained(source(x)))
    nothing = partial(tf.constant, [], tf.string)
    yield stage("OptimizeDataset", optimizations=nothing)
    yield stage(
        "OptimizeDatasetV2",
        **{f"optimizations_{x}": nothing for x in ("enabled", "disabled", "default")},
    )

    seeded = {"buffer_size": 4, "seed": 3, "seed2": 9}
    generator = {"seed_generator": raw.DummySeedGenerator, "also": "DummySeedGenerator"}
    yield stage("ShuffleDataset", **seeded)
    yield stage("ShuffleDatasetV3", **seeded, **generator)
    yield stage("ShuffleAndRepeatDataset", count=2, **seeded)
    yield stage("ShuffleAndRepeatDatasetV2", count=2, **seeded, **generator)

    def zipped(x):
        return (
            Dataset.zip(Dataset.from_tensor_slices(x), Dataset.range(4))
            .map(tf.multiply)
            .batch(9)
            .get_single_element()
        )

    def windows(x):
        parts = Dataset.from_tensor_slices(x).window(3, 2)
        return parts.flat_map(lambda part: part).batch(99).get_single_element()

    def running(x):
        sums = Dataset.from_tensor_slices(x).scan(x[0], lambda total, v: (total + v, total))
        return sums.batch(99).get_single_element(), Dataset.from_tensor_slices(x).skip(
            2
        ).cardinality()

    yield Program("ZipDataset", "shortest", zipped, CALLS)
    yield Program("WindowDataset", "overlapping", windows, CALLS)
    yield Program("ScanDataset DatasetCardinality", "running_sum", running, CALLS)


def functions():
    def square(v):
        return v * v

    def is_odd(v):
        return tf.equal(v % 2, 1)

    def count_to(v):
        return raw.RangeDataset(start=10 * v, stop=11 * v, step=1, **SCALARS)

    yield applying("MapDataset", square)
    yield from (
        applying(op, square, num_parallel_calls=2)
        for op in ("ParallelMapDataset", "ParallelMapDatasetV2")
    )
    for op in "MapAndBatchDataset", "ExperimentalMapAndBatchDataset":
        yield applying(
            op, square, kind=VECTORS, batch_size=3, num_parallel_calls=2, drop_remainder=False
        )
    yield applying("FilterDataset", is_odd, "predicate")
    yield applying("TakeWhileDataset", lambda v: v < 7, "predicate")
    yield applying("ParallelFilterDataset", is_odd, "predicate", num_parallel_calls=2)
    yield applying("FlatMapDataset", count_to)
    turns, buffers = (
        {"cycle_length": 2, "block_length": 2},
        {"buffer_output_elements": 1, "prefetch_input_elements": 1},
    )
    yield applying("InterleaveDataset", count_to, **turns)
    for op in "ParallelInterleaveDatasetV2", "ParallelInterleaveDatasetV3":
        yield applying(op, count_to, num_parallel_calls=2, **turns)
    yield applying(
        "ParallelInterleaveDatasetV4", count_to, num_parallel_calls=2, **turns, **buffers
    )
    yield applying("ParallelInterleaveDataset", count_to, sloppy=False, **turns, **buffers)
    yield applying("LegacyParallelInterleaveDatasetV2", count_to, **turns, **buffers)


def iterators():
    def stepping(make, step=raw.IteratorGetNext):
        def build(x):
            iterator = make()
            with tf.control_dependencies([raw.MakeIterator(dataset=source(x), iterator=iterator)]):
                first = step(iterator=iterator, **SCALARS)
            with tf.control_dependencies(first):
                return first, step(iterator=iterator, **SCALARS)

        return build

    def optional(iterator, **kind):
        return raw.OptionalGetValue(
            optional=raw.IteratorGetNextAsOptional(iterator=iterator, **kind), **kind
        )

    named = {"shared_name": "it", "container": "", **SCALARS}
    makers = {
        "Iterator MakeIterator IteratorGetNext": lambda: raw.Iterator(**named),
        "IteratorV2": lambda: raw.IteratorV2(**named),
        "AnonymousIterator": lambda: raw.AnonymousIterator(**SCALARS),
        "AnonymousIteratorV2": lambda: raw.AnonymousIteratorV2(**SCALARS)[0],
        "AnonymousIteratorV3": lambda: raw.AnonymousIteratorV3(**SCALARS),
    }
    yield from (Program(ops, "two_steps", stepping(make), CALLS) for ops, make in makers.items())
    yield Program(
        "IteratorGetNextSync",
        "two_steps",
        stepping(makers["IteratorV2"], raw.IteratorGetNextSync),
        CALLS,
    )
    yield Program(
        "IteratorGetNextAsOptional", "two_steps", stepping(makers["IteratorV2"], optional), CALLS
    )

    def by_string(x, op):
        once = tf.compat.v1.data.make_one_shot_iterator(tf.compat.v1.data.Dataset.range(4, 5))
        iterator = getattr(raw, op)(string_handle=once.string_handle(), **SCALARS)
        return raw.IteratorGetNext(iterator=iterator, **SCALARS)

    for op in "IteratorFromStringHandle", "IteratorFromStringHandleV2":
        ops = f"{op} IteratorToStringHandle OneShotIterator"
        yield Program(ops, "runs_out", partial(by_string, op=op), CALLS, error=True)

    def deleted(x):
        iterator, deleter = raw.AnonymousIteratorV2(**SCALARS)
        values = stepping(lambda: iterator)(x)
        with tf.control_dependencies(values[1]):
            return values, raw.DeleteIterator(handle=iterator, deleter=deleter)

    def table(x):
        pairs = Dataset.range(5).map(lambda i: (i, 10 * i))
        return tf.data.experimental.table_from_dataset(
            pairs, default_value=-1, key_dtype=tf.int64
        ).lookup(x)

    yield Program("DeleteIterator", "after_use", deleted, CALLS)
    yield Program("InitializeTableFromDataset", "pairs", table, CALLS)


CASES = [*sources(), *stages(), *functions(), *iterators()]
