"""Gathers from variables, scatters into them, and optimisers."""

import inspect

import numpy as np
import tensorflow as tf
from op_cases import Program, f32, i32, i64, integers, normal, strings

v1, raw = tf.compat.v1, tf.raw_ops
TABLE = normal(5, 3)
ROWS = i32([3, 0, 3])


def Update(op, label, initial, inputs, *, error=False, host=False, **attrs):
    """Two runs of an op on variables that start as `initial`. `inputs` are fed by name."""
    function = getattr(raw, op)
    is_resource = op.startswith("Resource")

    def build(*fed):
        variables = [v1.Variable(x, use_resource=is_resource) for x in initial]
        handles = [v.handle if is_resource else v for v in variables]
        named = dict(zip(inspect.signature(function).parameters, handles))
        result = function(**named, **dict(zip(inputs, fed)), **attrs)
        with tf.control_dependencies([result]):
            return result, [
                v.read_value() if is_resource else raw.Snapshot(input=v) for v in variables
            ]

    calls = [tuple(inputs.values())] * 2
    # TensorFlow's kernels overlook some shapes that do not fit the variable, and may then crash.
    return Program(op, label, build, calls, error=error, host=host, resize=False, known_rank=False)


def Read(op, label, table, indices, **attrs):
    return Update(op, label, [table], {"indices": indices}, dtype=table.dtype, **attrs)


def Scatter(op, label, table, indices, updates, **attrs):
    return Update(op, label, [table], {"indices": indices, "updates": updates}, **attrs)


def Assign(op, label, begin, value, **attrs):
    inputs = {"begin": begin, "value": value}
    return Update(op, label, [TABLE], inputs, end=[0, 0], strides=[1, -2], end_mask=3, **attrs)


KINDS = "", "Resource"
WORDS = strings(["a", "b", "c", "d"])

INDEXED = [
    Read("ResourceGather", "rows", TABLE, i32([[4, 0], [4, 1]])),
    Read("ResourceGather", "batch", TABLE, integers(0, 3, 5, 2, dtype=np.int64), batch_dims=1),
    Read("ResourceGather", "strings", WORDS, ROWS),
    Read("ResourceGather", "too_large", TABLE, i32([5]), error=True),
    Read("ResourceGatherNd", "elements", TABLE, i64([[4, 2], [0, 1]])),
    Read("ResourceGatherNd", "too_large", TABLE, i32([[0, 3]]), error=True),
    *(
        Scatter(f"{kind}Scatter{word}", "repeats", TABLE, ROWS, normal(3, 3))
        for kind in KINDS
        for word in ("Update", "Add", "Sub", "Mul", "Div", "Max", "Min")
    ),
    Scatter("ResourceScatterUpdate", "strings", WORDS, i64([2]), strings(["z"]), host=True),
    Scatter("ResourceScatterAdd", "scalar_update", TABLE, i32([[1], [1]]), f32(2)),
    Scatter("ResourceScatterAdd", "nothing", TABLE, i32([]), normal(0, 3)),
    Scatter("ResourceScatterDiv", "truncates", i32([70, -70]), i32([1, 0, 1]), i32(3)),
    Scatter("ResourceScatterDiv", "by_zero", i32([7]), i32([0]), i32([0]), error=True),
    Scatter("ResourceScatterAdd", "negative", TABLE, i32([-1]), f32(1), error=True),
    Scatter("ScatterUpdate", "shape", TABLE, ROWS, normal(3), error=True),
    *(
        Scatter(
            f"{kind}ScatterNd{word}", "repeats", TABLE, i64([[4, 1], [0, 2], [4, 1]]), normal(3)
        )
        for kind in KINDS
        for word in ("Update", "Add", "Sub", "Max", "Min")
    ),
    Scatter("ResourceScatterNdAdd", "vector", TABLE, ROWS, normal(3, 3)),
    Scatter("ResourceScatterNdUpdate", "too_large", TABLE, i32([[5, 0]]), f32([1]), error=True),
    *(Assign(f"{kind}StridedSliceAssign", "steps", i32([2, 2]), normal(3, 2)) for kind in KINDS),
    Assign("ResourceStridedSliceAssign", "row", i32([-2, 2]), f32(7), shrink_axis_mask=1),
    Assign("ResourceStridedSliceAssign", "shape", i32([2, 2]), normal(3), error=True),
]

