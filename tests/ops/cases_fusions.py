"""Ops that TensorFlow's optimiser or its GPU build leaves in graphs, against their plain forms."""

import numpy as np
import tensorflow as tf
from op_cases import Program, i32, i64, integers, normal
from tensorflow.python.framework import op_def_library, op_def_registry

raw = tf.raw_ops
X = normal(2, 7, 6, 4)
WINDOW = {"strides": [1, 2, 2, 1], "padding": "SAME"}
ACTIVATIONS = {
    "GeluApproximate": lambda x: tf.nn.gelu(x, approximate=True),
    "GeluExact": tf.nn.gelu,
    "_FusedHardSwish": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "_MklSwish": tf.nn.silu,
}


def internal(op, **arguments):
    """These have no function in `tf.raw_ops`."""
    attrs = op_def_registry.get(op).attr
    defaults = {attr.name: None for attr in attrs if attr.HasField("default_value")}
    defaults.pop("num_side_inputs", None)  # it follows from the inputs
    return op_def_library.apply_op(op, name="fused", **defaults | arguments)


def fused_matmul(last, finish, *more):
    def build(x, w, *args):
        return internal("_FusedMatMul", a=x, b=w, args=args, fused_ops=["BiasAdd", last])

    def plain(x, w, bias, *more):
        return finish(x @ w + bias, *more)

    call = normal(3, 5), normal(5, 7), normal(7), *more
    return Program("_FusedMatMul", last, build, [call], equivalent=plain)


def fused_convolution(op, x, filters, bias, **attrs):
    def build(x, w, bias):
        steps = ["BiasAdd", "Relu6"]
        return internal(f"_Fused{op}", input=x, filter=w, args=[bias], fused_ops=steps, **attrs)

    def plain(x, w, bias):
        return tf.nn.relu6(getattr(raw, op)(input=x, filter=w, **attrs) + bias)

    return Program(f"_Fused{op}", "relu6", build, [(x, filters, bias)], equivalent=plain)


def batch_norm(is_training, *sides):
    given = dict(zip(("scale", "offset", "mean", "variance"), normal(4, 4) ** 2))
    given["is_training"] = is_training

    def build(x, *sides):
        extra = {"side_input": list(sides), "activation_mode": "Relu"}
        return internal("_FusedBatchNormEx", x=x, **given, **extra)[:3]

    def plain(x, *sides):
        y, mean, variance, *_ = raw.FusedBatchNormV3(x=x, **given)
        return tf.nn.relu(sum(sides, y)), mean, variance

    label = f"training_{is_training}"
    return Program("_FusedBatchNormEx", label, build, [(X + 1, *sides)], equivalent=plain)


def convolution_gradients(x, w, dy):
    given = {"input": x, "filter": w, "out_backprop": dy, **WINDOW}
    return raw.Conv2DBackpropInputV2(**given), raw.Conv2DBackpropFilterV2(**given)


def plain_convolution_gradients(x, w, dy):
    return tf.gradients(raw.Conv2D(input=x, filter=w, **WINDOW), [x, w], dy)


def second_gradient_of_pooling(whole):
    pool = {"ksize": [1, 3, 2, 1], **WINDOW}

    def build(x, gradient):
        attrs = {**pool, "include_batch_in_index": whole}
        _, argmax = raw.MaxPoolWithArgmax(input=x, **attrs)
        return raw.MaxPoolGradGradWithArgmax(input=x, grad=gradient, argmax=argmax, **attrs)

    def plain(x, gradient):
        y = raw.MaxPool(input=x, **pool)
        return raw.MaxPoolGradGrad(orig_input=x, orig_output=y, grad=gradient, **pool)

    call = X, normal(*X.shape, seed=1)
    return Program("MaxPoolGradGradWithArgmax", f"batch_{whole}", build, [call], equivalent=plain)


CTC = {"labels_indices": i64([[0, 0], [0, 1], [1, 0]]), "sequence_length": i32([6, 4])}


def plain_ctc_loss(logits, labels):
    loss, gradient = raw.CTCLoss(inputs=tf.roll(logits, -1, 2), labels_values=labels - 1, **CTC)
    return loss, tf.roll(gradient, 1, 2)


CASES = [
    *(fused_matmul(name, finish) for name, finish in ACTIVATIONS.items()),
    fused_matmul("Add", tf.add, normal(3, 7)),
    fused_convolution("DepthwiseConv2dNative", X, normal(3, 3, 4, 2), normal(8), **WINDOW),
    fused_convolution(
        "Conv3D", X[None], normal(2, 2, 3, 4, 5), normal(5), strides=[1] * 5, padding="VALID"
    ),
    batch_norm(False),
    batch_norm(True, normal(*X.shape, seed=1)),
    Program(
        "Conv2DBackpropInputV2 Conv2DBackpropFilterV2",
        "strided",
        convolution_gradients,
        [(X, normal(3, 3, 4, 5), normal(2, 4, 3, 5))],
        equivalent=plain_convolution_gradients,
    ),
    second_gradient_of_pooling(False),
    second_gradient_of_pooling(True),
    Program(
        "CTCLossV2",
        "blank_first",
        lambda logits, labels: raw.CTCLossV2(inputs=logits, labels_values=labels, **CTC),
        [(normal(6, 2, 4), i32([3, 3, 1]))],
        equivalent=plain_ctc_loss,
    ),
    Program(
        "_TensorToHashBucketFast",
        "signed",
        lambda x: internal("_TensorToHashBucketFast", input=x, num_buckets=1000),
        [(integers(-99, 99, 3, 4, dtype=np.int64),)],
    ),
    Program("_EagerConst", "passes_on", lambda x: internal("_EagerConst", input=x), [(X,)]),
]
