import image_files
import imagecodecs
import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, const, f32, i32, integers, normal, strings
from PIL import Image

raw = tf.raw_ops
X = normal(2, 7, 6, 3)
BYTES = integers(0, 256, 2, 7, 6, 3, dtype=np.uint8)
UNIT = (BYTES / 255).astype(np.float32)
ALIGNMENTS = {
    "legacy": {},
    "corners": {"align_corners": True},
    "half": {"half_pixel_centers": True},
}


def resized(op, label, x, size, **attrs):
    def build(x, size):
        y = getattr(raw, op)(images=x, size=size, **attrs)
        return y, tf.gradients(y, x, grad_ys=y)

    return Program(f"{op} {op}Grad", label, build, [(x, i32(size))], resize=False)


def scaled(kernel, antialias=True, scale=(0.6, 1.7), given=f32):
    """With `given=const`, the width of the kernel is known while compiling."""
    attrs = {"kernel_type": kernel, "antialias": antialias, "translation": f32([0.4, -1.3])}
    label, attrs["scale"] = f"{kernel}_{antialias}", given(f32(scale))
    return Case("ScaleAndTranslate", label, images=X, size=i32([5, 9]), **attrs)


RESIZING = [
    *(
        resized(op, label, X, [4, 13], **attrs)
        for op in ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic")
        for label, attrs in ALIGNMENTS.items()
    ),
    Case("ResizeBilinear", "one_pixel", images=BYTES, size=i32([1, 1]), align_corners=True),
    Case("ResizeBilinear", "no_batch", images=X[:0], size=i32([3, 3])),
    Refused("ResizeBilinear", "no_size", images=X, size=i32([0, 3])),
    Refused("ResizeBilinear", "no_pixels", images=X[:, :0], size=i32([3, 3])),
    Case("ResizeNearestNeighbor", "bytes", images=BYTES, size=i32([14, 12])),
    Refused("ResizeNearestNeighbor", "rank", images=X[0], size=i32([3, 3])),
    Case("ResizeArea", "mixed", images=BYTES, size=i32([3, 10])),
    Case("ResizeArea", "corners", images=X, size=i32([5, 2]), align_corners=True),
    Case("ResizeArea", "one_row", images=X[:, :1], size=i32([3, 4]), align_corners=True),
    Case("ResizeArea", "infinite", images=np.where(X > 2, np.inf, X), size=i32([4, 3])),
    *(scaled(kernel, given=const) for kernel in ("lanczos1", "lanczos5", "gaussian", "box")),
    *(scaled(kernel) for kernel in ("lanczos3", "triangle", "mitchellcubic")),
    scaled("keyscubic", antialias=False),
    Refused(
        "ScaleAndTranslate",
        "negative",
        images=X,
        size=i32([5, 9]),
        scale=f32([1, -1]),
        translation=f32([0, 0]),
    ),
    resized("ScaleAndTranslate", "both", X, [4, 9], scale=[0.5, 1.5], translation=[0.2, 0.0]),
    Case(
        "ScaleAndTranslateGrad",
        "scale_at_run_time",
        grads=normal(2, 4, 9, 3),
        original_image=X,
        scale=f32([0.5, 1.5]),
        translation=f32([0.2, 0]),
    ),
]

BOXES = f32([[0.1, 0.2, 0.8, 0.9], [0.9, 0.95, 0.05, 0.3], [-0.3, 0.1, 1.2, 1.4]])
CROP = {"boxes": BOXES, "box_ind": i32([1, 0, 1]), "crop_size": i32([4, 5])}
TURNS = f32([[0.8, -0.6, 2.1, 0.6, 0.8, -1.3, 0, 0], [3.1, 0.2, -9.4, 0.1, 2.7, -8.2, 0.01, 0.02]])


def cropped(method, size):
    def build(x, boxes):
        y = raw.CropAndResize(image=x, **CROP | {"boxes": boxes, "crop_size": size}, method=method)
        return y, tf.gradients(y, [x, boxes], grad_ys=y)

    ops = "CropAndResize CropAndResizeGradImage CropAndResizeGradBoxes"
    return Program(ops, f"{method}_{size[0]}", build, [(X, BOXES)])


def projected(interpolation, fill_mode, images=X, transforms=TURNS, case=Case):
    return case(
        "ImageProjectiveTransformV3",
        f"{interpolation}_{fill_mode}_{transforms.shape}",
        images=images,
        transforms=transforms,
        output_shape=i32([8, 9]),
        fill_value=f32(7),
        interpolation=interpolation,
        fill_mode=fill_mode,
    )


