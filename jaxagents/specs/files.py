"""Spec files as TF-Agents saves them: a `tensorflow.StructuredValue` message, or its text form."""

import collections
import functools
import math
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.files import replacing
from jaxagents._core.pytrees import one_level
from jaxagents._core.types import PyTree
from jaxagents.specs import bounds
from jaxagents.specs.classes import BoundedTensorSpec, TensorSpec
from jaxagents.specs.file_schema import DTYPES, protobuf, structured_value_class
from jaxagents.specs.nests import at_path, is_bounded, is_spec, not_a_spec

if TYPE_CHECKING:
    from google.protobuf import any_pb2
    from google.protobuf.message import Message

MAX_BYTES = 64 * 2**20
# Protobuf prints and unpacks 100 levels of messages, and each dict takes three of them. It parses
# text to a greater depth, so deeper files can be read than written.
MAX_DEPTH_TO_WRITE = 30
MAX_DEPTH_TO_READ = 100
_DTYPE_NAMES = {dtype.number: name for name, dtype in DTYPES.items()}


def from_pbtxt_file(spec_path: str | os.PathLike[str]) -> PyTree:
    """Reads a spec file in TF-Agents' format, such as `PolicySaver`'s `policy_specs.pbtxt`.

    It uses `protobuf`, and neither needs TensorFlow nor clashes with it.

    Args:
        spec_path: UTF-8 text, with any line ends. The limits are 64 MiB for the file, as much for
            its bounds, and 100 levels of nesting.

    Returns:
        A nest of tensor specs, as `from_proto` gives it.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: The file is bad. The error names it and the cause.
    """
    text_format = protobuf("text_format")
    path = Path(spec_path)
    try:
        _check_size(path.stat().st_size)
        message = text_format.Parse(path.read_text("utf-8-sig"), structured_value_class()())
        return from_proto(message)
    except RecursionError:
        cause = _too_deep(MAX_DEPTH_TO_READ)
    except UnicodeDecodeError as error:
        cause = f"{error}. Save it as UTF-8 text."
    except (text_format.ParseError, ValueError) as error:
        cause = f"{error!s:.500}"  # The parser quotes the whole line, however long.
    raise ValueError(f"Cannot read specs from {spec_path}: {cause}")


def to_pbtxt_file(output_path: str | os.PathLike[str], spec: PyTree) -> None:
    """Writes a spec file in TF-Agents' format. A failure leaves an old file whole.

    Args:
        output_path: The file. Missing directories are made.
        spec: A nest that `to_proto` takes.

    Raises:
        ValueError: The text would be over 64 MiB.
    """
    content = protobuf("text_format").MessageToString(to_proto(spec)).encode()
    _check_size(len(content))
    with replacing(Path(output_path).resolve(), f".{uuid.uuid4().hex}.tmp") as file:
        file.write(content)


def to_proto(spec: PyTree) -> Any:
    """Encodes specs as a `tensorflow.StructuredValue` message.

    Args:
        spec: A nest of specs, at most 30 levels deep. Dicts need string keys. A registered
            dataclass is written as a named tuple of its children, so none of their names may start
            with an underscore. `None` is an empty part of the nest.
    """
    message = structured_value_class()()
    _write(spec, message, "spec", 0)
    return message


def from_proto(spec_proto: "Message") -> PyTree:
    """Decodes a message into a nest of tensor specs.

    Any mapping comes back as a dict. A named tuple or a dataclass comes back as a new named tuple
    with the same name and children, and the functions that take values accept your own class beside
    it. Such a nest can be pickled, and has the same tree structure in every process.

    Args:
        spec_proto: A `StructuredValue`, from `to_proto` or from TensorFlow.

    Raises:
        ValueError: It holds something other than specs, has over 64 MiB of bounds, or is more than
            100 levels deep.

    Examples:
        >>> from jaxagents.specs import tensor_spec
        >>> message = tensor_spec.to_proto({"lidar": tensor_spec.TensorSpec((None, 3))})
        >>> tensor_spec.from_proto(message)
        {'lidar': TensorSpec(shape=(None, 3), dtype=float32)}
    """
    name = getattr(getattr(spec_proto, "DESCRIPTOR", None), "name", type(spec_proto).__name__)
    if name != "StructuredValue":
        fix = "For an Any, use from_packed_proto; for a file, from_pbtxt_file."
        raise TypeError(mistake("spec_proto", "a StructuredValue message", name, fix))
    return _Reader().nest(spec_proto, "spec", 0)


