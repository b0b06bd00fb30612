"""Catching what compiling would lose: changes to Python objects, and weights read only once."""

import collections
import contextlib
import functools
import inspect
import operator
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.optional import is_nnx_type
from jaxagents.compiling import lifting

_CONTAINERS = (dict, list, set, collections.deque, bytearray)
# Loggers, meshes and the like fill caches when they are used, and hold no state of the user's.
_OPAQUE_PACKAGES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "absl"}
_HEAP_TYPE = 1 << 9  # CPython's flag on a class that was made at run time
_TRANSPARENT = (types.SimpleNamespace, collections.UserDict, collections.UserList)

_CHANGED = (
    "Compiled code would do that once and never again. Keep the state in an nnx.Variable of an "
    "nnx.Module, or pass it in and return it, or change it outside the compiled function."
)
_STALE = (
    "Its weights would be read once and go stale. Make whatever holds it an nnx.Module, with it "
    "as an attribute, or pass it as an argument to a function that holds none."
)


def _is_opaque(value: Any) -> bool:
    if isinstance(value, _TRANSPARENT):
        return False
    if isinstance(value, type | jax.Array) or is_nnx_type(type(value), "Variable"):
        return True
    package = str(type(value).__module__).partition(".")[0]
    if package == "builtins":  # also claimed by a user's class that was defined in `exec`
        return not type(value).__flags__ & _HEAP_TYPE
    return package in _OPAQUE_PACKAGES


def _slots(value: Any) -> dict[str, Any]:
    """The descriptors of `value`'s slots, by name."""
    return {
        name: member
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if inspect.ismemberdescriptor(member)
    }


class _Attributes:
    """An object's attributes as they were, in its dict and its slots."""

    def __init__(self, path: str, value: Any) -> None:
        self.path, self.value, self.before = path, value, self._read(value)

    @staticmethod
    def _read(value: Any) -> dict[str, Any]:
        attributes = dict(getattr(value, "__dict__", {}))
        for name, slot in _slots(value).items():
            with contextlib.suppress(AttributeError):
                attributes[name] = slot.__get__(value)
        return attributes

    def undo(self) -> list[str]:
        """Puts them back, and returns the paths of those that had changed."""
        before, now, slots = self.before, self._read(self.value), _slots(self.value)
        changed = [
            name
            for name in before | now
            if name not in before or name not in now or before[name] is not now[name]
        ]
        for name in changed:
            if name not in before:
                object.__delattr__(self.value, name)
            elif name in slots:
                slots[name].__set__(self.value, before[name])
            else:
                vars(self.value)[name] = before[name]
        return [f"{self.path}.{name}" for name in changed]


class _Items:
    """A container's items as they were."""

    def __init__(self, path: str, value: Any) -> None:
        self.path, self.value, self.before = path, value, self._read(value)

    @staticmethod
    def _read(value: Any) -> list[Any]:
        if isinstance(value, np.ndarray):
            return [value.tobytes()]
        return [x for pair in value.items() for x in pair] if isinstance(value, dict) else [*value]

    def undo(self) -> list[str]:
        """Puts them back, and returns the container's path if they had changed."""
        value, before, now = self.value, self.before, self._read(self.value)
        if isinstance(value, np.ndarray):
            if now == before:
                return []
            value[...] = np.frombuffer(before[0], value.dtype).reshape(value.shape)
            return [self.path]
        if len(now) == len(before) and all(map(operator.is_, now, before)):
            return []
        value.clear()
        if isinstance(value, dict):
            value.update(dict(zip(before[::2], before[1::2], strict=True)))
        elif isinstance(value, set):
            value.update(before)
        else:
            value.extend(before)
        return [self.path]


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
                    isinstance(item, _CONTAINERS) or lifting.is_nnx(item)
                ):
                    yield f"{path}.{name}", item


def _record(roots: Iterable[tuple[str, Any]], lifted: set[int]) -> list[Any]:
    """Records all that can change under `roots`, and refuses NNX state that is not `lifted`."""
    records: list[_Attributes | _Items] = []
    seen: dict[tuple[int, bool], Any] = {}
    # `fresh` says that the trace reaches this value through NNX copies and containers alone.
    queue = collections.deque((path, value, True) for path, value in roots)
    while queue:
        path, value, fresh = queue.popleft()
        if (id(value), fresh) in seen:
            continue
        seen[id(value), fresh] = value
        if lifting.is_nnx(value):
            if not (fresh and id(value) in lifted) and lifting.has_state(value):
                found = f"a {type(value).__name__} held by something else"
                expected = "NNX objects only as the owner, the arguments or parts of those"
                raise TypeError(mistake(path, expected, found, _STALE))
        elif inspect.ismethod(value):
            if (
                value.__func__ in lifting.COMPILED_METHODS
                and id(lifting.current(value.__self__)) in lifted
            ):
                continue
            fresh = False
        elif jax.tree_util.all_leaves([value]):
            fresh = False
        if isinstance(value, _CONTAINERS) or (
            type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject
        ):
            records.append(_Items(path, value))
        children = list(_children(path, value))
        if not _is_opaque(value):
            records.append(attributes := _Attributes(path, value))
            children += [(f"{path}.{name}", item) for name, item in attributes.before.items()]
        queue.extend((*child, fresh) for child in children)
    return records


@contextlib.contextmanager
def unchanged(name: str, roots: Iterable[tuple[str, Any]], lifted: list[Any]) -> Iterator[None]:
    """Guards the trace of the function `name`: however it ends, `roots` are left as they were.

    `lifted` are the NNX objects whose copies the trace may change instead.
    """
    records = _record(roots, {id(node) for node in lifted})
    try:
        yield
    finally:
        changed = [path for record in records for path in record.undo()]
    if changed:
        found = f"that {name} changes {'it' if len(changed) == 1 else 'them'}"
        raise TypeError(mistake(", ".join(changed), "no change while compiling", found, _CHANGED))
