"""Seeded families of image files, held to TensorFlow's pixels exactly."""

import itertools
import logging
import sys
import zlib

import image_files as files
import numpy as np
import pytest
import tensorflow as tf
from PIL import ImageFile

import headrace
from headrace.ops.images import png
from headrace.ops.images.decoding import decode_image, decode_still
from headrace.ops.images.png_encoding import encode_png

PHOTO = np.random.default_rng(0).integers(0, 256, (29, 37, 3), np.uint8)
SRGB = files.chunk(b"sRGB", b"\0")


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def ours(op, data, channels=0, dtype=np.uint8, **attrs):
    attrs |= {"channels": channels, "dtype": np.dtype(dtype)}
    if op == "DecodeImage":
        return decode_image(np.array(data, object), **{"expand_animations": True} | attrs)
    return decode_still(np.array(data, object), **attrs)


def check(op, data, **attrs):
    try:
        want = getattr(tf.raw_ops, op)(contents=data, **attrs).numpy()
    except tf.errors.InvalidArgumentError:
        with pytest.raises(headrace.InvalidArgumentError):
            ours(op, data, **attrs)
    else:
        np.testing.assert_array_equal(ours(op, data, **attrs), want, str(attrs), strict=True)


@pytest.mark.parametrize("colour_type", files.PNG_DEPTHS)
def test_png_layouts(rng, colour_type):
    for depth, *flags in itertools.product(files.PNG_DEPTHS[colour_type], [0, 1], [0, 1]):
        data = files.png(rng, colour_type, depth, b"", *flags)
        for channels, dtype in itertools.product([0, 1, 3, 4], [np.uint8, np.uint16]):
            check("DecodePng", data, channels=channels, dtype=dtype)


METADATA = {
    "srgb": SRGB,
    "gamma": files.gamma(45455),
    "steep": files.gamma(220000),
    "nearly_linear": files.gamma(95100),
    "gamma_agrees_with_srgb": SRGB + files.gamma(45000),
    "gamma_contradicts_srgb": SRGB + files.gamma(70000),
    "srgb_contradicts_gamma": files.gamma(70000) + SRGB,
    "damaged_srgb": files.chunk(b"sRGB", b"\0", flip=1),
    "significant_bits": files.gamma(50000) + files.chunk(b"sBIT", b"\x0c\x0a\x0c"),
    "unknown_profile": files.chunk(b"iCCP", b"mine\0\0" + zlib.compress(bytes(3144))),
    "much_text": files.chunk(b"zTXt", b"xmp\0\0" + zlib.compress(b"ab" * 600_000)),
    "damaged_comment": files.chunk(b"tEXt", b"a\0b", flip=1),
    "unknown_critical_chunk": files.chunk(b"CgBI", bytes(4)),
}


@pytest.mark.parametrize("name", METADATA)
def test_png_metadata(rng, name, caplog):
    caplog.set_level(logging.WARNING, "imagecodecs")
    for colour_type, depth in [(2, 8), (2, 16), (3, 8), (6, 16)]:
        data = files.png(rng, colour_type, depth, METADATA[name], interlaced=True)
        for channels, dtype in itertools.product([1, 3], [np.uint8, np.uint16]):
            check("DecodePng", data, channels=channels, dtype=dtype)
    assert not caplog.records


def test_a_known_profile_counts_as_srgb(monkeypatch):
    monkeypatch.setattr(png, "_SRGB_PROFILES", {(3144, zlib.crc32(bytes(3144)))})
    forms = METADATA["unknown_profile"], SRGB
    tagged, plain = (files.png(np.random.default_rng(0), 2, 8, form) for form in forms)
    np.testing.assert_array_equal(ours("DecodePng", tagged, 1), tf.io.decode_png(plain, 1))


def test_pngs_are_filtered_as_by_libpng(rng):
    """The same zlib then gives the same bytes."""

    def parts(data):
        chunks = list(png._chunks(data))
        return chunks[1].body[:2], zlib.decompress(b"".join(chunk.body for chunk in chunks[1:]))

    for height, width, dtype in itertools.product([1, 9, 70], [1, 60], [np.uint8, np.uint16]):
        image = rng.integers(0, 9, (height, width, rng.integers(1, 5)), dtype)
        want = tf.io.encode_png(tf.constant(image)).numpy()
        assert parts(encode_png(image, compression=-1).item()) == parts(want)


