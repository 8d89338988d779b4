import numpy as np
import tensorflow as tf
from op_cases import SPECIAL, Case, Refused, f32, i32, i64, integers, normal, strings

WORDS = strings([["Straße", " Hello  World\t"], ["", "ΟΔΟΣ İ 😀"], [b"a\0B\0", b"\xffA\xc3"]])
LINES = strings([" a b  c ", "", "a,,b;c,", ",", "é", b"a\0"])
CUBE = strings([f"{i}" for i in range(12)]).reshape(2, 3, 2)
NONE = strings([])
MALFORMED = strings([b"a\xe2\x82b", b"\xed\xa0\x80\x01", "é€😀", "", b"\xf0\x9f\x98", b"\xc0\x80"])
# On every path through the hash functions.
RANDOM = strings([np.random.default_rng(i).bytes(i % 200) for i in range(200)])
FEW = RANDOM[[0, 1, 3, 4, 7, 8, 16, 17, 32, 33, 64, 65, 128, 129, 199]]
ONCE, ON_HOST = {"resize": False}, {"host": True}


def joining():
    yield Case("StringJoin", "scalar_spreads", inputs=[WORDS, strings("x"), WORDS], separator="é")
    yield Case("StringJoin", "scalars", inputs=[strings("a"), strings(b"b\0")])
    yield Case("StringJoin", "empty", inputs=[NONE, strings("x")])
    yield Refused("StringJoin", "no_broadcast", inputs=[WORDS, WORDS[:1]])
    for label, axes in {"one": -1, "order": [0, 2], "reversed": [2, 0, 1], "none": []}.items():
        yield Case("ReduceJoin", label, inputs=CUBE, reduction_indices=i32(axes), separator="-")
    yield Case("ReduceJoin", "empty", inputs=CUBE[:, :0], reduction_indices=i32(1), keep_dims=True)
    yield Refused("ReduceJoin", "axis", inputs=CUBE, reduction_indices=i32(3))
    yield Refused("ReduceJoin", "twice", inputs=CUBE, reduction_indices=i32([1, -2]))
    op = "UnsortedSegmentJoin"
    ids = i64([[2, 0, 2], [0, 2, 0]])
    yield Case(op, "gap", inputs=CUBE, segment_ids=ids, num_segments=i32(4), separator=":")
    yield Case(op, "empty_strings", inputs=LINES, segment_ids=ids.ravel(), num_segments=i32(3))
    yield Refused(op, "outside", inputs=CUBE, segment_ids=ids, num_segments=i32(2))

    def ngrams(label, widths, pad, short=False, splits=(0, 4, 4, 5, 6), make=Case):
        return make(
            "StringNGrams",
            label,
            data=CUBE.ravel()[:6],
            data_splits=i32(splits),
            separator="|",
            ngram_widths=widths,
            left_pad="<",
            right_pad=">",
            pad_width=pad,
            preserve_short_sequences=short,
        )

    yield ngrams("plain", [1, 3], 0)
    yield ngrams("full_padding", [2, 3], -1)
    yield ngrams("some_padding", [4], 1, short=True)
    yield ngrams("short", [3], 0, short=True)
    yield ngrams("bad_splits", [2], 0, splits=(0, 7), make=Refused)


def editing():
    for op in ("StringLower", "StringUpper"):
        yield Case(op, "ascii", input=WORDS)
        yield Case(op, "utf8", input=WORDS, encoding="utf-8")
        yield Refused(op, "latin", input=WORDS, encoding="latin-1")
    yield Case("StringStrip", "space", input=strings([" a b\n", "\v\f\r", "\xa0x\x1c", ""]))
    for unit in ("BYTE", "UTF8_CHAR"):
        text = strings(["héllo", "€😀ab", "abcd"])
        yield Case("StringLength", unit, input=WORDS, unit=unit)
        yield Case("Substr", f"scalar_{unit}", input=text, pos=i32(-3), len=i32(2), unit=unit)
        yield Case("Substr", f"rest_{unit}", input=text, pos=i32(1), len=i32(-1), unit=unit)
        pos, length = i64([[0], [4], [-4]]), i64([[9], [1], [0]])
        yield Case("Substr", f"broadcast_{unit}", input=text, pos=pos, len=length, unit=unit)
        yield Refused("Substr", f"past_{unit}", input=text, pos=i32(5), len=i32(1), unit=unit)
    yield Case("StringSplit", "set", input=LINES, delimiter=strings(",; "))
    yield Case("StringSplit", "keep_empty", input=LINES, delimiter=strings(","), skip_empty=False)
    yield Case("StringSplit", "bytes", input=LINES, delimiter=strings(""))
    yield Refused("StringSplit", "matrix", input=WORDS, delimiter=strings(" "))
    for label, sep, limit in [
        ("space", "", -1),
        ("once", "", 1),
        ("pair", ",,", 0),
        ("two", ",", 2),
        ("whole", "", 0),
    ]:
        yield Case("StringSplitV2", label, input=LINES, sep=strings(sep), maxsplit=limit)
    yield Case("StringSplitV2", "empty", input=NONE, sep=strings(" "))
    yield Case("EncodeBase64", "bare", input=FEW)
    yield Case("EncodeBase64", "padded", input=FEW, pad=True)
    yield Case("DecodeBase64", "both", input=strings(["", "_-8", "YQ==", "YWI=", "YQ", "YWJj"]))
    yield Refused("DecodeBase64", "not_web_safe", input=strings("+/8="))
    yield Refused("DecodeBase64", "length", input=strings("YWJjZ"))


