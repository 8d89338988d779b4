"""`GatherTree`, which TensorFlow itself lacks."""

import pytest

import headrace

TOKENS = [[[1, 2, 3]], [[4, 9, 6]], [[7, 8, 5]]]
PARENTS = [[[0, 0, 0]], [[2, 0, 1]], [[2, 1, 0]]]
NAMES = "tokens", "parents", "lengths", "end"


@pytest.fixture(params=[("Addons>GatherTree", "native"), ("GatherTree", "reference")])
def gather_tree(request, tmp_path):
    (op, backend), path = request.param, tmp_path / "graph.pbtxt"
    typed = 'attr {{ key: "{}" value {{ type: DT_INT32 }} }}'.format
    nodes = [f'name: "{name}" op: "Placeholder" {typed("dtype")}' for name in NAMES]
    nodes.append(f'name: "beams" op: "{op}" input: {[*NAMES]} {typed("T")}')
    path.write_text("".join(f"node {{ {node} }}" for node in nodes))
    model = headrace.load(path, backend=backend)
    return lambda *inputs: model.run(["beams:0"], dict(zip(NAMES, inputs)))[0][:, 0].T.tolist()


def test_beams_follow_their_parents_up_to_the_end_token(gather_tree):
    assert gather_tree(TOKENS, PARENTS, [7], 9) == [[2, 6, 7], [1, 9, 9], [3, 4, 5]]
    assert gather_tree(TOKENS, PARENTS, [2], 0) == [[3, 4, 0], [1, 9, 0], [2, 6, 0]]
    assert gather_tree(TOKENS, PARENTS, [-1], 0) == [[0] * 3] * 3
    with pytest.raises(headrace.InvalidArgumentError, match="parent 3 is not one of the 3 beams"):
        gather_tree(TOKENS, [*PARENTS[:2], [[0, 3, 0]]], [3], 9)
