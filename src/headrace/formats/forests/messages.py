"""The messages in a forest's files, as far as inference reads them. See `formats/schema.py`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from headrace.errors import DataLossError
from headrace.formats.schema import PACKAGE, Message, build_pool

# A flag that defaults to true is in a `oneof`, which shows whether it was given.
_POOL = build_pool(
    {
        "Model": """string name 1, int32 task 2, int32 label_column 3, *int32 input_features 5,
            |bool outputs_probabilities 8""",
        "DataSpec": "*Column columns 1",
        "Column": """int32 type 1, bytes name 2, Numerical numerical 5, Categorical categorical 6,
            Discretized discretized 8""",
        "Numerical": "double mean 1",
        "Categorical": "int64 count 2, bool is_integerized 5, *Item items 7",
        "Item": "bytes key 1, ItemIndex value 2",
        "ItemIndex": "int64 index 1",
        "Discretized": "*float boundaries 1",
        "RANDOM_FOREST": """int32 shards 1, int64 trees 2, |bool winner_takes_all 3,
            string node_format 7""",
        "GRADIENT_BOOSTED_TREES": """int32 shards 1, int64 trees 2, int32 loss 3, *float initial 4,
            string node_format 7, bool outputs_logits 9""",
        "ISOLATION_FOREST": "int32 shards 1, int64 trees 2, string node_format 3, int64 examples 4",
        "Node": """|Classifier classifier 1, |Regressor regressor 2, Split split 3,
            |Uplift uplift 5, |Anomaly anomaly 6""",
        "Classifier": "int32 top 1, Distribution distribution 2",
        "Distribution": "*double counts 1, double sum 2",
        "Regressor": "float value 1",
        "Uplift": "*float effects 4",
        "Anomaly": "int64 examples 1",
        "Split": "bool if_missing 1, int32 column 2, Condition condition 3",
        "Condition": """|Nothing is_missing 1, |Higher higher 2, |Nothing is_true 3,
            |Elements in_list 4, |Bitmap in_bitmap 5, |Bin from_bin 6, |Oblique oblique 7""",
        "Nothing": "",
        "Higher": "float threshold 1",
        "Elements": "*int32 elements 1",
        "Bitmap": "bytes bits 1",
        "Bin": "int32 number 1",
        "Oblique": "*int32 columns 1, *float weights 2, float threshold 3, *float stand_ins 4",
    }
)


def parse_each(kind: str, records: Iterable[bytes], what: str) -> Iterator[Message]:
    descriptor = _POOL.FindMessageTypeByName(f"{PACKAGE}.{kind}")
    try:
        yield from map(message_factory.GetMessageClass(descriptor).FromString, records)
    except (DecodeError, UnicodeDecodeError):
        raise DataLossError(f"{what} is cut short or damaged") from None


def unless_false(message: Message, flag: str) -> bool:
    return bool(getattr(message, flag) or not message.HasField(flag))
