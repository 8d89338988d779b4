"""Calls, loops and branches, their gradients, and the ops that only pass values on."""

import numpy as np
import tensorflow as tf
from op_cases import Case, Program, const, f32, i32, normal, strings

v1, raw = tf.compat.v1, tf.raw_ops

YES, NO = np.bool_(True), np.bool_(False)
X = normal(3)


def traced(body, *dtypes):
    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    concrete = tf.function(body, autograph=False).get_concrete_function(*specs)
    concrete.add_to_graph()
    return concrete


def counter():
    return v1.Variable(0.0, use_resource=True)


def called_twice(x):
    double = tf.function(lambda y: y * 2 + 1)
    return double(double(x)), double(x[:1]), double(tf.constant(3.0))


def calls_in_order(x):
    v = counter()
    add = tf.function(lambda y: v.assign_add(tf.reduce_sum(y)))
    return tf.function(lambda y: (add(y), add(y * 2), v.read_value()))(x)


def halves(x, n):
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * 0.5 + x), (0, x))


def counts_down(n):
    test = traced(lambda i, _: i, tf.int32, tf.int32)
    step = traced(lambda i, total: (i - 1, total + i), tf.int32, tf.int32)
    return raw.StatelessWhile(input=[n, 0], cond=test, body=step)


def writes_in_loop(x):
    v = counter()

    def step(i):
        with tf.control_dependencies([v.assign_add(x[i])]):
            return i + 1

    with tf.control_dependencies([tf.while_loop(lambda i: i < tf.size(x), step, [0])[0]]):
        return v.read_value()


def state_grows(x):
    return tf.while_loop(
        lambda y: tf.size(y) < 20,
        lambda y: [tf.concat([y, y + 1], 0)],
        [x],
        shape_invariants=[tf.TensorShape([None])],
    )


def by_truth(cond, x):
    branches = traced(lambda y: y + 1, tf.float32), traced(lambda y: y - 1, tf.float32)
    return raw.StatelessIf(
        cond=cond, input=[x], Tout=[tf.float32], then_branch=branches[0], else_branch=branches[1]
    )


def writes_in_branch(p, x):
    v = counter()
    with tf.control_dependencies([tf.cond(p, lambda: v.assign_add(x), lambda: x)]):
        return v.read_value()


def switch(index, x):
    return tf.switch_case(index, [lambda: x + 1, lambda: x * 2, lambda: -x])


def switch_on_variable(index):
    v = counter()
    return tf.switch_case(index, [lambda: v.assign_add(1.0), lambda: v.assign_sub(5.0)])


def for_loop(start, limit, delta, x):
    step = traced(lambda i, y: y * 0.5 + tf.cast(i, tf.float32), tf.int32, tf.float32)
    return raw.For(start=start, limit=limit, delta=delta, input=[x], body=step)


def mapped(body, shapes, dtype=tf.float32):
    def build(x, *captured):
        f = traced(body, x.dtype, *(c.dtype for c in captured))
        return raw.MapDefun(
            arguments=[x],
            captured_inputs=captured,
            output_types=[dtype] * len(shapes),
            output_shapes=shapes,
            f=f,
        )

    return build


def with_gradient(forward):
    def build(*inputs):
        y = forward(*inputs)
        return y, tf.gradients(tf.reduce_sum(y * y), [x for x in inputs if x.dtype.is_floating])

    return build


def branch(p, x):
    return tf.cond(p, lambda: tf.sin(x * x + 1) * x, lambda: tf.exp(x) / 2)


def nested_branches(p, x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(branch(p, x)), lambda: x * x)


def repeated(step, bound):
    def forward(x):
        loop = tf.while_loop(
            lambda i, y: i < 3,
            lambda i, y: (i + 1, step(i, y, x)),
            (0, x),
            maximum_iterations=bound,
        )
        return loop[1]

    return forward


def mixes(i, y, x):
    return tf.sin(y) * x + 1


def branches_by_turn(i, y, x):
    return branch(tf.equal(i % 2, 0), tf.sin(y))


def inner_loop(bound):
    return lambda i, y, x: repeated(mixes, bound)(tf.cos(y)) * x


def second_gradient(x):
    (gradient,) = tf.gradients(repeated(mixes, 5)(x), x)
    return tf.gradients(gradient, x)


def tf1_loop(x):
    return v1.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, mixes(i, y, x)), (0, x))[1]


def dead_side(x, p):
    sides = raw.Switch(data=x, pred=p)
    return raw.Merge(inputs=[sides[0] + 1, sides[1] * 2])


def reference(value):
    return v1.Variable(f32(value), use_resource=False)._ref()


def references(index):
    chosen = raw.RefSelect(index=index, inputs=[reference(1), reference(2)])
    passed = raw.DebugGradientRefIdentity(input=raw.RefIdentity(input=chosen))
    return raw.Snapshot(input=raw.AssignAdd(ref=passed, value=10.0))


