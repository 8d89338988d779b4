import numpy as np
import tensorflow as tf
from op_cases import SPECIAL, Program, f32, i64, integers, normal, scratch_file, strings

raw = tf.raw_ops
KEYS = strings(["a", "b", "", b"c\0"])
QUERY = strings([["b", "z"], [b"c\0", "c"], ["", "a"]])


def in_order(*steps):
    """Each step runs after the one before it."""
    results = []
    for step in steps:
        with tf.control_dependencies(tf.nest.flatten(results[-1:])):
            results.append(step())
    return results


def sorted_entries(got, want):
    """The last two results are a table's keys and values, whose order is not promised."""
    for results in (got, want):
        order = results[-2].argsort()
        results[-2:] = [x[order] for x in results[-2:]]
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


class Ops:
    """The table ops of one version, on one table."""

    def __init__(self, maker, **attrs):
        self.suffix = "V2" if maker.endswith("V2") or maker.startswith("Anonymous") else ""
        self.handle = getattr(raw, maker)(**attrs)
        self.types = {"Tkeys": attrs.get("key_dtype", tf.int64), "Tvalues": attrs["value_dtype"]}

    def step(self, op, **arguments):
        return lambda: getattr(raw, op + self.suffix)(table_handle=self.handle, **arguments)

    def reads(self, keys, default):
        return (
            self.step("LookupTableFind", keys=keys, default_value=default),
            self.step("LookupTableSize"),
            self.step("LookupTableExport", **self.types),
        )


def ops_of(maker, *names):
    suffix = "V2" if maker.endswith("V2") or maker.startswith("Anonymous") else ""
    reads = ("LookupTableFind", "LookupTableSize", "LookupTableExport")
    return " ".join([maker, *(name + suffix for name in (*names, *reads))])


def static(maker, label, *calls, fill="InitializeTable", error=False):
    def build(keys, values, query, default):
        table = Ops(maker, key_dtype=keys.dtype, value_dtype=values.dtype)
        return in_order(table.step(fill, keys=keys, values=values), *table.reads(query, default))

    options = {"compare": sorted_entries, "resize": False, "error": error, "host": not error}
    return Program(ops_of(maker, fill), label, build, list(calls), **options)


def static_tables():
    words = KEYS, i64([5, 6, 7, 8]), QUERY, i64(-1)
    for maker in ("HashTable", "HashTableV2", "AnonymousHashTable"):
        yield static(maker, "words", words, words)
    numbers = i64([9, -3, 40, 0]), KEYS, integers(-5, 45, 200, dtype=np.int64), strings("?")
    yield static("HashTableV2", "searched", numbers, fill="LookupTableImport")
    yield static("HashTableV2", "repeats", (KEYS[[0, 0]], f32([1, 1]), strings("a"), f32(0)))
    yield static("HashTableV2", "conflict", (KEYS[[0, 0]], f32([1, 2]), QUERY, f32(0)), error=True)
    yield static("HashTableV2", "other_data", words, (KEYS[:1], i64([1]), *words[2:]), error=True)
    yield static("HashTableV2", "no_keys", (KEYS[:0], i64([]), *words[2:]), error=True)

    def uninitialised(keys):
        return Ops("HashTableV2", key_dtype=tf.string, value_dtype=tf.int64).reads(keys, i64(0))[
            0
        ]()

    yield Program("LookupTableFindV2", "uninitialised", uninitialised, [(KEYS,)], error=True)


def mutable(maker, label, *calls, fill="LookupTableInsert", error=False, **attrs):
    is_dense, removes = "Dense" in maker, maker.endswith("V2") or maker.startswith("Anonymous")

    def build(keys, values, removed, query, default):
        types = {"value_dtype": values.dtype} | ({} if is_dense else {"key_dtype": keys.dtype})
        table = Ops(maker, **types, **attrs)
        table.types["Tkeys"] = keys.dtype
        removal = [table.step("LookupTableRemove", keys=removed)] if removes else []
        return in_order(
            table.step(fill, keys=keys, values=values), *removal, *table.reads(query, default)
        )

    ops = ops_of(maker, fill, *["LookupTableRemove"] * removes)
    compare = None if is_dense else sorted_entries
    options = {"resize": False, "error": error, "host": not error, "known_rank": False}
    return Program(ops, label, build, list(calls), compare=compare, **options)


