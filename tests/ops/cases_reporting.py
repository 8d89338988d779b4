"""Assertions, printing and summaries."""

import io
import tempfile

import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, f32, integers, normal, strings
from PIL import Image

v1, raw = tf.compat.v1, tf.raw_ops

YES, NO = np.bool_(True), np.bool_(False)
X = normal(5)


def guarded(x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 10.0, message="too {large}")]):
        return x + 1


def close_in_time(got, want):
    assert got[0].dtype == want[0].dtype
    assert abs(got[0] - want[0]) < 600


def parsed(summary):
    """With pixels in place of each PNG file, whose bytes depend on the encoder."""
    summary = v1.Summary.FromString(summary.item())
    for image in (value.image for value in summary.value if value.HasField("image")):
        image.encoded_image_string = Image.open(io.BytesIO(image.encoded_image_string)).tobytes()
    return summary


def same_summary(got, want):
    assert parsed(got[0]) == parsed(want[0])


def every_kind(x):
    parts = (
        raw.ImageSummary(tag="a", tensor=x),
        raw.AudioSummaryV2(tag="b", tensor=x[0], sample_rate=8000.0),
        raw.TensorSummaryV2(tag="c", tensor=x, serialized_summary_metadata=METADATA),
    )
    return raw.MergeSummary(inputs=parts)


def merged(first, second):
    def build(x):
        parts = (
            raw.ScalarSummary(tags=first, values=x[0]),
            raw.HistogramSummary(tag=second, values=x),
        )
        return raw.MergeSummary(inputs=parts)

    return build


LOGS = tempfile.TemporaryDirectory()  # for TensorFlow's run


def logs(x):
    writer = raw.SummaryWriter(shared_name="writer")
    to, step = {"writer": writer}, tf.constant(0, tf.int64)
    at = {**to, "step": step, "tag": "x"}
    picture, red = tf.reshape(x, [1, 1, -1, 1]), np.uint8([255, 0, 0, 255])
    steps = [
        lambda: raw.CreateSummaryFileWriter(
            **to, logdir=LOGS.name, max_queue=1, flush_millis=1, filename_suffix=""
        ),
        lambda: raw.WriteSummary(**at, tensor=x, summary_metadata=""),
        lambda: raw.WriteScalarSummary(**at, value=x[0]),
        lambda: raw.WriteHistogramSummary(**at, values=x),
        lambda: raw.WriteImageSummary(**at, tensor=picture, bad_color=red),
        lambda: raw.WriteAudioSummary(**at, tensor=x[None], sample_rate=8000.0),
        lambda: raw.WriteGraphSummary(**to, step=step, tensor=""),
        lambda: raw.WriteRawProtoSummary(**to, step=step, tensor=""),
        lambda: raw.FlushSummaryWriter(**to),
        lambda: raw.CloseSummaryWriter(**to),
        lambda: x + 1,
    ]
    done = []
    for make in steps:
        with tf.control_dependencies(done):
            done = [make()]
    return done


METADATA = v1.SummaryMetadata(display_name="name").SerializeToString()
SPOILED = np.where(normal(4, 5, 6, 3, seed=1) > 1.5, np.float32(np.nan), normal(4, 5, 6, 3))
SUMMARY = {"compare": same_summary}
WRITER_OPS = """SummaryWriter CreateSummaryFileWriter WriteSummary WriteScalarSummary
    WriteHistogramSummary WriteImageSummary WriteAudioSummary WriteGraphSummary
    WriteRawProtoSummary FlushSummaryWriter CloseSummaryWriter"""

CASES = [
    Case("Assert", "holds", condition=YES, data=["x is", X, X.astype(np.complex64)]),
    Case("Assert", "holds_with_text", condition=YES, data=[strings(["a"])]),
    Refused("Assert", "fails", condition=NO, data=["{}", X.astype(np.float16), YES], summarize=-1),
    Refused("Assert", "fails_with_text", condition=NO, data=[strings(["a"]), normal(0)]),
    Refused("Assert", "vector", condition=np.array([True, True]), data=[X]),
    Program("Assert", "in_a_branch", guarded, [(X,)]),
    Program("Assert", "fails_in_a_branch", guarded, [(X,), (X + 20,), (X,)], error=True),
    *(
        case
        for op in ("CheckNumerics", "CheckNumericsV2")
        for case in (
            Case(op, "finite", tensor=normal(2, 3, dtype=np.float16), message="x"),
            Case(op, "empty", tensor=normal(0), message="x"),
            Refused(op, "nan", tensor=f32([1, np.nan, 2]), message="{x}"),
            Refused(op, "infinite", tensor=np.float64(-np.inf), message="x"),
        )
    ),
    Case("Print", "passes_on", input=X, data=[X, "text"], message="x: ", first_n=1),
    Case("PrintV2", "text", input=strings("text"), output_stream="stdout"),
    Refused("PrintV2", "vector", input=strings(["a", "b"])),
    Refused("PrintV2", "unknown_stream", input=strings("a"), output_stream="elsewhere"),
    Case("Timestamp", "now", options={"compare": close_in_time}),
    Case("DebugNanCount", "some", tensor_name="x:0", input=f32([np.nan, 1, np.nan])),
    Case("ScalarSummary", "two", tags=strings(["a", "b"]), values=f32([0, 1.5]), options=SUMMARY),
    Refused("ScalarSummary", "shapes_differ", tags=strings(["a"]), values=X),
    Case("HistogramSummary", "spread", tag="a", values=integers(-9, 99, 50), options=SUMMARY),
    Case("HistogramSummary", "empty", tag="a", values=normal(0), options=SUMMARY),
    Refused("HistogramSummary", "nan", tag="a", values=f32([np.nan])),
    Program("MergeSummary", "two", merged("a", "b"), [(f32([1, 2]),)], compare=same_summary),
    Program("MergeSummary", "same_tag", merged("a", "a"), [(X,)], error=True),
    *(
        Case("ImageSummary", label, tag="a", tensor=images, max_images=most, options=SUMMARY)
        for label, images, most in [
            ("signed_with_nan", SPOILED, 3),
            ("positive_half", np.abs(normal(2, 3, 4, 1, dtype=np.float16)), 1),
            ("bytes", integers(0, 256, 1, 3, 2, 4, dtype=np.uint8), 2),
        ]
    ),
    Refused("ImageSummary", "two_channels", tag="a", tensor=normal(1, 2, 2, 2)),
    Case("AudioSummaryV2", "mono", tag="a", tensor=normal(4, 9), sample_rate=99.5, options=SUMMARY),
    Refused("AudioSummaryV2", "no_rate", tag="a", tensor=normal(1, 9), sample_rate=f32(0)),
    Case(
        "AudioSummary",
        "stereo",
        tag="a",
        tensor=normal(1, 9, 2),
        sample_rate=8000.0,
        max_outputs=1,
        options=SUMMARY | {"producer": 14},
    ),
    Case("TensorSummary", "numbers", tensor=normal(2, 3), options=SUMMARY),
    Case("TensorSummary", "text", tensor=strings(["a", "bc"]), options=SUMMARY),
    Program(
        "TensorSummaryV2 MergeSummary",
        "every_kind",
        every_kind,
        [(normal(1, 2, 5, 3),)],
        compare=same_summary,
    ),
    Program(WRITER_OPS, "step_goes_on", logs, [(X,)]),
]
