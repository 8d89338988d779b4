import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, f32, i32, integers, normal
from tensorflow.core.util.quantization import uniform_quant_ops_attr_pb2

X = 3 * normal(4, 5, 3)
GRADIENTS = normal(4, 5, 3, seed=1)
LOWS, HIGHS = f32([-1, 0, 0.5]), f32([2.1, 0, 4])
STORAGE = {tf.qint8: "int8", tf.quint8: "uint8", tf.qint16: "int16", tf.quint16: "uint16"}
STORAGE[tf.qint32] = "int32"


def quantized(op, label, types=(), error=False, known_rank=False, **arguments):
    """A case whose inputs named in `types`, and whose results, travel as plain integers."""
    fed = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}

    def build(*placeholders):
        given = dict(zip(fed, placeholders))
        given |= {name: tf.bitcast(given[name], dtype) for name, dtype in dict(types).items()}
        results = tf.nest.flatten(getattr(tf.raw_ops, op)(**arguments | given))
        return [tf.bitcast(x, STORAGE[x.dtype]) if x.dtype.is_quantized else x for x in results]

    return Program(op, label, build, [tuple(fed.values())], error=error, known_rank=known_rank)


def levels(dtype, *shape):
    return integers(-(2**31), 2**31, *shape, dtype=STORAGE[dtype])


def affine(prefix, channels=None, axis=-1, scale=0.05, bits=8):
    """The inputs and attrs that describe one tensor of a Uniform op."""
    shape = () if channels is None else (channels,)
    return {
        f"{prefix}scales": f32(scale * (1 + abs(normal(*shape, seed=len(prefix))))),
        f"{prefix}zero_points": integers(-9, 9, *shape, seed=len(prefix)),
        f"{prefix}quantization_axis": axis,
        f"{prefix}quantization_min_val": -(2 ** (bits - 1)),
        f"{prefix}quantization_max_val": 2 ** (bits - 1) - 1,
    }


ARGS, VARS = "FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars"
CHANNELS = "FakeQuantWithMinMaxVarsPerChannel"

FAKE = [
    Case(ARGS, "default", inputs=X),
    Case(ARGS, "narrow", inputs=X, min=-0.1, max=3.3, num_bits=4, narrow_range=True),
    Case(ARGS, "ties", inputs=np.arange(-4, 9, 0.125, np.float32), min=0, max=63.75),
    Refused(ARGS, "empty_range", inputs=X, min=1, max=1),
    Refused(ARGS, "one_bit", inputs=X, num_bits=1),
    Case(f"{ARGS}Gradient", "clips", gradients=GRADIENTS, inputs=X, min=-1, max=2),
    Case(VARS, "excludes_zero", inputs=X, min=f32(0.5), max=f32(4), num_bits=7),
    Case(VARS, "unset", inputs=X, min=f32(0), max=f32(0)),
    Refused(VARS, "vectors", inputs=X, min=LOWS, max=HIGHS),
    Case(f"{VARS}Gradient", "clips", gradients=GRADIENTS, inputs=X, min=f32(-1), max=f32(2)),
    Case(f"{VARS}Gradient", "unset", gradients=GRADIENTS, inputs=X, min=f32(0), max=f32(0)),
    Case(CHANNELS, "narrow", inputs=X, min=LOWS, max=HIGHS, narrow_range=True),
    Refused(CHANNELS, "too_few", inputs=X, min=LOWS[:2], max=HIGHS[:2]),
    Case(f"{CHANNELS}Gradient", "clips", gradients=GRADIENTS, inputs=X, min=LOWS, max=HIGHS),
]

RANGE = {"input_min": f32(-1), "input_max": f32(2.1)}
RANGES = {"input_min": LOWS, "input_max": HIGHS}
V1, V2, V3, V4 = (f"QuantizeAndDequantize{version}" for version in ("", "V2", "V3", "V4"))
OLD = {"producer": 21}

