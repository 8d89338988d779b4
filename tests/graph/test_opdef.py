import numpy as np
import pytest

from headrace import dtypes
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.graph import op_table
from headrace.graph.model import Node, Port

F32, I32, I64 = dtypes.FLOAT32, dtypes.INT32, dtypes.INT64


def validate(op, input_count, producer=2000, **attrs):
    op_def = op_table.find(op)
    node = Node("n", op, (Port("x"),) * input_count, attrs={**op_def.defaults, **attrs})
    op_def.validate(node, producer)


def test_name_ranges_mix_counted_and_typed_lists():
    attrs = {
        "num_sparse": 2,
        "sparse_types": [F32, I64],
        "Tdense": [dtypes.STRING],
        "ragged_value_types": [],
        "ragged_split_types": [],
    }
    op_def = op_table.find("ParseExampleV2")
    assert op_def.output_ranges(attrs) == {
        "sparse_indices": range(2),
        "sparse_values": range(2, 4),
        "sparse_shapes": range(4, 6),
        "dense_values": range(6, 7),
        "ragged_values": range(7, 7),
        "ragged_row_splits": range(7, 7),
    }
    assert op_def.output_dtypes(attrs) == [I64, I64, F32, I64, I64, I64, dtypes.STRING]


def test_input_dtypes():
    op_def, attrs = op_table.find("ConcatV2"), {"N": 3, "T": F32, "Tidx": I32}
    assert op_def.input_dtypes(attrs) == [F32, F32, F32, I32]


def test_an_unknown_name_is_an_error():
    with pytest.raises(InvalidArgumentError, match=r"'c' is not among .* product"):
        op_table.find("MatMul").output_ranges({})["c"]


def test_an_absurd_list_length_is_refused():
    with pytest.raises(InvalidArgumentError, match="must be in"):
        op_table.find("Unpack").output_dtypes({"num": 10**12, "T": F32})


@pytest.mark.parametrize(
    ("op", "input_count", "attrs", "message"),
    [
        ("MatMul", 2, {}, "required attr 'T' is missing"),
        ("MatMul", 2, {"T": F32, "transpose_a": 1}, "'transpose_a' must be of type bool"),
        ("MatMul", 2, {"T": dtypes.STRING}, "'T' is 'string', but must be one of"),
        ("MatMul", 1, {"T": F32}, r"has 1 inputs, but takes 2 \(a, b\)"),
        ("ConcatV2", 2, {"T": F32, "N": 1}, "'N' is 1, but the minimum is 2"),
        ("ConcatV2", 3, {"T": F32, "N": True}, "'N' must be of type int"),
        ("Conv2D", 2, {"T": F32, "strides": [1] * 4, "padding": "FULL"}, "'padding' is 'FULL'"),
        ("Conv2D", 2, {"T": F32, "strides": [1.0], "padding": "SAME"}, r"type list\(int\)"),
        ("IdentityN", 0, {"T": []}, "'T' has length 0, but the minimum is 1"),
        ("Const", 0, {"dtype": F32}, "required attr 'value' is missing"),
        ("Neg", 1, {"T": dtypes.from_name("qint8")}, "'T' is 'qint8'"),
    ],
)
def test_validation_names_the_node_and_the_fault(op, input_count, attrs, message):
    with pytest.raises(InvalidArgumentError, match=rf"node 'n' \({op}\).*{message}"):
        validate(op, input_count, **attrs)


def test_undeclared_attrs_are_ignored():
    validate("Const", 0, dtype=F32, value=np.zeros(2, F32), from_the_future=3)


def test_deprecation_goes_by_the_producer():
    validate("BatchMatrixDiag", 1, producer=13, T=F32)
    with pytest.raises(UnimplementedError, match=r"version 14.*Use MatrixDiag"):
        validate("BatchMatrixDiag", 1, producer=14, T=F32)
