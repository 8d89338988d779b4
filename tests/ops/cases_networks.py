import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, const, f32, i32, i64, integers, normal, strings

raw = tf.raw_ops
BF16 = tf.bfloat16.as_numpy_dtype
X = normal(2, 7, 6, 4)
VOLUME = normal(2, 5, 4, 6, 3)
ONES = [1, 1, 1, 1]
UNEVEN = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 1, 0, 1, 0, 0]}


def by_xla(ops, label, build, *inputs):
    """For forms that TensorFlow's own CPU kernels lack, such as channels first."""
    return Program(ops, label, tf.function(build, jit_compile=True), [inputs], resize=False)


def with_gradients(layer):
    """The layer's result and the gradients of all its inputs."""

    def build(*inputs):
        result = tf.nest.flatten(layer(*inputs))[0]
        return result, tf.gradients(result, list(inputs), grad_ys=result)

    return build


def conv(label, x, filters, strides=ONES, padding="SAME", op="Conv2D", case=Case, **attrs):
    return case(op, label, input=x, filter=filters, strides=strides, padding=padding, **attrs)


CONV_2D = "Conv2DBackpropInput Conv2DBackpropFilter Conv2D"
CONV_3D = "Conv3DBackpropInputV2 Conv3DBackpropFilterV2 Conv3D"
DEPTHWISE = (
    "DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNative"
)


def trained(ops, label, x, filters, xla=False, **attrs):
    forward = getattr(raw, ops.split()[-1])
    build = with_gradients(lambda x, w: forward(input=x, filter=w, **attrs))
    return (
        by_xla(ops, label, build, x, filters) if xla else Program(ops, label, build, [(x, filters)])
    )


