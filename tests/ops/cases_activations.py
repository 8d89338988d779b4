import numpy as np
from op_cases import SPECIAL, Case, normal

CASES = [
    case
    for op in ("Relu", "Softplus")
    for case in (
        Case(op, "vector_tail", features=normal(3, 17)),
        Case(op, "half", features=normal(5, dtype=np.float16)),
        Case(op, "special", features=SPECIAL),
        Case(op, "empty", features=normal(0, 4)),
    )
]
