import pytest
from export.graphs import library_of, node

from headrace.errors import InvalidArgumentError, NotFoundError
from headrace.graph.model import ARGUMENT, Graph, Port
from headrace.graph.passes.prune import extract
from headrace.graph.traversal import parse_port

NODES = [
    node("x", "Placeholder"),
    node("y", "Placeholder"),
    node("layer/negated", "Neg", "x"),
    node("halves", "Split", "y", "layer/negated", num_split=2),
    node("sum", "AddV2", "halves:0", "halves:1"),
    node("after_x", "Const", "^x"),
    node("after_negated", "Neg", "layer/negated", "^layer/negated"),
    node("group", "NoOp", "^sum"),
    node("custom", "Unheard", "x"),
    node("broken", "Neg", "gone"),
]
GRAPH = Graph({each.name: each for each in NODES}, library_of(), producer=2000)


def cut(feeds, fetches, targets=()):
    return extract(GRAPH, [*map(parse_port, feeds)], [*map(parse_port, fetches)], targets)


def ops(body):
    return {name: each.op for name, each in body.nodes.items()}


def test_a_feed_cuts_off_its_producer_and_unfed_placeholders_stay():
    body = cut(["layer/negated"], ["halves:1"])
    assert ops(body) == {"layer/negated": ARGUMENT, "y": "Placeholder", "halves": "Split"}
    assert body.results == (Port("halves", 1),)


def test_arguments_follow_the_feeds_even_if_unused():
    body = cut(["y", "x", "custom:3"], ["x"])
    assert body.arguments == ("y", "x", "custom")
    assert body.results == (Port("x"),)


def test_one_output_is_fed_and_another_computed():
    body = cut(["halves:1"], ["sum"])
    assert body.arguments == ("halves_1",)
    assert body.nodes["sum"].inputs == (Port("halves", 0), Port("halves_1"))


def test_a_control_edge_from_a_fed_placeholder_is_satisfied():
    assert cut(["x"], ["after_x"]).nodes["after_x"].controls == ()


def test_a_control_edge_from_another_fed_node_runs_it():
    body = cut(["layer/negated"], ["after_negated"])
    assert ops(body)["x"] == "Placeholder"
    assert body.nodes["after_negated"].inputs == (Port(body.arguments[0]),)
    assert body.nodes[body.nodes["after_negated"].controls[0]].op == "Neg"


def test_targets_become_control_results():
    body = cut([], [], ["group", "group"])
    assert body.control_results == ("group",)
    assert "sum" in body.nodes


@pytest.mark.parametrize(
    ("feeds", "fetches", "targets", "message"),
    [
        ([], ["halfs"], [], "did you mean 'halves'"),
        (["negated"], [], [], "did you mean 'layer/negated'"),
        ([], [], ["grup"], "did you mean 'group'"),
        ([], ["halves:2"], [], "has 'halves:0' to 'halves:1'"),
        ([], ["group"], [], "run it as a target"),
    ],
)
def test_unknown_names(feeds, fetches, targets, message):
    with pytest.raises(NotFoundError, match=message):
        cut(feeds, fetches, targets)


def test_the_last_of_two_feeds_for_a_tensor_counts():
    body = cut(["x", "x:0"], ["x"])
    assert body.results == (Port(body.arguments[1]),)


def test_a_dangling_edge_names_its_node():
    with pytest.raises(InvalidArgumentError, match=r"node 'broken'.*'gone'"):
        cut([], ["broken"])
