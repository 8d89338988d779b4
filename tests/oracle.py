"""Plain TensorFlow: its own kernels, with no rewriting of the graph."""

import tensorflow as tf

v1 = tf.compat.v1


def plain_session(graph):
    config = v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    config.graph_options.optimizer_options.do_function_inlining = True  # or calls run Grappler
    return v1.Session(graph=graph, config=config)
