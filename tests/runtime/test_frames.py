import operator
import tracemalloc

import pytest
from export.graphs import function, node

from headrace.errors import InvalidArgumentError
from headrace.graph.dead import DEAD
from headrace.runtime.frames import run_frames

OPS = {"Add": operator.add, "Less": operator.lt, "Identity": lambda x: x, "One": lambda: 1}


def run(nodes, results, **arguments):
    body = function("f", list(arguments), nodes, results)
    return run_frames(body, list(arguments.values()), lambda n, inputs: [OPS[n.op](*inputs)])


def enter(name, source, frame, is_constant=False, parallel_iterations=10, op="Enter"):
    attrs = {"is_constant": is_constant, "parallel_iterations": parallel_iterations}
    return node(name, op, source, frame_name=frame, **attrs)


def count(frame, start, limit, step=None, prefix="", parallel_iterations=10):
    """A loop whose result is named `frame`. It adds `step`, or else 1, until it is at `limit`."""
    f = frame
    return [
        enter(f"{f}/start", start, f, False, parallel_iterations, f"{prefix}Enter"),
        enter(f"{f}/limit", limit, f, True, parallel_iterations),
        node(f"{f}/i", f"{prefix}Merge", f"{f}/start", f"{f}/next"),
        node(f"{f}/less", "Less", f"{f}/i", f"{f}/limit"),
        node(f"{f}/go", "LoopCond", f"{f}/less"),
        node(f"{f}/switch", f"{prefix}Switch", f"{f}/i", f"{f}/go"),
        node(f"{f}/body", "Identity", f"{f}/switch:1"),
        node(f"{f}/one", "One", f"^{f}/body"),
        node(f"{f}/sum", "Add", f"{f}/body", step or f"{f}/one"),
        node(f"{f}/next", f"{prefix}NextIteration", f"{f}/sum"),
        node(f, f"{prefix}Exit", f"{f}/switch:0"),
    ]


@pytest.mark.parametrize("prefix", ["", "Ref"])
@pytest.mark.parametrize("parallel_iterations", [1, 10])
@pytest.mark.parametrize("limit", [0, 1, 25])
def test_a_loop(limit, parallel_iterations, prefix):
    nodes = count("loop", "a", "n", prefix=prefix, parallel_iterations=parallel_iterations)
    assert run(nodes, ["loop"], a=0, n=limit) == [limit]


def test_nested_loops():
    nodes = count("outer", "a", "n", step="inner") + count("inner", "outer/one", "outer/body")
    assert run(nodes, ["outer"], a=1, n=20) == [32]


@pytest.mark.parametrize("arguments", [{"a": DEAD, "n": 3}, {"a": 0, "n": DEAD}])
def test_a_dead_loop_has_a_dead_exit(arguments):
    nodes = [*count("loop", "a", "n"), node("late", "ControlTrigger", "^loop")]
    nodes.append(node("after", "One", "^late"))
    assert run(nodes, ["loop", "after"], **arguments) == [DEAD, 1]


def test_a_constant_that_arrives_late():
    nodes = count("second", "a", "first") + count("first", "a", "n")
    assert run(nodes, ["second"], a=0, n=30) == [30]


@pytest.mark.parametrize("p", [False, True])
def test_switch_merge_and_control_edges(p):
    nodes = [
        node("switch", "Switch", "x", "p"),
        node("true", "Identity", "switch:1"),
        node("after_switch", "One", "^switch"),
        node("after_true", "One", "^true"),
        node("merge", "Merge", "switch:0", "true", "^after_true"),
        node("unmerged", "Merge", "true", "after_true"),
    ]
    results = run(nodes, ["after_switch", "after_true", "merge", "merge:1", "unmerged"], x=1, p=p)
    assert results == [1, 1 if p else DEAD, 1, int(p), 1 if p else DEAD]


def test_a_predicate_must_be_a_scalar():
    with pytest.raises(InvalidArgumentError, match=r"node 'switch'.*scalar"):
        run([node("switch", "Switch", "x", "p")], ["switch"], x=1, p=[True, False])


@pytest.mark.parametrize("parallel_iterations", [10, 1_000_000])
def test_memory_does_not_grow_with_iterations(parallel_iterations):
    nodes = count("outer", "a", "n", parallel_iterations=parallel_iterations)
    nodes += count("inner", "outer/one", "outer/one")
    # The outer loop does not need the inner one, so it is free to run ahead.
    body = function("f", ["a", "n"], nodes, ["outer"], ["inner"])

    def peak(iterations):
        tracemalloc.start()
        try:
            run_frames(body, [0, iterations], lambda n, inputs: [OPS[n.op](*inputs)])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1500) < peak(50) + 30_000
