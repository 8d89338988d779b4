import pytest
import tensorflow as tf
from export.optimised import Optimised
from random_programs import control_flow_style


@pytest.fixture
def graph():
    """The default graph, in which conds and loops are made of Switch and Merge."""
    with tf.Graph().as_default() as default, control_flow_style("tf1"):
        yield default


@pytest.fixture
def optimised(graph, tmp_path):
    """Optimises the default graph for the outputs that it is given."""
    return lambda *outputs, **options: Optimised(graph, tmp_path, outputs, **options)