def mutable_tables():
    first = KEYS[[0, 1, 0]], f32([1, 2, 3]), strings(["b", "y"]), QUERY, f32(-1)
    second = KEYS[1:], f32([4, 5, 6]), KEYS[:0], QUERY, normal(3, 2)
    for maker in ("MutableHashTable", "MutableHashTableV2", "AnonymousMutableHashTable"):
        yield mutable(maker, "insert", first, second)
    yield mutable("MutableHashTable", "import", first, second, fill="LookupTableImport")
    yield mutable("MutableHashTableV2", "lengths", (KEYS, *first[1:]), error=True)
    rows = i64([3, 1]), normal(2, 3), i64([1]), i64([[1, 3]]), normal(3)
    more = i64([7, 8, 9]), normal(3, 3), i64([0]), i64([8, 2]), normal(2, 3)
    for name in ("MutableHashTableOfTensors{}", "AnonymousMutableHashTableOfTensors"):
        for maker in sorted({name.format(""), name.format("V2")}):
            yield mutable(maker, "rows", rows, more, value_shape=[3])


def dense_tables():
    small = {"initial_num_buckets": 8}
    reserved = {"empty_key": i64(-1), "deleted_key": i64(-2)}
    colliding = i64([0, 8, 16, 1]), f32([1, 2, 3, 4]), i64([5]), i64([16, 2]), f32(0)
    yield mutable("MutableDenseHashTableV2", "collisions", colliding, **reserved, **small)
    yield mutable(
        "AnonymousMutableDenseHashTable", "grows", colliding, **reserved, initial_num_buckets=4
    )
    yield mutable(
        "MutableDenseHashTableV2",
        "reserved",
        (i64([-2] * 4), *colliding[1:]),
        error=True,
        **reserved,
    )
    pairs = i64([[1, 2], [2, 1]]), normal(2, 3), i64([[4, 4]]), i64([[2, 1], [0, 3]]), normal(3)
    reserved_pairs = {"empty_key": i64([0, 0]), "deleted_key": i64([0, 1])}
    yield mutable(
        "MutableDenseHashTableV2", "vectors", pairs, value_shape=[3], **reserved_pairs, **small
    )
    words = KEYS, i64([1, 2, 3, 4]), strings(["y"]), QUERY.ravel(), i64(0)
    yield mutable(
        "MutableDenseHashTableV2", "words", words, empty_key="<e>", deleted_key="<d>", **small
    )

    def restored(keys, values, query):
        table = Ops("MutableDenseHashTableV2", value_dtype=tf.float32, **reserved)
        return in_order(
            table.step("LookupTableImport", keys=keys, values=values),
            *table.reads(query, f32(9))[:2],
        )

    buckets = i64([[4], [-2], [2], [-1]]), normal(4, 1), i64([2, 4, 1])
    yield Program(
        "LookupTableImportV2", "buckets", restored, [buckets], resize=False, known_rank=False
    )