def switched_reference():
    sides = raw.RefSwitch(data=reference(1), pred=True)
    return raw.Snapshot(input=raw.RefMerge(inputs=list(sides))[0])


def after_dead_node(x):
    dead = tf.identity(raw.Switch(data=x, pred=True)[0])
    with tf.control_dependencies([dead]):
        trigger = raw.ControlTrigger()
    with tf.control_dependencies([trigger, tf.no_op()]):
        return x + 1


def unfed_in_branch(op):
    def build(p, x):
        sides = raw.Switch(data=x, pred=p)
        with tf.control_dependencies([tf.identity(sides[0])]):
            unfed = getattr(raw, op)(dtype=tf.float32, shape=[3])
        return raw.Merge(inputs=[unfed, sides[1]])

    return build


def host_constant():
    value = v1.AttrValue(tensor=tf.make_tensor_proto(X))
    attrs = {"value": value, "dtype": v1.AttrValue(type=tf.float32.as_datatype_enum)}
    return v1.get_default_graph().create_op("HostConst", [], [tf.float32], attrs=attrs).outputs


def optional(p, x):
    def present():
        return raw.OptionalFromValue(components=[x, tf.size(x)])

    return tf.cond(p, present, raw.OptionalNone)


def value_of(held):
    types, shapes = [tf.float32, tf.int32], [[None], []]
    return raw.OptionalGetValue(optional=held, output_types=types, output_shapes=shapes)


def optional_sum(p, q, x):
    held = optional(p, x)
    return value_of(tf.add_n([held, optional(q, x * 2), raw.ZerosLike(x=held)]))


def fake_parameter(p, x):
    def fake():
        return raw.FakeParam(dtype=tf.float32, shape=[])

    return tf.cond(p, lambda: (x, x), lambda: (-x, fake()))[0]


def stack(size, pushes, pops):
    def build(x):
        old = size is None
        handle = (
            raw.Stack(elem_type=x.dtype) if old else raw.StackV2(max_size=size, elem_type=x.dtype)
        )
        push, pop = (raw.StackPush, raw.StackPop) if old else (raw.StackPushV2, raw.StackPopV2)
        done = []
        for i in range(pushes + pops):
            with tf.control_dependencies(done):
                is_push = i < pushes
                done.append(
                    push(handle=handle, elem=x + i)
                    if is_push
                    else pop(handle=handle, elem_type=x.dtype)
                )
        with tf.control_dependencies(done):
            return done, (raw.StackClose if old else raw.StackCloseV2)(handle=handle)

    return build


EITHER = [(YES, X), (NO, X)]
INDICES = [(np.int32(i),) for i in (0, 1, 2, 7, -1)]

