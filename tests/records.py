"""Serialised tf.Example and tf.SequenceExample records."""

import tensorflow as tf


def fill(feature, values):
    """None leaves the feature's kind open, and a dtype makes an empty list of that kind."""
    kind = values if isinstance(values, type) else type(values[0]) if values else None
    if kind:
        listed = getattr(
            feature, {int: "int64_list", float: "float_list", bytes: "bytes_list"}[kind]
        )
        listed.value.extend(values if isinstance(values, list) else [])


def example(**features):
    message = tf.train.Example()
    for name, values in features.items():
        fill(message.features.feature[name], values)
    return message.SerializeToString(deterministic=True)


def sequence(context, **lists):
    message = tf.train.SequenceExample()
    for name, values in context.items():
        fill(message.context.feature[name], values)
    for name, steps in lists.items():
        features = message.feature_lists.feature_list[name].feature
        for values in steps:
            fill(features.add(), values)
    return message.SerializeToString(deterministic=True)
