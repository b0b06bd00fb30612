"""The values that `jax.jit` takes for constants: what a function names besides its arguments.

One walk follows the user's own code to its globals, its closure and its `self`, and on through
the functions and methods that it names. It leaves a flat list of *probes*, each of which reads one
value again and says whether it is the same. They are quick to run at every call, and since they
start from the function, they keep no object alive.
"""

import collections
import dataclasses
import functools
import inspect
import random
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from numbers import Number
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import jax
import numpy as np

from jaxagents._core.optional import is_nnx_type
from jaxagents.compiling.bytecode import Token, reads_in
from jaxagents.compiling.lifting import is_nnx

LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "absl"}
_NEVER_THE_USERS = LIBRARIES | {"flax", "chex", "optax", "jaxagents"}
_PLAIN = (Number, str, bytes, np.generic, type(None))
_DICTS = (dict, collections.UserDict)
_CONTAINERS = (*_DICTS, list, tuple, collections.deque, set)
_WRITES = {"append", "appendleft", "extend", "add", "update", "clear"}
MISSING = object()
_HEAP_TYPE = 1 << 9  # CPython's flag on a class that was made at run time


@dataclasses.dataclass(slots=True)
class _Probe:
    """Reads one value again, and tests it.

    Attributes:
        parent: The index of the earlier probe whose value is given to `read`.
        same: Takes the value and those of all earlier probes, and says whether it is unchanged.
        numeric: Whether the value is a number or an array, which a trace must not change.
    """

    parent: int
    read: Callable[[Any], Any]
    same: Callable[[Any, list[Any]], bool]
    path: str
    numeric: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class _Node:
    """A value that the walk has met, with the index of the probe that reads it."""

    index: int
    value: Any
    path: str
    bound: bool  # Held by the function itself, as its `self` or by a partial.


class Constants:
    """A record of the values that `function` names. It may also be a container of functions.

    `attributes` names more attributes to watch on every object: those that a library reads, since
    the walk does not follow a library's code.

    Attributes:
        held_variables: The paths of the NNX variables in its `self`, or in a partial's arguments.
    """

    def __init__(self, function: Any, name: str, attributes: Iterable[str]) -> None:
        walk = _Walk(function, name, attributes)
        self._probes, self.held_variables = walk.probes[1:], walk.held_variables
        self._generators = [(path, x, _position(x)) for path, x in walk.generators]

    def changed(self, function: Any) -> str | None:
        """The path of a value that is no longer the same."""
        for probe, _ in self._changes(function):
            return probe.path
        return None

    def advanced(self, function: Any) -> list[str]:
        """The paths of the numbers, arrays and random generators that have moved on.

        Anything else that a trace changes is assumed to be a cache or a log, and is allowed.
        """
        moved = [path for path, x, position in self._generators if _position(x) != position]
        changes = self._changes(function)
        return moved + [p.path for p, x in changes if p.numeric or isinstance(x, jax.core.Tracer)]

    def _changes(self, function: Any) -> Iterator[tuple[_Probe, Any]]:
        values = [function]
        for probe in self._probes:
            values.append(value := _attempt(probe.read, values[probe.parent]))
            if not probe.same(value, values):
                yield probe, value


def checksum(array: np.ndarray) -> tuple[Any, ...]:
    """Tells whether an array was edited in place, without a copy of it."""
    total = 0
    pieces: Any = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=2**16)
    for piece in pieces:
        total = zlib.crc32(piece.tobytes(), total)
    return array.shape, array.dtype, total


def can_be_edited(value: Any) -> bool:
    """Whether `value` is a NumPy array in memory whose numbers can be written to."""
    return type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject


def attributes_of(value: Any) -> dict[str, Any]:
    """A copy of an object's attributes, from its dict and its slots. An empty slot is `MISSING`."""
    attributes = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if inspect.ismemberdescriptor(slot):
                attributes[name] = _attempt(slot.__get__, value)
    return attributes


