from headrace.ops.registry import INDEX_PATH, current_index


def test_the_index_is_current():
    assert INDEX_PATH.read_text() == current_index(), "run scripts/generate_op_index.py"