ROUND_TRIPS = [
    Case(V1, "measured", input=X, options=OLD),
    Case(V1, "given", input=X, range_given=True, input_min=-1, input_max=2, options=OLD),
    Case(V2, "measured", input=X, **RANGE),
    Case(V2, "zeros", input=0 * X, **RANGE),
    Case(V2, "unsigned", input=X, **RANGE, range_given=True, signed_input=False, num_bits=4),
    Case(
        V2,
        "half_up",
        input=np.arange(-9, 9, 0.5),
        input_min=np.float64(-128),
        input_max=np.float64(127),
        range_given=True,
        round_mode="HALF_UP",
    ),
    Refused(V2, "crossed", input=X, input_min=f32(1), input_max=f32(0), range_given=True),
    Case(V3, "narrow", input=X, **RANGE, num_bits=i32(5), narrow_range=True),
    Refused(V3, "no_bits", input=X, **RANGE, num_bits=i32(0)),
    Case(V3, "given_by_channel", input=X, **RANGES, num_bits=8, axis=2),
    Case(V4, "measured_by_row", input=X, input_min=normal(5), input_max=normal(5), axis=1),
    Case(
        V4,
        "double",
        input=X.astype(float),
        input_min=np.float64(-2),
        input_max=np.float64(3),
        range_given=True,
    ),
    Case(f"{V4}Grad", "whole", gradients=GRADIENTS, input=X, **RANGE),
    Case(f"{V4}Grad", "by_channel", gradients=GRADIENTS, input=X, **RANGES, axis=2),
]

BOUNDS = {"min_range": f32(-2.2), "max_range": f32(5)}
BY_CHANNEL = {"min_range": LOWS, "max_range": HIGHS, "axis": 2}

RANGED = [
    *(
        case
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")
        for dtype in (tf.quint8, tf.qint16)
        for label in [f"{mode}_{dtype.name}"]
        for case in (
            quantized("QuantizeV2", label, input=X, **BOUNDS, T=dtype, mode=mode),
            quantized(
                "Dequantize",
                label,
                {"input": dtype},
                input=levels(dtype, 4, 9),
                **BOUNDS,
                mode=mode,
            ),
        )
    ),
    quantized("QuantizeV2", "by_channel", input=X, **BY_CHANNEL, T=tf.qint8),
    quantized(
        "QuantizeV2",
        "narrow_by_channel",
        input=X,
        **BY_CHANNEL,
        T=tf.qint8,
        mode="SCALED",
        narrow_range=True,
        round_mode="HALF_TO_EVEN",
    ),
    quantized(
        "QuantizeV2", "crossed", error=True, input=X, min_range=f32(1), max_range=f32(0), T=tf.qint8
    ),
    quantized(
        "Dequantize",
        "narrow_by_channel",
        {"input": tf.qint8},
        known_rank=True,
        input=levels(tf.qint8, 2, 4, 3),
        **BY_CHANNEL,
        mode="SCALED",
        narrow_range=True,
    ),
    quantized("Dequantize", "qint32", {"input": tf.qint32}, input=levels(tf.qint32, 9), **BOUNDS),
    quantized(
        "Dequantize",
        "bfloat16",
        {"input": tf.qint8},
        input=levels(tf.qint8, 9),
        **BOUNDS,
        dtype=tf.bfloat16,
    ),
]

SMALL = integers(-999, 999, 4, 3)
BYTES = {"lhs": tf.qint8, "rhs": tf.qint8}
WORDS = {"lhs": tf.qint32, "rhs": tf.qint32}
MATRICES = {"lhs": levels(tf.qint8, 4, 5), "rhs": levels(tf.qint8, 5, 3), "Tout": tf.qint32}
CHANNELS_LAST = uniform_quant_ops_attr_pb2.UniformQuantizedConvolutionDimensionNumbersAttr(
    input_feature_dimension=3,
    input_spatial_dimensions=[1, 2],
    kernel_input_feature_dimension=2,
    kernel_output_feature_dimension=3,
    kernel_spatial_dimensions=[0, 1],
    output_feature_dimension=3,
    output_spatial_dimensions=[1, 2],
).SerializeToString()

# The shapes of the input and the kernel, the kernel's axis of outputs, and attrs.
CONVOLUTIONS = {
    "channels_last": (
        (2, 7, 8, 5),
        (3, 2, 5, 6),
        3,
        {"padding": "SAME", "window_strides": [2, 1], "dimension_numbers": CHANNELS_LAST},
    ),
    "dilated_groups": (
        (3, 4, 9),
        (6, 2, 2),
        0,
        {
            "padding": "EXPLICIT",
            "explicit_padding": [1, 2],
            "lhs_dilation": [2],
            "rhs_dilation": [3],
            "feature_group_count": 2,
        },
    ),
    "batch_groups": ((4, 3, 5), (6, 3, 2), 0, {"padding": "VALID", "batch_group_count": 2}),
}

