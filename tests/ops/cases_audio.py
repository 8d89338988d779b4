import struct

import numpy as np
from op_cases import Case, Refused, f32, i32, i64, integers, normal, strings


def wav(channels=2, bits=16, before=b"", after=b""):
    samples = integers(-32768, 32768, 6, channels, dtype="<i2").tobytes()
    layout = struct.pack(
        "<IHHIIHH", 16, 1, channels, 8000, 1000 * bits * channels, bits * channels // 8, bits
    )
    body = b"WAVE" + before + b"fmt " + layout + b"data" + struct.pack("<I", len(samples)) + samples
    return b"RIFF" + struct.pack("<I", len(body + after)) + body + after


def files():
    chunks = wav(before=b"JUNK\2\0\0\0ab", after=b"LIST\4\0\0\0abcd")
    yield Case("DecodeWav", "other_chunks", contents=strings(chunks))
    yield Case("DecodeWav", "grown", contents=strings(wav()), desired_channels=3, desired_samples=9)
    yield Case("DecodeWav", "cut", contents=strings(wav()), desired_channels=1, desired_samples=4)
    yield Refused("DecodeWav", "eight_bits", contents=strings(wav(bits=8)))
    yield Refused("DecodeWav", "cut_short", contents=strings(wav()[:-4]))
    extremes = f32([[0.5 / 32768, -2.5 / 32768], [1, -1], [3, -np.inf], [0.3, -0.7]])
    yield Case("EncodeWav", "rounding", audio=extremes, sample_rate=i32(44100))
    yield Case("EncodeWav", "silence", audio=normal(0, 1), sample_rate=i32(1))
    yield Refused("EncodeWav", "rate", audio=extremes, sample_rate=i32(0))


def features():
    op = "AudioSpectrogram"
    yield Case(op, "stereo", input=normal(100, 2), window_size=20, stride=7)
    yield Case(op, "speech", input=normal(1400, 1), window_size=640, stride=320)
    yield Case(op, "gaps", input=normal(50, 1), window_size=8, stride=11, magnitude_squared=True)
    yield Case(op, "too_short", input=normal(5, 1), window_size=8, stride=2)
    yield Refused(op, "vector", input=normal(50), window_size=8, stride=2)
    power = normal(2, 3, 257) ** 2
    yield Case("Mfcc", "defaults", spectrogram=power, sample_rate=i32(16000))
    yield Case("Mfcc", "few_bins", spectrogram=power[..., :17], sample_rate=i32(8000))
    limits = {
        "lower_frequency_limit": 0,
        "upper_frequency_limit": 11025,
        "filterbank_channel_count": 9,
    }
    yield Case(
        "Mfcc",
        "limits",
        spectrogram=power,
        sample_rate=i32(22050),
        **limits,
        dct_coefficient_count=9,
    )
    yield Case("Mfcc", "beyond_nyquist", spectrogram=power, sample_rate=i32(4000))
    yield Refused("Mfcc", "coefficients", spectrogram=power, sample_rate=i32(22050), **limits)


def ctc():
    logits, lengths = normal(12, 3, 4) * 2, i32([12, 0, 7])
    given = {"inputs": logits, "sequence_length": lengths}
    yield Case("CTCGreedyDecoder", "plain", **given)
    yield Case("CTCGreedyDecoder", "merged", **given, merge_repeated=True, blank_index=0)
    with_nan = f32([[[1, np.nan, 2, 0], [np.nan, 1, 2, 0]]])
    yield Case("CTCGreedyDecoder", "nan", inputs=with_nan, sequence_length=i32([1, 1]))
    yield Refused("CTCGreedyDecoder", "too_long", inputs=logits[:5], sequence_length=lengths)
    op, full = "CTCBeamSearchDecoder", given | {"sequence_length": i32([12, 3, 7])}
    yield Case(op, "narrow", **given, beam_width=2, top_paths=1)
    yield Case(op, "paths", **full, beam_width=5, top_paths=3, merge_repeated=False)
    yield Case(
        op, "wide", inputs=normal(20, 1, 9), sequence_length=i32([20]), beam_width=100, top_paths=4
    )
    yield Refused(op, "too_few_paths", **given, beam_width=5, top_paths=2)
    labels = {
        "labels_indices": i64([[0, 0], [0, 1], [0, 2], [1, 0], [2, 0], [2, 1]]),
        "labels_values": i32([1, 1, 2, 3, 0, 0]),
    }
    short = {"inputs": logits[:5] / 2, **labels}
    yield Case("CTCLoss", "plain", **short, sequence_length=i32([5, 1, 3]))
    yield Case(
        "CTCLoss", "no_merging", **short, sequence_length=i32([5, 3, 4]), ctc_merge_repeated=False
    )
    yield Case(
        "CTCLoss",
        "collapsed",
        **short,
        sequence_length=i32([5, 1, 2]),
        preprocess_collapse_repeated=True,
    )
    yield Case("CTCLoss", "no_path", **short, sequence_length=i32([3, 1, 3]))
    yield Case(
        "CTCLoss",
        "ignored",
        **short,
        sequence_length=i32([2, 1, 3]),
        ignore_longer_outputs_than_inputs=True,
    )
    yield Refused("CTCLoss", "too_short", **short, sequence_length=i32([2, 1, 3]))


CASES = [*files(), *features(), *ctc()]
