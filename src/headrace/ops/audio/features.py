"""Spectrograms and cepstral coefficients, in float64 as TensorFlow computes them."""

from __future__ import annotations

import numpy as np

from headrace.dtypes import FLOAT32, FLOAT64, Array
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering

_QUIETEST = 1e-12


def _check_window(*, window_size: int, stride: int) -> None:
    if window_size < 2 or stride < 1:
        raise InvalidArgumentError(f"no windows have size {window_size} and stride {stride}")


@lowering("AudioSpectrogram", validate=_check_window)
def spectrogram(
    b: OpBuilder, audio: Value, *, window_size: int, stride: int, magnitude_squared: bool
) -> Value:
    require_rank(2, input=audio)
    frames = b.windows(b.transpose(audio, (1, 0)), [window_size], [stride])
    tapered = b.convert(frames, FLOAT64) * b.const(np.hanning(window_size + 1)[:-1])
    to_power_of_two = (1 << (window_size - 1).bit_length()) - window_size
    terms = b.fourier("from_real", b.pad(tapered, [0, 0, 0], [0, 0, to_power_of_two]), [2])
    real, imag = b.real(terms), b.imag(terms)
    power = b.convert(real * real + imag * imag, FLOAT32)
    return power if magnitude_squared else b.sqrt(power)


def _mel(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))


def _mel_filters(bins: int, sample_rate: int, channels: int, low: float, high: float) -> Array:
    """Overlapping triangles, as a matrix of [bins, channels]."""
    hertz_per_bin = sample_rate / 2 / (bins - 1)
    first, last = int(1.5 + low / hertz_per_bin), int(high / hertz_per_bin)
    spacing = (_mel(high) - _mel(low)) / (channels + 1)
    positions = (_mel(np.arange(bins) * hertz_per_bin) - _mel(low)) / spacing
    filters: Array = (1 - np.abs(positions[:, None] - np.arange(1, channels + 1))).clip(0)
    filters[:first] = filters[last + 1 :] = 0
    return filters


@lowering("Mfcc")
def mfcc(
    b: OpBuilder,
    power: Value,
    sample_rate: Value,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Value:
    require_rank(3, spectrogram=power)
    require_rank(0, sample_rate=sample_rate)
    bins, rate, channels = int(power.shape[2]), b.integer(sample_rate), filterbank_channel_count
    if bins < 2 or rate < 1 or not 0 <= lower_frequency_limit < upper_frequency_limit:
        raise InvalidArgumentError(f"the limits, {bins} bins and {rate} Hz give no filter bank")
    if not 1 <= dct_coefficient_count <= channels:
        raise InvalidArgumentError(f"{channels} channels give 1 to {channels} coefficients")
    if int(upper_frequency_limit / (rate / 2 / (bins - 1))) >= bins:
        # The limit is beyond the last bin. TensorFlow only logs that.
        return b.zeros((*power.shape[:2], dct_coefficient_count), FLOAT32)
    filters = _mel_filters(bins, rate, channels, lower_frequency_limit, upper_frequency_limit)
    used = np.flatnonzero(filters.any(axis=1)).tolist() or [0]
    band = slice(used[0], used[-1] + 1)
    energies = b.dot(b.sqrt(b.convert(power[..., band], FLOAT64)), b.const(filters[band]))
    angles = (
        np.outer(np.arange(channels) + 0.5, np.arange(dct_coefficient_count)) * np.pi / channels
    )
    cosines = b.const(np.sqrt(2 / channels) * np.cos(angles))
    return b.convert(b.dot(b.log(b.maximum(energies, _QUIETEST)), cosines), FLOAT32)
