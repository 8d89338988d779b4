"""WAV files of 16-bit PCM."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from headrace.dtypes import FLOAT32, Array
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank, scalar
from headrace.ops.registry import host_kernel

_FULL_SCALE = 32768
_PCM = 1
_FORMAT = "<HHIIHH"  # kind, channels, frames a second, bytes a second, bytes a frame, bits
_SKIPPED_CHUNKS = (b"JUNK", b"bext", b"iXML", b"qlty", b"mext", b"levl", b"link", b"axml")


def _unpack(layout: str, data: bytes, offset: int) -> tuple[Any, ...]:
    try:
        return struct.unpack_from(layout, data, offset)
    except struct.error:
        raise InvalidArgumentError("the WAV file is cut short") from None


def _read_format(data: bytes) -> tuple[int, int, int]:
    """The number of channels, the sample rate, and where the next chunk starts."""
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        raise InvalidArgumentError("the data is not a WAV file")
    offset = 12
    name, size = _unpack("<4sI", data, offset)
    while name in _SKIPPED_CHUNKS:
        offset += 8 + size
        name, size = _unpack("<4sI", data, offset)
    if name != b"fmt " or size not in (16, 18):
        raise InvalidArgumentError(f"expected a format chunk, but found {name!r} of {size} bytes")
    kind, channels, rate, byte_rate, frame_size, bits = _unpack(_FORMAT, data, offset + 8)
    if (kind, bits) != (_PCM, 16):
        raise InvalidArgumentError(f"only 16-bit PCM is read, not format {kind} with {bits} bits")
    if not channels or (frame_size, byte_rate) != (2 * channels, 2 * channels * rate):
        raise InvalidArgumentError("the sizes in the WAV file's header contradict each other")
    return channels, rate, offset + 8 + size


def _wav_shapes(b: OpBuilder, _: Value, *, desired_channels: int, desired_samples: int) -> Any:
    return [n if n >= 0 else None for n in (desired_samples, desired_channels)], ()


@host_kernel("DecodeWav", shapes=_wav_shapes)
def decode_wav(
    contents: Array, *, desired_channels: int, desired_samples: int
) -> tuple[Array, Array]:
    if min(desired_channels, desired_samples) < -1:
        raise InvalidArgumentError("desired_channels and desired_samples must be -1 or more")
    data = scalar(contents, "contents")
    channels, rate, offset = _read_format(data)
    found = []
    while offset < len(data):
        name, size = _unpack("<4sI", data, offset)
        offset += 8
        if name == b"data":
            size -= size % (2 * channels)
            found.append(_unpack(f"{size}s", data, offset)[0])
        offset += size
    if len(found) != 1:
        raise InvalidArgumentError(f"the WAV file has {len(found)} data chunks, not one")
    frames = np.frombuffer(found[0], "<i2").reshape(-1, channels)
    count = len(frames) if desired_samples == -1 else desired_samples
    audio = np.zeros((count, channels if desired_channels == -1 else desired_channels), FLOAT32)
    # The last channel stands in for any that the file lacks.
    audio[: len(frames)] = frames[:count].take(np.arange(audio.shape[1]), axis=1, mode="clip")
    audio /= _FULL_SCALE
    return audio, np.array(rate).astype(np.int32)


@host_kernel("EncodeWav", shapes=host_shapes.scalar)
def encode_wav(audio: Array, sample_rate: Array) -> bytes:
    require_rank(2, audio=audio)
    rate, frame_size = scalar(sample_rate, "sample_rate"), 2 * audio.shape[1]
    if rate < 1 or not 0 < frame_size < 1 << 16 or 2 * audio.size + 44 >= 1 << 32:
        raise InvalidArgumentError(f"no WAV file holds shape {list(audio.shape)} at {rate} Hz")
    scaled = audio.astype(float) * _FULL_SCALE
    rounded = np.trunc(scaled + np.copysign(0.5, scaled))
    samples = rounded.clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2").tobytes()
    layout = _PCM, audio.shape[1], rate, rate * frame_size % (1 << 32), frame_size, 16
    return b"".join(
        [
            struct.pack("<4sI4s4sI", b"RIFF", 36 + len(samples), b"WAVE", b"fmt ", 16),
            struct.pack(_FORMAT, *layout),
            struct.pack("<4sI", b"data", len(samples)),
            samples,
        ]
    )