def from_packed_proto(spec_packed_proto: "any_pb2.Any") -> PyTree:
    """`from_proto`, for a packed message.

    Args:
        spec_packed_proto: A protobuf `Any` that holds a `tensorflow.StructuredValue`, at most 30
            levels deep.
    """
    subject, expected = "spec_packed_proto", "an Any that holds a tensorflow.StructuredValue"
    if not hasattr(spec_packed_proto, "Unpack"):
        raise TypeError(mistake(subject, expected, type(spec_packed_proto).__name__))
    message = structured_value_class()()
    try:
        if spec_packed_proto.Unpack(message):
            return from_proto(message)
    except protobuf("message").DecodeError as error:
        found = f"damaged bytes, or nesting more than {MAX_DEPTH_TO_WRITE} deep ({error})"
        raise ValueError(mistake(subject, expected, found)) from error
    raise ValueError(mistake(subject, expected, spec_packed_proto.type_url or "an empty one"))


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        expected = f"at most {MAX_BYTES >> 20} MiB"
        raise ValueError(mistake("file", expected, f"{size:,} bytes", "Use scalar bounds."))


def _too_deep(limit: int) -> str:
    return mistake("spec", f"nesting at most {limit} deep", "more", "Flatten the nest.")


def _write(node: Any, message: Any, path: str, depth: int) -> None:
    if depth > MAX_DEPTH_TO_WRITE:
        raise ValueError(_too_deep(MAX_DEPTH_TO_WRITE))
    if is_spec(node):
        return _write_spec(node, message, path)
    if node is None:
        return message.none_value.SetInParent()
    if jax.tree_util.all_leaves([node]):
        raise ValueError(not_a_spec(path, node))
    if isinstance(node, Mapping):
        message.dict_value.SetInParent()
        for key, child in node.items():
            if not isinstance(key, str):
                raise TypeError(mistake(path, "string keys", repr(key), "Rename the entry."))
            _write(child, message.dict_value.fields[key], f"{path}[{key!r}]", depth + 1)
    elif type(node) in (list, tuple):
        sequence = message.list_value if isinstance(node, list) else message.tuple_value
        sequence.SetInParent()
        for index, child in enumerate(node):
            _write(child, sequence.values.add(), f"{path}[{index}]", depth + 1)
    else:
        message.named_tuple_value.name = type(node).__name__
        for key, child in one_level(node)[0]:
            if not isinstance(key, jax.tree_util.GetAttrKey):
                expected = "a dict, a list, a tuple or a class with named fields"
                raise TypeError(mistake(path, expected, type(node).__name__))
            pair = message.named_tuple_value.values.add(key=key.name)
            _write(child, pair.value, f"{path}{key}", depth + 1)
        # Refuses names that could not be read back, such as a field's with a leading underscore.
        fields = tuple(pair.key for pair in message.named_tuple_value.values)
        at_path(path, _named_tuple, type(node).__name__, fields)


def _write_spec(spec: Any, message: Any, path: str) -> None:
    if spec.dtype.name not in DTYPES:
        fix = "Widen it with tensor_spec.with_dtype."
        raise TypeError(mistake(path, "a dtype that spec files hold", spec.dtype, fix))
    number, field = DTYPES[spec.dtype.name].number, DTYPES[spec.dtype.name].value_field
    proto = message.bounded_tensor_spec_value if is_bounded(spec) else message.tensor_spec_value
    proto.name, proto.dtype = spec.name or "", number
    _write_shape(spec.shape, proto.shape)
    if not is_bounded(spec):
        return
    for bound, tensor in (spec.minimum, proto.minimum), (spec.maximum, proto.maximum):
        tensor.dtype = number
        _write_shape(bound.shape, tensor.tensor_shape)
        if bound.size > 1 and field != "bool_val":
            size = bound.dtype.itemsize
            tensor.tensor_content = bound.view(f"u{size}").astype(f"<u{size}").tobytes()
        else:
            listed = bound.view(np.uint16) if field == "half_val" else bound
            getattr(tensor, field).extend(listed.ravel().tolist())


def _write_shape(shape: tuple[Any, ...], proto: Any) -> None:
    proto.SetInParent()
    for dim in shape:
        proto.dim.add(size=-1 if dim is None else dim)