def regular_expressions():
    yield Case("StaticRegexFullMatch", "classes", input=WORDS, pattern=r"(?i)\pL+|[[:space:]].*")
    yield Refused("StaticRegexFullMatch", "lookahead", input=WORDS, pattern="(?=a)")
    yield Case("RegexFullMatch", "character", input=LINES, pattern=strings("."), options=ON_HOST)
    yield Case("RegexFullMatch", "constant", input=LINES, pattern=".|,.*")
    yield Case("RegexReplace", "constant", input=WORDS, pattern=r"\pL+", rewrite=r"<\0>")
    yield Refused("RegexFullMatch", "vector", input=LINES, pattern=strings(["a"]))
    rewrites = {
        "groups": (r"(\w)(x)?", r"<\2\1\0\\>"),
        "empty_matches": ("a*", "-"),
        "anchors": (r"^.|\b|$", "^"),
        "punctuation": (r'[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']', ""),
        "runs": (r"[\s[:punct:]]+", "_"),
        "negated": ("[^a-b]", "?"),
        "literal": (",,", "."),
        "no_such_group": ("a", r"\1"),
        "bad_escape": ("a", r"x\ny"),
    }
    for label, (pattern, rewrite) in rewrites.items():
        yield Case("StaticRegexReplace", label, input=LINES, pattern=pattern, rewrite=rewrite)
    given = {"input": WORDS, "rewrite": strings(r"[\0]")}
    first = {"replace_global": False, "options": ON_HOST}
    yield Case("RegexReplace", "first", pattern=strings(r"\pL"), **first, **given)
    yield Refused("RegexReplace", "invalid", pattern=strings("("), **given)


def hashing():
    for label, x in {"many": RANDOM, "few": FEW, "scalar": strings("a")}.items():
        count = {"num_buckets": 2**62 - 57, "options": ONCE}
        yield Case("StringToHashBucketFast", label, input=x, **count)
        yield Case("StringToHashBucket", label, string_tensor=x, **count)
        yield Case("StringToHashBucketStrong", label, input=x, key=[7, -(2**60)], **count)
    yield Refused("StringToHashBucketStrong", "key", input=FEW, key=[1], num_buckets=3)
    method = strings("farmhash64")
    for label, x in {"vector": FEW, "rows": WORDS, "numbers": normal(3, 5), "none": NONE}.items():
        yield Case("Fingerprint", label, data=x, method=method)
    yield Refused("Fingerprint", "method", data=FEW, method=strings("md5"))


def numbers():
    floats = np.append(SPECIAL, f32([-np.nan, 1 / 3]))
    yield Case("AsString", "default", input=floats)
    yield Case("AsString", "zeros", input=floats, width=9, fill="0", precision=2)
    yield Case("AsString", "scientific", input=floats.astype(float), scientific=True, fill="+")
    yield Case("AsString", "shortest", input=floats, shortest=True, width=8, fill="-")
    yield Case("AsString", "half", input=normal(3, dtype=np.float16))
    yield Case("AsString", "complex", input=normal(2, dtype=np.complex64), precision=1, width=6)
    yield Case("AsString", "integers", input=i64([-(2**63), -5, 7]), width=4, fill="0")
    yield Case("AsString", "unsigned", input=np.uint64([2**64 - 1, 3]), fill="+")
    yield Case("AsString", "bool", input=np.array([True, False]), width=7)
    yield Case("AsString", "string", input=LINES[:5], width=4)
    yield Refused("AsString", "integer_precision", input=i32(1), precision=2)
    texts = strings([" 1.5\n", "-0", "+.5e1", "1e400", "-Infinity", "nan", "0x1.8p1", "1e-60"])
    for dtype in (tf.float32, tf.float64):
        yield Case("StringToNumber", dtype.name, string_tensor=texts, out_type=dtype)
    near_ties = ["16777217.0000000001", "-16777218.9999999999", "16777217", "16777219", "nan(1)"]
    near_ties += ["0x1.000001000000001p0", "3.4028235677973366e38", "3.4028235677973367e38"]
    exactly = {"compare": np.testing.assert_array_equal}
    yield Case("StringToNumber", "rounded_once", string_tensor=strings(near_ties), options=exactly)
    padded = strings(["-" + "0" * 5000 + "10", "100"])
    yield Case("StringToNumber", "zeros", string_tensor=padded, out_type=tf.int64)
    yield Case("StringToNumber", "int", string_tensor=strings([" -7 ", "+08"]), out_type=tf.int32)
    yield Case("StringToNumber", "wide", string_tensor=strings(f"{2**64 - 1}"), out_type=tf.uint64)
    for text in ("2147483648", "1_0", "1.0", ""):
        yield Refused("StringToNumber", text, string_tensor=strings([text]), out_type=tf.int32)
    inputs = [
        floats,
        strings(["a\n\"é'\x01"]),
        f32(0.1),
        np.float64([0.1, 1 / 3]),
        np.array([True]),
    ]
    yield Case("StringFormat", "types", inputs=inputs, template="%s, " * 5, summarize=-1)
    inputs = [integers(0, 99, 5, 2, 7), i32([]), normal(2, 0), strings("s")]
    yield Case(
        "StringFormat", "nested", inputs=inputs, template="{}" * 4, placeholder="{}", summarize=2
    )
    yield Case("StringFormat", "nothing_shown", inputs=[i32([1, 2])], summarize=0)


