"""Each target's kernels against TensorFlow, and the test of the CPU."""

import platform
import re
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from op_cases import SPECIAL, assert_matches, integers, normal

from headrace.backends.cpu.c_abi import cpu
from headrace.backends.cpu.codegen import toolchain

SPECS = [
    tf.TensorSpec([None, 30, 29, 3], name="image"),
    tf.TensorSpec([None, 19], tf.int32, "ids"),
    tf.TensorSpec([None, 37], name="x"),
]


def weight(*shape):
    return tf.constant(normal(*shape) / np.float32(np.sqrt(np.prod(shape[:-1]))))


def convolutions(image):
    first = tf.nn.relu(tf.nn.conv2d(image, weight(3, 3, 3, 64), 1, "SAME") + weight(64))
    winograd = tf.nn.conv2d(first, weight(3, 3, 64, 64), 1, "SAME")
    depthwise = tf.nn.depthwise_conv2d(winograd, weight(3, 3, 64, 1), [1, 2, 2, 1], "SAME")
    pointwise = tf.nn.conv2d(tf.nn.relu6(depthwise), weight(1, 1, 64, 21), 1, "VALID")
    return {
        "winograd": winograd,
        "depthwise": depthwise,
        "strided": tf.nn.conv2d(pointwise, weight(5, 3, 21, 7), 2, "VALID"),
        "pooled": tf.nn.max_pool2d(pointwise, 3, 2, "SAME"),
        "averaged": tf.reduce_mean(pointwise, [1, 2]),
    }


def attention(ids):
    x = tf.gather(tf.constant(normal(50, 33)), ids)
    q, k, v = (tf.reshape(x @ weight(33, 33) + i, [-1, 19, 3, 11]) for i in range(3))
    scores = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / 4)
    mixed = tf.reshape(tf.einsum("bhqk,bkhd->bqhd", scores, v), [-1, 19, 33])
    mean, variance = tf.nn.moments(mixed, [-1], keepdims=True)
    return {"attention": tf.nn.gelu((mixed - mean) * tf.math.rsqrt(variance + 1e-5))}


def rows(x):
    def step(i, state):
        return i + 1, tf.tanh(state @ weight(37, 37) + x)

    return {
        "sums": tf.reduce_sum(x, 0),
        "largest": tf.argmax(x, 1),
        "top": tf.math.top_k(x, 5).indices,
        "running": tf.cumsum(x, 1),
        "double": tf.matmul(*[tf.cast(x, tf.float64)] * 2, transpose_a=True),
        "half": tf.cast(x, tf.float16),
        "integers": tf.cast(x * 100, tf.int32) // 7,
        "recurrent": tf.while_loop(lambda i, _: i < 5, step, (0, x))[1],
    }


def transcendentals(x):
    values = tf.concat([x[0] * 3, SPECIAL], 0)
    names = "exp", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "sqrt", "atan", "floor"
    return {f"each_{name}": getattr(tf.math, name)(values) for name in names}


def network(image, ids, x):
    return convolutions(image) | attention(ids) | rows(x) | transcendentals(x)


@pytest.fixture(scope="module")
def model(save):
    return save(serving_default=(network, *SPECS))


@pytest.fixture(scope="module")
def product(save):
    return save(f=(lambda x: {"y": x @ weight(256, 192)}, tf.TensorSpec([96, 256], name="x")))


def check(library, **how):
    with library.caller(**how) as call:
        for batch in 1, 3:
            image, ids = normal(batch, 30, 29, 3), integers(0, 50, batch, 19)
            inputs = {"image": image, "ids": ids, "x": normal(batch + 4, 37)}
            got = call(**inputs)
            for name, want in network(**inputs).items():
                is_sum = want.dtype == tf.float32 and not name.startswith("each")
                try:
                    assert_matches(got[name], want.numpy(), 2e-5 if is_sum else None)
                except AssertionError as failure:
                    failure.add_note(f"in output {name}, with a batch of {batch}")
                    raise


def test_this_machine(compiled, model):
    check(compiled(model))


