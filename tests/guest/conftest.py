import pytest
from text_graphs import write_graph


@pytest.fixture
def graph(tmp_path):
    return write_graph(tmp_path)
