"""The routines on strings against TensorFlow, on seeded noise, compiled and under guard pages."""

import os
import random
import struct

import numpy as np
import pytest
import tensorflow as tf
from op_cases import i32, i64, strings
from oracle import plain_session

from headrace.errors import MODEL_ERRORS
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.traversal import parse_port
from headrace.ops.strings.automata import automaton
from headrace.runtime.call import Call
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings

raw, v1 = tf.raw_ops, tf.compat.v1
ROUNDS = int(os.environ.get("HEADRACE_RANDOM_STRINGS", "30"))
PIECES = [*(x.encode() for x in "aaabbA_1  ,,.\t\n\0é€😀"), b"\x80", b"\xc3", b"\xe2\x82", b"\xff"]
PIECES += [b"\xed\xa0\x80", b"\xe0\x80\x80", b"\xf4\x90\x80\x80", b"\xc0\x80", b"\xf0\x9f\x98"]


def text(rng, most=8, pieces=PIECES):
    return b"".join(rng.choices(pieces, k=rng.randint(0, most)))


def texts(rng, count=None, most=8):
    return strings([text(rng, most) for _ in range(count or rng.randint(0, 6))])


def compare(build, draw, rounds=ROUNDS):
    """`draw` gives the inputs of each call. Gives how many calls TensorFlow refused."""
    rng, refused = random.Random(0), 0
    calls = [draw(rng) for _ in range(rounds)]
    with tf.Graph().as_default() as graph:
        feeds = [v1.placeholder(tf.as_dtype(x.dtype), [None] * x.ndim) for x in calls[0]]
        fetches = tf.nest.flatten(build(*feeds))
    settings = Settings("native", guard="after")
    session = Session(parse_graph(graph.as_graph_def().SerializeToString()), settings)
    run = Call(session, *([parse_port(x.name) for x in each] for each in (feeds, fetches)), [])
    with plain_session(graph) as oracle:
        for call in calls:
            try:
                want = oracle.run(fetches, dict(zip(feeds, call)))
            except (tf.errors.InvalidArgumentError, UnicodeDecodeError):  # of its message
                with pytest.raises(MODEL_ERRORS) as raised:
                    run(list(call))
                assert type(raised.value).__name__ == "InvalidArgumentError", call
                refused += 1
                continue
            for fetch, ours, theirs in zip(fetches, run(list(call)), want, strict=True):
                theirs = np.asarray(theirs, ours.dtype if isinstance(theirs, bytes) else None)
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (fetch, call)
                differing = [x for x in zip(ours.flat, theirs.flat) if x[0] != x[1]]
                assert not differing, (differing, fetch, call)
    assert not run.log.on_host
    assert refused < rounds
    return refused


def test_hashes_of_every_length():
    def build(x):
        count = 2**63 - 25
        strong = tf.strings.to_hash_bucket_strong(x, count, [-3, 2**62 + 1])
        return tf.strings.to_hash_bucket_fast(x, count), tf.strings.to_hash_bucket(x, count), strong

    def draw(rng):
        return [strings([x for n in range(270) for x in (rng.randbytes(n), b"\xff" * n)])]

    compare(build, draw, 1)


def test_editing_and_splitting():
    def build(x, mark):
        yield tf.strings.lower(x), tf.strings.upper(x), tf.strings.strip(x)
        yield (
            tf.strings.length(x, "UTF8_CHAR"),
            tf.io.encode_base64(x),
            tf.io.encode_base64(x, True),
        )
        yield [raw.StringSplit(input=x, delimiter=mark, skip_empty=skip) for skip in (True, False)]
        yield [raw.StringSplitV2(input=x, sep=mark, maxsplit=most) for most in (-1, 0, 1, 2)]

    def draw(rng):
        return texts(rng, 20), strings(text(rng, 2, [b"a", b",", b" ", b"\xc3"]))

    compare(lambda *inputs: [*build(*inputs)], draw)


@pytest.mark.parametrize("unit", ["BYTE", "UTF8_CHAR"])
def test_substrings(unit):
    def draw(rng):
        bounds = ([*range(-4, 5), *range(3), -(2**62), 2**63 - 1] for _ in range(2))
        return texts(rng, 2), *(i64(rng.choices(each, k=2)) for each in bounds)

    assert compare(lambda *inputs: tf.strings.substr(*inputs, unit=unit), draw, 5 * ROUNDS)


