"""Catching what compiling would lose: changes to Python objects, and weights read only once.

The guard looks at everything that an owner or argument holds, but only while a function is traced.
A `Snapshot` is compared at every call, so it looks only at what the code names.
"""

import collections
import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxagents._core.chunks import is_mapped
from jaxagents._core.errors import mistake
from jaxagents._core.optional import is_nnx_type
from jaxagents._core.types import Array
from jaxagents._core.unstable import wait_for_programs
from jaxagents.compiling import lifting
from jaxagents.compiling.names import LIBRARIES, MISSING, attributes_of, package_of
from jaxagents.compiling.snapshot import can_be_edited, checksum

_MUTABLE_CONTAINERS = (dict, list, set, collections.deque, bytearray)
_USER_HOLDERS = (types.SimpleNamespace, collections.UserDict, collections.UserList)

_CHANGED = (
    "Compiled code would do that once and never again. Keep the state in an nnx.Variable of an "
    "nnx.Module, or pass it in and return it, or change it outside the compiled function."
)
_MAKE_MODULE = (
    "Its weights would be read once and go stale. Make whatever holds it an nnx.Module, with it as "
    "an attribute, or pass it as an argument to a function that holds none."
)


def _is_opaque(value: Any) -> bool:
    """Whether to ignore `value`'s attributes, since a library's object may fill its caches."""
    if isinstance(value, _USER_HOLDERS):
        return False
    if isinstance(value, type | jax.Array) or is_nnx_type(type(value), "Variable"):
        return True
    packages = [package_of(cls) for cls in type(value).__mro__]
    return packages[0] in LIBRARIES or "jaxagents" in packages


def _changed_attributes(path: str, value: Any, before: dict[str, Any]) -> list[str]:
    now = attributes_of(value)
    return [
        f"{path}.{n}" for n in before | now if before.get(n, MISSING) is not now.get(n, MISSING)
    ]


def _items(value: Any) -> list[Any]:
    """A container's items. A dict's keys come before its values."""
    return [*value, *value.values()] if isinstance(value, dict) else [*value]


def _changed_items(path: str, value: Any, before: list[Any]) -> list[str]:
    now = _items(value)
    return [] if len(now) == len(before) and all(map(operator.is_, now, before)) else [path]


def _changed_array(path: str, value: Any, before: Any) -> list[str]:
    return [] if checksum(value) == before else [path]


def _children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Everything that `value` holds, apart from its own attributes."""
    if isinstance(value, dict | types.MappingProxyType):
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from ((f"{path}[{i}]", item) for i, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{n}", getattr(value, n)) for n in ("func", "args", "keywords"))
    elif inspect.ismethod(value):
        yield f"{path}.__self__", value.__self__
    if not (_is_opaque(value) or lifting.is_nnx(value)):
        for cls in type(value).__mro__:
            for name, item in vars(cls).items():
                if not name.startswith("__") and (
                    isinstance(item, _MUTABLE_CONTAINERS) or lifting.is_nnx(item)
                ):
                    yield f"{path}.{name}", item


def _watch(roots: Iterable[tuple[str, Any]], lifted: set[int]) -> list[Callable[[], list[str]]]:
    """Returns calls that list the changes to `roots`. Refuses NNX state that is not `lifted`."""
    checks: list[Callable[[], list[str]]] = []
    seen: dict[tuple[int, bool], Any] = {}
    # `copied` is True while the path has led only through NNX objects and pytrees. The trace then
    # sees a copy of the value, and not the value itself.
    queue = collections.deque((path, value, True) for path, value in roots)
    while queue:
        path, value, copied = queue.popleft()
        if (id(value), copied) in seen:
            continue
        seen[id(value), copied] = value
        if lifting.is_nnx(value):
            if not (copied and id(value) in lifted) and lifting.has_state(value):
                found = f"a {type(value).__name__} held by something else"
                raise TypeError(mistake(path, "NNX objects to be passed in", found, _MAKE_MODULE))
        elif inspect.ismethod(value):
            if (
                value.__func__ in lifting.COMPILED_METHODS
                and id(lifting.traced_copy(value.__self__)) in lifted
            ):
                continue
            copied = False
        elif jax.tree_util.all_leaves([value]):
            copied = False
        if isinstance(value, _MUTABLE_CONTAINERS):
            checks.append(functools.partial(_changed_items, path, value, _items(value)))
        elif can_be_edited(value) and not is_mapped(value):  # A map may outgrow memory.
            checks.append(functools.partial(_changed_array, path, value, checksum(value)))
        children = list(_children(path, value))
        if not _is_opaque(value):
            attributes = attributes_of(value)
            checks.append(functools.partial(_changed_attributes, path, value, attributes))
            children += [(f"{path}.{name}", item) for name, item in attributes.items()]
        queue.extend((*child, copied) for child in children)
    return checks


def editable(arguments: Any, nodes: list[Any]) -> Iterator[Any]:
    """The static objects of a call. `jax.jit` holds these very ones, so it sees no edit to them.

    Those of an NNX object come in a namespace, which stands for it without its weights.
    """

    def is_editable(value: Any) -> bool:
        parts = [value, *jax.tree.leaves(value, lifting.is_nnx)]
        is_data = any(lifting.is_nnx(x) or isinstance(x, Array) for x in parts)
        is_plain = any(isinstance(x, _MUTABLE_CONTAINERS) or not _is_opaque(x) for x in parts)
        return is_plain and not is_data

    yield from filter(is_editable, jax.tree.leaves(arguments))
    for node in nodes:
        own = {} if _is_opaque(node) else vars(node)
        if held := {k: x for k, x in own.items() if is_editable(x) and "_pytree__" not in k}:
            yield types.SimpleNamespace(**held, __name__=type(node).__name__)


@contextlib.contextmanager
def unchanged(name: str, roots: Iterable[tuple[str, Any]], lifted: list[Any]) -> Iterator[None]:
    """Guards the trace of the function `name`, and raises if it has changed any of `roots`.

    `lifted` are the NNX objects whose copies the trace may change instead.
    """
    wait_for_programs()  # One that is still stepping a host environment would get the blame.
    checks = _watch(roots, {id(node) for node in lifted})
    yield
    if changed := [path for check in checks for path in check()]:
        found = f"that {name} changes {'it' if len(changed) == 1 else 'them'}"
        raise TypeError(mistake(", ".join(changed), "no change while compiling", found, _CHANGED))