def transposed(label, size, stride, padding):
    """An infinity must reach only the outputs that its window covers."""
    count = -(-9 // stride) if padding == "SAME" else (9 - size) // stride + 1
    gradient = normal(2, count, count, 3)
    gradient[0, 1, 1, 0] = np.inf
    return Case(
        "Conv2DBackpropInput",
        label,
        input_sizes=[2, 9, 9, 2],
        filter=normal(size, size, 2, 3),
        out_backprop=gradient,
        strides=[1, stride, stride, 1],
        padding=padding,
    )


def with_infinite_weight(label, size, stride, padding, given=np.asarray):
    """It must reach only the outputs that a cell of the gradient carries it to."""
    count = -(-9 // stride) if padding == "SAME" else (9 - size) // stride + 1
    filters = normal(size, size, 2, 3)
    filters[0, 0, 1, 2], filters[-1, -1, 0, 0] = np.inf, np.nan
    return Case(
        "Conv2DBackpropInput",
        f"infinite_weight_{label}",
        input_sizes=[2, 9, 9, 2],
        filter=given(filters),
        out_backprop=normal(2, count, count, 3),
        strides=[1, stride, stride, 1],
        padding=padding,
    )


def old_3d_gradient(op):
    def build(x, filters, gradient):
        attrs = {"strides": [1, 2, 1, 2, 1], "padding": "SAME"}
        return getattr(raw, op)(input=x, filter=filters, out_backprop=gradient, **attrs)

    call = VOLUME, normal(3, 2, 2, 3, 2), normal(2, 3, 4, 3, 2)
    return Program(op, "retired", build, [call], producer=9)


def fused(steps, *arguments):
    def build(x, filters, *arguments):
        value, listed = tf.compat.v1.AttrValue, tf.compat.v1.AttrValue.ListValue
        attrs = {
            "T": value(type=tf.float32.as_datatype_enum),
            "TArgs": value(list=listed(type=[tf.float32.as_datatype_enum] * len(arguments))),
            "num_host_args": value(i=0),
            "num_args": value(i=len(arguments)),
            "strides": value(list=listed(i=[1, 2, 1, 1])),
            "padding": value(s=b"SAME"),
            "fused_ops": value(list=listed(s=steps.encode().split())),
        }
        inputs = [x, filters, *arguments]
        return x.graph.create_op("_FusedConv2D", inputs, name="fused", attrs=attrs).outputs

    return Program("_FusedConv2D", steps, build, [(X * 3, normal(3, 3, 4, 5), *arguments)])


CONVOLUTIONS = [
    conv("same_strided", X, normal(3, 2, 4, 5), [1, 2, 3, 1]),
    conv("valid_dilated", X, normal(3, 2, 4, 17), padding="VALID", dilations=[1, 2, 3, 1]),
    conv("explicit", X.astype(np.float64), normal(3, 3, 4, 2, dtype=np.float64), **UNEVEN),
    conv("groups", X, normal(3, 3, 2, 6)),
    conv("half", X.astype(np.float16), normal(1, 1, 4, 3, dtype=np.float16)),
    conv("int32", integers(-9, 9, 1, 4, 4, 2), integers(-9, 9, 2, 2, 2, 3)),
    conv("no_batch", X[:0], normal(3, 3, 4, 2)),
    conv("window_just_too_large", X, normal(8, 1, 4, 2), padding="VALID"),
    conv("window_too_large", X, normal(9, 1, 4, 2), padding="VALID", case=Refused),
    conv("wrong_depth", X, normal(3, 3, 3, 2), case=Refused),
    conv("batch_stride", X, normal(3, 3, 4, 2), [2, 1, 1, 1], case=Refused),
    conv("multiplier", X, normal(3, 3, 4, 2), [1, 2, 2, 1], op="DepthwiseConv2dNative"),
    conv("wrong_depth", X, normal(3, 3, 2, 2), op="DepthwiseConv2dNative", case=Refused),
    conv("volume", VOLUME, normal(2, 3, 1, 3, 4), [1, 2, 1, 2, 1], op="Conv"),
    conv("two_batch_axes", VOLUME, normal(2, 3, 3, 4), op="Conv", batch_dims=2),
    conv("wrong_depth", X, normal(3, 3, 2, 2), op="Conv", case=Refused),
    trained(CONV_2D, "unstrided", X, normal(3, 3, 4, 5), strides=ONES, padding="SAME"),
    trained(CONV_2D, "strided", X, normal(3, 4, 4, 5), strides=[1, 2, 2, 1], padding="SAME"),
    trained(CONV_2D, "gaps", X, normal(2, 1, 4, 3), strides=[1, 3, 2, 1], padding="VALID"),
    trained(CONV_2D, "explicit", X, normal(2, 3, 4, 3), strides=[1, 1, 2, 1], **UNEVEN),
    trained(
        CONV_2D,
        "channels_first_dilated_groups",
        normal(2, 4, 9, 8),
        normal(3, 2, 2, 6),
        xla=True,
        strides=[1, 1, 2, 1],
        dilations=[1, 1, 2, 3],
        padding="SAME",
        data_format="NCHW",
    ),
    trained(DEPTHWISE, "strided", X, normal(3, 2, 4, 2), strides=[1, 2, 2, 1], padding="SAME"),
    trained(DEPTHWISE, "explicit", X, normal(3, 3, 4, 1), strides=ONES, **UNEVEN),
    trained(
        CONV_3D, "same", VOLUME, normal(3, 2, 2, 3, 4), strides=[1, 2, 1, 2, 1], padding="SAME"
    ),
    trained(
        CONV_3D,
        "channels_first_dilated",
        VOLUME,
        normal(2, 2, 2, 5, 3),
        xla=True,
        strides=[1] * 5,
        dilations=[1, 1, 1, 2, 1],
        padding="VALID",
        data_format="NCDHW",
    ),
    *(
        case(
            "Conv2DBackpropInput",
            label,
            input_sizes=i32(shape),
            filter=normal(2, 2, 3, 4),
            out_backprop=X,
            strides=[1, 2, 2, 1],
            padding="SAME",
        )
        for case, label, shape in [(Case, "two_sizes", [14, 11]), (Refused, "misfit", [2, 9, 9, 3])]
    ),
    transposed("uneven_phases", 3, 2, "SAME"),
    transposed("runs_of_phases", 5, 3, "VALID"),
    transposed("phases_without_taps", 2, 3, "SAME"),
    trained(
        CONV_2D,
        "dilation_shares_a_factor",
        normal(1, 13, 9, 2),
        normal(3, 3, 2, 3),
        xla=True,
        strides=[1, 4, 2, 1],
        dilations=[1, 2, 3, 1],
        padding="SAME",
    ),
    with_infinite_weight("same", 3, 1, "SAME"),
    with_infinite_weight("strided", 4, 2, "VALID", const),
    with_infinite_weight("uncovered_edge", 2, 2, "VALID"),
    old_3d_gradient("Conv3DBackpropInput"),
    old_3d_gradient("Conv3DBackpropFilter"),
    *(fused(f"BiasAdd {last}", normal(5)) for last in ("Relu6", "Elu", "LeakyRelu")),
    fused("FusedBatchNorm Relu", *normal(3, 5), normal(5) ** 2),
    # One image each: from the second on, TensorFlow's kernel disagrees with its own unfused ops.
    conv(
        "reflect",
        X[:1],
        normal(3, 3, 4, 2),
        op="FusedPadConv2D",
        paddings=const(i32([[0, 0], [1, 2], [2, 1], [0, 0]])),
        mode="REFLECT",
    ),
    conv(
        "symmetric",
        X[:1],
        normal(3, 3, 4, 2),
        padding="VALID",
        op="FusedResizeAndPadConv2D",
        size=i32([9, 10]),
        paddings=const(i32([[0, 0], [1, 1], [2, 0], [0, 0]])),
        mode="SYMMETRIC",
    ),
]

POOL = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
APART = {"ksize": [1, 1, 3, 1], "strides": [1, 1, 3, 1], "padding": "VALID"}
POOL_3D = {"ksize": [1, 3, 2, 2, 1], "strides": [1, 2, 1, 3, 1], "padding": "SAME"}
FIRST = {"ksize": [1, 1, 3, 2], "strides": [1, 1, 2, 2], "padding": "SAME", "data_format": "NCHW"}
NAN, INF = np.nan, np.inf
ODD = f32([1, NAN, 3, NAN, 1, 2, NAN, NAN, NAN, -INF, -INF, -INF]).reshape(1, 1, 12, 1)
TIES = integers(0, 3, 2, 7, 6, 4).astype(np.float32)


def pooled(ops, label, x, **attrs):
    """The last of `ops` is the pool, and the others come from differentiating it."""
    shape = x.shape

    def build(x):
        names = ops.split()
        if "FractionalAvg" in ops:
            x.set_shape(shape)  # which TensorFlow needs to build the gradient
        is_value = names[-1] == "AvgPool" or "Fractional" in ops
        result = getattr(raw, names[-1])(**{"value" if is_value else "input": x}, **attrs)
        y = tf.nest.flatten(result)[0]
        seed = tf.identity(y)
        [dx] = tf.gradients(y, x, grad_ys=seed)
        return result, dx, tf.gradients(dx, seed, grad_ys=dx) if len(names) == 3 else None

    return Program(ops, label, build, [(x,)], resize="FractionalAvg" not in ops)


def dilated(label, x, filters, **attrs):
    build = with_gradients(lambda x, w: raw.Dilation2D(input=x, filter=w, **attrs))
    ops = "Dilation2D Dilation2DBackpropInput Dilation2DBackpropFilter"
    return Program(ops, label, build, [(x, filters)])


POOLS = [
    pooled("MaxPoolGradGrad MaxPoolGrad MaxPool", "same", X, **POOL),
    pooled("MaxPoolGradGrad MaxPoolGrad MaxPool", "ties", TIES, **POOL),
    pooled("MaxPoolGradGradV2 MaxPoolGradV2 MaxPoolV2", "valid", X, **APART),
    pooled("MaxPool3DGradGrad MaxPool3DGrad MaxPool3D", "ties", VOLUME.round(), **POOL_3D),
    pooled("MaxPoolGradWithArgmax MaxPoolWithArgmax", "ties", TIES, **POOL),
    pooled(
        "MaxPoolGradWithArgmax MaxPoolWithArgmax", "batch", X, **POOL, include_batch_in_index=True
    ),
    pooled("AvgPoolGrad AvgPool", "same", X, **POOL),
    pooled("AvgPoolGrad AvgPool", "leftover", normal(2, 3, 8, 2, dtype=np.float64), **APART),
    pooled("AvgPool3DGrad AvgPool3D", "same", VOLUME, **POOL_3D),
    by_xla("MaxPoolGrad", "first", with_gradients(lambda x: raw.MaxPool(input=x, **FIRST)), X),
    by_xla("AvgPoolGrad", "first", with_gradients(lambda x: raw.AvgPool(value=x, **FIRST)), X),
    Case("MaxPool", "not_finite", input=ODD, **APART),
    Case("MaxPoolWithArgmax", "not_finite", input=ODD, **APART),
    Case("MaxPool", "explicit", input=integers(-99, 0, 2, 5, 5, 3, dtype=np.int8), **POOL | UNEVEN),
    Case("MaxPool", "bfloat16", input=X.astype(BF16), **POOL),
    Case("MaxPool", "channels", input=X, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID"),
    Refused("MaxPool", "batch", input=X, **POOL | {"ksize": [2, 1, 1, 1]}),
    Refused("MaxPool", "rank", input=X[0], **POOL),
    Case("AvgPool", "half", value=X.astype(np.float16), **APART),
    Case("AvgPool", "no_batch", value=X[:0], **POOL),
    Refused("AvgPool", "channels", value=X, **POOL | {"ksize": [1, 1, 1, 2]}),
    Refused("AvgPoolGrad", "misfit", orig_input_shape=i32([2, 3, 3, 4]), grad=X, **POOL),
    dilated("same", X, normal(3, 2, 4), strides=[1, 2, 1, 1], rates=[1, 1, 2, 1], padding="SAME"),
    dilated("ties", TIES, np.zeros((2, 2, 4), "f4"), strides=ONES, rates=ONES, padding="VALID"),
    *(
        pooled(
            f"Fractional{kind}PoolGrad Fractional{kind}Pool",
            f"pseudo_random_{flag}",
            normal(2, 13, 11, 3),
            pooling_ratio=[1, 1.44, 2.5, 1],
            pseudo_random=flag,
            overlapping=flag,
            deterministic=True,
            seed=3,
        )
        for kind in ("Max", "Avg")
        for flag in (False, True)
    ),
]

STATISTICS = {"mean": normal(4, seed=1), "variance": normal(4, seed=2) ** 2}
AFFINE = {"scale": normal(4, seed=3), "offset": normal(4, seed=4)}


def batch_norm(version, label, x, **attrs):
    def build(x, scale, offset):
        op = getattr(raw, f"FusedBatchNorm{version}")
        y, *statistics = op(x=x, scale=scale, offset=offset, **STATISTICS, **attrs)
        return (
            y,
            statistics[: 4 if attrs.get("is_training", True) else 2],
            tf.gradients(y, [x, scale, offset], grad_ys=x * x),
        )

    ops = f"FusedBatchNorm{version} FusedBatchNormGrad{version}"
    return Program(ops, label, build, [(x, *AFFINE.values())])


def normalized(label, x, **attrs):
    """Without the reserve outputs, which TensorFlow leaves unset in these cases."""

    def build(x):
        return raw.FusedBatchNormV3(x=x, **AFFINE, **STATISTICS, **attrs)[:3]

    return Program("FusedBatchNormV3", label, build, [(x,)])


def global_batch_norm(scaled):
    def build(x):
        attrs = {"variance_epsilon": 0.01, "scale_after_normalization": scaled}
        given = {"t": x, "m": STATISTICS["mean"], "v": STATISTICS["variance"], "gamma": normal(4)}
        y = raw.BatchNormWithGlobalNormalization(**given, beta=AFFINE["offset"], **attrs)
        return y, raw.BatchNormWithGlobalNormalizationGrad(**given, backprop=y, **attrs)

    ops = "BatchNormWithGlobalNormalization BatchNormWithGlobalNormalizationGrad"
    return Program(ops, f"scaled_{scaled}", build, [(X,)], producer=8)


def response_norm(**attrs):
    build = with_gradients(lambda x: raw.LRN(input=x, **attrs))
    return Program("LRN LRNGrad", f"beta_{attrs['beta']}", build, [(normal(2, 3, 3, 9),)])


NORMALIZATIONS = [
    batch_norm("", "training", X),
    batch_norm("V2", "inference", X, is_training=False, epsilon=0.01),
    batch_norm("V3", "running", normal(2, 4, 3, 5), data_format="NCHW", exponential_avg_factor=0.1),
    batch_norm("V3", "volume", normal(2, 3, 3, 5, 4), data_format="NDHWC", is_training=False),
    normalized("half", X.astype(np.float16), is_training=False),
    Case("FusedBatchNormV3", "no_statistics", x=X, **AFFINE, mean=f32([]), variance=f32([])),
    normalized("no_batch", X[:0]),
    Refused("FusedBatchNormV3", "wrong_depth", x=X[..., :3], **AFFINE, **STATISTICS),
    global_batch_norm(True),
    global_batch_norm(False),
    response_norm(depth_radius=2, bias=2.0, alpha=0.1, beta=0.75),
    response_norm(depth_radius=20, beta=0.5),
    response_norm(depth_radius=0, beta=1.3),
    Refused("LRN", "rank", input=X[0]),
]


def blocks(op, label, x, block, margins, case=Case):
    name = "paddings" if op.startswith("Space") else "crops"
    return case(op, label, input=x, block_shape=const(i32(block)), **{name: i64(margins)})


PATCHES = {"ksizes": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "rates": [1, 1, 2, 1]}

BLOCKS = [
    Case("DepthToSpace", "plain", input=normal(2, 3, 4, 18), block_size=3),
    Case("DepthToSpace", "strings", input=strings([[[list("abcdefgh")]]]), block_size=2),
    Refused("DepthToSpace", "indivisible", input=X, block_size=3),
    Case("SpaceToDepth", "plain", input=integers(0, 99, 3, 4, 6, 5, dtype=np.uint8), block_size=2),
    Refused("SpaceToDepth", "indivisible", input=X, block_size=2),
    by_xla(
        "SpaceToDepth DepthToSpace",
        "channels_first",
        with_gradients(lambda x: tf.nn.space_to_depth(x, 2, "NCHW")),
        X,
    ),
    blocks("SpaceToBatchND", "padded", X, [2, 3], [[1, 0], [1, 2]]),
    blocks("SpaceToBatchND", "one_axis", X.astype(np.int8), [4], [[0, 1]]),
    blocks("SpaceToBatchND", "indivisible", X, [2], [[0, 0]], Refused),
    blocks("BatchToSpaceND", "cropped", normal(12, 2, 3, 2), [2, 3], [[1, 0], [1, 2]]),
    blocks("BatchToSpaceND", "indivisible", X, [3], [[0, 0]], Refused),
    blocks("BatchToSpaceND", "cropped_too_much", X, [2], [[9, 9]], Refused),
    Case("SpaceToBatch", "padded", input=X, paddings=i32([[0, 1], [2, 0]]), block_size=2),
    Case(
        "BatchToSpace",
        "cropped",
        input=normal(4, 3, 3, 2),
        crops=i32([[0, 1], [2, 0]]),
        block_size=2,
    ),
    Case("ExtractImagePatches", "same", images=X, **PATCHES, padding="SAME"),
    Case("ExtractImagePatches", "valid", images=X.astype(np.complex64), **PATCHES, padding="VALID"),
    Case(
        "ExtractVolumePatches",
        "same",
        input=VOLUME,
        ksizes=POOL_3D["ksize"],
        strides=POOL_3D["strides"],
        padding="SAME",
    ),
]

LSTM = {
    "cs_prev": normal(2, 5, seed=1),
    "h_prev": normal(2, 5, seed=2),
    "w": normal(8, 20) / 2,
    **dict(zip(("wci", "wcf", "wco"), normal(3, 5))),
    "b": normal(20),
}
GATES = "i", "cs", "f", "o", "ci", "co", "h"
GRU = {"h_prev": normal(2, 5), "w_ru": normal(8, 10), "w_c": normal(8, 5)}
GRU |= {"x": normal(2, 3), "b_ru": normal(10), "b_c": normal(5)}


def lstm(op, gradient_op, use_peephole, length=None, **attrs):
    def build(x, *tensors):
        given = {"x": x, **dict(zip(LSTM, tensors)), "use_peephole": use_peephole}
        given |= {} if length is None else {"seq_len_max": length}
        outputs = dict(zip(GATES, getattr(raw, op)(**given, **attrs)))
        cs, h = outputs["cs"], outputs["h"] if length else outputs.pop("h")
        gradients = getattr(raw, gradient_op)(**given, **outputs, cs_grad=h, h_grad=cs)
        # TensorFlow leaves the gates past the length unset.
        return cs, h, [gate[:length] for gate in outputs.values()], gradients

    call = normal(2, 3) if length is None else normal(4, 2, 3), *LSTM.values()
    return Program(f"{op} {gradient_op}", f"peephole_{use_peephole}", build, [call])


RECURRENT = [
    lstm("LSTMBlockCell", "LSTMBlockCellGrad", True, cell_clip=0.5),
    lstm("LSTMBlockCell", "LSTMBlockCellGrad", False, forget_bias=0.0, cell_clip=-1.0),
    lstm("BlockLSTM", "BlockLSTMGrad", True, 3),
    lstm("BlockLSTM", "BlockLSTMGrad", False, 4, cell_clip=0.5),
    lstm("BlockLSTMV2", "BlockLSTMGradV2", True, 4),
    Refused("LSTMBlockCell", "misfit", x=normal(2, 4), **LSTM),
    Case("GRUBlockCell", "plain", **GRU),
    Refused("GRUBlockCell", "misfit", **GRU | {"x": normal(3, 3)}),
    Case("GRUBlockCellGrad", "plain", **GRU, **dict(zip(("r", "u", "c", "d_h"), normal(4, 2, 5)))),
]

CASES = CONVOLUTIONS + POOLS + NORMALIZATIONS + BLOCKS + RECURRENT