def package_of(cls: type) -> str:
    """The package that defines a class, or "" if `exec` did and so left it in `builtins`."""
    package = str(cls.__module__).partition(".")[0]
    return "" if package == "builtins" and cls.__flags__ & _HEAP_TYPE else package


def innermost(function: Any) -> Any:
    """The callable inside any partials and decorators."""
    function = inspect.unwrap(function)
    return innermost(function.func) if isinstance(function, functools.partial) else function


class _Walk:
    def __init__(self, function: Any, name: str, attributes: Iterable[str]) -> None:
        root = _Node(0, function, name, bound=True)
        self.probes = [_Probe(0, id, _same_as(function), name)]
        self.held_variables: list[str] = []
        self.generators: list[tuple[str, Any]] = []
        self._home = str(getattr(innermost(function), "__module__", "")).partition(".")[0]
        self._nodes: dict[Any, _Node] = {id(function): root}
        self._done: set[Any] = set()
        # When code passes an object on whole, we cannot tell who reads it. So on these objects we
        # watch every attribute whose name appears in any code that the walk has read.
        self._objects: list[_Node] = []
        self._names = {"__call__", "__getitem__", "__iter__", "__len__", "setup", *attributes}

        self._use(root)
        # Each round may find more objects and more names. Repeat until one finds neither.
        size = 0
        while size < (size := len(self._objects) + len(self._names)):
            for node in list(self._objects):
                self._use_named_attributes(node)

    def _is_users(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        if package in _NEVER_THE_USERS:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._home or not ("site-packages" in file or "dist-packages" in file)

    def _is_new(self, *task: Any) -> bool:
        is_new = task not in self._done
        self._done.add(task)
        return is_new

    def _child(self, parent: _Node, key: Any, read: Any, path: str, bound: bool = True) -> _Node:
        """Adds a probe for `read(parent.value)`.

        A number, a string or the like is compared by value. Anything else is compared only by its
        type, until `_pin` asks for the very same object.
        """
        if (parent.index, key) in self._nodes:
            return self._nodes[parent.index, key]
        value = _attempt(read, parent.value)
        node = _Node(len(self.probes), value, path, parent.bound and bound)
        probe = _Probe(parent.index, read, _same_type_as(value), path)
        if isinstance(value, _PLAIN) or value is MISSING:
            probe.same = _equal_to(value)
            probe.numeric = isinstance(value, Number) and not isinstance(value, bool)
        elif (known := self._nodes.setdefault(id(value), node)) is not node:
            node, index = known, known.index
            probe.same = lambda now, values: now is values[index]
        self.probes.append(probe)
        self._nodes[parent.index, key] = node
        return node

    def _attribute(self, parent: _Node, name: str, path: str | None = None) -> _Node:
        return self._child(parent, name, attrgetter(name), path or f"{parent.path}.{name}")

    def _item(self, parent: _Node, key: Any, path: str | None = None, bound: bool = True) -> _Node:
        path = path or f"{parent.path}[{key!r}]"
        return self._child(parent, ("item", key), itemgetter(key), path, bound)

    def _summary(self, node: _Node, summarise: Callable[[Any], Any], numeric: bool = False) -> None:
        same = _equal_to(summarise(node.value))
        self.probes.append(_Probe(node.index, summarise, same, node.path, numeric))

    def _follow(self, node: _Node, steps: tuple[Token, ...]) -> None:
        """Goes along `steps` as far as can be done without running the user's code."""
        for place, (kind, key) in enumerate(steps):
            value = node.value
            if inspect.ismodule(value) and not self._is_users(value.__name__):
                path = ".".join(str(name) for _, name in steps[place:])
                self._note_generator(_attempt(attrgetter(path), value), f"{node.path}.{path}")
                break
            if isinstance(value, (*_PLAIN, jax.Array, np.ndarray)) or _is_variable(value):
                break
            if kind == "item":
                if not _has_item(value, key):
                    break
                node = self._item(node, key)
            elif (key in _WRITES and isinstance(value, _CONTAINERS)) or self._property(node, key):
                return
            elif _is_steady(attrgetter(key), value):
                node = self._attribute(node, key)
            else:
                break
        self._use(node)

    def _use(self, node: _Node) -> None:
        """Watches all of a value."""
        value = node.value
        if isinstance(value, _PLAIN) or value is MISSING or not self._is_new("use", node):
            return
        if isinstance(value, _CONTAINERS):
            self._use_items(node)
        elif inspect.ismethod(value) or isinstance(value, functools.partial):
            self._call(node, [], {})
        elif _is_variable(value):
            raw = self._child(node, "value", methodcaller("get_raw_value"), node.path)
            if node.bound and not isinstance(raw.value, jax.core.Tracer):
                self.held_variables.append(node.path)
            self._use(raw)
        elif isinstance(value, jax.Array | np.ndarray):
            self._pin(node).numeric = True
            if can_be_edited(value):
                self._summary(node, checksum, numeric=True)
        elif inspect.isfunction(value) or "__wrapped__" in attributes_of(value):
            self._call(node, [], {})
        elif type(value) is types.SimpleNamespace:  # A new one with equal attributes is the same.
            self._objects.append(node)
        else:
            self._pin(node)
            self._note_generator(value, node.path)
            if not inspect.ismodule(value) or self._is_users(value.__name__):
                self._objects.append(node)

    def _pin(self, node: _Node) -> _Probe:
        probe = self.probes[node.index]
        probe.same = _same_as(node.value)
        return probe

    def _note_generator(self, value: Any, path: str) -> None:
        if inspect.isroutine(value):
            value = getattr(value, "__self__", None)
        if type(value) in (np.random.Generator, np.random.RandomState, random.Random):
            self.generators.append((path, value))

    def _use_items(self, node: _Node) -> None:
        if isinstance(node.value, set):
            return self._summary(node, frozenset)
        is_dict = isinstance(node.value, _DICTS)
        self._summary(node, list if is_dict else len)
        for key in list(node.value) if is_dict else range(len(node.value)):
            self._use(self._item(node, key))

    def _use_named_attributes(self, node: _Node) -> None:
        value, is_class = node.value, inspect.isclass(node.value)
        classes = (value if is_class else type(value)).__mro__
        bases = [cls for cls in classes if self._is_users(package_of(cls))]
        names = set() if is_class else set(attributes_of(value))
        # JAX and Flax read all of a pytree or an NNX object, whatever the user's code names.
        if not (is_nnx(value) or (bases and not jax.tree_util.all_leaves([value]))):
            names &= self._names
        for name in sorted(names):
            if not name.startswith("_pytree__"):
                self._use(self._attribute(node, name))
        wanted = self._names | ({"__init__"} if is_class else set())
        for cls in bases:
            for name in sorted(vars(cls).keys() & wanted):
                # A method that a subclass overrides is followed too, since `super` may call it.
                if inspect.isfunction(method := vars(cls)[name]):
                    self._call(self._fixed(node, method), [] if is_class else [node], {})
                else:
                    self._follow(node, (("attribute", name),))

    def _property(self, node: _Node, name: str) -> bool:
        """Follows the code of the user's own property, since running it might change something."""
        found = inspect.getattr_static(node.value, name, None)
        getter = found.fget if isinstance(found, property) else None
        getter = found.func if isinstance(found, functools.cached_property) else getter
        if getter is None or not self._is_users(getattr(getter, "__module__", "builtins")):
            return False
        self._call(self._fixed(node, getter), [node], {})
        return True

    def _fixed(self, node: _Node, function: Any) -> _Node:
        """The node of a method or getter of `node`'s class, which is assumed not to be replaced."""
        return self._child(node, ("fixed", id(function)), lambda _: function, node.path)

    def _call(self, node: _Node, args: list[_Node], keywords: dict[str, _Node]) -> None:
        """Follows a callable's code, with the arguments that are bound to it."""
        value = node.value
        if inspect.ismethod(value):
            owner = self._attribute(node, "__self__", "self" if node.index == 0 else node.path)
            return self._call(
                self._attribute(node, "__func__", node.path), [owner, *args], keywords
            )
        if not self._is_new("call", node, *args, *keywords.items()):
            return
        if isinstance(value, functools.partial):
            given, named = self._attribute(node, "args"), self._attribute(node, "keywords")
            self._summary(given, len)
            self._summary(named, list)
            args = [self._item(given, i) for i in range(len(given.value))] + args
            keywords = {name: self._item(named, name, name) for name in named.value} | keywords
            return self._call(self._attribute(node, "func", node.path), args, keywords)

        self._pin(node)
        if wraps := "__wrapped__" in attributes_of(value):
            self._call(self._attribute(node, "__wrapped__", node.path), args, keywords)
        if inspect.isfunction(value) and self._is_users(value.__globals__.get("__name__")):
            self._read_code(node, args, keywords)
        elif not wraps:
            for each in (node, *args, *keywords.values()):
                self._use(each)

    def _read_code(self, node: _Node, args: list[_Node], keywords: dict[str, _Node]) -> None:
        code = node.value.__code__
        positional = code.co_varnames[: code.co_argcount]
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        known = dict(zip(positional, args, strict=False)) | keywords
        for extra in args[len(positional) :] + [keywords[n] for n in keywords.keys() - parameters]:
            self._use(extra)

        for scope, name, steps in reads_in(code):
            self._names.update(key for kind, key in steps if kind == "attribute")
            if scope == "local" and name in known:
                self._follow(known[name], steps)
            elif scope == "global" and name in node.value.__globals__:
                self._follow(
                    self._item(self._attribute(node, "__globals__"), name, name, False), steps
                )
            elif scope == "local" and (read := _reader_of(node.value, name)):
                self._follow(self._child(node, ("local", name), read, name, False), steps)


def _reader_of(function: Any, name: str) -> Callable[[Any], Any] | None:
    """Reads a variable of a function's closure, or a parameter's default."""
    code, defaults = function.__code__, function.__defaults__ or ()
    if name in code.co_freevars:
        index = code.co_freevars.index(name)
        return lambda f: f.__closure__[index].cell_contents
    if name in (optional := code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]):
        index = optional.index(name)
        return lambda f: f.__defaults__[index]
    return (lambda f: f.__kwdefaults__[name]) if name in (function.__kwdefaults__ or ()) else None


