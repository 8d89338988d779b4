import pytest
import tensorflow as tf
from random_programs import control_flow_style


@pytest.fixture
def graph():
    """The default graph, in which conds and loops are made of Switch and Merge."""
    with tf.Graph().as_default() as default, control_flow_style("tf1"):
        yield default
