"""The subset of Python that routines are written in: both forms agree, and the rest is refused."""

import ctypes
import itertools
import math
import pickle
import re
from enum import IntEnum
from typing import NamedTuple, TypeVar

import numpy as np
import pytest

from headrace import dtypes
from headrace.artifact.cache.folder import Folder
from headrace.backends.cpu import routines
from headrace.backends.cpu.codegen import toolchain
from headrace.backends.cpu.codegen.convention import Block, Context
from headrace.backends.cpu.routines.direct import Compiled, run_compiled
from headrace.backends.cpu.target import host_target
from headrace.backends.cpu.workspace import Allocator, Workspace
from headrace.errors import (
    Error,
    InternalError,
    InvalidArgumentError,
    OutOfRangeError,
    ResourceExhaustedError,
)
from headrace.ir.routine import (
    Span,
    Vector,
    bits,
    exp,
    float32,
    float32_from_bits,
    float_from_bits,
    int8,
    log,
    routine,
    sqrt,
    uint8,
    uint64,
)

T = TypeVar("T")
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def both(function, *operands):
    """The outputs, or the error, on which the two forms must agree."""
    arrays = [np.asarray(x) for x in operands]
    try:
        expected = function.run(arrays)
    except Error as error:
        with pytest.raises(type(error), match=f"^{re.escape(str(error))}$"):
            run_compiled(function, arrays)
        raise
    for a, b in zip(run_compiled(function, arrays), expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
        assert (np.signbit(a) == np.signbit(b))[a == a].all()
    return expected


def samples(dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        edges = [0, -0.0, 1, -1, 0.1, np.nan, np.inf, -np.inf, 3e38, 2.0**63, -(2.0**63), 2.0**64]
        return np.array([*edges, *rng.normal(size=20) * 10.0 ** rng.integers(-5, 20, 20)], dtype)
    info = np.iinfo(dtype)
    edges = np.array([0, 1, -1, 2, -7, 63, 64, (1 << 60) + (1 << 36) + 1]).astype(dtype)
    drawn = rng.integers(info.min, info.max, 20, dtype) >> rng.integers(0, info.bits, 20, dtype)
    return np.concatenate([edges, np.array([info.min, info.max], dtype), drawn])


def pairs(dtype):
    return [x.ravel() for x in np.meshgrid(samples(dtype), samples(dtype))]


@routine
def integer_operators(xs: Span[T], ys: Span[T], out: Vector[T]):
    for i, x in enumerate(xs):
        y = ys[i]
        out.append(x + y)
        out.append(x - y)
        out.append(x * y)
        out.append(x // (y | 1))
        out.append(x % (y | 1))
        out.append(x << int(y & 63))
        out.append(x >> int(y & 63))
        out.append(-x ^ ~y)
        out.append((x * y >> 3) + 1)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_wrap_as_numpys(dtype):
    x, y = pairs(dtype)
    with np.errstate(all="ignore"):
        arithmetic = x + y, x - y, x * y, x // (y | 1), x % (y | 1)
        expected = *arithmetic, x << (y & 63), x >> (y & 63), -x ^ ~y, (x * y >> 3) + 1
    np.testing.assert_array_equal(both(integer_operators, x, y)[0], np.stack(expected, 1).ravel())


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32])
def test_narrow_elements_are_read_as_int_and_wrap_when_written(dtype):
    x, y = pairs(dtype)
    (wide,) = integer_operators.run([x.astype(np.int64), y.astype(np.int64)])
    np.testing.assert_array_equal(both(integer_operators, x, y)[0], wide.astype(dtype), strict=True)


@routine
def float_operators(xs: Span[T], ys: Span[T], out: Vector[T]):
    for i in range(len(xs)):
        x, y = xs[i], ys[i]
        out.append(x * y + x)
        out.append(x / y - 0.1)
        out.append(1 / -x * (1 / 3))
        out.append(abs(x) / 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_round_at_each_step_as_numpys(dtype):
    x, y = pairs(dtype)
    with np.errstate(all="ignore"):
        expected = x * y + x, x / y - 0.1, 1 / -x * (1 / 3), abs(x) / 0
    np.testing.assert_array_equal(both(float_operators, x, y)[0], np.stack(expected, 1).ravel())


@routine
def comparisons(xs: Span[T], ys: Span[T], tests: Vector[bool], picks: Vector[T]):
    for i, x in enumerate(xs):
        y = ys[i]
        tests.append(x < y)
        tests.append(x <= y)
        tests.append(x > y)
        tests.append(x >= y)
        tests.append(x == y)
        tests.append(x != y)
        tests.append((not x) ^ (x < y) & bool(y) | False)
        picks.append(min(x, y))
        picks.append(max(x, y, xs[0]))
        picks.append(x if y else y)


@routine
def conversions(
    xs: Span[T],
    ints: Vector[int],
    words: Vector[uint64],
    singles: Vector[float32],
    doubles: Vector[float],
):
    for x in xs:
        ints.append(int(x))
        ints.append(abs(int(x)))
        ints.append(bits(x))
        words.append(uint64(x))
        singles.append(float32(x))
        singles.append(float32_from_bits(bits(x)))
        doubles.append(float(x))
        doubles.append(float_from_bits(bits(x)))
        doubles.append(exp(float(x)))
        doubles.append(log(float(x)))
        doubles.append(sqrt(float(x)))


@pytest.mark.parametrize("dtype", [bool, np.int64, np.uint64, np.float32, np.float64])
def test_comparisons_and_conversions(dtype):
    x, y = pairs(dtype)
    tests, _ = both(comparisons, x, y)
    expected = np.stack([x < y, x <= y, x > y, x >= y, x == y, x != y], 1)
    np.testing.assert_array_equal(tests.reshape(-1, 7)[:, :6], expected)
    both(conversions, samples(dtype))


def test_floats_are_clamped_on_the_way_to_integers():
    ints, words, *_ = both(conversions, [np.nan, -1.9, 1e30, -np.inf])
    assert ints[::3].tolist() == [0, -1, HIGHEST, LOWEST]
    assert words.tolist() == [0, 0, 2**64 - 1, 0]


@routine
def fnv1a(text: Span[uint8], out: Vector[uint64]):
    h = uint64(0xCBF29CE484222325)
    for byte in text:
        h = (h ^ uint64(byte)) * 0x100000001B3
    out.append(h)


def test_an_unsigned_hash_has_its_published_value():
    assert both(fnv1a, np.frombuffer(b"foobar", np.uint8))[0].tolist() == [0x85944171F73967E8]


@routine
def counted(start: int, stop: int, step: int, out: Vector[int]):
    for i in range(start, stop, step):
        out.append(i)
        i += 100
        stop = 0


def test_ranges_are_pythons():
    huge = [(HIGHEST - 3, HIGHEST, 2), (LOWEST, HIGHEST, HIGHEST), (HIGHEST, LOWEST, LOWEST)]
    for bounds in [*itertools.product([-4, 0, 5], [-4, 0, 5], [-3, -1, 1, 2]), *huge]:
        assert both(counted, *bounds)[0].tolist() == list(range(*bounds))


class Mark(IntEnum):
    MINUS = 45


class Word(NamedTuple):
    letters: Span[uint8]
    sign: int


DIGITS = Span(np.array([c - 48 if 48 <= c < 58 else -1 for c in range(256)], np.int8))


def next_word(text):
    """And the rest of the text."""
    end = 0
    while end < len(text) and text[end] != ord(" "):
        end += 1
    rest = text[min(end + 1, len(text)) :]
    if end > 0 and text[0] == Mark.MINUS:
        return Word(text[1:end], -1), rest
    return Word(text[:end], 1), rest


def digit(byte, what):
    if not 0 <= DIGITS[byte] <= 9:
        raise InvalidArgumentError(f"{byte} is no {{digit}} of {what}")
    return DIGITS[byte]


def fold(read, letters):
    total = 0
    for letter in letters:
        total = total * 10 + read(letter, "a {number}")
    return total


@routine
def numbers(text: Span[uint8], out: Vector[int], counts: Vector[int8]):
    counts.resize(2)
    while True:
        word, text = next_word(text)
        if len(word.letters) > 0:
            out.append(word[1] * fold(digit, word.letters))
            counts[int(word.sign < 0)] += 100
        elif len(text) == 0 or text[0] == ord("#"):
            break
        else:
            continue


def test_a_parser_with_calls_tuples_slices_and_a_table():
    found, counts = both(numbers, np.frombuffer(b"12  -345 6  # 7", np.uint8))
    assert found.tolist() == [12, -345, 6]
    assert counts.tolist() == [200 - 256, 100]
    with pytest.raises(InvalidArgumentError, match=r"120 is no \{digit\} of a \{number\}"):
        both(numbers, np.frombuffer(b"1x", np.uint8))


@routine
def matches(xs: Span[T], word: Span[T], out: Vector[bool]):
    for start in range(len(xs)):
        out.append(xs[start : min(start + 2, len(xs))] == word)
    out.append(xs[:0] != word[:0])


def test_spans_of_integers_are_compared_whole():
    (found,) = both(matches, np.int32([1, 2, 1, 258, 1]), np.int32([1, 2]))
    assert found.tolist() == [True, False, False, False, False, False]


def reverse_onto(out, xs):
    stack = Vector(xs.dtype)
    stack.extend(xs)
    while len(stack):
        out.append(stack.pop())


@routine
def vectors(xs: Span[T], fill: T, out: Vector[T], order: Vector[int]):
    out.append(fill)
    out.clear()
    for _ in range(2):
        reverse_onto(out, xs)
    out.extend(out)
    out.resize(len(out) + 2, fill)
    out.resize(len(out) - 1)
    out.resize(len(out) + 1)
    queue: Vector[int] = Vector(dtypes.INT64)
    queue.append(3)
    for depth in queue:
        if depth > 0:
            queue.append(depth - 1)
    queue[queue.pop()] += 10
    queue[0], queue[1] = queue[1], queue[0]
    order.extend(queue)


@pytest.mark.parametrize("dtype", [bool, np.int16, np.float32])
def test_vectors(dtype):
    for count in 1000, 0, 6:
        x = np.arange(count).astype(dtype)
        out, order = both(vectors, x.reshape(2, -1 if count else 0), dtype(7))
        np.testing.assert_array_equal(out, np.array([*x[::-1]] * 4 + [7, 0], dtype), strict=True)
        assert order.tolist() == [2, 13, 1]


@routine
def misbehaves(xs: Span[int], way: int, n: int, out: Vector[int]):
    out.resize(3)
    if way == 0:
        out[0] = xs[n]
    elif way == 1:
        out[n] = 1
    elif way == 2:
        out.extend(xs[n:])
    elif way == 3:
        out.extend(xs[:n])
    elif way == 4:
        out.resize(n)
        out.pop()
    elif way == 5:
        out[0] = 1 // n
    elif way == 6:
        out[0] = int(uint64(1) % uint64(n))
    elif way == 7:
        out[0] = 1 << n
    elif way != 8:
        pass
    else:
        raise OutOfRangeError(f"{float32(0.1)} {uint64(n)} {n < 0} {math.inf}")


@pytest.mark.parametrize(
    ("way", "n", "message"),
    [
        *((way, n, f"index {n} of 3") for way in (0, 1) for n in (-1, 3, LOWEST)),
        *((2, n, rf"\[{n}:3\] of 3") for n in (-1, 4)),
        *((3, n, rf"\[0:{n}\] of 3") for n in (-1, 4)),
        (4, -1, "asked for -1"),
        (4, 0, "index -1 of 0"),
        (5, 0, "by zero"),
        (6, 0, "by zero"),
        (7, 64, "by 64 bits"),
        (7, -1, "by -1 bits"),
        (0, [1, 2], "2 elements for a scalar"),
        (0, np.zeros(0, int), "0 elements for a scalar"),
    ],
)
def test_faults_are_internal_errors(way, n, message):
    with pytest.raises(InternalError, match=message):
        both(misbehaves, [1, 2, 3], way, n)


def test_a_step_of_zero_is_an_internal_error():
    with pytest.raises(InternalError, match="step of zero"):
        both(counted, 0, 1, 0)


def test_details_of_every_type():
    with pytest.raises(OutOfRangeError, match=rf"^0\.1 {2**64 - 1} True inf$"):
        both(misbehaves, [1], 8, -1)


@pytest.mark.parametrize("length", [1 << 55, 1 << 61, HIGHEST])
def test_an_absurd_length_is_out_of_memory(length):
    arrays = [np.array(x) for x in (1, 4, length)]
    with pytest.raises(MemoryError):
        misbehaves.run(arrays)
    with pytest.raises(ResourceExhaustedError):
        run_compiled(misbehaves, arrays)


def test_blocks_grow_geometrically_and_are_kept():
    compiled = Compiled(counted, [dtypes.INT64] * 3, None)
    space = Workspace(compiled.needs, Allocator())
    kind = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    sizes, real = [], kind(space.context[Context.REALLOCATE])
    spy = kind(lambda old, size: sizes.append(size) or (real(old, size) if size < 1e6 else None))
    space.context[Context.REALLOCATE] = ctypes.cast(spy, ctypes.c_void_p).value

    def count(stop):
        return compiled.run([np.array(x) for x in (0, stop, 1)], space)[0].tolist()

    assert count(50_000) == count(50_000) == [*range(50_000)]
    assert sizes == [256 << i for i in range(12)]
    with pytest.raises(ResourceExhaustedError):
        count(10**6)
    assert space.blocks[Block.CAPACITY] == 256 << 11
    assert count(2) == [0, 1]


def test_operands_must_have_the_annotated_dtypes():
    assert vectors.output_dtypes([dtypes.INT8] * 2) == [dtypes.INT8, dtypes.INT64]
    for function, given in [
        (vectors, [dtypes.INT8, dtypes.INT16]),
        (vectors, [dtypes.FLOAT16] * 2),
        (fnv1a, [dtypes.INT8]),
        (fnv1a, []),
        (counted, [dtypes.UINT64] * 3),
    ]:
        with pytest.raises(InternalError, match=function.name):
            function.output_dtypes(given)


def test_a_routine_pickles_by_name():
    assert pickle.loads(pickle.dumps(fnv1a)) is fnv1a


def test_object_code_is_kept_in_the_cache(tmp_path, monkeypatch):
    translation, folder = (
        routines.translate(fnv1a, [dtypes.UINT8], host_target()),
        Folder(tmp_path, 1 << 20),
    )
    code = translation.object_code(folder)
    routines._object_code.cache_clear()
    monkeypatch.delattr(toolchain, "object_code")
    assert translation.object_code(folder) == code


HEADER = """\
import numpy as np
from headrace.ir.routine import *
def again(n): return again(n)
def optional(n=1): return n
def partly(n):
    if n: return n
@routine
def refused(xs: Span[int], n: int, x: float32, out: Vector[int]):
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("y = [n]", "`[n]` is not in the subset"),
        ("assert n", "`assert n` is not in the subset"),
        ("for i in xs: pass\n    else: pass", "is not in the subset"),
        ("for i in (1, 2): pass", "a loop cannot go over tuple[int, int]"),
        ("n + x", "int and float32 do not mix"),
        ("n * 0.5", "0.5 does not fit the type int"),
        ("n + 0x8000000000000000", "does not fit the type int"),
        ("uint64(n) < -1", "-1 does not fit the type uint64"),
        ("max(x, 0)", "int and float32 do not mix"),
        ("n / n", "not defined for int"),
        ("n ** 2", "not defined for int"),
        ("(n < 0) + (n > 0)", "not defined for bool"),
        ("n or n", "expected bool, not int"),
        ("xs == n", "Span[int64] cannot be compared with int"),
        ("n in xs", "`is` and `in`"),
        ("x = 0", "x is float32, and cannot also be int"),
        ("out = Vector(out.dtype)", "cannot also be another one"),
        ("Vector(int)", "Vector takes a dtype"),
        ("xs[0] = 1", "Span[int64] cannot be changed"),
        ("xs.append(1)", "Span[int64] has no append"),
        ("xs[x]", "expected int, not float32"),
        ("out[1:]", "only a Span has slices"),
        ("out.append(x)", "expected int, not float32"),
        ("out.append(1, 2)", "append does not take 2 arguments"),
        ("out.append(later); later = 1", "later may have no value here"),
        ("a, b = n, n, n", "cannot be assigned"),
        ("nowhere", "nowhere is not defined"),
        ("print(n)", "print cannot be called"),
        ("np.exp(x)", "imported by its own name"),
        ("partly(n, n)", "partly does not take 2 arguments"),
        ("raise ValueError('no')", "not one of headrace's errors"),
    ],
)
def test_what_is_outside_the_subset_is_refused_with_its_line(tmp_path, source, message):
    assert message in refusal(tmp_path, f"{HEADER}    {source}\n", line=9)


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("again(n)", 3, "again calls itself"),
        ("optional()", 4, "no defaults"),
        ("partly(n)", 6, "the result is int, and cannot also be None"),
        ("if n: y = 1\n    y", 10, "y may have no value"),
        ("for y in xs: pass\n    y", 10, "y may have no value"),
        ("while True:\n        if n: break\n        y = 1\n    y", 12, "y may have no value"),
    ],
)
def test_refusals_follow_calls_and_paths(tmp_path, source, line, message):
    assert message in refusal(tmp_path, f"{HEADER}    {source}\n", line)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("xs: list", "xs must be annotated"),
        ("out: Vector[int], n: int", "n must come before the outputs"),
        ("out: Vector[T]", "no operand gives the dtype of out"),
    ],
)
def test_wrong_parameters_are_refused(tmp_path, parameters, message):
    imports = "from typing import T\nfrom headrace.ir.routine import *\n"
    assert message in refusal(tmp_path, f"{imports}@routine\ndef refused({parameters}): pass\n", 3)


def refusal(folder, source, line):
    (path := folder / "module.py").write_text(source)
    exec(compile(source, str(path), "exec"), names := {"__name__": "module"})
    operands = [dtypes.INT64, dtypes.INT64, dtypes.FLOAT32]
    with pytest.raises(SyntaxError) as caught:
        routines.translate(names["refused"], operands, host_target())
    assert (caught.value.filename, caught.value.lineno) == (str(path), line)
    return caught.value.msg
