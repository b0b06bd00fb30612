"""Catching what compiling would lose: changes to Python objects, and weights read only once."""

import collections
import contextlib
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.optional import is_nnx_type
from jaxagents.compiling import lifting

_CONTAINERS = (dict, list, set, collections.deque, bytearray)
# Loggers, meshes and the like fill caches when they are used, and hold no state of the user's.
_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "absl"}
_HEAP_TYPE = 1 << 9  # CPython's flag on a class that was made at run time
_USER_HOLDERS = (types.SimpleNamespace, collections.UserDict, collections.UserList)

_CHANGED = (
    "Compiled code would do that once and never again. Keep the state in an nnx.Variable of an "
    "nnx.Module, or pass it in and return it, or change it outside the compiled function."
)
_MAKE_MODULE = (
    "Make whatever holds it an nnx.Module, with it as an attribute, or pass it as an argument to a "
    "function that holds none."
)


def _is_opaque(value: Any) -> bool:
    """Whether the attributes of `value` belong to a library, and are left unwatched."""
    if isinstance(value, _USER_HOLDERS):
        return False
    if isinstance(value, type | jax.Array) or is_nnx_type(type(value), "Variable"):
        return True
    package = str(type(value).__module__).partition(".")[0]
    if package == "builtins":  # also claimed by a user's class that was defined in `exec`
        return not type(value).__flags__ & _HEAP_TYPE
    return package in _LIBRARIES


def _slots(value: Any) -> dict[str, Any]:
    """The descriptors of `value`'s slots, by name."""
    return {
        name: member
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if inspect.ismemberdescriptor(member)
    }


def _attributes(value: Any) -> dict[str, Any]:
    """A copy of an object's attributes, from its dict and its slots."""
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in _slots(value).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def _restore_attributes(path: str, value: Any, before: dict[str, Any]) -> list[str]:
    """Puts them back, and returns the paths of those that had changed."""
    now, slots, missing = _attributes(value), _slots(value), object()
    changed = [n for n in before | now if before.get(n, missing) is not now.get(n, missing)]
    for name in changed:
        if name not in before:
            object.__delattr__(value, name)
        elif name in slots:
            slots[name].__set__(value, before[name])
        else:
            vars(value)[name] = before[name]
    return [f"{path}.{name}" for name in changed]


def _items(value: Any) -> list[Any]:
    """A container's items. A dict's keys and values take turns."""
    return [x for pair in value.items() for x in pair] if isinstance(value, dict) else [*value]


def _restore_items(path: str, value: Any, before: list[Any]) -> list[str]:
    now = _items(value)
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return []
    value.clear()
    if isinstance(value, dict):
        value.update(dict(zip(before[::2], before[1::2], strict=True)))
    elif isinstance(value, set):
        value.update(before)
    else:
        value.extend(before)
    return [path]


def _restore_array(path: str, value: np.ndarray, before: bytes) -> list[str]:
    if value.tobytes() == before:
        return []
    value[...] = np.frombuffer(before, value.dtype).reshape(value.shape)
    return [path]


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


def _stale(path: str, value: Any, fix: str) -> TypeError:
    """The error for an NNX object that compiled code would take for a constant."""
    found = f"a {type(value).__name__} held by something else"
    fix = f"Its weights would be read once and go stale. {fix}"
    return TypeError(mistake(path, "NNX objects to be passed in", found, fix))


def refuse_held_modules(function: Any, name: str, fix: str) -> None:
    """Refuses a callable that wraps an NNX module, is bound to one, or has one on its owner.

    Unlike `unchanged` it looks into no container, so it is cheap enough for every call.
    """
    if isinstance(function, functools.partial):
        for part in (function.func, *function.args, *function.keywords.values()):
            refuse_held_modules(part, name, fix)
        return
    owner = getattr(function, "__self__", function)
    if owner is function and hasattr(function, "__wrapped__"):
        refuse_held_modules(function.__wrapped__, name, fix)
    for part in (owner, *getattr(owner, "__dict__", {}).values()):
        if is_nnx_type(type(part), "Module", "Variable") and not is_traced(part):
            raise _stale(name, part, fix)


def _watch(roots: Iterable[tuple[str, Any]], lifted: set[int]) -> list[Callable[[], list[str]]]:
    """Returns calls that undo any change under `roots`. Refuses NNX state that is not `lifted`."""
    undos: list[Callable[[], list[str]]] = []
    seen: dict[tuple[int, bool], Any] = {}
    # `copied`: only NNX objects and pytrees lead to this value, so the trace sees a copy of it.
    queue = collections.deque((path, value, True) for path, value in roots)
    while queue:
        path, value, copied = queue.popleft()
        if (id(value), copied) in seen:
            continue
        seen[id(value), copied] = value
        if lifting.is_nnx(value):
            if not (copied and id(value) in lifted) and lifting.has_state(value):
                raise _stale(path, value, _MAKE_MODULE)
        elif inspect.ismethod(value):
            if (
                value.__func__ in lifting.COMPILED_METHODS
                and id(lifting.traced_copy(value.__self__)) in lifted
            ):
                continue
            copied = False
        elif jax.tree_util.all_leaves([value]):
            copied = False
        if isinstance(value, _CONTAINERS):
            undos.append(functools.partial(_restore_items, path, value, _items(value)))
        elif type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
            undos.append(functools.partial(_restore_array, path, value, value.tobytes()))
        children = list(_children(path, value))
        if not _is_opaque(value):
            attributes = _attributes(value)
            undos.append(functools.partial(_restore_attributes, path, value, attributes))
            children += [(f"{path}.{name}", item) for name, item in attributes.items()]
        queue.extend((*child, copied) for child in children)
    return undos


@contextlib.contextmanager
def unchanged(name: str, roots: Iterable[tuple[str, Any]], lifted: list[Any]) -> Iterator[None]:
    """Guards the trace of the function `name`: however it ends, `roots` are left as they were.

    `lifted` are the NNX objects whose copies the trace may change instead.
    """
    undos = _watch(roots, {id(node) for node in lifted})
    try:
        yield
    finally:
        changed = [path for undo in undos for path in undo()]
    if changed:
        found = f"that {name} changes {'it' if len(changed) == 1 else 'them'}"
        raise TypeError(mistake(", ".join(changed), "no change while compiling", found, _CHANGED))
