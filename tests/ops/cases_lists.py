"""TensorLists, and the TensorArrays of TF1."""

import numpy as np
import tensorflow as tf
from op_cases import Program, f32, i32, i64, normal, strings

v1, raw = tf.compat.v1, tf.raw_ops

FLOATS = {"element_dtype": tf.float32}
ROWS, ROW = normal(4, 3), normal(3)
ANY = -1


def listed(x, shape=ANY):
    return raw.TensorListFromTensor(tensor=x, element_shape=tf.constant(shape, tf.int32))


def reserved(count, shape=ANY):
    return raw.TensorListReserve(element_shape=shape, num_elements=count, **FLOATS)


def pushed(items, bound=-1, shape=ANY):
    handle = raw.EmptyTensorList(element_shape=shape, max_num_elements=bound, **FLOATS)
    for item in items:
        handle = raw.TensorListPushBack(input_handle=handle, tensor=item)
    return handle


def get(handle, i, shape=ANY, dtype=tf.float32):
    return raw.TensorListGetItem(
        input_handle=handle, index=i, element_shape=shape, element_dtype=dtype
    )


def put(handle, i, item, grow=False):
    return raw.TensorListSetItem(
        input_handle=handle, index=i, item=item, resize_if_index_out_of_bounds=grow
    )


def stack(handle, shape=ANY, count=-1, dtype=tf.float32):
    return raw.TensorListStack(
        input_handle=handle, element_shape=shape, element_dtype=dtype, num_elements=count
    )


def pop(handle, shape=ANY):
    return raw.TensorListPopBack(input_handle=handle, element_shape=shape, **FLOATS)


def gather(handle, indices):
    return raw.TensorListGather(input_handle=handle, indices=indices, element_shape=ANY, **FLOATS)


def concat(handle, leading=(), shape=ANY):
    return raw.TensorListConcatV2(
        input_handle=handle, element_shape=shape, leading_dims=i64(leading), **FLOATS
    )


def split(x, lengths):
    return raw.TensorListSplit(tensor=x, element_shape=[-1, 3], lengths=i64(lengths))


def old_versions_stay(x, i):
    before = listed(x)
    after = put(before, i, x[0] * 2)
    return stack(after), stack(before), stack(put(before, 0, x[1]))


def pops_twice(x):
    rest, last = pop(pushed([x, x + 1, x + 2], 3))
    rest, other = pop(rest)
    return last, other, stack(rest), raw.TensorListLength(input_handle=rest)


def element_shapes(x):
    handles = listed(x), listed(x, [-1]), reserved(1, tf.shape(x))
    return [raw.TensorListElementShape(input_handle=h, shape_type=tf.int64) for h in handles]


def scattered(count):
    return lambda x, at: stack(
        raw.TensorListScatterV2(tensor=x, indices=at, element_shape=ANY, num_elements=count)
    )


def scattered_into(x, at):
    return stack(
        raw.TensorListScatterIntoExistingList(input_handle=listed(x), tensor=x[:2], indices=at)
    )


def resized(x, count):
    return stack(raw.TensorListResize(input_handle=listed(x), size=count))


def sums(x, i):
    sparse = put(reserved(tf.shape(x)[0]), i, x[0])
    total = tf.add_n([sparse, listed(x), raw.ZerosLike(x=sparse), sparse])
    return stack(total), raw.Shape(input=total)


def tensor_of_lists(x):
    outer = raw.TensorListReserve(element_shape=i32([]), num_elements=2, element_dtype=tf.variant)
    lists = stack(put(put(outer, 0, listed(x)), 1, listed(x[:1])), dtype=tf.variant)
    longer = raw.TensorListPushBackBatch(input_handles=lists, tensor=x[:2] * 2)
    joined = raw.TensorListConcatLists(input_a=longer, input_b=lists, **FLOATS)
    return raw.Shape(input=joined), [
        stack(get(listed(joined), i, dtype=tf.variant)) for i in (0, 1)
    ]


def scan(x):
    return tf.scan(lambda total, row: total * 0.5 + row, x)