def test_decoding_base64():
    def draw(rng):
        return [strings(text(rng, 9, [*(bytes([x]) for x in b"AQgw_-z9" * 3 + b"===+\n\xff")]))]

    assert compare(tf.io.decode_base64, draw, 6 * ROUNDS)


def test_ngrams():
    def build(data, splits):
        style = {"separator": ", ", "left_pad": "<", "right_pad": "", "data_splits": splits}
        return [
            raw.StringNGrams(
                data=data,
                ngram_widths=widths,
                pad_width=pad,
                preserve_short_sequences=short,
                **style,
            )
            for widths, pad, short in [([1, 3], -1, False), ([4, 2], 1, False), ([6], 1, True)]
        ]

    def draw(rng):
        count = rng.randint(0, 9)
        splits = [0, *sorted(rng.choices(range(count + 1), k=3)), count]
        splits[rng.randrange(1, 5)] += rng.choice([0] * 8 + [-(2**40), 2**40])
        return texts(rng, 9)[:count], i64(splits)

    assert compare(build, draw)


def test_unicode():
    def build(x, codes):
        for errors, controls in [("replace", False), ("replace", True), ("ignore", True)]:
            style = {"errors": errors, "replacement_char": 0x1F600}
            decoding = {"input": x, "input_encoding": "UTF-8", **style}
            yield raw.UnicodeDecodeWithOffsets(**decoding, replace_control_characters=controls)
        for encoding in "UTF-8", "UTF-16-BE", "UTF-32-BE":
            yield tf.strings.unicode_transcode(x, "UTF-8", encoding)
            yield raw.UnicodeEncode(
                input_values=codes, input_splits=[0, 3, 8], output_encoding=encoding
            )

    def draw(rng):
        edges = [0, 0x80, 0x800, 0xD800, 0xE000, 0x10000, 0x110000]
        return texts(rng, 20), i32([rng.choice(edges) + rng.randint(-2, 1) for _ in range(8)])

    compare(lambda *inputs: [*build(*inputs)], draw)


def _float(rng):
    if rng.random() < 0.4:
        return struct.unpack("d", rng.randbytes(8))[0]
    if rng.random() < 0.2:
        return rng.choice([0.0, -0.0, np.inf, -np.nan, 1e-4, 1e5, 999999.5, 9.9999995e-5, 5e-324])
    if rng.random() < 0.2:
        return rng.uniform(1, 2) * 2.0 ** (rng.choice([-76, 128]) + rng.randint(-2, 1))
    return rng.randint(-2000, 2000) * rng.choice([1.0, 1 / 8, 1 / 16, 0.1, 1e-7, 500, 1e20])


def test_printing():
    def build(x, n):
        for fill, width, precision in [("", -1, -1), ("0", 12, 0), ("#", 0, 0), ("-", 30, 17)]:
            yield tf.as_string(n, width=width, fill=fill)
            for form in {}, {"scientific": True}, {"shortest": True}:
                yield tf.as_string(x, precision, width=width, fill=fill, **form)
        yield tf.as_string(x, 1200, scientific=True, fill="+"), tf.as_string(x, 3, shortest=True)

    def draw(rng):
        numbers = [rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(20)]
        return np.array([_float(rng) for _ in range(20)]), i64(numbers)

    compare(lambda *inputs: [*build(*inputs)], draw)


def test_formatting():
    def build(x, words):
        inputs = x, tf.cast(x, tf.float32), x > 0, tf.complex(x, x), words, tf.size(x)
        return [
            tf.strings.format("{} {}, {}{}{} {}.", inputs, summarize=count) for count in (-1, 0, 2)
        ]

    def draw(rng):
        shape = rng.choices([0, 1, 1, 2, 4, 5], k=3)
        return np.reshape([_float(rng) for _ in range(np.prod(shape))], shape), texts(rng)

    compare(build, draw)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_reading_floats_rounds_once(dtype):
    def number(rng):
        x = np.frombuffer(rng.randbytes(dtype.size), dtype.as_numpy_dtype)[0]
        x = x if np.isfinite(x) and rng.random() < 0.7 else dtype.as_numpy_dtype(rng.random())
        if rng.random() < 0.3:
            return rng.choice(
                [f"{x:.{rng.randrange(20)}e}", float(x).hex() + rng.choice(["", "0"])]
            )
        # Halfway between two floats, or next to that.
        odd, power = 2 * rng.getrandbits(np.finfo(x.dtype).nmant + 1) + 1, np.frexp(x)[1] - 54
        power = int(rng.choice([power, power + 29, np.finfo(x.dtype).minexp - 53, -150]))
        digits = odd * (2**power if power > 0 else 5**-power) * 10 + rng.randint(-1, 1)
        return f"{digits}e{min(power, 0) - 1}"

    def build(x):
        return tf.bitcast(tf.strings.to_number(x, dtype), tf.uint8)

    assert not compare(build, lambda rng: [strings([number(rng) for _ in range(40)])])


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64, tf.uint32, tf.uint64, tf.float32])
def test_reading_numbers(dtype):
    pieces = [*"0019.e-+ \n\0_", "0x", "p", "inf", "INFINITY", "nan", "(", ")", "9" * 20]
    pieces += [str(2**bits + more) for bits in (31, 32, 63, 64) for more in (-1, 0)]

    def build(x):
        return tf.as_string(tf.strings.to_number(x, dtype))

    encoded = [x.encode() for x in pieces]
    count = ROUNDS * (10 if dtype.is_floating else 3)
    assert compare(build, lambda rng: [strings(text(rng, 3, encoded))], count)


