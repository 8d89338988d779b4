import numpy as np
from op_cases import SPECIAL, Case, Refused, f32, i32, i64, integers, normal

ACTIVATIONS = "Relu Relu6 LeakyRelu Elu Selu Softplus Softsign"
GRADIENTS = {
    **dict.fromkeys(["ReluGrad", "Relu6Grad", "LeakyReluGrad"], "features"),
    **dict.fromkeys(["SoftplusGrad", "SoftsignGrad"], "features"),
    **dict.fromkeys(["EluGrad", "SeluGrad"], "outputs"),
}
MASKED = f32([[1, -np.inf, 2], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1], [1e4, -1e4, 0]])
DENSE, SPARSE = "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"

CASES = [
    *(
        case
        for op in ACTIVATIONS.split()
        for case in (
            Case(op, "vector_tail", features=4 * normal(3, 17)),
            Case(op, "half", features=normal(5, dtype=np.float16)),
            Case(op, "special", features=SPECIAL),
        )
    ),
    Case("Relu", "empty", features=normal(0, 4)),
    Case("Relu", "int8", features=integers(-9, 9, 7, dtype=np.int8)),
    Case("Relu6", "int64", features=integers(-9, 9, 7, dtype=np.int64)),
    Case("LeakyRelu", "steep", features=normal(7, dtype=np.float64), alpha=3.0),
    *(
        case
        for op, name in GRADIENTS.items()
        for case in (
            Case(op, "matrix", gradients=normal(3, 17, seed=1), **{name: 4 * normal(3, 17)}),
            Case(op, "special", gradients=normal(14), **{name: SPECIAL}),
            Refused(op, "shapes_differ", gradients=normal(3), **{name: normal(1, 3)}),
        )
    ),
    Case("ReluGrad", "infinite_gradient", gradients=SPECIAL, features=-np.ones(14, np.float32)),
    *(
        case
        for op in ("Softmax", "LogSoftmax")
        for case in (
            Case(op, "rank_3", logits=5 * normal(2, 3, 19)),
            Case(op, "half_vector", logits=normal(9, dtype=np.float16)),
            Case(op, "masked", logits=MASKED),
            Case(op, "no_classes", logits=normal(2, 0)),
            Refused(op, "scalar", logits=f32(1)),
        )
    ),
    Case(DENSE, "soft_labels", features=normal(4, 7), labels=abs(normal(4, 7, seed=1))),
    Case(DENSE, "broadcast", features=normal(4, 7), labels=abs(normal(7))),
    Case(DENSE, "masked", features=MASKED, labels=f32([[1, 0, 0]])),
    Refused(DENSE, "rank_3", features=normal(2, 4, 7), labels=normal(2, 4, 7)),
    Case(SPARSE, "int64", features=normal(4, 7), labels=i64([0, 6, 3, 3])),
    Case(SPARSE, "half", features=normal(2, 7, dtype=np.float16), labels=i32([1, 5])),
    Case(SPARSE, "masked", features=MASKED, labels=i32([0, 0, 1, 1, 1])),
    Case(SPARSE, "no_rows", features=normal(0, 7), labels=i32([])),
    Refused(SPARSE, "label_too_large", features=normal(2, 3), labels=i32([0, 3])),
    Refused(SPARSE, "negative_label", features=normal(2, 3), labels=i32([-1, 0])),
    Refused(SPARSE, "batches_differ", features=normal(2, 3), labels=i32([0])),
]