def map_rows(x):
    return tf.map_fn(lambda row: tf.sin(row) * row[0], x)


def nested_maps(x):
    return tf.map_fn(lambda row: tf.scan(lambda a, b: tf.sin(a) * b, row), x)


def fold(x):
    return tf.foldl(lambda total, row: tf.tanh(total) + row, x)


def map_text(x):
    return tf.map_fn(lambda s: s + "!", x)


def grows(x):
    def step(i, array):
        return i + 1, array.write(i, x[i] * 2)

    start = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, start))[1].stack()


def prefixes(x):
    def step(i, array):
        return i + 1, array.write(i, x[: i + 1])

    start = tf.TensorArray(tf.float32, tf.shape(x)[0], infer_shape=False)
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, start))[1].concat()


def writes_in_branch(x):
    def step(i, array):
        return i + 1, tf.cond(x[i, 0] > 0, lambda: array.write(i, x[i]), lambda: array)

    start = tf.TensorArray(tf.float32, tf.shape(x)[0])
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, start))[1].stack()


def with_gradient(forward):
    def build(x):
        y = forward(x)
        return y, tf.convert_to_tensor(tf.gradients(tf.reduce_sum(y * y), x)[0])

    return build


def array(size, **options):
    return tf.TensorArray(tf.float32, size, **options)


def unstacked(x, **options):
    return array(tf.shape(x)[0], **options).unstack(x)


def reads_twice(x, **options):
    rows = unstacked(x, **options)
    with tf.control_dependencies([first := rows.read(1)]):
        return first, rows.read(1)


def reads_again_in_loop(x):
    rows = unstacked(x)
    return tf.while_loop(
        lambda i, _: i < 3, lambda i, y: (i + 1, y + rows.read(i)), (0, rows.read(2))
    )


