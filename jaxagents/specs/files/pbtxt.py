"""Spec files: a `StructuredValue` in protobuf's text format, as TF-Agents writes it."""

import io
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from jaxagents._core.errors import mistake
from jaxagents._core.types import PyTree
from jaxagents.specs.files.messages import protobuf, structured_value_class
from jaxagents.specs.files.protos import MAX_BYTES, TOO_DEEP, from_proto, to_proto


def from_pbtxt_file(spec_path: str | os.PathLike[str]) -> PyTree:
    """Reads a nest of tensor specs, such as `PolicySaver`'s `policy_specs.pbtxt`.

    A missing file is a `FileNotFoundError`, and a bad one a `ValueError` that names the file and
    the cause. The limits are 64 MiB for the file, as much for its bounds, and 100 levels.
    """
    text_format = protobuf("text_format")
    path = Path(spec_path)
    try:
        _check_size(path.stat().st_size)
        message = text_format.Parse(path.read_text("utf-8-sig"), structured_value_class()())
        return from_proto(message)
    except RecursionError:
        cause = TOO_DEEP
    except UnicodeDecodeError as error:
        cause = f"{error}. Save it as UTF-8 text."
    except (text_format.ParseError, ValueError) as error:
        cause = f"{error!s:.500}"  # The parser quotes the whole line, however long.
    raise ValueError(f"Cannot read specs from {spec_path}: {cause}")


def to_pbtxt_file(output_path: str | os.PathLike[str], spec: PyTree) -> None:
    """Writes a nest of specs, making missing directories. A failure leaves an old file whole."""
    text = io.StringIO()
    _print(to_proto(spec), text, 0)
    content = text.getvalue().encode()
    _check_size(len(content))
    path = Path(output_path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _print(message: Any, out: io.StringIO, indent: int) -> None:
    """Prints as protobuf does. Its printer copies each dict entry, which fails past 33 levels."""
    text_format = protobuf("text_format")
    for field, value in message.ListFields():
        if field.message_type is None:
            text_format.PrintField(field, value, out, indent)
            continue
        is_dict, is_sequence = field.name == "fields", field.name == "values"
        items = sorted(value) if is_dict else value if is_sequence else [value]
        for item in items:
            out.write(f"{' ' * indent}{field.name} {{\n")
            if is_dict:
                key = field.message_type.fields_by_name["key"]
                text_format.PrintField(key, item, out, indent + 2)
                out.write(f"{' ' * indent}  value {{\n")
                _print(value[item], out, indent + 4)
                out.write(f"{' ' * indent}  }}\n")
            elif field.name.endswith("spec_value"):
                text_format.PrintMessage(item, out, indent + 2)
            else:
                _print(item, out, indent + 2)
            out.write(f"{' ' * indent}}}\n")


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        expected = f"at most {MAX_BYTES >> 20} MiB"
        raise ValueError(mistake("file", expected, f"{size:,} bytes", "Use scalar bounds."))
