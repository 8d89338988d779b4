"""TF1's summaries of images, of sound and of whole tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headrace.dtypes import FLOAT32, UINT8, Array
from headrace.errors import InvalidArgumentError
from headrace.formats.tensor_proto import serialize_tensor
from headrace.ops import host_shapes
from headrace.ops.audio.wav import encode_wav
from headrace.ops.context import Context
from headrace.ops.flow.summaries import summary_of
from headrace.ops.host_arrays import scalar
from headrace.ops.images.png_encoding import encode_png
from headrace.ops.registry import host_kernel

_BLANK_BELOW = 1e-6


def _tags(tag: Array, kind: bytes, limit: int, count: int) -> Sequence[bytes]:
    stem = scalar(tag, "the tag") + b"/" + kind
    return [b"%b/%d" % (stem, i) if limit > 1 else stem for i in range(min(limit, count))]


def _as_bytes(image: Array, bad_color: Array) -> Array:
    """Scaled to fill the range. If any value is negative, zero becomes mid-grey."""
    if image.dtype == UINT8:
        return image
    if bad_color.ndim != 1 or len(bad_color) < image.shape[2]:
        raise InvalidArgumentError(f"bad_color must be a vector of {image.shape[2]} or more")
    is_good = np.isfinite(image).all(axis=2)
    good = image[is_good].astype(FLOAT32)
    span, offset = (127, 128) if (good < 0).any() else (255, 0)
    peak = np.abs(good).max(initial=0)
    scale = image.dtype.type(0 if peak < _BLANK_BELOW else span / peak)
    pixels: Array = (image * scale + offset).astype(UINT8)
    pixels[~is_good] = bad_color[: image.shape[2]]
    return pixels


@host_kernel("ImageSummary", shapes=host_shapes.scalar)
def image_summary(tag: Array, images: Array, *, max_images: int, bad_color: Array) -> bytes:
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or 0 in images.shape[1:]:
        raise InvalidArgumentError(f"{list(images.shape)} holds no images of 1, 3 or 4 channels")
    layout = dict(zip(("height", "width", "colorspace"), images.shape[1:]))
    values = []
    for name, image in zip(_tags(tag, b"image", max_images, len(images)), images):
        png = encode_png(_as_bytes(image, bad_color), compression=-1).item()
        values.append({"tag": name, "image": {**layout, "encoded_image_string": png}})
    return summary_of(values)


@host_kernel("AudioSummary", "AudioSummaryV2", shapes=host_shapes.scalar)
def audio_summary(
    tag: Array, clips: Array, rate: Array | None = None, *, max_outputs: int, sample_rate: float = 0
) -> bytes:
    if rate is not None:
        sample_rate = scalar(rate, "sample_rate")
    if clips.ndim not in (2, 3):
        raise InvalidArgumentError(f"the audio must have rank 2 or 3, not {clips.ndim}")
    if not 0 < sample_rate < np.inf:
        raise InvalidArgumentError(f"sample_rate must be positive and finite, not {sample_rate}")
    values = []
    for name, clip in zip(_tags(tag, b"audio", max_outputs, len(clips)), np.atleast_3d(clips)):
        audio = {
            "sample_rate": sample_rate,
            "num_channels": clip.shape[1],
            "length_frames": len(clip),
            "encoded_audio_string": encode_wav(clip, np.array(max(round(sample_rate), 1))),
            "content_type": "audio/wav",
        }
        values.append({"tag": name, "audio": audio})
    return summary_of(values)


@host_kernel("TensorSummary", shapes=host_shapes.scalar)
def tensor_summary(context: Context, tensor: Array) -> bytes:
    return summary_of([{"node_name": context.node.name, "tensor": serialize_tensor(tensor)}])


@host_kernel("TensorSummaryV2", shapes=host_shapes.scalar)
def tagged_tensor_summary(tag: Array, tensor: Array, metadata: Array) -> bytes:
    value = {"tag": scalar(tag, "the tag"), "metadata": scalar(metadata, "the metadata")}
    return summary_of([{**value, "tensor": serialize_tensor(tensor)}])
