import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, const, i32, normal

C64, C128 = np.complex64, np.complex128
DOUBLE = {"Tcomplex": tf.complex128}


def length(*sizes):
    return const(i32(sizes))


def spectrogram(x):
    return tf.signal.inverse_stft(tf.signal.stft(x, 100, 40), 100, 40)


CASES = [
    *(
        Case(op, f"length_{n}", input=normal(3, n, dtype=C64))
        for op in ("FFT", "IFFT")
        for n in (1, 12, 67, 210, 389)  # direct, a direct prime, in factors, by convolution
    ),
    Case("FFT", "three_levels", input=normal(8192, dtype=C128)),
    Case("FFT", "no_rows", input=normal(0, 8, dtype=C64)),
    Case("IFFT", "no_columns", input=normal(2, 0, dtype=C64)),
    Refused("FFT2D", "vector", input=normal(8, dtype=C64)),
    Case("FFT2D", "batch", input=normal(2, 72, 5, dtype=C64)),
    Case("IFFT2D", "double", input=normal(6, 7, dtype=C128)),
    Case("FFT3D", "batch", input=normal(2, 3, 4, 5, dtype=C64)),
    Case("IFFT3D", "plain", input=normal(3, 4, 5, dtype=C64)),
    *(
        Case("RFFT", f"length_{n}", input=normal(3, n), fft_length=length(n))
        for n in (1, 2, 15, 134, 225, 389, 512)
    ),
    Case("RFFT", "crops", input=normal(20, dtype=np.float64), fft_length=i32([9]), **DOUBLE),
    Case("RFFT", "no_rows", input=normal(0, 8), fft_length=length(8)),
    Refused("RFFT", "too_short", input=normal(2, 4), fft_length=i32([5])),
    Refused("RFFT", "negative_length", input=normal(2, 4), fft_length=i32([-1])),
    Case("RFFT2D", "crops", input=normal(2, 7, 80), fft_length=length(6, 70)),
    Case("RFFT3D", "odd", input=normal(3, 4, 5), fft_length=length(3, 4, 5)),
    *(
        Case("IRFFT", f"length_{n}", input=normal(3, n // 2 + 1, dtype=C64), fft_length=length(n))
        for n in (1, 2, 15, 134, 225, 389, 512)
    ),
    Case("IRFFT", "crops", input=normal(9, dtype=C128), fft_length=i32([6]), Treal=tf.float64),
    Refused("IRFFT", "too_short", input=normal(4, dtype=C64), fft_length=i32([8])),
    Case("IRFFT2D", "crops", input=normal(2, 7, 40, dtype=C64), fft_length=length(6, 70)),
    Case("IRFFT3D", "odd", input=normal(3, 4, 3, dtype=C64), fft_length=length(3, 4, 5)),
    Program("RFFT IRFFT", "spectrogram", spectrogram, [(normal(2, 500),)]),
]
