import numpy as np
import tensorflow as tf
from op_cases import Program, f32, i32, integers, normal

QUANTIZED = {"uint8": tf.quint8, "int8": tf.qint8, "int32": tf.qint32}
STORAGE = {quantized: name for name, quantized in QUANTIZED.items()}


class Levels:
    """Fed as plain integers, and given to the op as a quantized type."""

    def __init__(self, *shape, dtype="uint8", seed=0, most=2**31):
        self.array = integers(-most, most, *shape, dtype=dtype, seed=seed)


def case(op, label, options=None, **arguments):
    leaves = tf.nest.flatten(arguments)
    fed = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray | Levels)]

    def build(*placeholders):
        flat = list(leaves)
        for i, x in zip(fed, placeholders):
            flat[i] = tf.bitcast(x, QUANTIZED[x.dtype.name]) if isinstance(flat[i], Levels) else x
        results = getattr(tf.raw_ops, op)(**tf.nest.pack_sequence_as(arguments, flat))
        return [tf.bitcast(x, STORAGE[x.dtype]) if x.dtype.is_quantized else x for x in results]

    call = tuple(getattr(leaves[i], "array", leaves[i]) for i in fed)
    return Program(op, label, build, [call], known_rank=False, **(options or {}))


def span(pattern, low, high):
    return {pattern.format("min"): f32(low), pattern.format("max"): f32(high)}


REFUSED = {"error": True}
XY = span("{}_x", -1.3, 2.9) | span("{}_y", 0.25, 7)
AB = span("{}_a", -1.3, 2.9) | span("{}_b", -6, 0.7)
WORDS = Levels(7, 9, dtype="int32")
WIDE = span("input_{}", -410.5, 410.5)

FEATURES = span("{}_features", -3, 9)
RELU6 = case("QuantizedRelu6", "", features=Levels(40), **FEATURES).build

ARITHMETIC = [
    case("QuantizedMatMul", "plain", a=Levels(5, 37), b=Levels(37, 3), **AB),
    case(
        "QuantizedMatMul",
        "transposed",
        a=Levels(600, 2),
        b=Levels(3, 600),
        transpose_a=True,
        transpose_b=True,
        **AB,
    ),
    case("QuantizedMatMul", "misfit", REFUSED, a=Levels(5, 4), b=Levels(3, 3), **AB),
    *(
        case(op, label, x=Levels(*x), y=Levels(*y, seed=1), **XY)
        for op in ("QuantizedMul", "QuantizedAdd")
        for label, x, y in [("alike", (4, 9), (4, 9)), ("row", (4, 9), (9,)), ("one", (1,), (30,))]
    ),
    case("QuantizedMul", "no_range", REFUSED, x=Levels(3), y=Levels(3), **XY | span("{}_x", 1, 1)),
    *(
        case(
            "QuantizedBiasAdd",
            dtype,
            input=Levels(4, 3, 5, dtype=dtype),
            bias=Levels(5, dtype=dtype),
            out_type=tf.qint32,
            **span("{}_input", -3, 9.1) | span("{}_bias", -0.4, 0.3),
        )
        for dtype in ("uint8", "int8")
    ),
    case("QuantizedRelu", "bytes", features=Levels(40), **FEATURES),
    case("QuantizedRelu6", "bytes", features=Levels(40), **FEATURES),
    case(
        "QuantizedRelu6", "words", features=WORDS, out_type=tf.qint32, **span("{}_features", -9, 9)
    ),
    # TensorFlow has no kernel for it.
    case(
        "QuantizedReluX",
        "six",
        {"equivalent": RELU6},
        features=Levels(40),
        **FEATURES,
        max_value=6.0,
    ),
    case("RequantizationRange", "words", input=WORDS, **WIDE),
    case("QuantizeDownAndShrinkRange", "words", input=WORDS, out_type=tf.quint8, **WIDE),
    *(
        case(
            "Requantize",
            label,
            options,
            input=WORDS,
            out_type=tf.quint8,
            **WIDE | span("requested_output_{}", *wanted),
        )
        for label, wanted, options in [
            ("narrower", (-100, 250.3), None),
            ("point", (0, 0), None),
            ("positive", (1, 2), REFUSED),
        ]
    ),
    case("QuantizedReshape", "bytes", tensor=Levels(4, 6), shape=i32([3, -1]), **WIDE),
    *(
        case(
            "QuantizedConcat",
            dtype,
            concat_dim=1,
            values=[Levels(4, n, dtype=dtype) for n in (9, 2, 7)],
            input_mins=[f32(-2), f32(0.5), f32(-2)],
            input_maxes=[f32(6), f32(3), f32(1.7)],
        )
        for dtype in ("uint8", "int32")
    ),
]

IMAGES = Levels(2, 9, 8, 3)
INPUT = span("{}_input", -1.3, 2.9)


def convolution(label, size, stride, padding, options=None, **changes):
    arguments = {"input": IMAGES, "filter": Levels(*size, 3, 4), "strides": [1, stride, stride, 1]}
    arguments |= INPUT | span("{}_filter", -0.5, 0.4)
    return case("QuantizedConv2D", label, options, padding=padding, **arguments | changes)


def batch_norm(scales):
    arguments = {"t": IMAGES, **span("t_{}", -5, 9)}
    for seed, name in enumerate(("m", "v", "beta", "gamma")):
        arguments |= {name: Levels(3, seed=seed), **span(name + "_{}", 0, 2.5)}
    return case(
        "QuantizedBatchNormWithGlobalNormalization",
        "scaled" if scales else "plain",
        out_type=tf.qint32,
        variance_epsilon=1e-3,
        scale_after_normalization=scales,
        **arguments,
    )


ON_IMAGES = [
    convolution("same", (3, 3), 1, "SAME"),
    convolution("same_strided", (2, 3), 2, "SAME"),
    convolution("valid_strided", (2, 3), 4, "VALID"),
    convolution("sparse_windows", (1, 1), 4, "SAME"),
    convolution("all_positive", (3, 3), 1, "SAME", **span("{}_input", 1, 3)),
    convolution("all_negative", (3, 3), 1, "SAME", **span("{}_input", -3, -1)),
    convolution("uneven_strides", (3, 3), 1, "SAME", REFUSED, strides=[1, 1, 2, 1]),
    *(
        case(
            op,
            padding,
            input=IMAGES,
            ksize=[1, 3, 2, 1],
            strides=[1, 2, 3, 1],
            padding=padding,
            **INPUT,
        )
        for op in ("QuantizedMaxPool", "QuantizedAvgPool")
        for padding in ("SAME", "VALID")
    ),
    batch_norm(True),
    batch_norm(False),
    case("QuantizedInstanceNorm", "measured", x=IMAGES, **span("x_{}", -1, 5)),
    case(
        "QuantizedInstanceNorm",
        "given",
        x=IMAGES,
        output_range_given=True,
        given_y_min=-1,
        given_y_max=1.5,
        **span("x_{}", -1, 5),
    ),
    *(
        case(
            "QuantizedResizeBilinear",
            label,
            images=x,
            size=i32([13, 5]),
            **span("{}", -1, 5),
            **attrs,
        )
        for label, x, attrs in [
            ("bytes", IMAGES, {}),
            ("corners", IMAGES, {"align_corners": True}),
            ("words", Levels(1, 4, 7, 2, dtype="int32", most=2**24), {"half_pixel_centers": True}),
            ("floats", normal(1, 4, 7, 2), {}),
        ]
    ),
]

CASES = ARITHMETIC + ON_IMAGES
