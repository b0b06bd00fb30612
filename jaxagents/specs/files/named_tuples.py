"""The named tuple classes of nests that were read from a file or a message.

Pickle stores a class as its module and qualified name. These are named like `Move(push, gear)`,
from which any process can make the class again.
"""

import collections
import functools
import re
from typing import Any


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """One class for each layout, so that all copies of a nest have one tree structure."""
    cls = collections.namedtuple(name, fields, module=__name__)  # type: ignore[misc]
    cls.__qualname__ = f"{name}({', '.join(fields)})"
    return cls


def __getattr__(qualified_name: str) -> Any:
    match = re.fullmatch(r"(.+)\((.*)\)", qualified_name)
    if match is None:
        raise AttributeError(f"module {__name__!r} has no attribute {qualified_name!r}")
    return named_tuple(match[1], tuple(match[2].replace(",", "").split()))