USUAL = "11 22 111111 211111 221111 121111 411111 121212 212121 221212 222121 11111111 22111122"
UNUSUAL = "141111 311111 222111 112222 22111111 21111111"
COLOUR_MARKS = [b"", files.JFIF, *map(files.adobe, range(3)), files.JFIF + files.adobe(0)]


@pytest.mark.parametrize("sampling", USUAL.split() + UNUSUAL.split())
def test_jpeg_layouts_options_and_crops(rng, sampling):
    for _ in range(100):
        size = rng.integers(1, rng.choice([9, 70]), 2)
        mark, names = COLOUR_MARKS[rng.integers(6)], [b"\1\2\3\4", b"RGBK"][rng.integers(2)]
        data = files.jpeg(rng, *size.tolist(), bytes.fromhex(sampling), mark, names)
        ratio, channels = int(rng.choice([1, 1, 2, 4, 8])), int(rng.choice([0, 1, 3]))
        is_fancy, is_accurate, is_cropped = (rng.random(3) < [0.7, 0.5, 0.5]).tolist()
        if sampling in UNUSUAL.split() and (is_cropped or not is_fancy):
            is_accurate = False
        attrs = {"ratio": ratio, "channels": channels, "fancy_upscaling": is_fancy}
        attrs["dct_method"] = "INTEGER_ACCURATE" if is_accurate else ""
        if is_cropped:
            size = -(-size // ratio)
            corner = rng.integers(size)
            corner -= corner % (16 // ratio) * rng.integers(2)  # often at a block's edge
            attrs["crop_window"] = np.append(corner, rng.integers(size - corner) + 1)
        check("DecodeAndCropJpeg" if is_cropped else "DecodeJpeg", data, **attrs)


def test_what_no_codec_offers_is_refused(rng):
    data = files.jpeg(rng, 20, 20, b"\x22\x21\x11")
    with pytest.raises(headrace.UnimplementedError, match="INTEGER_FAST"):
        ours("DecodeJpeg", data, dct_method="INTEGER_ACCURATE", fancy_upscaling=False)


def test_a_truncated_jpeg_is_recovered_up_to_the_cut():
    data = files.saved(PHOTO, "JPEG")[:-100]
    got = ours("DecodeJpeg", data, try_recover_truncated=True)
    want = tf.io.decode_jpeg(data, try_recover_truncated=True)
    assert got.shape == want.shape
    np.testing.assert_array_equal(got[:15], want[:15])


def test_gif_frames(rng):
    for _ in range(100):
        data = files.gif(rng, rng.integers(1, 5))
        check("DecodeImage", data, expand_animations=bool(rng.integers(3)))


SOUND = {
    "jpeg": lambda rng: files.saved(PHOTO[:20, :20], "JPEG", quality=20),
    "progressive": lambda rng: files.saved(PHOTO[:20, :20], "JPEG", progressive=True),
    "restarts": lambda rng: files.saved(PHOTO[:20, :20], "JPEG", restart_marker_blocks=1),
    "ink": lambda rng: files.saved(PHOTO[:20, :20], "JPEG", "CMYK", subsampling=2),
    "png": lambda rng: files.png(rng, 3, 4, SRGB + files.chunk(b"tEXt", b"a\0b"), True, True),
    "gif": lambda rng: files.gif(rng, 3),
}


@pytest.mark.parametrize("name", SOUND)
def test_damage_is_refused_or_passed_over_as_in_tensorflow(rng, name, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # a global that others set
    data = SOUND[name](rng)
    for at in rng.integers(8, len(data), 40):
        check("DecodeImage", data[:at])
        check("DecodeImage", data[:at] + rng.bytes(1) + data[at + 1 :])
        check("DecodeImage", data[:at] + b"\1\2" + data[at:])


def test_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(headrace.UnimplementedError, match=r"simplejpeg.*headrace\[image\]"):
        ours("DecodeJpeg", files.saved(PHOTO, "JPEG"))