def glimpse(op, centered, normalized):
    return Case(
        op,
        f"centered_{centered}_normalized_{normalized}",
        input=X,
        size=i32([3, 4]),
        offsets=f32([[0.3, 0.9], [-0.6, 0.2]]) * (1 if normalized else 4),
        centered=centered,
        normalized=normalized,
        uniform_noise=False,
        noise="zero",
    )


def noisy_glimpse(noise):
    def compare(got, want):
        np.testing.assert_allclose(
            [got[0].mean(), got[0].std()], [want[0].mean(), want[0].std()], 0.1
        )
        assert UNIT.min() <= got[0].min() and got[0].max() <= UNIT.max()

    outside = {"size": i32([40, 40]), "offsets": f32([[30, 30]] * 2), "uniform_noise": False}
    options = {"compare": compare, "resize": False}
    return Case("ExtractGlimpseV2", noise, input=UNIT, **outside, noise=noise, options=options)


SAMPLING = [
    cropped("bilinear", [4, 5]),
    cropped("bilinear", [1, 1]),
    cropped("nearest", [4, 5]),
    Case("CropAndResize", "bytes", image=BYTES, **CROP, extrapolation_value=-1.0),
    Case("CropAndResize", "no_boxes", image=X, **CROP | {"boxes": BOXES[:0], "box_ind": i32([])}),
    Refused("CropAndResize", "no_such_image", image=X, **CROP | {"box_ind": i32([0, 2, 1])}),
    Refused("CropAndResize", "nan", image=X, **CROP | {"boxes": BOXES * np.nan}),
    *(projected("BILINEAR", mode) for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")),
    projected("NEAREST", "CONSTANT", BYTES, TURNS[1:]),
    projected("NEAREST", "CONSTANT", X, TURNS[:, :6], Refused),
    Case(
        "ImageProjectiveTransformV2",
        "horizon",
        images=X,
        transforms=f32([[1, 0, 0, 0, 1, 0, -0.5, 0]]),
        output_shape=i32([4, 4]),
        interpolation="BILINEAR",
    ),
    *(
        glimpse(op, centered, normalized)
        for op in ("ExtractGlimpse", "ExtractGlimpseV2")
        for centered in (False, True)
        for normalized in (False, True)
    ),
    noisy_glimpse("uniform"),
    noisy_glimpse("gaussian"),
]

PLAIN_COLOURS = f32([[[0, 0, 0], [1, 1, 1], [1, 0, 0], [1, 1, 0], [0, 1, 1], [0.5, 0, 0.5]]])


def old_contrast(x):
    return raw.AdjustContrast(images=x, contrast_factor=1.5, min_value=10.0, max_value=200.0)


COLOUR = [
    Case("RGBToHSV", "random", images=UNIT),
    Case("RGBToHSV", "ties", images=PLAIN_COLOURS.astype(np.float64)),
    Refused("RGBToHSV", "channels", images=UNIT[..., :2]),
    Case("HSVToRGB", "random", images=UNIT),
    Case("HSVToRGB", "one_pixel", images=f32([1, 0.5, 0.5])),
    Case("AdjustHue", "forward", images=UNIT, delta=f32(0.3)),
    Case("AdjustHue", "back", images=PLAIN_COLOURS, delta=f32(-0.7)),
    Refused("AdjustHue", "rank", images=UNIT[0, 0], delta=f32(0.3)),
    Case("AdjustSaturation", "more", images=UNIT, scale=f32(1.6)),
    Case("AdjustSaturation", "less", images=PLAIN_COLOURS, scale=f32(0.4)),
    Case("AdjustContrastv2", "batch", images=X, contrast_factor=f32(1.7)),
    Case("AdjustContrastv2", "one", images=X[0, ..., :1], contrast_factor=f32(-0.5)),
    Refused("AdjustContrastv2", "rank", images=X[0, 0], contrast_factor=f32(2)),
    Program("AdjustContrast", "retired", old_contrast, [(BYTES,)], producer=1),
]

CANDIDATES = {"boxes": normal(30, 4), "scores": normal(30).round(1)}
THRESHOLDS = {"iou_threshold": f32(0.2), "score_threshold": f32(-0.5)}


def suppressed(version, label, limit, case=Case, **given):
    given = CANDIDATES | {"max_output_size": i32(limit)} | given
    return case(f"NonMaxSuppression{version}", label, **given)


def combined(label, box_classes, per_class, total, **attrs):
    return Case(
        "CombinedNonMaxSuppression",
        label,
        boxes=normal(2, 12, box_classes, 4),
        scores=normal(2, 12, 3),
        max_output_size_per_class=i32(per_class),
        max_total_size=i32(total),
        **THRESHOLDS,
        **attrs,
    )


PADDED = {"pad_to_max_output_size": True, **THRESHOLDS}
SUPPRESSION = [
    suppressed("", "plain", 50, iou_threshold=0.1),
    suppressed("V2", "limited", 3, iou_threshold=f32(0.3)),
    suppressed("V2", "bad_threshold", 3, Refused, iou_threshold=f32(1.5)),
    suppressed("V2", "negative_limit", -1, Refused, iou_threshold=f32(0.3)),
    suppressed(
        "V2",
        "lowest_score",
        3,
        iou_threshold=f32(0.3),
        boxes=normal(1, 4),
        scores=f32([np.finfo(np.float32).min]),
    ),
    suppressed(
        "V3",
        "rounded_threshold",
        3,
        iou_threshold=f32(1.0001),
        score_threshold=f32(0.09997),
        boxes=normal(2, 4).astype(np.float16),
        scores=np.float16([0.1, 0.2]),
    ),
    suppressed("V5", "negative_sigma", 8, Refused, **THRESHOLDS, soft_nms_sigma=f32(-1)),
    suppressed("V3", "plain", 50, **THRESHOLDS),
    suppressed("V3", "no_boxes", 5, **THRESHOLDS, boxes=normal(0, 4), scores=f32([])),
    suppressed("V3", "misfit", 5, Refused, **THRESHOLDS, scores=normal(29)),
    suppressed("V4", "padded", 40, **PADDED),
    suppressed("V4", "none_wanted", 0, **PADDED),
    suppressed("V4", "padded_no_boxes", 3, **PADDED, boxes=normal(0, 4), scores=f32([])),
    suppressed("V5", "hard", 8, **THRESHOLDS, soft_nms_sigma=f32(0)),
    suppressed("V5", "soft", 20, **PADDED | {"score_threshold": f32(0.1)}, soft_nms_sigma=f32(0.1)),
    Case(
        "NonMaxSuppressionWithOverlaps",
        "asymmetric",
        overlaps=normal(9, 9),
        scores=normal(9),
        max_output_size=i32(9),
        overlap_threshold=f32(0.7),
        score_threshold=f32(-1),
    ),
    combined("shared_boxes", 1, 4, 9),
    combined("own_boxes", 3, 20, 40, clip_boxes=False),
    combined("pad_per_class", 1, 2, 40, pad_per_class=True),
]

PHOTO = integers(0, 256, 21, 27, 4, dtype=np.uint8)
DEEP = integers(0, 65536, 5, 6, 4, dtype=np.uint16)


def saved(kind, mode="RGB", **settings):
    return strings(image_files.saved(PHOTO, kind, mode, **settings))


def jpeg_xl(pixels, **settings):
    return strings(imagecodecs.jpegxl_encode(pixels, lossless=True, effort=1, **settings))


def deep_png(channels):
    return strings(tf.io.encode_png(DEEP[..., :channels]).numpy())


def png_round_trip(label, images):
    def compare(got, want):
        assert got[0].shape == want[0].shape
        for ours, theirs in zip(got[0].flat, want[0].flat):
            ours, theirs = (tf.io.decode_png(x, dtype=images.dtype) for x in (ours, theirs))
            np.testing.assert_array_equal(ours, theirs)

    return Case("EncodePng", label, image=images, options={"compare": compare})


JPEG, PNG = saved("JPEG"), saved("PNG", "RGBA")
FRAMES = {"save_all": True, "append_images": [Image.fromarray(PHOTO[::-1, :, :3])]}
ANIMATION = saved("GIF", **FRAMES)
DITHERED = {"compare": lambda got, want: np.testing.assert_allclose(got, np.int16(want), atol=1)}

FILES = [
    Case("DecodeJpeg", "subsampled", contents=JPEG),
    Case("DecodeJpeg", "subsampled_across", contents=saved("JPEG", subsampling="4:2:2")),
    Case("DecodeJpeg", "progressive", contents=saved("JPEG", subsampling=0, progressive=True)),
    Case("DecodeJpeg", "accurate", contents=JPEG, dct_method="INTEGER_ACCURATE"),
    Case("DecodeJpeg", "blocky", contents=JPEG, fancy_upscaling=False),
    Case("DecodeJpeg", "halved", contents=JPEG, ratio=2),
    Case("DecodeJpeg", "to_grey", contents=JPEG, channels=1),
    Case("DecodeJpeg", "from_grey", contents=saved("JPEG", "L"), channels=3),
    Case("DecodeJpeg", "ink", contents=saved("JPEG", "CMYK")),
    Case("DecodeJpeg", "really_png", contents=PNG, channels=3),
    Refused("DecodeJpeg", "truncated", contents=strings(JPEG.item()[:-200])),
    Refused("DecodeJpeg", "no_image", contents=strings("text")),
    Refused("DecodeJpeg", "animation", contents=ANIMATION),
    Case("DecodeAndCropJpeg", "inside", contents=JPEG, crop_window=i32([3, 5, 10, 15])),
    Case("DecodeAndCropJpeg", "second_block", contents=JPEG, crop_window=i32([8, 16, 10, 1])),
    Refused("DecodeAndCropJpeg", "outside", contents=JPEG, crop_window=i32([3, 5, 30, 20])),
    Case("ExtractJpegShape", "colour", contents=JPEG, output_type=tf.int64),
    Refused("ExtractJpegShape", "png", contents=PNG),
    Case("DecodePng", "to_grey", contents=PNG, channels=1),
    Case("DecodePng", "palette", contents=saved("PNG", "P")),
    Case("DecodePng", "bits_to_colour", contents=saved("PNG", "1"), channels=4, dtype=tf.uint16),
    *(Case("DecodePng", f"deep_{n}", contents=deep_png(n), dtype=tf.uint16) for n in (1, 2, 3)),
    Refused("DecodePng", "truncated", contents=strings(PNG.item()[:-200])),
    Case("DecodeBmp", "add_alpha", contents=saved("BMP"), channels=4),
    Case("DecodeBmp", "grey", contents=saved("BMP", "L")),
    Refused("DecodeBmp", "png", contents=PNG),
    Case("DecodeGif", "animation", contents=ANIMATION),
    Case("DecodeGif", "really_jpeg", contents=JPEG),
    Case("DecodeWebP", "lossy", contents=saved("WEBP")),
    Case("DecodeWebP", "animation", contents=saved("WEBP", "RGBA", lossless=True, **FRAMES)),
    Case("DecodeJxl", "alpha", contents=jpeg_xl(PHOTO)),
    Case("DecodeJxl", "animation", contents=jpeg_xl(BYTES)),
    Case("DecodeJxl", "ten_bits", contents=jpeg_xl(DEEP >> 6, bitspersample=10), options=DITHERED),
    Case(
        "DecodeJxl",
        "four_bit_frames_in_boxes",
        contents=jpeg_xl(BYTES >> 4, bitspersample=4, usecontainer=True),
    ),
    Refused("DecodeJxl", "channels", contents=jpeg_xl(PHOTO), channels=3),
    Refused("DecodeJxl", "truncated", contents=strings(jpeg_xl(PHOTO).item()[:-200])),
    Case("DecodeImage", "grey_jpeg_xl", contents=jpeg_xl(PHOTO[..., 0].copy())),
    Case("DecodeImage", "float", contents=deep_png(4), dtype=tf.float32),
    Case("DecodeImage", "widened", contents=JPEG, dtype=tf.uint16),
    Case("DecodeImage", "first_frame", contents=ANIMATION, expand_animations=False),
    Refused("DecodeImage", "empty", contents=strings("")),
    png_round_trip("deep", DEEP),
    png_round_trip("batch", BYTES),
    Refused("EncodePng", "channels", image=BYTES[0].reshape(7, 3, 6)),
    Case("EncodeJpeg", "default", image=PHOTO[..., :3]),
    Case(
        "EncodeJpeg", "grey", image=PHOTO[..., :1], quality=30, density_unit="cm", progressive=True
    ),
    Refused("EncodeJpeg", "channels", image=PHOTO),
    Case("EncodeJpegVariableQuality", "low", images=PHOTO[..., :3], quality=i32(10)),
]

# Whole, over the edge, inverted and outside; and more of them than there are default colours.
OUTLINES = normal(2, 24, 4) * 0.4 + f32([0.2, 0.2, 0.8, 0.8])
DRAWINGS = [
    *(
        Case("DrawBoundingBoxes", f"{n}_channels", images=normal(2, 30, 41, n), boxes=OUTLINES)
        for n in (1, 3, 4)
    ),
    Refused("DrawBoundingBoxes", "2_channels", images=normal(2, 5, 5, 2), boxes=OUTLINES),
    *(
        case("DrawBoundingBoxesV2", label, images=normal(2, 9, 8, 3), boxes=OUTLINES, colors=colors)
        for case, label, colors in [
            (Case, "colours", normal(5, 4)),
            (Case, "no_colours", normal(0, 4)),
            (Refused, "narrow_colours", normal(5, 2)),
        ]
    ),
]

CASES = DRAWINGS + RESIZING + SAMPLING + COLOUR + SUPPRESSION + FILES
