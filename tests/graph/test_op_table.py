import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from headrace.formats.messages import parse_binary
from headrace.formats.saved_model.op_list import decode_op_def
from headrace.graph import op_table


def test_every_row_matches_tensorflows_registry():
    assert len(op_table.names()) > 1500
    added = {name for rows in op_table.libraries().values() for name in rows}
    for name in op_table.names() - added:
        ours, registered = op_table.find(name), op_def_registry.get(name)
        if registered is None:
            assert "Mkl" in name or name.startswith("_"), name  # these vary with the build
            continue
        theirs = decode_op_def(parse_binary("OpDef", registered.SerializeToString(), name))
        assert ours.stateful == theirs.stateful, name
        assert (ours.deprecation is not None) == registered.HasField("deprecation"), name
        for mine, other in zip(
            ours.inputs + ours.outputs, theirs.inputs + theirs.outputs, strict=True
        ):
            assert mine == other or other.type_name.startswith("DT_"), name
        assert list(ours.attrs) == list(theirs.attrs), name
        np.testing.assert_equal(dict(ours.defaults), dict(theirs.defaults), err_msg=name)


def test_every_row_of_a_library_is_an_op_that_tensorflow_lacks():
    assert op_table.libraries()
    for name in (name for rows in op_table.libraries().values() for name in rows):
        assert op_table.find(name).name == name
        assert op_def_registry.get(name) is None


def test_every_public_op_is_listed():
    public = {name for name in dir(tf.raw_ops) if op_def_registry.get(name)}
    assert public <= set(op_table.names())


def test_internal_ops_are_listed_but_not_our_argument():
    assert all(op_table.find(op) for op in ["_Retval", "_FusedConv2D", "_FusedMatMul"])
    assert op_table.find("_Arg") is None
    assert op_table.find("NoSuchOp") is None