@pytest.mark.parametrize("target", ["x86-64", "host"])
def test_windows(compiled, model, tool, target, monkeypatch, tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("Wine needs an x86-64 processor")
    monkeypatch.setenv("WINEPREFIX", str(tmp_path_factory.getbasetemp() / "wine"))
    monkeypatch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml=")  # or it offers to download them
    library = compiled(model, "--system", "windows", "--target", target)
    assert (library.folder / "model.obj").read_bytes()[:2] == b"\x64\x86"  # COFF, for x86-64
    check(library)


# All that an object may need on macOS, each of which libSystem has. `___error` is C's `errno`.
LIBSYSTEM = """
    __error __chkstk_darwin bzero calloc clock_gettime close free getentropy getpid lseek malloc
    memcmp memcpy memmove memset open pthread_attr_destroy pthread_attr_init
    pthread_attr_setstacksize pthread_cond_broadcast pthread_cond_init pthread_cond_wait
    pthread_create pthread_join pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock read
    realloc sched_yield snprintf strcmp strerror sysconf usleep
    __bzero
"""


@pytest.mark.parametrize(("target", "machine"), [("aarch64", "arm64"), ("x86-64-v3", "x86_64")])
def test_an_object_for_macos_links(compiled, model, tool, target, machine):
    folder = compiled(model, "--system", "macos", "--target", target).folder
    symbols = ", ".join(["dyld_stub_binder", *(f"_{name}" for name in LIBSYSTEM.split())])
    (folder / "system.tbd").write_text(
        f"--- !tapi-tbd\ntbd-version: 4\ntargets: [{machine}-macos]\n"
        "install-name: /usr/lib/libSystem.B.dylib\n"
        f"exports:\n  - targets: [{machine}-macos]\n    symbols: [{symbols}]\n...\n"
    )
    link = [tool("lld"), "-flavor", "darwin", "-arch", machine, "-dylib", "-fatal_warnings"]
    link += "-platform_version", "macos", "11.0", "11.0", "model.o", "system.tbd", "-o", "linked"
    subprocess.run(link, cwd=folder, check=True)
    listing = [tool("llvm-nm"), "--extern-only", "--defined-only", "-j", folder / "linked"]
    public = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()
    assert public == ["_model_close", "_model_open", "_model_run", "_model_variable"]


def test_windows_on_arm_is_refused(refusal, product):
    assert "x86-64 levels" in refusal(product, "--system", "windows", "--target", "aarch64")


def test_neon(compiled, model, tool):
    check(compiled(model, "--target", "aarch64"), cpu=tool("qemu-aarch64") and "cortex-a53")


def test_routines_and_strings_on_another_architecture(save, compiled):
    def hashed(text):
        words = tf.unique(tf.strings.split(text).values).y
        return {"words": words, "buckets": tf.strings.to_hash_bucket_fast(words, 1000)}

    model = save(f=(hashed, tf.TensorSpec([None], tf.string, "text")))
    with compiled(model, "--target", "aarch64").caller() as call:
        got = call(text=(text := [b"to be or", b"", b"not to be" + b"e" * 99]))
    for name, want in hashed(text).items():
        assert got[name].tolist() == want.numpy().tolist()


def test_sse2(compiled, model):
    check(compiled(model, "--target", "x86-64"), cpu="Opteron_G1")


def test_the_tiles_of_avx512_in_this_machine_s_instructions(compiled, model, monkeypatch):
    wide = cpu.target_named(cpu.host_name(), "linux")._replace(vector_bytes=64, registers=32)
    monkeypatch.setattr(cpu, "target_named", lambda *_: wide)
    check(compiled(model))


@pytest.mark.parametrize(
    ("target", "multiply", "stack", "least"),
    [
        ("x86-64-v4", r"vfmadd\w+ps\s.*%zmm", r"%r[sb]p\)?.*%[xyz]mm|%[xyz]mm.*\(%rsp", 24),
        ("aarch64", r"fmla\s+v\d+\.4s", r"\b[qd]\d+, \[sp", 20),
    ],
    ids=["avx512", "neon"],
)
def test_a_product_s_inner_loop_stays_in_registers(
    compiled, product, monkeypatch, target, multiply, stack, least
):
    calls, joined_code = [], toolchain.joined_code
    monkeypatch.setattr(toolchain, "joined_code", lambda *x: calls.append(x) or joined_code(*x))
    compiled(product, "--target", target)
    [((_, program), _, _, machine)] = calls
    blocks = re.split(r"^(\.LBB\w+):", toolchain.assembly(program, machine), flags=re.MULTILINE)
    loops = [
        body[: end.end()]
        for label, body in zip(blocks[1::2], blocks[2::2])
        if (end := re.search(rf"\s{re.escape(label)}$", body, re.MULTILINE))
    ]
    inner = max(loops, key=lambda body: len(re.findall(multiply, body)))
    assert len(re.findall(multiply, inner)) >= least
    assert not re.findall(stack, inner)


@pytest.mark.parametrize(
    ("target", "enough", "too_old", "lacks"),
    [
        ("x86-64-v2", "Nehalem", "Conroe", "lacks (cx16|sse4.1)"),
        ("x86-64-v3", "Haswell", "Opteron_G1", "lacks ssse3"),
        ("x86-64-v3", None, "max,-fma", "lacks fma"),
        ("x86-64-v3", None, "max,-avx2", "lacks avx2"),
        ("x86-64-v4", None, "Haswell", "lacks avx512f"),
    ],
)
def test_a_cpu_that_lacks_instructions_gets_an_error(
    compiled, product, target, enough, too_old, lacks
):
    library = compiled(product, "--target", target)
    with pytest.raises(library.Error, match=f"FAILED_PRECONDITION: .* {target}, .*{lacks}"):
        library.caller(cpu=too_old)
    if enough:
        x = normal(96, 256)
        with library.caller(cpu=enough) as call:
            assert_matches(call(x=x)["y"], (x @ weight(256, 192)).numpy(), 1e-5)


def test_the_default_target_is_this_machine_s(compiled, product):
    assert compiled(product).architecture == platform.machine().replace("arm64", "aarch64")