SCALARS = {
    "alpha": 0.3,
    "beta": 0.8,
    "beta1": 0.9,
    "beta1_power": 0.81,
    "beta2": 0.95,
    "beta2_power": 0.9,
    "epsilon": 0.01,
    "l1": 0.4,
    "l2": 0.2,
    "l2_shrinkage": 0.15,
    "logbase": 0.7,
    "lr": 0.25,
    "lr_power": -0.5,
    "momentum": 0.6,
    "rho": 0.85,
    "sign_decay": 0.5,
}


def Step(op, label, *, dtype=np.float32, shape=(5, 3), indices=ROWS, **changes):
    """An optimiser op. `changes` replace inputs or set attrs."""
    parameters = inspect.signature(getattr(raw, op)).parameters
    gradient = normal(*((len(indices), *shape[1:]) if "Sparse" in op else shape), dtype=dtype)
    known = {name: np.array(value, dtype) for name, value in SCALARS.items()}
    known |= {"grad": gradient, "delta": gradient, "indices": indices, "global_step": i64(2)}
    inputs = {name: changes.pop(name, known[name]) for name in parameters if name in known}
    count = list(parameters).index(next(iter(inputs)))
    # Later slots are larger, so that a mean square exceeds a squared mean.
    slots = [(abs(normal(*shape, seed=i)) / 4 + i * i).astype(dtype) for i in range(1, count)]
    return Update(op, label, [normal(*shape, dtype=dtype, seed=9), *slots], inputs, **changes)


WILD = f32([[np.nan, 0, np.inf]] * 3)

OPTIMIZERS = [
    *(
        Step(op, "plain")
        for op in dir(raw)
        if op.startswith(("Apply", "SparseApply", "ResourceApply", "ResourceSparseApply"))
    ),
    *(
        Step(f"ResourceApply{name}", "nesterov", use_nesterov=True)
        for name in ("Momentum", "KerasMomentum", "Adam")
    ),
    Step("ResourceApplyAdagradV2", "slots_kept", update_slots=False),
    Step("ResourceApplyAdam", "half", dtype=np.float16),
    Step("ResourceApplyAdam", "complex", dtype=np.complex64),
    Step("ResourceApplyRMSProp", "scalar", dtype=np.float64, shape=()),
    Step("ResourceApplyFtrlV2", "scaled", multiply_linear_by_lr=True, lr_power=f32(-0.3)),
    Step("ResourceApplyProximalGradientDescent", "no_l1", l1=f32(0)),
    Step("ResourceSparseApplyFtrl", "vector", shape=(5,), multiply_linear_by_lr=True),
    Step("ResourceSparseApplyAdagradDA", "vector", shape=(5,), indices=i64([1, 1, 1, 4])),
    *(
        Step(f"Resource{form}{name}", "not_finite", shape=(3, 3), indices=i32([0, 1, 0]), grad=WILD)
        for form in ("Apply", "SparseApply")
        for name in ("Ftrl", "RMSProp")
    ),
    Step("ResourceSparseApplyMomentum", "nothing", indices=i32([])),
    Step("ResourceSparseApplyAdagrad", "index", indices=i32([5]), error=True),
    Step("ResourceSparseApplyFtrl", "power", lr_power=f32(1), error=True),
    Step("ResourceApplyProximalAdagrad", "rate", lr=f32(0), error=True),
    Step("ResourceApplyAdam", "shape", grad=normal(3), error=True),
    Step("ApplyMomentum", "vector_rate", lr=f32([1, 2, 3]), error=True),
]

CASES = [*INDEXED, *OPTIMIZERS]