UNIFORM = [
    quantized("UniformQuantize", "whole", input=X, **affine(""), Tout=tf.qint8),
    quantized("UniformQuantize", "by_row", input=X, **affine("", 5, 1, bits=32), Tout=tf.qint32),
    quantized(
        "UniformQuantize",
        "negative_scale",
        input=X,
        **affine("", scale=-1),
        Tout=tf.qint8,
    ),
    quantized(
        "UniformDequantize",
        "whole",
        {"input": tf.qint8},
        input=levels(tf.qint8, 9),
        **affine(""),
        Tout=tf.float32,
    ),
    quantized(
        "UniformDequantize",
        "by_row",
        {"input": tf.qint32},
        input=SMALL,
        **affine("", 4, 0),
        Tout=tf.float32,
    ),
    quantized(
        "UniformDequantize",
        "too_few_scales",
        {"input": tf.qint32},
        error=True,
        input=SMALL,
        **affine("", 3, 0),
        Tout=tf.float32,
    ),
    quantized(
        "UniformRequantize",
        "narrower",
        {"input": tf.qint32},
        input=SMALL,
        **affine("input_", 3, 1),
        **affine("output_", scale=0.3),
        Tout=tf.qint8,
    ),
    quantized(
        "UniformRequantize",
        "by_row",
        {"input": tf.qint8},
        input=levels(tf.qint8, 4, 3),
        **affine("input_"),
        **affine("output_", 4, 0),
        Tout=tf.qint8,
    ),
    quantized(
        "UniformQuantizedAdd",
        "whole",
        WORDS,
        lhs=SMALL,
        rhs=SMALL[0],
        **affine("lhs_"),
        **affine("rhs_", scale=0.2),
        **affine("output_", bits=12),
    ),
    quantized(
        "UniformQuantizedAdd",
        "by_column",
        WORDS,
        lhs=SMALL[0],
        rhs=SMALL,
        **affine("lhs_", 3, 0),
        **affine("rhs_", 3, 1),
        **affine("output_", 3, 1, bits=32),
    ),
    *(
        quantized(
            "UniformQuantizedClipByValue",
            label,
            dict.fromkeys(["operand", "min", "max"], tf.qint32),
            operand=SMALL,
            min=low,
            max=np.asarray(low + 500),
            **described,
        )
        for label, low, described in (
            ("whole", i32(-99), affine("")),
            ("by_row", i32([-500, 0, 7, 99]), affine("", 4, 0)),
        )
    ),
    quantized(
        "UniformQuantizedDot",
        "whole",
        BYTES,
        **MATRICES,
        **affine("lhs_"),
        **affine("rhs_"),
        **affine("output_", bits=10),
    ),
    quantized(
        "UniformQuantizedDot",
        "by_column",
        BYTES,
        **MATRICES,
        **affine("lhs_"),
        **affine("rhs_", 3, 1),
        **affine("output_", 3, 1, bits=32),
    ),
    quantized(
        "UniformQuantizedDotHybrid",
        "by_column",
        {"rhs": tf.qint8},
        lhs=normal(4, 5) * f32([[1], [0], [9], [-1]]),
        rhs=MATRICES["rhs"],
        **affine("rhs_", 3, 1),
        Tout=tf.float32,
    ),
    *(
        case
        for label, (lhs, rhs, axis, attrs) in CONVOLUTIONS.items()
        for kernel in [{"rhs": levels(tf.qint8, *rhs), **affine("rhs_", 6, axis), **attrs}]
        for case in (
            quantized(
                "UniformQuantizedConvolution",
                label,
                BYTES,
                lhs=levels(tf.qint8, *lhs),
                **kernel,
                **affine("lhs_"),
                **affine("output_", bits=32),
                Tout=tf.qint32,
            ),
            quantized(
                "UniformQuantizedConvolutionHybrid",
                label,
                {"rhs": tf.qint8},
                lhs=normal(*lhs),
                **kernel,
                Tout=tf.float32,
            ),
        )
    ),
]

CASES = [*FAKE, *ROUND_TRIPS, *RANGED, *UNIFORM]
