"""Heavy host kernels run side by side, and nothing else shows that they do."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, floats, normal, save, serving

import headrace
from headrace.errors import DeadlineExceededError, InvalidArgumentError
from headrace.ops.images import jpeg
from headrace.ops.strings import regex

FILES, FILE = tf.TensorSpec([None], tf.string), tf.TensorSpec([], tf.string)
PATIENCE = 30  # seconds, after which a thread that never came fails the test


def pixels(seed, side=128):
    return np.random.default_rng(seed).integers(256, size=(side + seed, side, 3), dtype=np.uint8)


def jpegs(count, side=128):
    return np.array([tf.io.encode_jpeg(pixels(i, side)).numpy() for i in range(count)], object)


def thumbnail(file, decode=tf.io.decode_jpeg):
    return tf.image.resize(decode(file, channels=3), (5, 7))


def mapped(files):
    return tf.map_fn(thumbnail, files, fn_output_signature=tf.float32)


def looped(start, goes_on, stride, decode=thumbnail):
    def serve(files):
        n = tf.size(files)
        step = lambda i, total: (i + stride, total / 2 + decode(files[i]))  # noqa: E731
        return tf.while_loop(lambda i, _: goes_on(i, n), step, (start(n), tf.zeros((5, 7, 3))))[1]

    return serve


def in_branch(file):
    return tf.cond(tf.strings.length(file) > 9, lambda: thumbnail(file), lambda: tf.ones((5, 7, 3)))


def cropped(files):
    windows = tf.range(tf.size(files))[:, None] + [0, 0, 64, 64]
    crop = lambda x: tf.image.resize(tf.io.decode_and_crop_jpeg(*x, channels=3), (5, 7))  # noqa: E731
    return tf.map_fn(crop, (files, windows), fn_output_signature=tf.float32)


def nested(files):
    return tf.map_fn(mapped, tf.reshape(files, [2, -1]), fn_output_signature=tf.float32)


class Decodes:
    """Notes the threads that decode. With `meeting`, the first two decodes wait for each other."""

    def __init__(self, monkeypatch):
        self.threads, self.meeting, self.before = [], None, lambda: None
        self._decode = jpeg.decode
        monkeypatch.setattr(jpeg, "decode", self)

    def meet(self):
        self.threads, self.meeting = [], threading.Barrier(2, timeout=PATIENCE)

    def __call__(self, *arguments):
        self.threads.append(threading.get_ident())
        if meeting := self.meeting:
            meeting.wait()
            self.meeting = None
        self.before()
        return self._decode(*arguments)


@pytest.fixture
def decodes(monkeypatch):
    return Decodes(monkeypatch)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), serving_default=(mapped, {"files": FILES}))


def load(model, **options):
    return headrace.load(model, **options).signatures["serving_default"]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (mapped, 6),
        (cropped, 6),
        (nested, 6),
        (looped(lambda n: n - 1, lambda i, n: i >= 0, -1), 6),
        (looped(lambda n: 1, lambda i, n: i < n, 2), 3),
        (looped(lambda n: 0, lambda i, n: i < n, 1, in_branch), 6),
        (lambda files: sum(thumbnail(files[i]) * (i + 1) for i in range(3)), 3),
    ],
    ids=["map", "crops", "nested", "backwards", "strided", "in_branch", "unrolled"],
)
def test_images_are_decoded_side_by_side_and_once(tmp_path, decodes, function, count):
    signature, files = serving(tmp_path, function, {"threads": 2}, files=FILES), jpegs(6)
    decodes.meet()
    assert_close(signature(files=files)["out"], function(tf.constant(files)))
    assert (len(decodes.threads), len(set(decodes.threads))) == (count, 2)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_arguments_overlap(tmp_path, decodes, backend):
    function, (a, b) = lambda a, b: thumbnail(a) - thumbnail(b), jpegs(2)
    signature = serving(tmp_path, function, {"threads": 2, "backend": backend}, a=FILE, b=FILE)
    decodes.meet()
    assert_close(signature(a=a, b=b)["out"], function(a, b))


def test_decompositions_overlap(tmp_path, monkeypatch):
    def function(x):
        return tf.map_fn(lambda m: tf.linalg.svd(m, compute_uv=False), x * 2)

    signature, x = (
        serving(tmp_path, function, {"threads": 2}, x=floats(3, 130, 130)),
        normal(3, 130, 130),
    )
    svd, met = np.linalg.svd, threading.Event()

    def waiting(*arguments, **options):
        if threading.current_thread() is not threading.main_thread():
            met.set()
        assert met.wait(PATIENCE)
        return svd(*arguments, **options)

    monkeypatch.setattr(np.linalg, "svd", waiting)
    assert_close(signature(x=x)["out"], function(x))


def test_matches_on_long_texts_overlap(tmp_path, monkeypatch):
    def function(files):
        found = [tf.strings.regex_full_match(files, rf"(?s).*\b{word}\b.*") for word in ("a", "bc")]
        return tf.stack(found)

    def meeting(*arguments):
        places.append(barrier.wait())
        return matcher(*arguments)

    barrier, matcher, places = threading.Barrier(2, timeout=PATIENCE), regex._matcher, []
    monkeypatch.setattr(regex, "_matcher", meeting)
    texts = np.array([b"ab " * 4000 + end for end in (b"a", b"bc", b"")], object)
    signature = serving(tmp_path, function, {"threads": 2}, files=FILES)
    np.testing.assert_array_equal(signature(files=texts)["out"], function(texts))
    assert sorted(places) == [0, 1]


def test_a_cached_program_overlaps_for_any_batch(model, decodes):
    files = jpegs(40)
    expected = mapped(tf.constant(files)).numpy()
    for _ in range(2):
        signature = load(model, threads=2)
        for count in 2, 3, 40:
            decodes.meet()
            assert_close(signature(files=files[:count])["out"], expected[:count])
            assert (len(decodes.threads), len(set(decodes.threads))) == (count, 2)
    assert not signature.compilations


@pytest.mark.parametrize(("threads", "count", "side"), [(1, 4, 128), (2, 1, 128), (2, 4, 16)])
def test_small_and_single_work_stays_on_the_caller(model, decodes, threads, count, side):
    load(model, threads=threads)(files=jpegs(count, side))
    assert decodes.threads == [threading.get_ident()] * count


def test_few_images_are_decoded_before_their_turn(model, decodes):
    def dawdle():
        if threading.current_thread() is threading.main_thread() and not seen:
            time.sleep(0.3)
            seen.append(len(decodes.threads))

    seen, decodes.before = [], dawdle
    load(model, threads=2)(files=jpegs(20))
    assert seen[0] <= 5


def test_the_error_is_the_first_bad_file_s(model):
    signature, files = load(model, threads=3), jpegs(6)
    files[2], files[3] = files[2][:-100], bytes(20_000)
    for _ in range(5):
        with pytest.raises(InvalidArgumentError, match=r"DecodeJpeg.*cut short"):
            signature(files=files)


def test_a_bad_file_that_the_loop_never_reaches_does_no_harm(tmp_path):
    def function(files):
        step = lambda i, total: (i + 1, total + tf.reduce_mean(thumbnail(files[i])))  # noqa: E731
        return tf.while_loop(lambda _, total: total < 200, step, (0, 0.0))[1]

    files = np.array([*jpegs(2), bytes(20_000)], object)
    signature = serving(tmp_path, function, {"threads": 2}, files=FILES)
    assert_close(signature(files=files)["out"], function(tf.constant(files)))


def test_concurrent_calls_get_their_own_images(model):
    signature, files = load(model, threads=2), jpegs(8)
    expected = mapped(tf.constant(files)).numpy()
    orders = [np.random.default_rng(i).integers(8, size=8) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for order, got in zip(orders, pool.map(lambda x: signature(files=files[x]), orders)):
            assert_close(got["out"], expected[order])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own(model, decodes):
    signature, files = load(model, threads=2), jpegs(4)
    expected = signature(files=files)["out"]
    if not (child := os.fork()):
        try:
            decodes.meet()
            os._exit(int(not np.array_equal(signature(files=files)["out"], expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("stop", [DeadlineExceededError, KeyboardInterrupt])
def test_a_stopped_call_leaves_the_rest_undone(model, decodes, stop, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    is_interrupted = stop is KeyboardInterrupt
    signature, files = load(model, threads=2, timeout=None if is_interrupted else 0.5), jpegs(30)

    def hold_up():
        if is_interrupted and threading.current_thread() is not threading.main_thread():
            decodes.before = lambda: time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)

    decodes.before = hold_up
    with pytest.raises(stop):
        signature(files=files)
    time.sleep(0.5)
    assert len(decodes.threads) < 15


USES = {
    "ensured": lambda x: tf.image.resize(tf.ensure_shape(x, [None, None, 3]), (5, 7)),
    "expanded": lambda x: tf.compat.v1.image.resize_bilinear(
        tf.expand_dims(tf.image.convert_image_dtype(x, tf.float32), 0), (5, 7)
    ),
    "declared": lambda x: x.set_shape([None, None, 3]) or tf.image.resize(x, (5, 7)),
}


@pytest.mark.parametrize("use", USES)
def test_the_use_of_a_file_of_any_format_tells_its_rank(tmp_path, decodes, use):
    def function(files):
        decode = lambda file: USES[use](tf.io.decode_image(file, 3))  # noqa: E731
        return tf.map_fn(decode, files, fn_output_signature=tf.float32)

    signature, files = serving(tmp_path, function, {"threads": 2}, files=FILES), jpegs(3)
    files[2] = tf.io.encode_png(pixels(9)).numpy()
    decodes.meet()
    assert_close(signature(files=files)["out"], function(tf.constant(files)))
    assert len(signature.compilations) == 1
    files[1] = b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.saved_model.load(str(tmp_path)).signatures["serving_default"](files=tf.constant(files))
    with pytest.raises(InvalidArgumentError, match=r"shape \[1, 1, 1, 3\], but node .* rank 3"):
        signature(files=files)
