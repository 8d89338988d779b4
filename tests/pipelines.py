"""Comparing a pipeline's elements, and its errors, with TensorFlow's."""

import numpy as np
import tensorflow as tf

import headrace


def plain(dataset):
    """With TensorFlow's rewrites off: they change which elements an error takes with it."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.autotune.enabled = False
    return dataset.with_options(options)


def outcome(elements):
    """The elements up to the first error, and the name of that error's class."""
    found = []
    try:
        for element in elements:
            found.append(element)
    except (tf.errors.OpError, headrace.Error) as error:
        return found, type(error).__name__
    return found, None


def assert_same_element(got, expected):
    tf.nest.assert_same_structure(got, expected, check_types=False)
    for x, y in zip(tf.nest.flatten(got), tf.nest.flatten(expected)):
        x, y = (v.numpy() if tf.is_tensor(v) else v for v in (x, y))
        x, y = (np.array(v, object if isinstance(v, bytes) else None) for v in (x, y))
        if y.dtype.kind in "fc":
            np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(x, y, strict=True)


def assert_same(elements, expected):
    """`expected` is a dataset, or its outcome."""
    wanted, wanted_error = expected if isinstance(expected, tuple) else outcome(plain(expected))
    got, error = outcome(elements)
    assert (len(got), error) == (len(wanted), wanted_error)
    for pair in zip(got, wanted):
        assert_same_element(*pair)


def assert_both_ways_match(dataset):
    expected = outcome(plain(dataset))
    fast = headrace.data.vectorize(dataset)
    assert fast.element_spec == dataset.element_spec
    assert_same(plain(fast), expected)
    pipeline = headrace.data.from_tensorflow(dataset)
    assert_same(pipeline, expected)
    return pipeline, expected


def ran_batched(pipeline):
    """The runner redoes a failed batch one element at a time, which would hide a wrong rule."""
    maps = [x for x in pipeline._session.resources.values() if hasattr(x, "false_alarms")]
    return any(maps) and all(all(forms.values()) and not forms.false_alarms for forms in maps)