class _Reader:
    """Decodes one message, and limits its bounds' size: a few bytes can declare a huge array."""

    def __init__(self) -> None:
        self.bytes_left = MAX_BYTES

    def nest(self, message: Any, path: str, depth: int) -> PyTree:
        if depth > MAX_DEPTH_TO_READ:
            raise ValueError(_too_deep(MAX_DEPTH_TO_READ))
        kind = message.WhichOneof("kind")
        proto: Any = kind and getattr(message, kind)

        def read(child: Any, step: str) -> PyTree:
            return self.nest(child, path + step, depth + 1)

        match kind:
            case "none_value":
                return None
            case "tensor_spec_value" | "bounded_tensor_spec_value":
                return at_path(path, self.spec, proto, kind.startswith("bounded"))
            case "dict_value":
                return {key: read(proto.fields[key], f"[{key!r}]") for key in sorted(proto.fields)}
            case "list_value" | "tuple_value":
                items = [read(child, f"[{i}]") for i, child in enumerate(proto.values)]
                return items if kind == "list_value" else tuple(items)
            case "named_tuple_value":
                fields = tuple(pair.key for pair in proto.values)
                build = at_path(path, _named_tuple, proto.name, fields)
                return build(*[read(pair.value, f".{pair.key}") for pair in proto.values])
        raise ValueError(mistake(path, "a spec or a container of specs", kind or "an empty value"))

    def spec(self, proto: Any, bounded: bool) -> TensorSpec:
        sizes = [None if dim.size == -1 else dim.size for dim in proto.shape.dim]
        dtype = _dtype(proto)
        # An unknown rank becomes None, for the spec to refuse with its own message.
        shape: Any = None if proto.shape.unknown_rank else sizes
        if not bounded:
            return TensorSpec(shape, dtype, proto.name or None)
        low, high = self.bound(proto, "minimum"), self.bound(proto, "maximum")
        return BoundedTensorSpec(shape, dtype, low, high, proto.name or None)

    def bound(self, spec: Any, name: str) -> np.ndarray:
        if not spec.HasField(name):
            raise ValueError(mistake(name, "a bound", "none"))
        tensor = getattr(spec, name)
        dtype, shape = _dtype(tensor), tuple(dim.size for dim in tensor.tensor_shape.dim)
        field = DTYPES[dtype.name].value_field
        if dtype != _dtype(spec) or not field:
            raise ValueError(mistake(name, "the spec's dtype, a real one", dtype))
        if min(shape, default=0) < 0 or len(shape) > 32 or tensor.tensor_shape.unknown_rank:
            raise ValueError(mistake(name, "a known shape of at most 32 axes", shape[:33]))
        count = math.prod(shape)
        self.bytes_left -= count * dtype.itemsize
        if self.bytes_left < 0:
            expected = f"bounds of at most {MAX_BYTES >> 20} MiB in all"
            raise ValueError(mistake(name, expected, f"shape {shape}", "Use scalar bounds."))

        held = [f.name for f, _ in tensor.ListFields() if f.name.endswith(("_val", "_content"))]
        if held == ["tensor_content"]:
            content, size = tensor.tensor_content, dtype.itemsize
            if len(content) != count * size:
                raise ValueError(mistake(name, f"{count * size} bytes", len(content)))
            return np.frombuffer(content, f"<u{size}").astype(f"u{size}").view(dtype).reshape(shape)
        if held not in ([], [field]):
            raise ValueError(mistake(name, f"{field} or tensor_content", " and ".join(held)))
        stored = np.dtype(np.uint16) if field == "half_val" else dtype
        listed = bounds.exact(list(getattr(tensor, field)), stored, name).view(dtype)
        if listed.size > count:
            raise ValueError(mistake(name, f"at most {count} values", listed.size))
        # In TensorFlow's format the last value repeats, and no value at all means zeros.
        values = np.full(count, listed[-1] if listed.size else 0, dtype)
        values[: listed.size] = listed
        return values.reshape(shape)


def _dtype(proto: Any) -> np.dtype:
    if proto.dtype not in _DTYPE_NAMES:
        known = proto.DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_number
        found = known[proto.dtype].name if proto.dtype in known else proto.dtype
        raise ValueError(mistake("dtype", "numbers or booleans, which JAX arrays hold", found))
    return np.dtype(_DTYPE_NAMES[proto.dtype])


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """One class for each name and fields, so that all copies of a nest have one tree structure.

    Pickle stores a class as its module and qualified name. That name is like `Move(push, gear)`,
    from which `__getattr__` makes the class again in any process.
    """
    cls = collections.namedtuple(name, fields, module=__name__)  # type: ignore[misc]
    cls.__qualname__ = f"{name}({', '.join(fields)})"
    return cls


def __getattr__(qualified_name: str) -> Any:
    match = re.fullmatch(r"(.+)\((.*)\)", qualified_name)
    if match is None:
        raise AttributeError(f"module {__name__!r} has no attribute {qualified_name!r}")
    return _named_tuple(match[1], tuple(match[2].replace(",", "").split()))
