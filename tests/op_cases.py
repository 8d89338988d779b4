"""Cases as data, and the run that holds each against TensorFlow in every mode.

A module under tests/ops lists its cases in `CASES`; test_ops.py finds and runs them.
"""

import contextlib
import os
import random
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from arrays import normal as normal
from oracle import plain_session
from wrong_inputs import wrong_calls, wrong_graphs

import headrace
from headrace import dtypes
from headrace.artifact.input_guards import InputDim
from headrace.errors import MODEL_ERRORS
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.traversal import parse_port
from headrace.ops.kernel import chosen
from headrace.ops.registry import definitions
from headrace.runtime.call import Call
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings

v1 = tf.compat.v1

ALL_MODES = "host,reference,reference-symbolic,reference-generic,native,native-symbolic"
MODES = os.environ.get("HEADRACE_TEST_MODES", ALL_MODES).split(",")
# These compile slowly, so they get one case in so many, unless named.
_SAMPLED_MODES = {"native-generic": 4, "xla": 40, "xla-symbolic": 40}

_SCRATCH = tempfile.TemporaryDirectory()
_RELATIVE_ERROR = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-11}


@dataclass
class Program:
    """A function of placeholders that builds a graph, with the inputs of each call to it.

    The function runs in graph mode and returns a tensor or a nest of them. Variables and tables
    are initialised first, and keep their state from call to call.
    """

    ops: str
    """The ops that it tests, separated by spaces. They must be in the graph."""
    label: str
    build: Callable
    calls: list[tuple]
    error: bool = False
    """TensorFlow refuses at least one call, and headrace must with the same class."""
    host: bool = False
    """Some of `ops` have a lowering, but cannot use it here. The case fails once they can."""
    rtol: float | None = None
    """Of the result's largest finite magnitude. Only for maths that is ill-conditioned."""
    resize: bool = True
    """Add a call with a longer first axis. Off where repeated rows make the answer arbitrary."""
    compare: Callable | None = None
    """Takes our results and TensorFlow's, where equality is not what the op promises."""
    equivalent: Callable | None = None
    """Builds the graph that TensorFlow runs instead, where it has no CPU kernel for the op."""
    tf1_control_flow: bool = False
    producer: int | None = None
    """The GraphDef version, for ops that later versions retire."""
    known_rank: bool = field(default=True, repr=False)

    def __str__(self):
        return f"{self.ops.split()[0]}-{self.label}"


def Case(op, label, /, *, options=None, **arguments):
    """One call of `tf.raw_ops.<op>`. NumPy arrays and scalars are fed, also inside lists.

    Anything else is an attr or a constant; `const(array)` makes an array a constant.
    `options` are fields of `Program`.
    """
    leaves = tf.nest.flatten(arguments)
    fed = [i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | np.generic)]

    def build(*placeholders):
        given = dict(zip(fed, placeholders))
        flat = [tf.constant(x.value) if isinstance(x, const) else x for x in leaves]
        flat = [given.get(i, leaf) for i, leaf in enumerate(flat)]
        return getattr(tf.raw_ops, op)(**tf.nest.pack_sequence_as(arguments, flat))

    call = tuple(np.asarray(leaves[i]) for i in fed)
    return Program(op, label, build, [call], known_rank=False, **(options or {}))


def Refused(op, label, /, **arguments):
    """A `Case` that TensorFlow refuses at run time."""
    return Case(op, label, options={"error": True}, **arguments)


@dataclass
class const:
    value: np.ndarray


