"""Models with run-time sizes, strings and composite tensors, called from C."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from op_cases import assert_matches, f32, normal

EXPECT = """
#include <stdio.h>
#include <string.h>
#include "model.h"
#define EXPECT(x) if (!(x)) return printf("line %d: %s", __LINE__, #x), 1
"""


def spec(name, *shape, dtype=tf.float32):
    return tf.TensorSpec(shape, dtype, name)


def check(call, function, **inputs):
    got = call(**inputs)
    for name, want in function(**{k: tf.constant(x) for k, x in inputs.items()}).items():
        assert_matches(got[name], np.asarray(want, got[name].dtype), 1e-5)


def test_sizes_from_data_routines_growing_loops_and_lists(save, compiled):
    def model(x, boxes):
        distinct, positions = tf.unique(tf.cast(x * 2, tf.int32))
        count = tf.size(distinct)
        _, grown, items = tf.while_loop(
            lambda i, *_: i < count,
            lambda i, y, items: (i + 1, tf.concat([y, y[-1:] + 1], 0), items.write(i, y[-1][None])),
            (0, f32([1]), tf.TensorArray(tf.float32, count + 1, element_shape=[1])),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape(None)),
        )
        padded, _ = tf.raw_ops.NonMaxSuppressionV4(
            boxes=boxes,
            scores=x,
            max_output_size=5,
            iou_threshold=0.3,
            score_threshold=0.0,
            pad_to_max_output_size=True,
        )
        return {
            "positive": tf.boolean_mask(x, x > 0),
            "distinct": distinct,
            "positions": positions,
            "grown": grown,
            "joined": tf.reshape(items.write(count, f32([7])).concat(), [-1]),
            "kept": tf.image.non_max_suppression(boxes, x, 20, 0.3),
            "padded": padded,
        }

    library = compiled(save(f=(model, spec("x", None), spec("boxes", None, 4))))
    with library.caller() as call:
        for count in 9, 0, 300, 1, 4:
            check(call, model, x=normal(count), boxes=normal(count, 4, seed=1))
        with pytest.raises(library.Error, match=r"INVALID_ARGUMENT: .*NonMaxSuppression"):
            call(x=normal(3), boxes=normal(2, 4))


def test_a_model_that_takes_only_unusual_sizes(save, compiled):
    def model(x, sizes):
        return {"y": tf.reshape(x, [11, 13]), "z": tf.reshape(x, sizes)}

    library = compiled(save(f=(model, spec("x", None), spec("sizes", 2, dtype=tf.int32))))
    with library.caller() as call:
        check(call, model, x=normal(143), sizes=[13, 11])
        with pytest.raises(library.Error, match=r"INVALID_ARGUMENT: .*Reshape"):
            call(x=normal(4), sizes=[2, 2])


def test_ops_that_cannot_take_every_size_say_which(save, compiled):
    def model(x):
        return {"y": tf.reshape(tf.squeeze(tf.linalg.det(x)[:, None]) * 2, [-1])}

    library = compiled(save(f=(model, spec("x", None, None, None))))
    assert any("axis 1 of 'x'" in x for x in library.report["signatures"]["f"]["conditions"])
    with library.caller() as call:
        for batch, size in (5, 3), (1, 2):
            check(call, model, x=normal(batch, size, size))
        with pytest.raises(library.Error, match=r"INVALID_ARGUMENT: .*Determinant' needs .*64"):
            call(x=normal(2, 65, 65))


def test_sampling_takes_any_batch(save, compiled):
    def model(x):
        return {"class": tf.random.categorical(x * 1e4, 1)[:, 0], "rows": tf.random.shuffle(x)}

    with compiled(save(f=(model, spec("x", None, 5)))).caller() as call:
        for x in np.eye(5, dtype=np.float32)[:0], np.eye(5, dtype=np.float32)[[3, 1, 4]]:
            got = call(x=x)
            assert got["class"].tolist() == x.argmax(1).tolist()
            assert sorted(got["rows"].tolist()) == sorted(x.tolist())


@pytest.fixture(scope="module")
def words(save, compiled):
    suffixes = tf.Variable([b"", b"s\0"])

    def model(text):
        long = tf.boolean_mask(text, tf.not_equal(text, ""))
        return {"long": long + suffixes[1], "same": text, "fixed": tf.constant("yes")}

    return compiled(save([suffixes], f=(model, spec("text", None, dtype=tf.string)))), model


def test_strings_go_in_and_out(words):
    library, model = words
    with library.caller() as call:
        for text in [b"a", b"", b"\xff\0b", b"c" * 5000], [], [b""], [b"one"] * 999:
            got, want = call(text=text), model(tf.constant(text, tf.string))
            assert {k: x.tolist() for k, x in got.items()} == {
                k: np.array(x.numpy(), object).tolist() for k, x in want.items()
            }
    assert "fixed: string[], first yes" in library.run_c((library.folder / "example.c").read_text())


def test_strings_last_until_the_second_run_and_bad_ones_are_refused(words):
    source = """
    #include <malloc.h>
    static size_t in_use(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }
    static char large[1 << 20];
    int main(void) {
        model_handle *handle;
        model_error error;
        model_outputs first, second;
        size_t before = in_use();
        EXPECT(!model_open("model.weights", 1, &handle, NULL));
        model_string text[] = {{NULL, 0}, {"cat", 3}, {large, sizeof large}};
        model_inputs inputs = {{text, {3}}};
        EXPECT(!model_run(handle, &inputs, &first, NULL) && first.long_.shape[0] == 2);

        model_string bad[] = {{NULL, 1}, {"", (size_t)-1}, {"", 1 << 30}, {"", 1 << 30}};
        model_inputs missing = {{bad, {1}}}, huge = {{bad + 1, {1}}}, many = {{bad + 2, {2}}};
        EXPECT(model_run(handle, &missing, &second, &error) == MODEL_INVALID_ARGUMENT);
        EXPECT(!strcmp(error.message, "string 0 of 'text' has no data"));
        EXPECT(model_run(handle, &huge, &second, NULL) == MODEL_RESOURCE_EXHAUSTED);
        EXPECT(model_run(handle, &many, &second, NULL) == MODEL_RESOURCE_EXHAUSTED);

        model_inputs again = {{first.long_.data, {2}}};
        EXPECT(!model_run(handle, &again, &second, NULL));
        EXPECT(first.long_.data[0].size == 5 && !memcmp(first.long_.data[0].data, "cats", 5));
        EXPECT(second.long_.data[0].size == 7 && !memcmp(second.long_.data[0].data, "cats\\0s", 7));
        model_close(handle);
        EXPECT(in_use() < before + sizeof large / 2);
        return 0;
    }
    """
    words[0].run_c(EXPECT + source)


def test_an_assertion_shows_its_text(save, compiled):
    def model(text):
        with tf.control_dependencies([tf.Assert(tf.equal(text, "yes"), ["got", text])]):
            return {"same": tf.identity(text)}

    library = compiled(save(f=(model, spec("text", dtype=tf.string))))
    with library.caller() as call, pytest.raises(library.Error, match=r"\[100%s not that\]"):
        call(text=b"100%s not that")


def test_sparse_and_ragged_tensors_by_their_parts(tmp_path, compiled):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        sparse = v1.sparse_placeholder(tf.float32, [None, 3])
        ragged = v1.ragged.placeholder(tf.float32, 2, [])
        outputs = {"twice": sparse * 2, "next": ragged + 1}
        v1.saved_model.simple_save(
            session, str(tmp_path / "m"), {"s": sparse, "r": ragged}, outputs
        )
    library = compiled(tmp_path / "m")
    inputs = {
        "r.values": [1, 2, 3],
        "r.row_splits_0": [0, 2],
        "r.row_splits_1": [0, 1, 3],
        "s.indices": [[0, 1], [4, 2]],
        "s.values": [5, 6],
        "s.dense_shape": [5, 3],
    }
    with library.caller() as call:
        assert {name: x.tolist() for name, x in call(**inputs).items()} == {
            "next.values": [2, 3, 4],
            "next.row_splits_0": [0, 2],
            "next.row_splits_1": [0, 1, 3],
            "twice.indices": [[0, 1], [4, 2]],
            "twice.values": [10, 12],
            "twice.dense_shape": [5, 3],
        }
    assert "s_dense_shape;" in (library.folder / "model.h").read_text()


def test_a_mutable_table_ships_for_reading_only(save, compiled, refusal):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "?")
    table.insert(tf.constant([7, 9], tf.int64), ["seven", "nine"])
    keys = spec("keys", None, dtype=tf.int64)
    model = save(
        [table],
        find=(lambda keys: {"words": table.lookup(keys)}, keys),
        drop=(lambda keys: {"words": (table.remove(keys), table.lookup(keys))[1]}, keys),
    )
    with compiled(model, "--signature", "find").caller() as call:
        assert call(keys=[9, 8, 7])["words"].tolist() == [b"nine", b"?", b"seven"]
    assert "(LookupTableRemoveV2)" in refusal(model, "--signature", "drop")


def test_a_click_model_from_examples_to_scores(tmp_path, compiled):
    v1, columns, rng = tf.compat.v1, tf.feature_column, np.random.default_rng(0)
    vocabulary = tmp_path / "sites.txt"
    vocabulary.write_text("".join(f"site{i}\n" for i in range(50)))
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(1)
        site = columns.categorical_column_with_vocabulary_file(
            "site", str(vocabulary), num_oov_buckets=2
        )
        tags = columns.categorical_column_with_hash_bucket("tags", 30)
        age = columns.numeric_column("age", default_value=1.0)
        crossed = columns.crossed_column([site, columns.bucketized_column(age, [2, 5])], 17)
        wanted = [age, columns.indicator_column(crossed)]
        wanted += (columns.embedding_column(x, 4) for x in (site, tags))
        examples = v1.placeholder(tf.string, [None])
        features = tf.io.parse_example(examples, columns.make_parse_example_spec(wanted))
        click = tf.sigmoid(v1.feature_column.input_layer(features, wanted) @ normal(26, 1))
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        signature = {"examples": examples}, {"click": click}
        v1.saved_model.simple_save(
            session, str(tmp_path / "m"), *signature, v1.tables_initializer()
        )
        library = compiled(tmp_path / "m")
        vocabulary.unlink()
        shutil.rmtree(tmp_path / "m")

        def example():
            record = tf.train.Example()
            for key, most in ("site", 1), ("tags", 3):
                drawn = rng.integers(0, 60, rng.integers(most + 1))
                record.features.feature[key].bytes_list.value.extend(b"site%d" % x for x in drawn)
            record.features.feature["age"].float_list.value.append(rng.uniform(0, 7))
            return record.SerializeToString()

        with library.caller() as call:
            for batch in 1, 40, 1, 4:
                given = [example() for _ in range(batch)]
                want = session.run(click, {examples: given})
                assert_matches(call(examples=given)["click"], want, 1e-5)
            with pytest.raises(library.Error, match=r"INVALID_ARGUMENT: .*ParseExample"):
                call(examples=[given[0][:-1]])
            wrong = tf.train.Example()
            wrong.features.feature["tags"].int64_list.value.append(1)
            with pytest.raises(library.Error, match=r"INVALID_ARGUMENT: .*ParseExample.*\btags\b"):
                call(examples=[wrong.SerializeToString()])
