"""The part of TensorFlow's `StructuredValue` schema that describes specs.

The messages live in a private descriptor pool, so they cannot clash with TensorFlow's own.
"""

import functools
from types import ModuleType
from typing import Any, NamedTuple

from jaxagents._core.optional import import_optional


class DataType(NamedTuple):
    name: str  # The name and the number in TensorFlow's `DataType` enum.
    number: int
    value_field: str = ""  # The field of `TensorProto` that lists such values, if any.


class Field(NamedTuple):
    number: int
    type: str  # Lower case for one of protobuf's scalar types.
    repeated: bool = False


# By NumPy's name for the dtype.
DTYPES = {
    "float32": DataType("DT_FLOAT", 1, "float_val"),
    "float64": DataType("DT_DOUBLE", 2, "double_val"),
    "int32": DataType("DT_INT32", 3, "int_val"),
    "uint8": DataType("DT_UINT8", 4, "int_val"),
    "int16": DataType("DT_INT16", 5, "int_val"),
    "int8": DataType("DT_INT8", 6, "int_val"),
    "complex64": DataType("DT_COMPLEX64", 8),
    "int64": DataType("DT_INT64", 9, "int64_val"),
    "bool": DataType("DT_BOOL", 10, "bool_val"),
    "bfloat16": DataType("DT_BFLOAT16", 14, "half_val"),
    "uint16": DataType("DT_UINT16", 17, "int_val"),
    "complex128": DataType("DT_COMPLEX128", 18),
    "float16": DataType("DT_HALF", 19, "half_val"),
    "uint32": DataType("DT_UINT32", 22, "uint32_val"),
    "uint64": DataType("DT_UINT64", 23, "uint64_val"),
}

_PAIR = {"key": Field(1, "string"), "value": Field(2, "StructuredValue")}
_SPEC = {
    "name": Field(1, "string"),
    "shape": Field(2, "TensorShapeProto"),
    "dtype": Field(3, "DataType"),
}

_MESSAGES = {
    "StructuredValue": {
        "none_value": Field(1, "NoneValue"),
        "tensor_spec_value": Field(33, "TensorSpecProto"),
        "bounded_tensor_spec_value": Field(35, "BoundedTensorSpecProto"),
        "list_value": Field(51, "ListValue"),
        "tuple_value": Field(52, "TupleValue"),
        "dict_value": Field(53, "DictValue"),
        "named_tuple_value": Field(54, "NamedTupleValue"),
    },
    "NoneValue": {},
    "ListValue": {"values": Field(1, "StructuredValue", repeated=True)},
    "TupleValue": {"values": Field(1, "StructuredValue", repeated=True)},
    "DictValue": {"fields": Field(1, "DictValue.FieldsEntry", repeated=True)},
    "DictValue.FieldsEntry": _PAIR,
    "PairValue": _PAIR,
    "NamedTupleValue": {"name": Field(1, "string"), "values": Field(2, "PairValue", repeated=True)},
    "TensorSpecProto": _SPEC,
    "BoundedTensorSpecProto": _SPEC
    | {"minimum": Field(4, "TensorProto"), "maximum": Field(5, "TensorProto")},
    "TensorShapeProto": {
        "dim": Field(2, "TensorShapeProto.Dim", repeated=True),
        "unknown_rank": Field(3, "bool"),
    },
    "TensorShapeProto.Dim": {"size": Field(1, "int64"), "name": Field(2, "string")},
    "TensorProto": {
        "dtype": Field(1, "DataType"),
        "tensor_shape": Field(2, "TensorShapeProto"),
        "version_number": Field(3, "int32"),
        "tensor_content": Field(4, "bytes"),
        "float_val": Field(5, "float", repeated=True),
        "double_val": Field(6, "double", repeated=True),
        "int_val": Field(7, "int32", repeated=True),
        "int64_val": Field(10, "int64", repeated=True),
        "bool_val": Field(11, "bool", repeated=True),
        "half_val": Field(13, "int32", repeated=True),
        "uint32_val": Field(16, "uint32", repeated=True),
        "uint64_val": Field(17, "uint64", repeated=True),
    },
}


def protobuf(module: str) -> ModuleType:
    """One module of the protobuf library."""
    return import_optional(f"google.protobuf.{module}", "Reading or writing specs", "protobuf")


@functools.cache
def structured_value_class() -> Any:
    """The class of `tensorflow.StructuredValue` messages."""
    descriptors = protobuf("descriptor_pb2")
    file = descriptors.FileDescriptorProto(
        name="jaxagents/specs.proto", package="tensorflow", syntax="proto3"
    )
    data_type = file.enum_type.add(name="DataType")
    # DT_STRING is listed so that a string spec parses, and can then be refused with its path.
    for dtype in DataType("DT_INVALID", 0), DataType("DT_STRING", 7), *DTYPES.values():
        data_type.value.add(name=dtype.name, number=dtype.number)

    built: dict[str, Any] = {}
    for full_name, fields in _MESSAGES.items():
        parent, _, name = full_name.rpartition(".")
        siblings = built[parent].nested_type if parent else file.message_type
        built[full_name] = message = siblings.add(name=name)
        for field_name, (number, kind, repeated) in fields.items():
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            field = message.field.add(name=field_name, number=number, label=label)
            if kind.islower():
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type_name = f".tensorflow.{kind}"
                field.type = field.TYPE_ENUM if kind == "DataType" else field.TYPE_MESSAGE
    built["DictValue.FieldsEntry"].options.map_entry = True
    built["StructuredValue"].oneof_decl.add(name="kind")
    for field in built["StructuredValue"].field:
        field.oneof_index = 0

    pool = protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    descriptor = pool.FindMessageTypeByName("tensorflow.StructuredValue")
    return protobuf("message_factory").GetMessageClass(descriptor)