def reads_by_halves(x):
    rows = unstacked(x)
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y + rows.read(i // 2)), (0, x[0]))


def reads_by_a_stalling_counter(x):
    rows = unstacked(x)

    def step(i, at, y):
        return i + 1, tf.minimum(at + 1, 1), y + rows.read(at)

    return tf.while_loop(lambda i, *_: i < 3, step, (0, 0, x[0]))


def writes_what_it_read(x, read_at):
    rows = array(2, element_shape=[3], clear_after_read=False)
    return rows.write(1, x + rows.read(read_at)).read(1)


def recurs(x, offset):
    """Each turn reads an earlier element, or one that a later turn writes."""

    def step(i, rows):
        return i + 1, rows.write(i, rows.read(i + offset) + x)

    first = array(5, element_shape=[3], clear_after_read=False).write(0, x)
    return tf.while_loop(lambda i, _: i < 4, step, (1, first))[1].read(3)


def reads_ahead_after_writing(x):
    def step(i, rows, y):
        rows = rows.write(i, y)
        return i + 1, rows, y + rows.read(i + 1)

    return tf.while_loop(lambda i, *_: i < 2, step, (0, array(3, element_shape=[3]), x))[2]


def reads_by_old_flow(x):
    rows = array(1, element_shape=[3])
    with tf.control_dependencies([rows.write(0, x).flow]):
        return rows.read(0)


def closes(x, then_read):
    rows = unstacked(x)
    with tf.control_dependencies(
        [size := raw.TensorArraySizeV3(handle=rows.handle, flow_in=rows.flow), row := rows.read(0)]
    ):
        closed = rows.close()
    with tf.control_dependencies([closed]):
        return size, row, rows.read(1) if then_read else closed


def gradient_with_shape(x):
    rows = array(2, element_shape=[3]).write(0, x)
    handle, flow = raw.TensorArrayGradWithShape(
        handle=rows.handle, flow_in=rows.flow, shape_to_prepend=[2], source="a"
    )
    for _ in range(2):
        flow = raw.TensorArrayWriteV3(handle=handle, index=0, value=[x, -x], flow_in=flow)
    return raw.TensorArrayGatherV3(handle=handle, indices=[1, 0], flow_in=flow, dtype=tf.float32)


ARRAY_OPS = "Write", "Read", "Scatter", "Gather", "Split", "Concat", "Size", "Grad", "Close"


def old_arrays(version):
    def op(name, **arguments):
        return getattr(raw, f"TensorArray{name}{version}")(**arguments)

    def build(x):
        a, b = (op("", size=2, dtype=x.dtype, clear_after_read=False) for _ in "ab")
        flow = op("Write", handle=a, index=0, value=x[0], flow_in=0.0)
        flow = op("Scatter", handle=a, indices=[1], value=x[1:2], flow_in=flow)
        flow = op("Split", handle=b, value=x, lengths=i64([1, 3]), flow_in=flow)
        reading = {"flow_in": flow, "dtype": x.dtype}
        results = [
            op("Read", handle=a, index=1, **reading),
            op("Read", handle=op("Grad", handle=a, flow_in=flow, source="a"), index=0, **reading),
            op("Gather", handle=a, indices=[1, 0], **reading),
            *op("Concat", handle=b, **reading),
            op("Size", handle=b, flow_in=flow),
        ]
        with tf.control_dependencies(results):
            return results, op("Close", handle=a)

    return build


def packs(x):
    handle = raw.TensorArray(size=0, dtype=x.dtype, dynamic_size=True)
    flow = raw.TensorArrayUnpack(handle=handle, value=x, flow_in=0.0)
    return raw.TensorArrayPack(handle=handle, flow_in=flow, dtype=x.dtype)


def case(ops, label, build, *inputs, **options):
    """`ops` leaves out their common prefix."""
    names = " ".join(f"TensorList{op}" for op in ops.split())
    return Program(names, label, build, [inputs], **options)


def refused(ops, label, build, *inputs):
    return case(ops, label, build, *inputs, error=True)


def tf1(ops, label, build, *inputs, **options):
    names = " ".join(f"TensorArray{op}V3" for op in ["", *ops.split()][::-1])
    return Program(names, label, build, [inputs], tf1_control_flow=True, **options)


LOOPS = {"scan": scan, "map": map_rows, "nested": nested_maps, "branch": writes_in_branch}
UNEVEN_LOOPS = {"grows": grows, "prefixes": prefixes}

CASES = [
    case("GetItem FromTensor", "row", lambda x, i: get(listed(x), i), ROWS, i32(2)),
    case("GetItem Reserve", "unset", lambda i: get(reserved(2), i, [3]), i32(1)),
    case("GetItem", "shape_of_others", lambda x: get(put(reserved(2), 0, x), 1), ROW),
    refused("GetItem", "past_the_end", lambda x, i: get(listed(x), i), ROWS, i32(4)),
    refused("GetItem", "negative", lambda x, i: get(listed(x), i), ROWS, i32(-1)),
    refused("GetItem", "unknown_shape", lambda i: get(reserved(2), i), i32(1)),
    refused("Reserve", "negative", lambda n: stack(reserved(n, [1])), i32(-2)),
    refused("FromTensor", "shape", lambda x: stack(listed(x, [2])), ROWS),
    case("SetItem", "old_versions_stay", old_versions_stay, ROWS, i32(2)),
    case("SetItem", "grows", lambda x, i: stack(put(reserved(1), i, x, True)), ROW, i32(2)),
    refused("SetItem", "past_the_end", lambda x, i: stack(put(reserved(2), i, x)), ROW, i32(2)),
    refused("SetItem", "shape", lambda x: stack(put(reserved(2, [2]), 0, x)), ROW),
    case("Stack", "unset", lambda n: stack(reserved(n, [-1, 2]), [3, -1]), i32(2)),
    case("Stack", "text", lambda x: stack(listed(x), dtype=tf.string), strings([["a"], ["b"]])),
    refused("Stack", "count", lambda x: stack(listed(x), count=3), ROWS),
    refused("Stack", "empty", lambda x: stack(listed(x)), normal(0, 3)),
    refused("Stack", "uneven", lambda x: stack(pushed([x, x[1:]], 2)), ROW),
    Program("EmptyTensorList TensorListLength", "pops_twice", pops_twice, [(ROW,)]),
    case("PushBack", "no_bound", lambda x: stack(pushed([x, -x])), ROW),
    refused("PushBack", "full", lambda x: stack(pushed([x, x], 1)), ROW),
    case("PopBack", "unset", lambda n: pop(reserved(n, [2]))[1], i32(1)),
    refused("PopBack", "empty", lambda x: pop(pop(pushed([x], 1))[0])[1], ROW),
    case("ElementShape", "partial", element_shapes, ROWS),
    case("Gather", "repeats", lambda x, at: gather(listed(x), at), ROWS, i32([3, 0, 3])),
    refused("Gather", "past_the_end", lambda x, at: gather(listed(x, [3]), at), ROWS, i32([4])),
    case("ScatterV2", "gaps", scattered(6), ROWS, i32([5, 0, 2, 0])),
    case("ScatterV2", "no_length", scattered(-1), ROWS, i32([5, 0, 2, 1])),
    refused("ScatterV2", "past_the_end", scattered(4), ROWS, i32([0, 1, 2, 4])),
    refused("ScatterV2", "negative", scattered(4), ROWS, i32([0, 1, 2, -1])),
    case(
        "Scatter",
        "gaps",
        lambda x: stack(raw.TensorListScatter(tensor=x, indices=[5, 0, 2, 1], element_shape=ANY)),
        ROWS,
    ),
    case("ScatterIntoExistingList", "inside", lambda x: scattered_into(x, [3, 1]), ROWS),
    case("ScatterIntoExistingList", "grows", scattered_into, ROWS, i32([4, 1])),
    case("ConcatV2 Split", "even", lambda x: concat(split(x, [2, 2])), ROWS),
    case("ConcatV2 Split", "uneven", lambda x: concat(split(x, [3, 0, 1])), ROWS),
    case("ConcatV2", "unset", lambda x: concat(put(reserved(2), 1, x), [2, 4]), ROWS),
    case("ConcatV2", "empty", lambda x: concat(listed(x), shape=[-1, 3]), normal(0, 2, 3)),
    case(
        "Concat",
        "rows",
        lambda x: raw.TensorListConcat(input_handle=listed(x), **FLOATS),
        normal(4, 2, 3),
    ),
    refused("ConcatV2", "scalars", lambda x: concat(listed(x)), ROW),
    refused("Split", "rows_left", lambda x: concat(split(x, [1, 2])), ROWS),
    Program("TensorListResize", "any", resized, [(ROWS, i32(n)) for n in (1, 3, 4, 6)]),
    refused("Resize", "negative", resized, ROWS, i32(-1)),
    Program("AddN ZerosLike Shape", "lists", sums, [(ROWS, i32(1))]),
    Program(
        "AddN",
        "lengths_differ",
        lambda x: stack(tf.add_n([listed(x), listed(x[1:])])),
        [(ROWS,)],
        error=True,
    ),
    case("PushBackBatch ConcatLists", "tensor_of_lists", tensor_of_lists, ROWS, host=True),
    *(case("Reserve Stack", label, loop, ROWS) for label, loop in LOOPS.items()),
    *(
        case("Reserve Stack PushBack", f"{label}_gradient", with_gradient(loop), ROWS)
        for label, loop in LOOPS.items()
        if label != "branch"
    ),
    *(
        case("SetItem", label, with_gradient(loop), ROWS)
        for label, loop in {"branch_gradient": writes_in_branch, **UNEVEN_LOOPS}.items()
    ),
    case("FromTensor", "fold", fold, ROWS),
    case("Stack", "map_text", map_text, strings(["a", "b"])),
    refused("Stack", "map_nothing", map_rows, normal(0, 3)),
    refused("Stack", "never_written", writes_in_branch, -np.abs(ROWS)),
    *(tf1("Write Gather", label, loop, ROWS) for label, loop in LOOPS.items()),
    *(
        tf1("Grad", label, with_gradient(loop), ROWS, host=label == "nested")
        for label, loop in {"scan": scan, "nested": nested_maps, **UNEVEN_LOOPS}.items()
    ),
    tf1("Read Scatter", "fold", fold, ROWS),
    tf1("Read", "text", map_text, strings(["a", "b"])),
    tf1("Read", "unset", lambda i: array(2, element_shape=[3]).read(i), i32(1)),
    tf1("Read", "twice", reads_twice, ROWS, error=True),
    tf1("Read", "again_in_loop", reads_again_in_loop, ROWS, error=True),
    tf1("Read", "by_halves", reads_by_halves, ROWS, error=True),
    tf1("Read", "stalling_counter", reads_by_a_stalling_counter, ROWS, error=True),
    tf1("Write", "beside_a_read", writes_what_it_read, ROW, i32(0)),
    tf1("Write", "after_a_read", writes_what_it_read, ROW, i32(1), error=True),
    tf1("Write Read", "recurrence", recurs, ROW, i32(-1)),
    tf1("Write Read", "read_by_an_earlier_turn", recurs, ROW, i32(1), error=True),
    tf1("Write Read", "read_after_an_earlier_write", reads_ahead_after_writing, ROW, error=True),
    tf1("Read", "twice_if_kept", lambda x: reads_twice(x, clear_after_read=False), ROWS),
    tf1("Read", "by_old_flow", reads_by_old_flow, ROW),
    tf1("Read", "past_the_end", lambda x, i: unstacked(x).read(i), ROWS, i32(4), error=True),
    tf1(
        "Read",
        "unknown_shape",
        lambda x: array(2, infer_shape=False).write(0, x).read(1),
        ROW,
        error=True,
    ),
    tf1("Write", "twice", lambda x: array(2).write(1, x).write(1, x).stack(), ROW, error=True),
    tf1(
        "Write", "past_the_end", lambda x, i: array(2).write(i, x).stack(), ROW, i32(2), error=True
    ),
    tf1("Write", "shape", lambda x: array(2).write(0, x).write(1, x[1:]).read(0), ROW, error=True),
    tf1("Gather", "some", lambda x, at: unstacked(x).gather(at), ROWS, i32([3, 1])),
    tf1("Gather", "twice", lambda x, at: unstacked(x).gather(at), ROWS, i32([1, 1]), error=True),
    tf1("Gather", "nothing", map_rows, normal(0, 3), error=True),
    tf1("Scatter", "gaps", lambda x, at: array(5).scatter(at, x).stack(), ROWS, i32([4, 0, 2, 1])),
    tf1(
        "Scatter",
        "twice",
        lambda x, at: array(5).scatter(at, x).stack(),
        ROWS,
        i32([4, 0, 2, 0]),
        error=True,
    ),
    tf1("Split Concat", "even", lambda x: array(2).split(x, [2, 2]).concat(), ROWS),
    tf1(
        "Split Concat Grad",
        "uneven",
        with_gradient(lambda x: array(2, infer_shape=False).split(x, [1, 3]).concat()),
        ROWS,
    ),
    tf1("Split", "count", lambda x: array(3).split(x, [2, 2]).concat(), ROWS, error=True),
    tf1("Close Size", "at_the_end", lambda x: closes(x, then_read=False), ROWS),
    tf1("Close", "then_read", lambda x: closes(x, then_read=True), ROWS, error=True),
    Program(
        "TensorArrayGradWithShape",
        "adds_up",
        gradient_with_shape,
        [(ROW,)],
        host=True,
        tf1_control_flow=True,
    ),
    *(
        Program(
            " ".join(f"TensorArray{op}{version}" for op in ("", *ARRAY_OPS)),
            "retired",
            old_arrays(version),
            [(ROWS,)],
            producer=producer,
        )
        for version, producer in (("", 15), ("V2", 25))
    ),
    Program(
        "TensorArrayPack TensorArrayUnpack",
        "retired",
        packs,
        [(f32([1, 2]),)],
        host=True,
        producer=15,
    ),
]
