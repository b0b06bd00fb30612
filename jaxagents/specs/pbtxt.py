"""Spec files: a `StructuredValue` in protobuf's text format, as TF-Agents writes it."""

import os
import shutil
import uuid
from pathlib import Path

from jaxagents._core.errors import PyTree, mistake
from jaxagents.specs.messages import protobuf, structured_value_class
from jaxagents.specs.protos import MAX_BYTES, from_proto, to_proto, too_deep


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
        cause = too_deep()
    except UnicodeDecodeError as error:
        cause = f"{error}. Save it as UTF-8 text."
    except (text_format.ParseError, ValueError) as error:
        cause = f"{error!s:.500}"  # The parser quotes the whole line, however long.
    raise ValueError(f"Cannot read specs from {spec_path}: {cause}")


def to_pbtxt_file(output_path: str | os.PathLike[str], spec: PyTree) -> None:
    """Writes a nest of specs, making missing directories. A failure leaves an old file whole."""
    try:
        content = protobuf("text_format").MessageToString(to_proto(spec)).encode()
    except RecursionError:
        fix = "Flatten the nest, or raise sys.setrecursionlimit."
        raise ValueError(mistake("spec", "nesting that protobuf can print", "more", fix)) from None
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


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        expected = f"at most {MAX_BYTES >> 20} MiB"
        raise ValueError(mistake("file", expected, f"{size:,} bytes", "Use scalar bounds."))