def _pattern(rng, depth=0):
    atoms = [*"aabé,.", r"\.", r"\s", r"\W", r"\d", "[^a]", "[a-b,]", r"[^\w\s]", "[[:punct:]]"]
    atoms += [r"\pL", r"\P{Ll}", "[^é]", r"[\x{80}-\x{d800}]", r"[\p{So}€]", r"\x61"]
    repeats = ["", "", "", "", "+", "*", "?", "+?", "*?", "??", "{2}", "{1,2}", "{2,}?"]

    def term():
        is_group = depth < 2 and rng.random() < 0.2
        atom = f"({_pattern(rng, depth + 1)})" if is_group else rng.choice(atoms)
        return atom + rng.choice(repeats)

    def option():
        start, end = (mark * (depth == 0 and rng.random() < 0.2) for mark in "^$")
        return start + "".join(term() for _ in range(rng.randint(1, 3))) + end

    return "|".join(option() for _ in range(rng.choice([1, 1, 2, 3])))


def test_regular_expressions():
    rng = random.Random(1)
    patterns = [r"^\s+|\s+$", "<[^>]*>", "([.,])", "é|[^é]", r"\p{Cc}|\p{Cf}"]
    patterns += [_pattern(rng) for _ in range(2 * ROUNDS)]
    whole, inside = (
        [p for p in patterns if automaton(p.encode(), is_whole=x) is not None]
        for x in (True, False)
    )
    assert len(inside) > len(patterns) / 3

    def build(x):
        replaced = [tf.strings.regex_replace(x, p, r"<\0\\>", len(p) % 4 > 0) for p in inside]
        grouped = tf.strings.regex_replace(x, "([.,]+)", r" \1 ")
        return replaced, grouped, [tf.strings.regex_full_match(x, p) for p in whole]

    compare(build, lambda rng: [texts(rng, 200, rng.choice([3, 12]))], 3)


def test_a_search_that_keeps_failing_takes_linear_time():
    """It would take hours if each try read to the end."""
    compare(
        lambda x: tf.strings.regex_replace(x, "(aa)*b", ""), lambda _: [strings("a" * 3_000_000)], 1
    )


def test_crosses():
    def build(indices, words, numbers, dense):
        shape = tf.shape(dense, tf.int64)
        sparse = {"indices": [indices] * 2, "values": [words, numbers], "shapes": [shape] * 2}
        hashing = {"num_buckets": 1000, "hash_key": 7, "hashed_output": True}
        types = {"out_type": tf.int64, "internal_type": tf.int64}
        yield raw.SparseCross(**sparse, dense_inputs=[dense], **hashing, **types)
        yield raw.SparseCrossV2(**sparse, dense_inputs=[dense], sep="+")
        yield tf.ragged.cross_hashed([tf.SparseTensor(indices, words, shape), dense]).values

    def draw(rng):
        rows = rng.choices(range(-1, 5) if rng.random() < 0.2 else range(4), k=rng.randint(0, 7))
        indices = i64([[row, 0] for row in (rows if rng.random() < 0.2 else sorted(rows))])
        dense = texts(rng, 8).reshape(4, 2)[:, : rng.randint(0, 2)]
        return indices.reshape(-1, 2), texts(rng, 7)[: len(rows)], i64(rows), dense

    compare(lambda *inputs: [*build(*inputs)], draw)
