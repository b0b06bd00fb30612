"""The part of TensorFlow's `StructuredValue` schema that describes specs.

The messages live in a private descriptor pool, so they cannot clash with TensorFlow's own.
"""

import functools
from types import ModuleType
from typing import Any

from jaxagents._core.optional import import_optional

# NumPy's name: TensorFlow's name, its number, and the field that lists such values.
DTYPES = {
    "float32": ("DT_FLOAT", 1, "float_val"),
    "float64": ("DT_DOUBLE", 2, "double_val"),
    "int32": ("DT_INT32", 3, "int_val"),
    "uint8": ("DT_UINT8", 4, "int_val"),
    "int16": ("DT_INT16", 5, "int_val"),
    "int8": ("DT_INT8", 6, "int_val"),
    "complex64": ("DT_COMPLEX64", 8, ""),
    "int64": ("DT_INT64", 9, "int64_val"),
    "bool": ("DT_BOOL", 10, "bool_val"),
    "bfloat16": ("DT_BFLOAT16", 14, "half_val"),
    "uint16": ("DT_UINT16", 17, "int_val"),
    "complex128": ("DT_COMPLEX128", 18, ""),
    "float16": ("DT_HALF", 19, "half_val"),
    "uint32": ("DT_UINT32", 22, "uint32_val"),
    "uint64": ("DT_UINT64", 23, "uint64_val"),
}

_SPEC = {"name": (1, "string"), "shape": (2, "TensorShapeProto"), "dtype": (3, "DataType")}

# Each field's number and type; a leading * marks a repeated one.
_MESSAGES = {
    "StructuredValue": {
        "none_value": (1, "NoneValue"),
        "tensor_spec_value": (33, "TensorSpecProto"),
        "bounded_tensor_spec_value": (35, "BoundedTensorSpecProto"),
        "list_value": (51, "ListValue"),
        "tuple_value": (52, "TupleValue"),
        "dict_value": (53, "DictValue"),
        "named_tuple_value": (54, "NamedTupleValue"),
    },
    "NoneValue": {},
    "ListValue": {"values": (1, "*StructuredValue")},
    "TupleValue": {"values": (1, "*StructuredValue")},
    "DictValue": {"fields": (1, "*DictValue.FieldsEntry")},
    "DictValue.FieldsEntry": {"key": (1, "string"), "value": (2, "StructuredValue")},
    "PairValue": {"key": (1, "string"), "value": (2, "StructuredValue")},
    "NamedTupleValue": {"name": (1, "string"), "values": (2, "*PairValue")},
    "TensorSpecProto": _SPEC,
    "BoundedTensorSpecProto": _SPEC
    | {"minimum": (4, "TensorProto"), "maximum": (5, "TensorProto")},
    "TensorShapeProto": {"dim": (2, "*TensorShapeProto.Dim"), "unknown_rank": (3, "bool")},
    "TensorShapeProto.Dim": {"size": (1, "int64"), "name": (2, "string")},
    "TensorProto": {
        "dtype": (1, "DataType"),
        "tensor_shape": (2, "TensorShapeProto"),
        "version_number": (3, "int32"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "*float"),
        "double_val": (6, "*double"),
        "int_val": (7, "*int32"),
        "int64_val": (10, "*int64"),
        "bool_val": (11, "*bool"),
        "half_val": (13, "*int32"),
        "uint32_val": (16, "*uint32"),
        "uint64_val": (17, "*uint64"),
    },
}


def protobuf(module: str) -> ModuleType:
    """One module of the protobuf library."""
    return import_optional(f"google.protobuf.{module}", "Reading or writing specs", "protobuf")


@functools.cache
def structured_value_class(*, shallow: bool = False) -> Any:
    """The class of `tensorflow.StructuredValue` messages.

    A shallow one reads the same bytes, but leaves a container's children undecoded. Protobuf
    decodes only 100 levels of messages at once, and each dict takes three.
    """
    descriptors = protobuf("descriptor_pb2")
    field_proto = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(
        name="jaxagents/specs.proto", package="tensorflow", syntax="proto3"
    )
    data_type = file.enum_type.add(name="DataType")
    # Strings are known only so that a string spec is refused with its path.
    for name, number, _ in [("DT_INVALID", 0, ""), ("DT_STRING", 7, ""), *DTYPES.values()]:
        data_type.value.add(name=name, number=number)

    built: dict[str, Any] = {}
    for full_name, fields in _MESSAGES.items():
        parent, _, name = full_name.rpartition(".")
        siblings = built[parent].nested_type if parent else file.message_type
        built[full_name] = message = siblings.add(name=name)
        for field_name, (number, kind) in fields.items():
            label = "LABEL_REPEATED" if kind.startswith("*") else "LABEL_OPTIONAL"
            field = message.field.add(name=field_name, number=number, label=label)
            kind = kind.lstrip("*")
            if shallow and kind == "StructuredValue":
                kind = "bytes"
            if kind.islower():
                field.type = field_proto.Type.Value(f"TYPE_{kind.upper()}")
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