CASES = [
    Program("PartitionedCall", "shared", called_twice, [(X,)]),
    Program("StatefulPartitionedCall", "ordered", calls_in_order, [(X,), (X,)]),
    Program("StatelessWhile", "counted", halves, [(X, np.int32(n)) for n in (4, 0)]),
    Program("StatelessWhile", "integer_condition", counts_down, [(np.int32(4),)]),
    Program("StatelessWhile", "state_grows", state_grows, [(X,)]),
    Program("While", "variable", writes_in_loop, [(X,), (X,)]),
    *(
        Program("StatelessIf", label, by_truth, [(cond, X) for cond in conds])
        for label, conds in {
            "bool": [YES, NO],
            "number": [f32(0.5), f32(0), f32(np.nan)],
            "tensor": [np.array([False]), np.zeros(0, bool)],
            "text": [strings("a"), strings("")],
        }.items()
    ),
    Program("If", "variable", writes_in_branch, [(p, f32(2)) for p in (YES, NO, YES)]),
    Program(
        "StatelessIf",
        "ranks_differ",
        lambda p, x: tf.cond(p, lambda: x, lambda: x[None]),
        EITHER,
    ),
    Program(
        "StatelessIf",
        "fails_only_if_taken",
        lambda p, x: tf.cond(p, lambda: x, lambda: tf.reshape(x, [7])),
        EITHER,
        error=True,
    ),
    Program("StatelessCase", "out_of_range", switch, [(*i, X) for i in INDICES]),
    Program("Case", "variable", switch_on_variable, INDICES),
    Program("For", "ranges", for_loop, [(*i32(r), X) for r in ([0, 5, 2], [4, -3, -3], [1, 1, 0])]),
    Program("For", "wrong_way", for_loop, [(*i32([0, 5, -1]), X)], error=True),
    Case("ToBool", "scalar", input=np.int64(3)),
    Case("ToBool", "empty", input=normal(2, 0)),
    Case("ToBool", "text", input=strings("")),
    Program(
        "MapDefun",
        "captures",
        mapped(lambda row, w: (row * w, tf.reduce_sum(row)), [None, []]),
        [(normal(4, 3), X)],
    ),
    Program("MapDefun", "no_rows", mapped(tf.sin, [[3]]), [(normal(0, 3),)]),
    Program(
        "MapDefun", "no_rows_or_shape", mapped(tf.sin, [[None]]), [(normal(0, 3),)], error=True
    ),
    Program(
        "MapDefun", "text", mapped(lambda s: s + "!", [[]], tf.string), [(strings(["a", "b"]),)]
    ),
    Program(
        "MapDefun", "ragged", mapped(tf.range, [[None]], tf.int32), [(i32([1, 2]),)], error=True
    ),
    Program("OptionalFromValue OptionalGetValue", "branch_gradient", with_gradient(branch), EITHER),
    Program(
        "OptionalFromValue OptionalGetValue",
        "nested_gradient",
        with_gradient(nested_branches),
        [(p, x) for p in (YES, NO) for x in (X, -X)],
    ),
    *(
        Program(
            "StatelessWhile TensorListPushBack TensorListPopBack",
            f"gradient_{label}_bound_{bound}",
            with_gradient(repeated(step, bound)),
            [(X,)],
        )
        for bound in (5, None)
        for label, step in {
            "plain": mixes,
            "branches": branches_by_turn,
            "nested": inner_loop(bound),
        }.items()
    ),
    Program("StatelessWhile", "second_gradient", second_gradient, [(X,)]),
    Program(
        "StackV2 StackPushV2 StackPopV2 LoopCond",
        "loop_gradient",
        with_gradient(tf1_loop),
        [(X,)],
        tf1_control_flow=True,
    ),
    Program("StackV2 StackCloseV2", "reverses", stack(-1, 2, 2), [(X,)]),
    Program("Stack StackPush StackPop StackClose", "reverses", stack(None, 2, 2), [(X,)]),
    Program("StackPushV2", "full", stack(1, 2, 0), [(X,)], error=True),
    Program("StackPopV2", "empty", stack(1, 1, 2), [(X,)], error=True),
    Program(
        "OptionalHasValue OptionalNone",
        "either",
        lambda p, x: raw.OptionalHasValue(optional=optional(p, x)),
        EITHER,
    ),
    Program("OptionalGetValue", "absent", lambda *x: value_of(optional(*x)), EITHER, error=True),
    Program("AddN ZerosLike", "optionals", optional_sum, [(YES, YES, X)]),
    Program("AddN", "one_optional_absent", optional_sum, [(YES, NO, X)], error=True),
    Program("FakeParam", "unread", fake_parameter, [(YES, f32(2)), (NO, f32(2))]),
    Case("DeviceIndex", "listed", device_names=["GPU", "CPU"]),
    Case("DeviceIndex", "default", device_names=["GPU", "TPU"]),
    Program("Switch Merge", "either", dead_side, [(X, YES), (X, NO)]),
    Program(
        "Switch",
        "vector_predicate",
        dead_side,
        [(X, np.array([True]))],
        error=True,
        known_rank=False,
    ),
    Program(
        "Switch",
        "constant_vector_predicate",
        lambda x: raw.Switch(data=x, pred=v1.placeholder_with_default([True], None))[1],
        [(X,)],
        error=True,
    ),
    Case("Switch", "dead_fetch", data=X, pred=const(YES), options={"error": True}),
    Program("RefSwitch RefMerge", "constant", switched_reference, [()]),
    Program(
        "RefSelect RefIdentity DebugGradientRefIdentity", "writes", references, INDICES[:2] * 2
    ),
    Program("RefSelect", "out_of_range", references, INDICES[2:3], error=True),
    Program("ControlTrigger NoOp", "after_dead_node", after_dead_node, [(X,)]),
    Program("Const", "text", lambda: [tf.constant(X), tf.constant([["a"], [""]])], [()]),
    Program("HostConst", "numbers", host_constant, [()]),
    *(
        Case(op, "numbers", input=X)
        for op in (
            "Identity",
            "Snapshot",
            "StopGradient",
            "PreventGradient",
            "GuaranteeConst",
            "DebugGradientIdentity",
            "DebugIdentityV2",
        )
    ),
    *(
        Case(op, "numbers", input=X, tensor_name="x:0")
        for op in ("DebugIdentity", "DebugIdentityV3")
    ),
    Case("Identity", "text", input=strings(["a", ""])),
    Case("IdentityN", "mixed", input=[X, strings("a"), YES]),
    Case("DeepCopy", "numbers", x=X),
    Case("PlaceholderWithDefault", "unfed", input=X, shape=[None]),
    *(
        Program(op, "needed_in_a_branch", unfed_in_branch(op), EITHER, error=True, producer=22)
        for op in ("Placeholder", "PlaceholderV2")
    ),
]