def _attempt(read: Callable[[Any], Any], holder: Any) -> Any:
    try:
        return read(holder)
    except Exception:  # Code may name what is not there, in a branch that it does not take.
        return MISSING


def _is_variable(value: Any) -> bool:
    return is_nnx_type(type(value), "Variable")


def _has_item(value: Any, key: Any) -> bool:
    if isinstance(value, list | tuple):
        return isinstance(key, int)
    is_mapping = hasattr(type(value), "keys") and _attempt(lambda x: key in x, value) is True
    return is_mapping and _is_steady(itemgetter(key), value)


def _is_steady(read: Callable[[Any], Any], holder: Any) -> bool:
    """Whether reading gives the same thing each time, rather than making a new one."""
    first, second = _attempt(read, holder), _attempt(read, holder)
    by_value = isinstance(first, _PLAIN) or inspect.ismethod(first)
    return first is second or (by_value and first == second)


def _position(generator: Any) -> str:
    """How far a random generator has come."""
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return repr(generator.get_state(legacy=False))
    return repr(generator.bit_generator.state)


def _equal_to(value: Any) -> Callable[[Any, Any], bool]:
    return lambda now, _: now is value or (type(now) is type(value) and now == value)


def _same_type_as(value: Any) -> Callable[[Any, Any], bool]:
    cls = type(value)
    return lambda now, _: type(now) is cls


def _same_as(value: Any) -> Callable[[Any, Any], bool]:
    if not type(value).__weakrefoffset__:
        return lambda now, _: now is value
    reference = weakref.ref(value)
    return lambda now, _: now is reference() and now is not None
