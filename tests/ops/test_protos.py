"""Damaged messages, and the descriptors that stand in for TensorFlow's own."""

import os
import random

import numpy as np
import tensorflow as tf
from op_cases import assert_matches, strings
from protos import INLINE, KINDS, WIDE, filled
from saved_models import serving
from tensorflow.core.example import example_pb2

import headrace
from headrace.formats import schema
from headrace.formats.descriptors import LINKED_MESSAGES

# No singular numbers: TensorFlow mishandles one that comes as a packed list.
FIELDS = {f"{prefix}_{kind}": WIDE[kind] for prefix in ("many", "packed") for kind in KINDS[prefix]}
FIELDS |= {"given_string": "string", "one_message": "string"}
del FIELDS["many_group"]  # TensorFlow writes its varints anew


def decode(x):
    sizes, values = tf.io.decode_proto(x, "sample.All", [*FIELDS], [*FIELDS.values()], INLINE)
    return dict(zip(FIELDS, values), sizes=sizes)


def damaged(rng):
    data = bytearray(filled(rng.randrange(50)).SerializeToString())
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(data)


def test_damaged_messages_get_tensorflows_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_GUARD", "after")
    ours = serving(tmp_path, decode, x=tf.TensorSpec([], tf.string))
    theirs, rng, outcomes = tf.function(decode), random.Random(0), set()
    for _ in range(int(os.environ.get("HEADRACE_DAMAGED_RECORDS", "400"))):
        x = strings(damaged(rng))
        try:
            want = theirs(tf.constant(x))
        except tf.errors.DataLossError as error:
            if "more entries than allowed" in error.message:  # its fault with an empty packed list
                continue
            want = None
        try:
            got = ours(x=x)
        except headrace.DataLossError:
            got = None
        assert (got is None) == (want is None), x
        outcomes.add(want is None)
        for name in want or ():
            with np.errstate(invalid="ignore"):
                assert_matches(got[name], want[name].numpy(), 0)
    assert outcomes == {True, False}


def test_the_linked_messages_are_tensorflows():
    def facts(message):
        as_bytes = {11: 12}  # a nested message is read alike
        return {
            x.name: (x.number, as_bytes.get(x.type, x.type), x.is_packed) for x in message.fields
        }

    ours, theirs = schema.build_pool(LINKED_MESSAGES), example_pb2.DESCRIPTOR.pool
    for name in LINKED_MESSAGES:
        own = ours.FindMessageTypeByName(f"{schema.PACKAGE}.{name}")
        dotted = name.replace("ProtoDim", "Proto.Dim")
        assert facts(own) == facts(theirs.FindMessageTypeByName(f"tensorflow.{dotted}")), name
