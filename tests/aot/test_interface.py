"""The C interface, as a C programmer meets it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import manual
import numpy as np
import pytest
import tensorflow as tf
from op_cases import assert_matches, f32, i32, normal

import headrace
from headrace.backends.cpu.cores import usable_cores

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples" / "digits"

EXPECT = """
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <string.h>
#define EXPECT(x) if (!(x)) return printf("line %d: %s", __LINE__, #x), 1
"""


def spec(name, *shape, dtype=tf.float32):
    return tf.TensorSpec(shape, dtype, name)


@pytest.fixture(scope="module")
def digits(compiled):
    return compiled(DIGITS / "model")


@pytest.fixture(scope="module")
def counter(save, compiled):
    total, step = tf.Variable([1.0, 2.0], name="total"), tf.Variable(10.0, name="step")
    model = save(
        [total, step],
        add=(lambda x: {"sum": total.assign_add(x * step)}, spec("x", 2)),
        read=(lambda: {"twice": total * 2},),
    )
    return compiled(model, "--name", "counter", "--signature", "read", "--signature", "add")


def test_the_manual(tmp_path, tool):
    for name in "cc", "aarch64-linux-gnu-gcc", "qemu-aarch64":
        tool(name)
    page = manual.DOCS / "c.md"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "build").mkdir()
    (tmp_path / "build" / "classify.c").write_text(manual.code(page, "c")[0])
    commands = "".join(manual.code(page, "sh"))
    script = f'headrace() {{ "$PYTHON" -m headrace "$@"; }}\n{commands}'
    environment = os.environ | {"PYTHON": sys.executable}
    printed = subprocess.check_output(
        ["sh", "-ec", script], cwd=tmp_path, env=environment, text=True
    )
    [digit] = headrace.load(DIGITS / "model")(image=np.zeros((1, 8, 8)))["digit"]
    assert f"\n{digit}\n{digit}\n" in printed
    assert printed.count("probabilities: float32[4, 10], first") == 2


def test_any_batch_on_any_number_of_threads(digits):
    images = np.load(DIGITS / "held_out.npz")["image"]
    signature = tf.saved_model.load(str(DIGITS / "model")).signatures["serving_default"]
    for threads in 1, 3, 16, 64, 0:
        with digits.caller(threads=threads) as call:
            for batch in 2, len(images), 1, 0, 7:
                got = call(image=images[:batch])
                for name, want in signature(image=tf.constant(images[:batch])).items():
                    assert_matches(got[name], want.numpy(), 1e-5)


def test_only_the_interface_is_public(digits, tool):
    listed = subprocess.check_output(
        [tool("nm"), "-g", "--defined-only", digits.folder / "model.o"]
    )
    names = {line.split()[-1] for line in listed.decode().splitlines()}
    assert names == {"model_open", "model_run", "model_variable", "model_close"}


def test_two_models_in_one_program_and_variables_in_a_handle(digits, counter):
    source = """
    #include "model.h"
    #include "counter.h"
    int main(void) {
        counter_handle *a, *b;
        counter_error error;
        EXPECT(!counter_open("counter.weights", 0, &a, NULL));
        EXPECT(!counter_open("counter.weights", 0, &b, NULL));
        float x[2] = {1, 3};
        counter_add_inputs inputs = {{x, {2}}};
        counter_add_outputs first, second;
        counter_read_outputs read;
        EXPECT(!counter_add_run(a, &inputs, &first, NULL));
        inputs.x.data = first.sum.data;
        EXPECT(!counter_add_run(a, &inputs, &second, NULL));
        EXPECT(first.sum.data[1] == 32 && second.sum.data[1] == 352);
        EXPECT(!counter_read_run(a, NULL, &read, NULL) && read.twice.data[1] == 704);
        EXPECT(!counter_read_run(b, NULL, &read, NULL) && read.twice.data[1] == 4);

        void *data;
        size_t bytes;
        EXPECT(!counter_variable(a, "total", &data, &bytes, NULL));
        EXPECT(bytes == 8 && ((float *)data)[0] == 121);
        ((float *)data)[0] = 4;
        EXPECT(!counter_read_run(a, NULL, &read, NULL) && read.twice.data[0] == 8);
        EXPECT(counter_variable(a, "step", &data, &bytes, &error) == COUNTER_NOT_FOUND);
        EXPECT(strstr(error.message, "'step'"));
        counter_close(a);
        counter_close(b);

        model_handle *other;
        EXPECT(model_open("counter.weights", 1, &other, NULL) == MODEL_FAILED_PRECONDITION);
        EXPECT(!other);
        return 0;
    }
    """
    before = (counter.folder / "counter.weights").read_bytes()
    counter.run_c(EXPECT + source, digits)
    counter.run_c(EXPECT + source, digits, compiler=["c++"])
    assert (counter.folder / "counter.weights").read_bytes() == before


def test_a_handle_owns_its_weights_and_shares_them_with_the_next(digits):
    source = """
    #include <malloc.h>
    #include <unistd.h>
    #include "model.h"
    static float images[64] = {3, 1, 4, 1, 5};
    static float answer(model_handle *handle) {
        model_inputs inputs = {{images, {1, 8, 8}}};
        model_outputs outputs;
        return model_run(handle, &inputs, &outputs, NULL) ? -1 : outputs.probabilities.data[0];
    }
    static size_t in_use(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }
    int main(void) {
        model_handle *a, *b, *c;
        size_t start = in_use();
        EXPECT(!model_open("own.weights", 1, &a, NULL));
        size_t with_one = in_use();
        EXPECT(!model_open("own.weights", 1, &b, NULL));
        EXPECT(in_use() - with_one + SIZE / 2 < with_one - start);
        float before = answer(a);
        EXPECT(before > 0);

        FILE *file = fopen("own.weights", "r+b");
        EXPECT(!fseek(file, 64, SEEK_SET));
        for (int i = 64; i < SIZE; i++) fputc(0x40, file);
        EXPECT(!fclose(file) && answer(a) == before);
        EXPECT(model_open("own.weights", 1, &c, NULL) == MODEL_DATA_LOSS);
        EXPECT(!truncate("own.weights", 0) && answer(a) == before);
        model_close(a);
        EXPECT(answer(b) == before);
        model_close(b);
        EXPECT(in_use() < start + SIZE / 2);
        EXPECT(!model_open("model.weights", 1, &c, NULL) && answer(c) == before);
        model_close(c);
        return 0;
    }
    """
    weights = shutil.copy(digits.folder / "model.weights", digits.folder / "own.weights")
    digits.run_c(EXPECT + source.replace("SIZE", str(weights.stat().st_size)))


def test_bad_arguments_threads_and_forks(digits):
    source = """
    #include <dirent.h>
    #include <sys/wait.h>
    #include <time.h>
    #include <unistd.h>
    #include "model.h"
    static int has_threads(int wanted) {
        for (int tries = 0; tries < 2000; tries++) {  /* a joined thread is listed for a moment */
            DIR *folder = opendir("/proc/self/task");
            int count = -2;
            while (readdir(folder)) count++;
            closedir(folder);
            if (count == wanted) return 1;
            nanosleep(&(struct timespec){0, 5000000}, NULL);
        }
        return 0;
    }
    static float images[2000 * 64];
    int main(void) {
        model_handle *handle;
        model_error error;
        model_outputs out;
        EXPECT(model_open(NULL, 1, &handle, NULL) == MODEL_INVALID_ARGUMENT);
        EXPECT(model_open("model.weights", 1, NULL, NULL) == MODEL_INVALID_ARGUMENT);
        EXPECT(model_open("model.weights", -1, &handle, NULL) == MODEL_INVALID_ARGUMENT);
        model_close(NULL);
        EXPECT(!model_open("model.weights", 4, &handle, NULL) && has_threads(4));

        model_inputs good = {{images, {2000, 8, 8}}};
        model_inputs bad[] = {
            {{images, {1, 8, 9}}}, {{images, {-1, 8, 8}}}, {{NULL, {1, 8, 8}}},
            {{images, {1LL << 58, 8, 8}}}, {{images, {1LL << 38, 8, 8}}},
        };
        for (int i = 0; i < 5; i++) {
            int status = model_run(handle, &bad[i], &out, &error);
            printf("%d %s\\n", status, error.message);
        }
        EXPECT(model_run(NULL, &good, &out, NULL) == MODEL_INVALID_ARGUMENT);
        EXPECT(model_run(handle, NULL, &out, NULL) == MODEL_INVALID_ARGUMENT);
        EXPECT(model_run(handle, &good, NULL, NULL) == MODEL_INVALID_ARGUMENT);
        EXPECT(!model_run(handle, &good, &out, NULL));

        float answer = out.probabilities.data[19999];
        if (!fork()) {
            int failed = model_run(handle, &good, &out, NULL);
            failed = failed || out.probabilities.data[19999] != answer;
            model_close(handle);
            _exit(failed);
        }
        int child;
        EXPECT(wait(&child) > 0 && child == 0);
        model_close(handle);
        EXPECT(has_threads(1));
        EXPECT(!model_open("model.weights", 0, &handle, NULL) && has_threads(CORES));
        return 0;
    }
    """
    source = source.replace("CORES", str(usable_cores()))
    *lines, exhausted = digits.run_c(EXPECT + source).splitlines()
    assert lines == [
        "3 input 'image' must have shape [?, 8, 8], not [1, 8, 9]",
        "3 input 'image' must have shape [?, 8, 8], not [-1, 8, 8]",
        "3 input 'image' has no data",
        f"3 input 'image' is too large: [{1 << 58}, 8, 8]",
    ]
    assert exhausted.startswith("8 the call needs")


def test_a_handle_refuses_a_second_thread(digits):
    source = """
    #include <pthread.h>
    #include "model.h"
    static float images[2000 * 64];
    static int refusal;
    static void *run_until_refused(void *handle) {
        model_inputs inputs = {{images, {2000, 8, 8}}};
        model_outputs outputs;
        while (!__atomic_load_n(&refusal, __ATOMIC_SEQ_CST)) {
            int status = model_run(handle, &inputs, &outputs, NULL);
            __atomic_or_fetch(&refusal, status, __ATOMIC_SEQ_CST);
        }
        return NULL;
    }
    int main(void) {
        model_handle *handle;
        pthread_t other;
        EXPECT(!model_open("model.weights", 1, &handle, NULL));
        EXPECT(!pthread_create(&other, NULL, run_until_refused, handle));
        run_until_refused(handle);
        pthread_join(other, NULL);
        model_close(handle);
        return printf("%d", refusal) < 0;
    }
    """
    assert digits.run_c(EXPECT + source) == str(tf.errors.FAILED_PRECONDITION)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "NOT_FOUND: cannot open .*other: No such file"),
        (lambda _: b"", "DATA_LOSS: .* is not a headrace weights file"),
        (lambda x: b"x" + x[1:], "DATA_LOSS: .* is not a headrace weights file"),
        (lambda x: x[:8] + b"\2" + x[9:], "UNIMPLEMENTED: .* version 2, but"),
        (lambda x: x[:16] + bytes(16) + x[32:], "FAILED_PRECONDITION: .* not compiled together"),
        (lambda x: x[:-64], r"DATA_LOSS: .* has \d+ bytes, not"),
        (lambda x: x[:999] + bytes([x[999] ^ 1]) + x[1000:], "DATA_LOSS: .* checksum"),
    ],
)
def test_a_wrong_weights_file(digits, tmp_path, change, message):
    if change:
        (tmp_path / "other").write_bytes(change((digits.folder / "model.weights").read_bytes()))
    with pytest.raises(digits.Error, match=message):
        digits.caller(weights=tmp_path / "other")


def test_failed_checks_give_their_values_and_keep_earlier_writes(save, compiled):
    calls = tf.Variable(0)

    def checked(x, index):
        with tf.control_dependencies([calls.assign_add(1)]):
            data = ["100%s {of} it", x, x > 0, tf.cast(x, tf.int8), tf.as_string(x) + "%n"]
            check = tf.Assert(x < 5, data, name="small")
        with tf.control_dependencies([check]):
            return {"y": tf.gather(f32([4, 5, 6]), index), "calls": calls.read_value()}

    library = compiled(save([calls], f=(checked, spec("x"), spec("index", None, dtype=tf.int32))))
    with library.caller() as call:
        message = "assertion failed: [100%s {of} it] [7.5] [True] [7] [7.500000%n]"
        with pytest.raises(
            library.Error, match=rf"INVALID_ARGUMENT: .*small.*{re.escape(message)}"
        ):
            call(x=7.5, index=[0])
        assert call(x=1, index=[2, 0])["calls"] == 2
        with pytest.raises(library.Error, match=r"INVALID_ARGUMENT: .*Gather.*-7"):
            call(x=1, index=[0, -7])
        assert call(x=1, index=[2, 0])["y"].tolist() == [6, 4]


def test_sizes_that_need_programs_of_their_own(save, compiled):
    def combine(a, b):
        return {"sum": a + b, "same": a, "shape": tf.shape(b), "fixed": tf.constant([3, 4])}

    library = compiled(save(f=(combine, spec("a", None, 3), spec("b", None, 3))))
    with library.caller() as call:
        for rows in (6, 6), (1, 1), (1, 9), (9, 1), (0, 0):
            inputs = {"a": normal(rows[0], 3), "b": normal(rows[1], 3, seed=1)}
            got = call(**inputs)
            for name, want in combine(**inputs).items():
                assert_matches(got[name], np.asarray(want))
        with pytest.raises(library.Error, match=r"INVALID_ARGUMENT: .*add.*2.*3"):
            call(a=normal(2, 3), b=normal(3, 3))


def test_sizes_that_an_input_s_values_give(save, compiled):
    sizes = spec("sizes", 2, dtype=tf.int64)
    library = compiled(save(f=(lambda x, sizes: {"y": tf.fill(sizes, x)}, spec("x"), sizes)))
    with library.caller() as call:
        for shape in [1, 1], [70, 3], [0, 2]:
            assert_matches(call(x=2, sizes=shape)["y"], np.full(shape, 2, np.float32))
        with pytest.raises(library.Error, match=r"INVALID_ARGUMENT: .*Fill.*-2"):
            call(x=2, sizes=[3, -2])
        with pytest.raises(library.Error, match="RESOURCE_EXHAUSTED"):
            call(x=2, sizes=[1 << 32, 1 << 32])  # the product wraps to zero


def test_training_follows_tensorflow(save, compiled):
    w = tf.Variable(normal(5, 3))

    def step(x, label):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(label, x @ w))
        w.assign_sub(0.5 * tape.gradient(loss, w))
        return {"loss": loss}

    model = save([w], f=(step, spec("x", None, 5), spec("label", None, dtype=tf.int32)))
    with compiled(model).caller() as call:
        for batch in 6, 6, 1, 3:
            inputs = {"x": normal(batch, 5), "label": i32(range(batch)) % 3}
            assert_matches(call(**inputs)["loss"], step(**inputs)["loss"].numpy())


def test_a_tf1_variable_as_an_output(tmp_path, compiled):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        count, fixed = (v1.Variable(x, use_resource=False) for x in ([1, 2], 7))
        step = v1.placeholder(tf.int32, [2])
        outputs = {"count": v1.assign_add(count, step), "fixed": fixed._ref()}
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"step": step}, outputs)
    with compiled(tmp_path / "model").caller() as call:
        assert [call(step=[1, 10])["count"].tolist() for _ in range(2)] == [[2, 12], [3, 22]]
        assert call(step=[0, 0])["fixed"] == 7


def test_only_a_random_op_with_no_seed_differs_between_handles_and_processes(save, compiled):
    def draw():
        seeds = {"seeded": 5, "fresh": 0}
        return {
            k: tf.raw_ops.RandomUniform(shape=[8], dtype=tf.float32, seed=x)
            for k, x in seeds.items()
        }

    library, want = compiled(save(f=(draw,))), tf.function(draw, autograph=False)()["seeded"]
    with library.caller() as first, library.caller() as second:
        draws = first(), second(), first()
    assert len({x["fresh"].tobytes() for x in draws}) == 3
    assert [np.array_equal(x["seeded"], want) for x in draws] == [True, True, False]
    library.run_c(EXPECT + FORKED_DRAWS)


FORKED_DRAWS = """
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "model.h"
int main(void) {
    model_handle *handle;
    model_outputs out;
    float theirs[16];
    int ends[2];
    EXPECT(!model_open("model.weights", 1, &handle, NULL) && !pipe(ends));
    EXPECT(!model_run(handle, NULL, &out, NULL));
    int is_child = !fork();
    EXPECT(!model_run(handle, NULL, &out, NULL));
    if (is_child)
        _exit(write(ends[1], out.fresh.data, 32) < 0 || write(ends[1], out.seeded.data, 32) < 0);
    EXPECT(wait(NULL) > 0 && read(ends[0], theirs, 64) == 64);
    EXPECT(memcmp(theirs, out.fresh.data, 32) && !memcmp(theirs + 8, out.seeded.data, 32));
    model_close(handle);
    return 0;
}
"""


def test_names_are_only_data(save, compiled):
    names = [
        "*/ oops /*",
        "a\n#error oops",
        "int",
        "a-b",
        "a_b",
        "A_B",
        "9",
        "",
        "EOF",
        '"??/',
        "é",
    ]
    state = tf.Variable(0.0, name="a/b")

    def named(x):
        check = tf.Assert(x > 0, ['"\n@headrace_entry %n\\00\0'])
        with tf.control_dependencies([check, state.assign_add(x)]):
            return {name: x + i for i, name in enumerate(names)}

    library = compiled(save([state], f=(named, spec("x"))))
    printed = library.run_c((library.folder / "example.c").read_text())
    members = library.report["signatures"]["f"]["outputs"]
    expected = [
        f"{members[name]['member']}: float32[], first {i + 1}" for i, name in enumerate(names)
    ]
    assert sorted(printed.splitlines()) == sorted(expected)
    with library.caller() as call, pytest.raises(library.Error) as failure:
        call(x=-1)
    assert '["\n@headrace_entry %n\\00\\x00]' in failure.value.message


def test_host_nodes_are_listed_and_can_be_left_out(tmp_path, compiled, refusal):
    with tf.Graph().as_default() as graph:
        file = tf.compat.v1.placeholder(tf.string, [], "file")
        pixels = tf.io.decode_png(tf.identity(file), 1, name="decode")
        numbers = tf.cast(tf.reshape(pixels, [-1]), tf.float32, name="parse")
        squares = tf.cast(tf.square(numbers, name="square"), tf.uint8)
        tf.raw_ops.EncodePng(image=tf.reshape(squares, [1, -1, 1]), name="show")
    model = tmp_path / "graph.pb"
    model.write_bytes(graph.as_graph_def().SerializeToString())
    listed = re.findall(r"^  '(\w+)' \((\w+)\)", refusal(model), re.MULTILINE)
    assert listed == [("decode", "DecodePng"), ("show", "EncodePng")]
    part = "--inputs", "parse", "--outputs", "square"
    assert "--shape parse=" in refusal(model, *part)
    with compiled(model, *part, "--shape", "parse=?").caller() as call:
        assert call(parse=[2, 3])["square"].tolist() == [4, 9]


def test_other_refusals(save, refusal):
    model = save(
        pinned=(
            lambda x, n: {"y": tf.abs(tf.signal.rfft(x, n))},
            spec("x", 4),
            spec("n", 1, dtype=tf.int32),
        ),
        axis=(lambda x, n: {"y": tf.cumsum(x, n)}, spec("x", 2, 2), spec("n", dtype=tf.int32)),
        sized=(lambda x: {"y": tf.abs(tf.signal.fft(tf.complex(x, x)))}, spec("x", None)),
        wrong=(lambda x: {"y": tf.reshape(x, [11, 13])}, spec("x", None)),
    )
    assert "rfft' needs the value of input 'n'" in refusal(model, "--signature", "pinned")
    assert "the value of input 'n' as a constant" in refusal(model, "--signature", "axis")
    assert "depends on an open size" in refusal(model, "--signature", "sized")
    assert "it fails: " in refusal(model, "--signature", "wrong", "--shape", "x=5")
    assert "--signature" in refusal(model)
    digits = DIGITS / "model"
    assert "C identifier" in refusal(digits, "--name", "../up")
    assert "float32[?, 8, 8], not float32[1, 9, 8]" in refusal(digits, "--shape", "image=1,9,8")
    assert "no input 'x'" in refusal(digits, "--shape", "x=1")
    assert "--shape takes" in refusal(digits, "--shape", "image=a")


def test_no_linker_is_needed(digits, compiled, tmp_path, monkeypatch):
    folder = shutil.copytree(digits.folder, tmp_path / "again")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        library = compiled(DIGITS / "model", "--shape", "image=3,?,?", folder=folder)
    assert "no linker" in library.report["not_linked"]
    assert not (folder / "libmodel.so").exists()
    assert "digit: int64[3]" in library.run_c((folder / "example.c").read_text())
