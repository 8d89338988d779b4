"""Holds both back ends against TensorFlow on one random graph."""

import contextlib

import numpy as np
import pytest
from native_programs import treat_small_as_large

import headrace
from headrace.artifact.input_guards import InputDim
from headrace.backends.cpu.passes import winograd
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.model import Port
from headrace.graph.traversal import parse_port
from headrace.runtime.call import Call
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings
from random_graphs import (  # noqa: F401 (their families)
    arrays,
    control,
    data_sizes,
    maths,
    networks,
    outliers,
)
from random_graphs.bounds import widened
from random_graphs.drawing import Drawing

# Guard pages give each temporary memory of its own, so some graphs go without to test the arena.
_GUARDS = ("after", "after", "after", "before", "before", "")


def check(seed, announce=lambda phase: None):
    """Raises if a result or an error differs. `announce` is told whose code is about to run."""
    announce("tensorflow")
    drawing, (graph, *names) = _draw(seed)
    guard, threads = drawing.choice(_GUARDS), drawing.choice((1, 2, 3, 16))
    opens_at_once, seems_large = drawing.chance(0.9), not drawing.is_large and drawing.chance(0.35)
    is_generic = opens_at_once and drawing.is_symbolic and drawing.chance(0.4)
    for backend in "reference", "native":
        announce(backend)
        settings = Settings(backend, threads=threads, exact=drawing.is_exact, guard=guard)
        with pytest.MonkeyPatch.context() as patch:
            if seems_large:
                treat_small_as_large(patch)
                patch.setattr(winograd, "_WORTH_IT", 1000)
            run = _load(graph, *names, settings)
            if backend == "native":
                assert getattr(run.session.backend, "side", "") == guard
            if opens_at_once:
                _open_varying_sizes(run, drawing.calls)
            if is_generic:
                _compile_generic(run, drawing.calls[0])
            for index, call in enumerate(drawing.calls):
                try:
                    _check_call(run, call, names[1])
                except Exception as failure:
                    shapes = [x.shape for x in call.arguments]
                    failure.add_note(f"in call {index} on {backend}, with inputs of {shapes}")
                    failure.add_note(
                        f"{drawing.families}, {settings}, {seems_large=}, {is_generic=}"
                    )
                    raise
    return drawing


def _draw(seed):
    """TensorFlow's shape inference refuses a few graphs that its kernels run."""
    for attempt in range(5):
        with contextlib.suppress(ValueError):
            drawing = Drawing(seed + (attempt << 32))
            return drawing, drawing.graph()
    raise AssertionError("TensorFlow builds none of these graphs")


def _load(graph, feeds, fetches, initializers, settings):
    session = Session(parse_graph(graph.SerializeToString()), settings)
    if initializers:
        Call(session, [], [], initializers, on_host=True)([])
    return Call(session, list(map(parse_port, feeds)), list(map(parse_port, fetches)))


def _open_varying_sizes(run, calls):
    """This spares compiling for the first call's own sizes."""
    for position, name in enumerate(run.prepared.schedule.function.arguments):
        for axis, sizes in enumerate(zip(*(call.arguments[position].shape for call in calls))):
            if len(set(sizes)) > 1:
                run.compiled.first.profile.open.add(InputDim(Port(name), axis))


def _compile_generic(run, call):
    """The program that a failed guard would lead to."""
    arguments = dict(zip(run.prepared.record.arguments, call.arguments))
    run.compiled.first._build(arguments, "", is_generic=True)


def _check_call(run, call, names):
    arguments = [x.copy() for x in call.arguments]
    if isinstance(call.results, Exception):
        try:
            run(arguments)
        except getattr(headrace, type(call.results).__name__):
            return
        raise AssertionError(f"only TensorFlow refuses this: {call.results.message}")
    for name, got, (want, bound) in zip(names, run(arguments), call.results, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (name, got.shape, want.shape)
        if got.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want, name)
        elif np.ndim(bound):
            is_close = np.isclose(widened(got), widened(want), 0, bound, equal_nan=True)
            np.testing.assert_array_equal(got[~is_close], want[~is_close], name)
        else:
            np.testing.assert_allclose(widened(got), widened(want), 0, bound, err_msg=name)
    for argument, original in zip(arguments, call.arguments):
        assert argument.tobytes() == original.tobytes(), "an input has changed"
