import pytest
from export.graphs import function, library_of, node

from headrace.errors import InvalidArgumentError
from headrace.graph.model import FunctionRef, Port
from headrace.graph.traversal import (
    called_functions,
    parse_port,
    reachable_nodes,
    topological_order,
)


def names(body, late=None):
    return [each.name for each in topological_order(body, late)]


@pytest.mark.parametrize(
    ("text", "port"),
    [("a", Port("a")), ("a/b:12", Port("a/b", 12)), ("a:b", Port("a:b")), ("7", Port("7"))],
)
def test_parse_port(text, port):
    assert parse_port(text) == port


def test_nodes_sit_near_their_consumers_and_unneeded_ones_are_left_out():
    nodes = [
        node("w2", "Const"),
        node("w1", "Const"),
        node("unused", "Const"),
        node("second", "Mul", "first", "w2"),
        node("first", "Mul", "x", "w1"),
        node("effect", "NoOp", "^w1"),
    ]
    body = function("f", ["x"], nodes, ["second"], ["effect"])
    assert names(body) == ["x", "w1", "first", "w2", "second", "effect"]


def test_late_nodes_wait_until_nothing_else_is_ready():
    nodes = [
        node("write", "Assign", "x"),
        node("after", "Neg", "x", "^write"),
        node("read", "Neg", "x"),
        node("other_write", "Assign", "x"),
    ]
    body = function("f", ["x"], nodes, ["after", "other_write", "read"])
    order = names(body, late=lambda each: each.op == "Assign")
    assert order == ["x", "read", "write", "after", "other_write"]


@pytest.mark.parametrize("late", [None, lambda each: each.op == "Neg"])
def test_back_edges_are_followed_but_do_not_order(late):
    nodes = [
        node("merge", "Merge", "x", "next"),
        node("step", "Neg", "merge"),
        node("next", "NextIteration", "step"),
    ]
    assert names(function("f", ["x"], nodes, ["merge"]), late) == ["x", "merge", "step", "next"]


@pytest.mark.parametrize(
    ("edge", "message"), [("a", "node 'b'.*cycle"), ("^gone", "node 'b'.*'gone' does not exist")]
)
def test_bad_edges_name_the_node(edge, message):
    body = function("f", [], [node("a", "Neg", "b"), node("b", "Neg", edge)], ["a"])
    with pytest.raises(InvalidArgumentError, match=message):
        topological_order(body)


def test_a_long_chain():
    nodes = [node(f"n{i + 1}", "Neg", f"n{i}") for i in range(100_000)]
    body = function("f", ["n0"], nodes, ["n100000"])
    assert names(body, late=lambda each: each.name == "n5") == list(body.nodes)


def test_called_functions():
    library = library_of(function("by_name", [], []))
    first, second = FunctionRef("first"), FunctionRef("second")
    case = node("case", "Case", branches=[first, second], unset=FunctionRef(""), sizes=[1])
    assert called_functions(case, library) == [first, second]
    (called,) = called_functions(node("call", "by_name", N=3), library)
    assert (called.name, called.attrs) == ("by_name", {"N": 3})


def test_reachable_nodes_visits_each_function_once():
    inner = [
        node("again", "PartitionedCall", "x", f=FunctionRef("inner")),
        node("unreached_effect", "Assert", "x"),
        node("unreached", "Neg", "x"),
    ]
    library = library_of(function("inner", ["x"], inner, ["again"]))

    def reached(*calls):
        body = function("f", ["x"], calls, [call.name for call in calls])
        return sorted(f"{owner.name}/{each.name}" for owner, each in reachable_nodes(body, library))

    call = node("a", "PartitionedCall", "x", f=FunctionRef("inner"))
    assert reached(call) == ["f/a", "f/x", "inner/again", "inner/x"]
    by_name = reached(call, node("b", "inner", "x"))
    assert by_name == ["f/a", "f/b", "f/x", "inner/again", "inner/unreached_effect", "inner/x"]
