"""Image files built piece by piece, in forms that Pillow does not write."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

_ADAM7 = [
    (0, 0, 8, 8),
    (0, 4, 8, 8),
    (4, 0, 8, 4),
    (0, 2, 4, 4),
    (2, 0, 4, 2),
    (0, 1, 2, 2),
    (1, 0, 2, 1),
]
PNG_DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
"""By the colour type."""


def saved(pixels, kind, mode="RGB", **settings):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def chunk(kind, body, flip=0):
    return (
        struct.pack(">I", len(body))
        + kind
        + body
        + struct.pack(">I", zlib.crc32(kind + body) ^ flip)
    )


def gamma(value):
    return chunk(b"gAMA", struct.pack(">I", value))


def png(rng, colour_type, depth, metadata=b"", interlaced=False, transparent=False):
    height, width = map(int, rng.integers(1, 20, 2))
    samples = rng.integers(
        0, 2**depth, (height, width, {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type])
    )
    samples[::2] = samples[::2, :, :1]  # grey pixels are converted in another way
    bits = (samples[..., None] >> np.arange(depth)[::-1] & 1).astype(np.uint8)
    passes = [bits[y::dy, x::dx] for y, x, dy, dx in _ADAM7] if interlaced else [bits]
    rows = [b"\0" + np.packbits(row).tobytes() for rows in passes if rows.size for row in rows]
    header = struct.pack(">IIBBxxB", width, height, depth, colour_type, interlaced)
    parts = [b"\x89PNG\r\n\x1a\n", chunk(b"IHDR", header), metadata]
    if colour_type == 3:
        parts += [chunk(b"PLTE", rng.bytes(3 << depth))]
        parts += [chunk(b"tRNS", rng.bytes(2**depth - 1))] * transparent
    elif colour_type < 3:
        parts += [chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes())] * transparent
    return b"".join([*parts, chunk(b"IDAT", zlib.compress(b"".join(rows))), chunk(b"IEND", b"")])


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def adobe(transform):
    return segment(0xEE, b"Adobe\0d\0\0\0\0" + bytes([transform]))


JFIF = segment(0xE0, b"JFIF\0\1\1\0\0\1\0\1\0\0")


def jpeg(rng, height, width, sampling, metadata=b"", names=b"\1\2\3\4"):
    """Noise in the three lowest frequencies. `sampling` is each component's, as in 0x21."""
    units = [max(factor >> shift & 15 for factor in sampling) * 8 for shift in (0, 4)]
    blocks = sum((factor >> 4) * (factor & 15) for factor in sampling)
    if len(sampling) == 1:
        units, blocks = [8, 8], 1
    blocks *= -(-height // units[0]) * -(-width // units[1])
    # Code 0 announces a coefficient of three bits, and code 10 ends the block.
    bits = rng.integers(0, 2, (blocks, 14), np.uint8)
    bits[:, [0, 4, 8, 12, 13]] = 0, 0, 0, 1, 0
    scan = np.packbits(bits).tobytes().replace(b"\xff", b"\xff\0")
    components = [(name, factor, 0) for name, factor in zip(names, sampling)]
    frame = struct.pack(">BHHB", 8, height, width, len(sampling)) + bytes(sum(components, ()))
    selected = b"".join(bytes([name, 0]) for name, _, _ in components)
    parts = [
        segment(0xDB, b"\0" + bytes([23] * 64)),
        segment(0xC0, frame),
        segment(0xC4, b"\0\1" + bytes(15) + b"\3" + b"\x10\1\1" + bytes(14) + b"\3\0"),
        segment(0xDA, bytes([len(sampling)]) + selected + b"\0\x3f\0"),
    ]
    return b"\xff\xd8" + metadata + b"".join(parts) + scan + b"\xff\xd9"


def gif(rng, count):
    """Frames of any size and place, with palettes, transparency and disposals of their own."""
    screen = struct.pack("<HHBBB", *rng.integers(1, 30, 2), 0x83, 2, 0)
    parts = [b"GIF89a", screen, rng.bytes(48)]
    for _ in range(count):
        left, top = rng.integers(0, 6, 2) * rng.integers(2)
        width, height = rng.integers(1, 20, 2)
        control = rng.integers(4) << 2 | rng.integers(2)
        parts += [b"!\xf9\4" + bytes([control, 5, 0, rng.integers(16), 0])] * (rng.random() < 0.8)
        parts += [b"!\xfe\2hi\0"] * rng.integers(2)
        own_palette, interlaced = rng.integers(0, 2, 2)
        flags = 0x83 * own_palette | 0x40 * interlaced
        parts += [b",", struct.pack("<4HB", left, top, width, height, flags)]
        parts += [rng.bytes(48 * own_palette), b"\7"]
        # Codes of one byte, with a clear code before each row so that they never grow.
        for row in rng.integers(0, 16, (height, width), np.uint8):
            parts += [bytes([width + 1, 128]), row.tobytes()]
        parts += [b"\1\x81\0"]
    return b"".join(parts) + b";"
