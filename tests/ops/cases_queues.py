"""Queues and critical sections. tests/runtime/test_queues.py has what needs threads."""

import tensorflow as tf
from op_cases import Program, f32, i32, i64, normal, strings

raw, v1 = tf.raw_ops, tf.compat.v1


def in_order(*steps):
    """Calls each function with a control edge from the one before, and gives all tensors."""
    results, last = [], []
    for step in steps:
        with tf.control_dependencies(last):
            last = tf.nest.flatten(step())
        results += last
    return results


def streaming(version, kind, **attrs):
    """Each call puts some elements in, and takes fewer out."""
    names = "Enqueue", "EnqueueMany", "Dequeue", "DequeueMany", "Size"
    ops = [f"{kind}Queue{version}", *(f"Queue{name}{version}" for name in names)]
    make, put, put_many, take, take_many, size = (getattr(raw, op) for op in ops)
    types, shapes = [tf.int64, tf.float32, tf.string], [[], [2], []]
    skipped = kind == "Priority"

    def build(*columns):
        handle = make(component_types=types[skipped:], shapes=shapes[skipped:], **attrs)
        return in_order(
            lambda: put_many(handle=handle, components=columns),
            lambda: put(handle=handle, components=[x[0] for x in columns]),
            lambda: take(handle=handle, component_types=types),
            lambda: take_many(handle=handle, n=3, component_types=types),
            lambda: size(handle=handle),
        )

    calls = [
        (i64([2, 1, 2, 1, 2, 0][:n]), normal(n, 2), strings([f"{n}{i}" for i in range(n)]))
        for n in (6, 5, 2)
    ]
    return Program(" ".join(ops), "streaming", build, calls)


def closing(version):
    ops = [f"Queue{name}{version}" for name in ("Close", "DequeueUpTo", "IsClosed")]
    close, take, is_closed = (getattr(raw, op) for op in ops)

    def build(x):
        handle = getattr(raw, f"FIFOQueue{version}")(component_types=[tf.float32], shapes=[[]])
        return in_order(
            lambda: getattr(raw, f"QueueEnqueueMany{version}")(handle=handle, components=[x]),
            lambda: is_closed(handle=handle),
            lambda: close(handle=handle),
            *[lambda: take(handle=handle, n=3, component_types=[tf.float32])] * 2,
            lambda: is_closed(handle=handle),
        )

    # The second call finds it closed.
    return Program(" ".join(ops), "closing", build, [(normal(5),)] * 2, error=True)


def with_queue(ops, label, make, steps, *calls, **options):
    def build(*inputs):
        return in_order(*steps(make(), *inputs))

    return Program(ops, label, build, [(x,) for x in calls], **options)


def scalars(**attrs):
    return lambda: tf.queue.FIFOQueue(9, [tf.float32], **{"shapes": [[]]} | attrs)


def unordered(x):
    queue = scalars()()
    return queue.dequeue(), queue.enqueue(x)


def in_a_loop(x):
    queue = scalars()()

    def body(i, total):
        return i + 1, total * 2 + in_order(lambda: queue.enqueue(x[i]), queue.dequeue)[-1]

    return tf.while_loop(lambda i, _: i < tf.size(x), body, [0, 0.0], parallel_iterations=1)


def faked(x):
    queue = scalars()()
    handle = raw.FakeQueue(resource=queue.queue_ref)
    return in_order(lambda: queue.enqueue(x), lambda: raw.QueueSize(handle=handle))


def sections(x):
    """No edge joins them, and each reads and then writes."""
    total, section = v1.get_variable("total", initializer=f32(0)), tf.CriticalSection()
    done = [section.execute(lambda i=i: total.assign(total + x * i)) for i in (1, 2, 4)]
    with tf.control_dependencies(done):
        return total.read_value()


def sections_in_a_loop(x):
    total, section = v1.get_variable("total", initializer=f32(0)), tf.CriticalSection()

    def body(i):
        with tf.control_dependencies([section.execute(lambda: total.assign(total + x))]):
            return i + 1

    with tf.control_dependencies(tf.nest.flatten(tf.while_loop(lambda i: i < 4, body, [0]))):
        return total.read_value()


MUTEX = "MutexV2 MutexLock ConsumeMutexLock"
REFUSED = {"error": True}

CASES = [
    *(
        streaming(version, kind, **attrs)
        for version in ("", "V2")
        for kind, attrs in {
            "FIFO": {},
            "PaddingFIFO": {"capacity": 20},
            "Priority": {},
            "RandomShuffle": {"seed": 4, "seed2": -7, "min_after_dequeue": 2},
        }.items()
    ),
    closing(""),
    closing("V2"),
    with_queue(
        "PaddingFIFOQueueV2",
        "padded",
        lambda: tf.queue.PaddingFIFOQueue(9, [tf.string], [[None, 2]]),
        lambda q, x: [
            lambda: q.enqueue(x[:1]),
            lambda: q.enqueue(x),
            lambda: q.dequeue_many(2),
            lambda: q.dequeue_many(0),
        ],
        strings([["a", "b"], ["c", "d"], ["e", ""]]),
    ),
    with_queue(
        "QueueDequeueV2",
        "any_shape",
        scalars(shapes=None),
        lambda q, x: [
            lambda: q.enqueue(x),
            lambda: q.enqueue(x[0]),
            q.dequeue,
            lambda: q.dequeue() + 1,
        ],
        normal(2, 3),
    ),
    with_queue(
        "QueueDequeueManyV2",
        "counted",
        scalars(),
        lambda q, n: [lambda: q.enqueue_many([[1.0, 2]]), lambda: q.dequeue_many(n)],
        *map(i32, (1, 0, 5, -1)),
        **REFUSED,
    ),
    with_queue(
        "QueueDequeueManyV2",
        "closed_and_short",
        scalars(),
        lambda q, x: [lambda: q.enqueue_many([x]), q.close, lambda: q.dequeue_many(3)],
        normal(2),
        **REFUSED,
    ),
    with_queue("QueueCloseV2", "twice", scalars(), lambda q, x: [q.close] * 2, f32(0), **REFUSED),
    with_queue(
        "QueueEnqueueV2",
        "wrong_shape",
        scalars(shapes=[[3]]),
        lambda q, x: [lambda: q.enqueue(x)],
        normal(2),
        **REFUSED,
    ),
    Program("QueueDequeueV2", "unordered", unordered, [(f32(3),), (f32(4),)]),
    Program("QueueDequeueV2", "in_a_loop", in_a_loop, [(normal(4),)]),
    Program("FakeQueue", "size", faked, [(f32(1),)] * 2),
    Program(MUTEX, "unordered", sections, [(f32(1),), (f32(8),)]),
    Program(MUTEX, "in_a_loop", sections_in_a_loop, [(f32(1),), (f32(8),)]),
]