def integers(low, high, *shape, dtype=np.int32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(
        dtype
    )


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def strings(values):
    given = np.array(values, object)
    encoded = np.empty(given.size, object)
    encoded[:] = [x.encode() if isinstance(x, str) else x for x in given.flat]
    return encoded.reshape(given.shape)


def scratch_file(name, content):
    """The path of a new file that a case may read, as a string tensor."""
    path = Path(_SCRATCH.name, name)
    path.write_bytes(content)
    return strings(os.fsencode(path))


SPECIAL = f32([0.0, -0.0, 1, -1, 0.5, -2.5, 1e-20, 30, -30, 1e20, -1e20, np.inf, -np.inf, np.nan])


def check(program, folder: Path):
    graph, feeds, fetches, targets, initializers = _build(program)
    graph_def = graph.as_graph_def()
    nodes = [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]
    assert set(program.ops.split()) <= {node.op for node in nodes}

    calls, expected = list(program.calls), []
    wanted = fetches, targets
    if program.equivalent:
        graph, _, *wanted, _ = _build(replace(program, build=program.equivalent))
    with plain_session(graph) as session:
        for initializer in initializers:
            session.run(initializer)
        for call in calls:
            expected.append(_outcome(session.run, wanted, dict(zip(feeds, call))))
        assert program.error == any(isinstance(x, Exception) for x in expected), expected
        if program.resize and not program.error and (longer := _longer(calls[-1])):
            outcome = _outcome(session.run, wanted, dict(zip(feeds, longer)))
            if not isinstance(outcome, Exception):
                calls.append(longer)
                expected.append(outcome)

    on_host = {}  # with fixed and with symbolic sizes
    for mode in _modes(program):
        try:
            try:
                run = _load(graph_def, feeds, fetches, targets, initializers, mode, folder)
            except headrace.Error as error:  # a bad attr is refused before the first call
                if not all(isinstance(want, Exception) for want in expected):
                    raise
                for want in expected:
                    _check_refusal(program, error, want)
                continue
            if "-" in mode:
                _open_every_size(run, calls[0], is_generic="generic" in mode)
            for index, (call, want) in enumerate(zip(calls, expected)):
                if index == len(program.calls) and "-" not in mode:
                    break
                _check_call(program, run, call, want)
            if mode != "host" and "generic" not in mode and not program.error:
                fallen = _on_host(program, run, mode)
                if "xla" not in mode:
                    on_host["symbolic" in mode] = fallen
                assert program.host or not fallen, fallen
        except BaseException as failure:
            failure.add_note(f"in mode {mode}")
            raise
    if program.host and len(on_host) == 2:
        assert any(on_host.values()), "it compiles, so drop host=True"


def check_wrong_inputs(program, folder: Path, count=None):
    """Whatever is wrong with an op's inputs or attrs, the op runs or says so. It never trips."""
    graph, *names = _build(program)
    graph_def, call = graph.as_graph_def(), [*map(np.asarray, program.calls[0])]
    constants = [op.outputs[0] for op in graph.get_operations() if op.type == "Const"]
    names[0] += [x.name for x in constants]
    call += [np.array(tf.get_static_value(x), x.dtype.as_numpy_dtype) for x in constants]
    trials = [(label, graph_def, wrong) for label, wrong in wrong_calls(call)]
    trials += [(label, wrong, call) for label, wrong in wrong_graphs(graph_def, program.ops)]
    rng = random.Random(str(program))
    rng.shuffle(trials)
    for label, wrong_graph, arguments in trials[:count]:
        mode = rng.choice(["host", "reference"])
        try:
            with contextlib.suppress(*MODEL_ERRORS):
                _load(wrong_graph, *names, mode, folder)(arguments)
        except Exception as failure:
            failure.add_note(f"{label}, in mode {mode}")
            raise


def check_wild_indices(program, folder: Path, count):
    """Native code gives a result or an error, whatever is in its indices, splits and shapes."""
    graph, *names = _build(program)
    run, call = _load(graph.as_graph_def(), *names, "native", folder), program.calls[0]
    targets = [i for i, x in enumerate(call) if x.dtype in (np.int32, np.int64) and x.size]
    rng = random.Random(str(program))
    for _ in range(count if targets else 0):
        arguments = [*map(np.array, call)]
        for x in map(arguments.__getitem__, rng.choices(targets, k=rng.randint(1, 3))):
            wild = [-1, -3, 0, 0, 1, 2, 9, 40, -5000]
            wild += [2**62, 2**63 - 1, -(2**63)] * (x.dtype == np.int64)
            x.flat[rng.randrange(x.size)] = rng.choice(wild)
        try:
            with contextlib.suppress(*MODEL_ERRORS):
                run(arguments)
        except Exception as failure:
            failure.add_note(f"with {arguments}")
            raise


def _modes(program):
    if "HEADRACE_TEST_MODES" in os.environ:
        return MODES
    number = zlib.crc32(str(program).encode())
    return MODES + [mode for mode, one_in in _SAMPLED_MODES.items() if number % one_in == 0]


def _build(program):
    graph = tf.Graph()
    if program.producer is not None:
        with graph.as_default():  # a graph takes the oldest version of those imported into it
            tf.import_graph_def(v1.GraphDef(versions={"producer": program.producer}))
    if program.tf1_control_flow:
        v1.disable_control_flow_v2()
    try:
        with graph.as_default():
            feeds = [
                v1.placeholder(
                    tf.as_dtype(x.dtype), [None] * x.ndim if program.known_rank else None
                )
                for x in map(np.asarray, program.calls[0])
            ]
            results = [x for x in tf.nest.flatten(program.build(*feeds)) if x is not None]
            initializers = [v1.global_variables_initializer().name, v1.tables_initializer().name]
    finally:
        v1.enable_control_flow_v2()
    fetches = [x.name for x in results if not isinstance(x, tf.Operation)]
    targets = [x.name for x in results if isinstance(x, tf.Operation)]
    return graph, [x.name for x in feeds], fetches, targets, initializers


def _outcome(run, *arguments):
    try:
        return run(*arguments)[0]
    except tf.errors.OpError as error:
        return error


def _longer(call):
    """The inputs with one more row, along every axis that is as long as the first."""
    size = next((np.shape(x)[0] for x in call if np.ndim(x)), 0)
    if size < 2:
        return None
    longer = []
    for x in map(np.asarray, call):
        for axis in [axis for axis, n in enumerate(x.shape) if n == size]:
            x = np.concatenate([x, x.take([-1], axis)], axis)
        longer.append(x)
    return tuple(longer)


def _load(graph_def, feeds, fetches, targets, initializers, mode, folder):
    backend = "reference" if mode == "host" else mode.partition("-")[0]
    settings = Settings(backend, readable=(folder, Path(_SCRATCH.name)))
    session = Session(parse_graph(graph_def.SerializeToString()), settings)
    for initializer in initializers:
        Call(session, [], [], [initializer], on_host=True)([])
    ports = [list(map(parse_port, names)) for names in (feeds, fetches)]
    return Call(session, *ports, targets, on_host=mode == "host")


def _open_every_size(run, call, *, is_generic):
    """Generic sizes are like those that a program computes: nothing may guard on them."""
    dispatcher, ports = run.compiled.first, run.prepared.record.arguments
    for port, x in zip(ports, call):
        dispatcher.profile.open.update(InputDim(port, axis) for axis in range(np.ndim(x)))
        dispatcher.profile.open.update(InputDim(port, i, True) for i in range(min(np.size(x), 64)))
    if is_generic:
        with contextlib.suppress(*MODEL_ERRORS):
            dispatcher._build(dict(zip(ports, map(np.array, call))), "", is_generic=True)


def _check_call(program, run, call, want):
    arguments = [np.array(x) for x in call]
    if isinstance(want, Exception):
        with pytest.raises(headrace.Error) as raised:
            run(arguments)
        _check_refusal(program, raised.value, want)
        return
    got = run(arguments)
    for argument, original in zip(arguments, call):
        assert_matches(argument, np.asarray(original), 0)  # a kernel must not change its inputs
    want = [np.array(x, object) if isinstance(x, bytes) else np.asarray(x) for x in want]
    if program.compare:
        program.compare(got, want)
        return
    for ours, theirs in zip(got, want, strict=True):
        assert_matches(ours, theirs, program.rtol)


def _check_refusal(program, error, want):
    """It must be meant: of TensorFlow's class, no bug, and from the op that TensorFlow blames."""
    if type(error).__name__ != type(want).__name__ or not isinstance(error, MODEL_ERRORS):
        raise AssertionError(f"TensorFlow raises {type(want).__name__}: {want.message}") from error
    if want.op is not None and want.op.type in program.ops.split():
        is_added = error.node not in {None, *(op.name for op in want.op.graph.get_operations())}
        assert is_added or f"({want.op.type}): " in str(error), error


def assert_matches(got, want, rtol=None):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if not (dtypes.is_float(want.dtype) or dtypes.is_complex(want.dtype)):
        np.testing.assert_array_equal(got, want)
        return
    wide = np.complex128 if dtypes.is_complex(want.dtype) else np.float64
    tight = _RELATIVE_ERROR[dtypes.real_part(want.dtype).name]
    got, want = got.astype(wide), want.astype(wide)
    finite = np.abs(want[np.isfinite(want)])
    # Sums cancel, so an element is also judged by its neighbours' usual size.
    usual = np.median(finite) if finite.size else 0.0
    atol = tight * min(usual, 100.0) if rtol is None else rtol * finite.max(initial=0.0)
    np.testing.assert_allclose(got, want, tight if rtol is None else rtol, max(atol, 1e-37))


def _on_host(program, run, mode):
    """The ops under test whose lowering gave up, with the reasons. The answer does not show it."""
    return {
        node.op: reason
        for node, reason in run.log.on_host.values()
        if node.op in program.ops.split()
        and _should_compile(node)
        and not ("xla" in mode and "depends on computed data" in reason)
    }


def _should_compile(node):
    found = chosen(definitions()[node.op], node.attrs)
    return any(d.covers(node.attrs) and not d.on_host for d in found)
