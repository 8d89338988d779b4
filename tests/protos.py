"""A message type with every kind of field, and seeded messages of it."""

import random

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto

NARROW = {"double": "float64", "float": "float32", "bool": "bool", "enum": "int32"}
for _bits in 32, 64:
    NARROW |= {f"{kind}{_bits}": f"int{_bits}" for kind in ("int", "sint", "sfixed")}
    NARROW |= {f"{kind}{_bits}": f"uint{_bits}" for kind in ("uint", "fixed")}
_NUMBERS = list(NARROW)
NARROW |= dict.fromkeys(["string", "bytes", "message", "group"], "string")
WIDE = {kind: x if kind == "enum" else x.replace("32", "64") for kind, x in NARROW.items()}
"""The dtypes of tensors, by the kind of field."""

KINDS = {"one": [*NARROW], "given": [*NARROW][:-2], "many": [*NARROW], "packed": _NUMBERS}
_DEFAULTS = {"bool": "true", "enum": "B", "string": "none", "bytes": "\\000"}


def _file():
    file = descriptor_pb2.FileDescriptorProto(name="sample.proto", package="sample")
    file.enum_type.add(
        name="Letter", value=[{"name": "A", "number": 3}, {"name": "B", "number": -1}]
    )
    inner = {"name": "n", "number": 1, "type": Field.TYPE_INT32, "label": Field.LABEL_OPTIONAL}
    file.message_type.add(name="Inner", field=[inner])
    file.extension.add(**inner | {"name": "extra", "number": 9000}, extendee=".sample.All")
    message = file.message_type.add(name="All", extension_range=[{"start": 9000, "end": 9001}])
    fields = [(prefix, kind) for prefix, kinds in KINDS.items() for kind in kinds]
    for index, (prefix, kind) in enumerate(fields):
        field = message.field.add(name=f"{prefix}_{kind}", number=1 + index * 37 % 101)
        field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
        field.label = Field.LABEL_REPEATED if prefix in ("many", "packed") else Field.LABEL_OPTIONAL
        if kind in ("enum", "message", "group"):
            field.type_name = ".sample.Letter" if kind == "enum" else ".sample.Inner"
        if kind == "group":
            field.type_name = f".sample.All.{field.name.capitalize()}"
            message.nested_type.add(name=field.name.capitalize(), field=[inner])
        if prefix == "packed":
            field.options.packed = True
        if prefix == "given":
            field.default_value = _DEFAULTS.get(kind, "7" if NARROW[kind][0] == "u" else "-7")
    return file


DESCRIPTORS = descriptor_pb2.FileDescriptorSet(file=[_file()]).SerializeToString()
INLINE = b"bytes://" + DESCRIPTORS
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(_file())
new = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("sample.All"))


def _value(rng, kind):
    if "int" in NARROW[kind] and kind != "enum":
        bits = rng.choice([3, 17, int(kind[-2:])])
        return rng.getrandbits(bits) - (2 ** (bits - 1) if NARROW[kind][0] == "i" else 0)
    choices = {"bool": [True, False], "enum": [3, -1], "string": ["", "é" * 70, "a"]}
    choices |= {"bytes": [b"\0\xff", b""], "message": [{}, {"n": -5}], "group": [{}, {"n": 300}]}
    return rng.choice(choices.get(kind, [0.0, -1.5, 3e30]))


def filled(seed):
    rng, fields = random.Random(seed), {}
    for prefix, kinds in KINDS.items():
        for kind in kinds:
            if values := [_value(rng, kind) for _ in range(rng.randrange(4))]:
                fields[f"{prefix}_{kind}"] = values if prefix in ("many", "packed") else values[0]
    message = new(**fields)
    message.Extensions[_POOL.FindExtensionByName("sample.extra")] = seed
    return message