def unicode():
    offsets = "UnicodeDecodeWithOffsets"
    yield Case(offsets, "valid", input=WORDS[:2], input_encoding="UTF-8", Tsplits=tf.int32)
    yield Case(offsets, "replaced", input=MALFORMED, input_encoding="utf8", replacement_char=63)
    controls = {"replace_control_characters": True, "input_encoding": "UTF-8"}
    yield Case(offsets, "ignored", input=MALFORMED, errors="ignore", **controls)
    marked = strings(["\ufeffé😀".encode("utf-16-be"), b"\0a\0b", b"\xd8\0\0a\0"])
    yield Case(offsets, "utf16", input=marked, input_encoding="UTF-16")
    little = strings([b"", b"a", "aé".encode("utf-16"), b"a\0", "😀".encode("utf-16")])
    yield Case(offsets, "first_mark_holds", input=little, input_encoding="UTF-16")
    yield Case("UnicodeDecode", "controls", input=WORDS[0], errors="strict", **controls)
    yield Case(
        "UnicodeDecode",
        "japanese",
        input=strings(["a日本".encode("sjis")]),
        input_encoding="shift_jis",
    )
    noise = strings([row.tobytes() for row in integers(0, 256, 40, 25, dtype=np.uint8)])
    names = "windows-31j sjis EUC-JP x-GBK big5 ks_c_5601-1987 EUC-TW cp1252 IBM_0037 KOI8-R latin1"
    for name in [*names.split(), "GB18030", "UTF-32"]:
        yield Case(offsets, name, input=noise, input_encoding=name)
    revised = strings(["a中😀\ue78d\ue7c7".encode("gb18030")])
    yield Case(offsets, "revised", input=revised, input_encoding="GB18030")
    yield Refused("UnicodeDecode", "strict", input=MALFORMED, errors="strict", **controls)
    yield Refused("UnicodeDecode", "unknown", input=WORDS, input_encoding="rot13")
    rows = {
        "input_values": i32([65, 0, 0x20AC, 0xD800, 0x1F600, -1, 0x110000, 0xFFFE]),
        "input_splits": i64([0, 2, 2, 8]),
    }
    yield Case("UnicodeEncode", "replaced", output_encoding="UTF-8", **rows)
    yield Case("UnicodeEncode", "ignored", output_encoding="UTF-16-BE", errors="ignore", **rows)
    yield Refused("UnicodeEncode", "strict", output_encoding="UTF-32-BE", errors="strict", **rows)
    op = "UnicodeTranscode"
    yield Case(op, "repairs", input=MALFORMED, output_encoding="UTF-8", **controls)
    yield Case(op, "latin", input=WORDS, input_encoding="ISO-8859-1", output_encoding="UTF-32-BE")
    yield Case(op, "from_utf16", input=marked, input_encoding="UTF-16-LE", output_encoding="UTF-8")
    sample = [*map(ord, "a1 é\u0301ЖאกかカX漢한😀"), 0x378, 0xD800, 0x1E900, -1, 0x110000, 0]
    yield Case("UnicodeScript", "sample", input=i32(sample))
    yield Case("UnicodeScript", "all", input=np.arange(-1, 0x110002, dtype=np.int32))
    yield Case("UnicodeScript", "scalar", input=i32(65))


CASES = [*joining(), *editing(), *regular_expressions(), *hashing(), *numbers(), *unicode()]