def vocabulary_files():
    columns = scratch_file("columns.txt", b"cat\t7\t0.5\r\ndog\t-2\t1e3\nan eel\t3\t2")
    gap = scratch_file("gap.txt", b"cat\n\ndog\n")
    animals = strings(["dog", "cat", "an eel", "cat\t7\t0.5"])

    def from_file(label, query, default, maker="HashTableV2", path=columns, error=False, **attrs):
        def build(filename, keys, default):
            table = Ops(maker, key_dtype=keys.dtype, value_dtype=default.dtype)
            fill = table.step("InitializeTableFromTextFile", filename=filename, **attrs)
            return in_order(fill, *table.reads(keys, default))

        ops, calls = ops_of(maker, "InitializeTableFromTextFile"), [(path, query, default)] * 2
        return Program(
            ops, label, build, calls, error=error, host=not error, compare=sorted_entries
        )

    lines = {"key_index": -2, "value_index": -1}
    yield from_file("lines", animals, i64(-1), "HashTable", offset=2, **lines)
    yield from_file("floats", animals, f32(0), key_index=0, value_index=2, vocab_size=2)
    yield from_file("offset", animals, np.int32(0), key_index=0, value_index=1, offset=10)
    yield from_file("wide_offset", animals, i64(0), key_index=0, value_index=1, offset=10)
    yield from_file(
        "reverse", i64([2, 5]), strings("?"), key_index=-1, value_index=0, delimiter=" "
    )
    odd = scratch_file("odd.txt", b"\xef\xbb\xbfcat\r\nd\rog\ndog\r\r\n\ran eel\ndog\r")
    yield from_file("returns_and_a_mark", animals, i64(-1), path=odd, **lines)
    yield from_file("too_short", animals, i64(0), error=True, vocab_size=4, **lines)
    yield from_file("no_column", animals, i64(0), error=True, key_index=0, value_index=3)
    yield from_file("empty_line", animals, i64(0), path=gap, error=True, **lines)
    yield from_file(
        "no_file", animals, i64(0), path=strings(gap.item() + b"x"), error=True, **lines
    )

    def remap(new, old):
        return raw.GenerateVocabRemapping(
            new_vocab_file=new,
            old_vocab_file=old,
            new_vocab_offset=1,
            num_new_vocab=3,
            old_vocab_size=2,
        )

    files = scratch_file("new.txt", b"a\nb\nc\nd\ne\n"), scratch_file("old.txt", b"d\nb\nc\n")
    yield Program("GenerateVocabRemapping", "window", remap, [files])


def filled_on_loading(maker, label, keys, values, query, default, **attrs):
    """Only where the call does not change the table is the lookup compiled."""

    def build(query, default):
        types = {"value_dtype": values.dtype, "key_dtype": keys.dtype}
        if "Dense" in maker:
            del types["key_dtype"]
        table = Ops(maker, **types, **attrs)
        op = "LookupTableInsert" if "Mutable" in maker else "LookupTableImport"
        fill = table.step(op, keys=keys, values=values)()
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS, fill)
        return [step() for step in table.reads(query, default)[:2]]

    ops = f"{maker} LookupTableFindV2 LookupTableSizeV2"
    return Program(ops, f"compiled_{label}", build, [(query, default)], known_rank=False)


def compiled_lookups():
    # Each length around a word's seven bytes, and zeros at the end, which padding must not hide.
    texts = strings([byte * n for byte in (b"\0", b"\xff") for n in range(1, 23)] + [b""])
    numbers = i64([2**63 - 1, -(2**63), *range(-20, 23)])
    columns = {
        "string": texts[::-1],
        "int64": numbers[::-1],
        "int32": np.arange(-20, 25, dtype=np.int32) * 2**26,
        "float32": np.concatenate([SPECIAL, normal(31)]),
        "float64": normal(45).astype(np.float64) / 3,
        "bool": numbers % 3 == 0,
    }
    for name, values in columns.items():
        given = texts[::2], values[::2], texts.reshape(9, 5), values[1, ...]
        yield filled_on_loading("HashTableV2", f"string_to_{name}", *given)
        if name != "bool":
            given = numbers[::2], values[::2], numbers, values[::-1]
            yield filled_on_loading("MutableHashTableV2", f"int64_to_{name}", *given)
        if name != "string":
            rows = values.reshape(15, 3)
            given = texts[:15], rows, texts[10:20], rows[2]
            maker = "MutableHashTableOfTensorsV2"
            yield filled_on_loading(maker, f"rows_of_{name}", *given, value_shape=[3])
    small = columns["int32"]
    yield filled_on_loading("HashTableV2", "int32", small[::2], texts[::2], small, strings("?"))
    yield filled_on_loading("HashTableV2", "defaults", KEYS, i64(range(4)), QUERY[0], i64([7, 8]))
    pairs, reserved = strings([["a", "bc"], ["ab", "c"]]), {"empty_key": ["", ""]}
    given = pairs[:1], i64([5]), pairs, i64(-1)
    yield filled_on_loading(
        "MutableDenseHashTableV2", "pairs", *given, deleted_key=["", "d"], **reserved
    )


CASES = [
    *compiled_lookups(),
    *static_tables(),
    *mutable_tables(),
    *dense_tables(),
    *vocabulary_files(),
]
