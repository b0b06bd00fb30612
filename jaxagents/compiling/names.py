"""What a function may read besides its arguments, judged by the names in its code.

A walk goes from the function to its globals, closure and defaults, and on through containers,
objects and the user's other functions and methods. Of an object it takes the attributes that any
of this code names. It cannot tell a read from a write, or one object's `rate` from another's, so
it errs towards taking too much. docs/collectors.md lists what is followed.
"""

import collections
import dataclasses
import dis
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from itertools import accumulate, product
from numbers import Number
from operator import attrgetter, itemgetter, methodcaller
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxagents._core.optional import is_nnx_type
from jaxagents.compiling.lifting import is_nnx

LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "absl"}
PLAIN = (Number, str, bytes, np.generic, type(None))
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
MISSING = object()

_NEVER_THE_USERS = LIBRARIES | {"flax", "chex", "optax", "jaxagents"}
_SEQUENCES = (list, tuple, collections.deque)
_CONTAINERS = (*_SEQUENCES, dict)
_OWNER = attrgetter("__self__")
_HEAP_TYPE = 1 << 9  # CPython's flag on a class that was made at run time
_LONG = 32  # A longer container of plain values is compared at once, and not item by item.

# What Python or Flax reads of an object, though no code of the user's names it.
_IMPLICIT = {"__call__", "__getitem__", "__iter__", "__len__", "__next__", "__getattr__"}
_IMPLICIT |= {"__wrapped__", "fget", "func", "setup", "layers"}
# The methods that an operator or a conversion calls.
_OPERATORS = {x for x in {*dir(int), *dir(set)} - set(dir(object)) if x.startswith("__")}
_OPERATORS |= {"__matmul__", "__rmatmul__", "__array__", "__jax_array__"}
# Code with one of these may read every attribute of an object, or every entry of a mapping.
_ALL_ATTRIBUTES = {"vars", "__dict__", "dir", "fields", "asdict", "astuple", "model_dump"}
_ALL_ENTRIES = _ALL_ATTRIBUTES | {"items", "values", "keys", "format"}


class _Names(NamedTuple):
    """The names in some code, with those of the functions that are nested in it."""

    attributes: frozenset[str]  # Python lists its globals and imports among them.
    strings: frozenset[str]
    globals: frozenset[str]
    variables: frozenset[str]  # Its parameters and its closure.


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> dict[CodeType, _Names]:
    """For `code`, and for each function that is nested in it."""
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    nested = {key: names for each in inner for key, names in each.items()}
    own = _Names(
        frozenset(code.co_names),
        frozenset(x for x in jax.tree.leaves(code.co_consts) if isinstance(x, str)),
        frozenset(op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"),
        frozenset(inspect.getargs(code).args + list(code.co_freevars)),
    )
    return {code: _Names(*map(frozenset.union, own, *nested.values()))} | nested


@dataclasses.dataclass
class Node:
    """A value that the function may read, and how to read it again from an earlier node's.

    Attributes:
        name: What the code calls it, if anything.
        scope: The code that may know it by that name. By default, all that the walk has met.
        is_bound: Whether the function holds it as its `self`, or in a partial's arguments.
        same_if: What must stay for it to be unchanged: its "value", "type" or "identity". The
            "keys" of a container are compared by value too.
        twin: The index of an earlier node that stands for the same object.
    """

    path: str
    read: Callable[..., Any]
    name: Any = None
    scope: Iterable[_Names] | None = None
    is_bound: bool = True
    same_if: str = "type"
    parent: int = 0
    value: Any = None
    twin: int | None = None


class Walk:
    """Finds the `nodes` of `function`, which may also be a container of functions.

    Args:
        others: More classes, functions and objects to follow.
        attributes: More to take of every object: those that a library's code reads.
        logs: The paths of containers to leave out.

    Attributes:
        words: The attributes and globals that the code names.
        sources: By path, the random generators that it may draw from, and the iterators that it
            calls `next` on.
    """

    def __init__(
        self, function: Any, name: str, others: Iterable[Any], attributes: set[str], logs: set[str]
    ) -> None:
        self._home = str(getattr(innermost(function), "__module__", "")).partition(".")[0]
        self._codes: dict[CodeType, _Names] = {}
        self._strings: set[str] = set()
        self._implicit, self._logs = _IMPLICIT | attributes, logs
        self.words = set(self._implicit)
        others = [x for x in others if not inspect.isclass(x) or self._users_bases(x)]
        # More code gives more names, which lead to more code. Repeat until a walk finds neither.
        size = -1
        while size < (size := len(self._codes) + len(self._strings)):
            self.nodes = [Node(name, id, value=function)]
            self.nodes += [_fixed(getattr(x, "__name__", name), x, "__class__") for x in others]
            self._walk()

    def _walk(self) -> None:
        self.sources: dict[str, Any] = {}
        seen: dict[Any, int] = {}
        for index, node in enumerate(self.nodes):
            value = node.value
            if node.same_if == "keys" or self._is_data(value):
                node.same_if = "keys" if node.same_if == "keys" else "value"
                continue
            scope = node.scope or self._codes.values()
            readers = [x for x in scope if any(node.name in group for group in x)]
            if isinstance(value, Iterator) and any("next" in x.globals for x in readers):
                self.sources[node.path] = value
            in_part = self._is_read_in_part(node, readers)
            if (first := seen.setdefault((id(value), in_part), index)) != index:
                node.twin = first
                continue
            inherited = readers if in_part else None
            for child in list(self._children(node, in_part)):
                child.parent, child.is_bound = index, child.is_bound and node.is_bound
                child.value, child.scope = attempt(child.read, value), child.scope or inherited
                if child.value is not MISSING and child.path not in self._logs:
                    self.nodes.append(child)

    def _is_read_in_part(self, node: Node, readers: list[_Names]) -> bool:
        """Whether all code that names the value picks a part of it, and none may take it all."""
        value, cls = node.value, type(node.value)
        if inspect.isclass(value):  # One that is met only as an object's class is not called.
            return node.name in ("__class__", "self")
        if _is_mapping(value):
            spelt = (x.strings if cls is dict else x.strings | x.attributes for x in readers)
            is_picked = all(names & set(value.keys()) for names in spelt)
            return bool(readers) and is_picked and not self.words & _ALL_ENTRIES
        held, named = attributes_of(value), {name for x in readers for name in x.attributes}
        calls = callable(value) or any(inspect.isroutine(getattr(cls, x, 0)) for x in named)
        picked = [[held[name] for name in x.attributes & held.keys()] for x in readers]
        return bool(readers) and all(picked) and not calls and not _has_arrays(picked)

    def _is_data(self, value: Any) -> bool:
        """Whether `value` is compared whole. Its strings are noted, since they may be keys."""
        is_long, parts = type(value) in _CONTAINERS and len(value) > _LONG, [value]
        # A dict by strings is left out, since code may pick its entries by name.
        if is_long and not (type(value) is dict and any(isinstance(key, str) for key in value)):
            items = list(value.values() if type(value) is dict else value)
            parts = jax.tree.leaves(items, lambda x: type(x) not in (list, tuple))
        self._strings.update(x for x in parts if isinstance(x, str))
        return all(isinstance(x, PLAIN) for x in parts)

    def _children(self, node: Node, in_part: bool) -> Iterator[Node]:
        value, path = node.value, node.path
        if isinstance(value, GENERATORS):
            self.sources[path] = value
        elif isinstance(value, jax.Array | np.ndarray):
            node.same_if = "identity"
        elif is_nnx_type(type(value), "Variable"):
            yield Node(path, methodcaller("get_raw_value"))
        elif inspect.ismethod(value):
            yield Node(path, attrgetter("__func__"))
            yield Node("self" if node is self.nodes[0] else path, _OWNER, "self")
        elif isinstance(value, set | frozenset):
            yield Node(path, frozenset, same_if="keys")
        elif isinstance(value, functools.partial):
            yield from _parts_of_partial(value, path)
        elif inspect.isclass(value):
            node.same_if = "identity"
            yield from self._members(value, path, is_called=not in_part)
        elif inspect.ismodule(value) and not self._is_users(value.__name__):
            node.same_if = "identity"
            self._note_generators(value, path)
        else:
            yield from self._entries(value, path, in_part)
            if type(value) not in _CONTAINERS:
                yield from self._attributes(node, in_part)
            if inspect.isfunction(value) and self._is_users(value.__globals__.get("__name__")):
                yield from self._variables(value, path)

    def _variables(self, function: Any, path: str) -> Iterator[Node]:
        code, known = function.__code__, function.__globals__
        self._codes |= (scope := _names_in(code))
        self._strings |= (names := scope[code]).strings
        self.words |= names.attributes
        if "sample" in names.attributes:  # A Gymnasium space draws from these.
            self.words |= {"np_random", "spaces"}

        def variable(name: str, read: Callable[..., Any]) -> Node:
            return Node(name, read, name, scope.values(), is_bound=False)

        yield Node(path, attrgetter("__code__"), same_if="keys")
        for name in list(known):
            if name in names.globals or ("globals" in names.globals and self._is_spelt(name)):
                yield variable(name, lambda f, name=name: f.__globals__[name])
        for i, name in enumerate(code.co_freevars):
            yield variable(name, lambda f, i=i: f.__closure__[i].cell_contents)
        for i in range(-len(function.__defaults__ or ()), 0):
            yield variable(code.co_varnames[code.co_argcount + i], lambda f, i=i: f.__defaults__[i])
        for name in function.__kwdefaults__ or ():
            yield variable(name, lambda f, name=name: f.__kwdefaults__[name])
        # The modules that it may import in its body: the user's, and those with a generator.
        packages = accumulate(f"{x}." for x in str(known.get("__package__")).split("."))
        for name in map("".join, product(["", *packages], names.attributes - names.globals)):
            is_wanted = self._is_users(name) or name == "numpy" or name in code.co_varnames
            if name in sys.modules and is_wanted:
                yield _fixed(name, sys.modules[name])

    def _entries(self, value: Any, path: str, in_part: bool) -> Iterator[Node]:
        if isinstance(value, _SEQUENCES) and not (in_part and hasattr(value, "_fields")):
            yield Node(path, len, same_if="keys")
            yield from (Node(f"{path}[{i}]", itemgetter(i)) for i in range(len(value)))
        elif _is_mapping(value):
            keys = list(value.keys())
            if not in_part or any(set(keys) <= x.variables for x in self._codes.values()):
                yield Node(path, lambda x: list(x.keys()), same_if="keys")
            else:
                # Arrays stay, since weights are often handed to a library whole.
                keys = [k for k in keys if self._is_key(k, value) or _has_arrays(value[k])]
                named = frozenset(self._strings)
                yield Node(path, lambda x: named.intersection(x.keys()), same_if="keys")
            for key in keys:
                if isinstance(value, dict) or _is_steady(itemgetter(key), value):
                    yield Node(f"{path}[{key!r}]", itemgetter(key), key)

    def _attributes(self, node: Node, in_part: bool) -> Iterator[Node]:
        value, path, cls = node.value, node.path, type(node.value)
        bases, held = self._users_bases(cls), attributes_of(value)
        is_own = bool(bases) or cls.__name__ in ("SimpleNamespace", "Namespace")
        is_tree = not jax.tree_util.all_leaves([value])
        is_holder = isinstance(value, (*_CONTAINERS, SimpleNamespace))
        if not (is_holder or (in_part and (is_own or is_tree))):
            node.same_if = "identity"
        if bases:
            yield Node(path, type, "__class__")
        if inspect.isbuiltin(value):
            yield Node(path, _OWNER)

        names = self._named(bases, held)
        # JAX and Flax read all of a pytree, whatever the user's code names.
        may_change = is_nnx(value) or (is_tree and (bases or isinstance(value, MutableMapping)))
        if (is_own and self.words & _ALL_ATTRIBUTES) or (may_change and not in_part):
            names |= {name for name in held if not name.startswith("_pytree__")}
        # Neither a user's property nor one of ours is run, since it might change something.
        if is_own or inspect.ismodule(value) or package_of(cls) == "jaxagents":
            names = {x for x in names if x in held or hasattr(cls, "__getattr__")}
            names -= {name for base in bases for name in vars(base)} - held.keys()
        if bases and hasattr(value, "__dict__"):  # An attribute may be set later.
            due = frozenset(self._named(bases, held))
            yield Node(path, lambda x: due.intersection(vars(x)), same_if="keys")
        for name in sorted(names):
            if name in held or _is_steady(attrgetter(name), value):
                yield Node(f"{path}.{name}", attrgetter(name), name)

    def _named(self, bases: list[type], held: Mapping[str, Any]) -> set[str]:
        """The attributes that the code may read of an object. Its own `__init__` only sets them."""
        names = set(self.words)
        if inits := {getattr(vars(x).get("__init__"), "__code__", None) for x in bases} - {None}:
            others = (x.attributes for code, x in self._codes.items() if code not in inits)
            names = self._implicit.union(*others)
        if names & {"getattr", "hasattr", "attrgetter"}:
            names.update(filter(str.isidentifier, self._strings), filter(self._is_spelt, held))
        return names

    def _members(self, cls: type, path: str, is_called: bool) -> Iterator[Node]:
        """A method that a subclass overrides is taken too, since `super` may call it."""
        names = self._named([], {}) | _OPERATORS
        names |= {"__init__", "__post_init__"} if is_called else set()
        for base in self._users_bases(cls):
            for name in sorted(names & vars(base).keys()):
                yield Node(f"{path}.{name}", lambda _, b=base, name=name: vars(b)[name], name)

    def _note_generators(self, module: Any, path: str) -> None:
        """Of a library's modules, only functions such as `np.random.rand` are of interest."""
        for name in self.words & vars(module).keys():
            member = vars(module)[name]
            if inspect.ismodule(member) and member.__name__.startswith(f"{module.__name__}."):
                self._note_generators(member, f"{path}.{name}")
            elif inspect.isroutine(member) and isinstance(attempt(_OWNER, member), GENERATORS):
                self.sources[path] = _OWNER(member)

    def _is_key(self, key: Any, mapping: Any) -> bool:
        is_attribute = type(mapping) is not dict and key in self.words
        return not isinstance(key, str) or is_attribute or self._is_spelt(key)

    def _is_spelt(self, name: str) -> bool:
        """Whether a string is `name`, or could be a part of it, as in `f"{phase}_rate"`."""
        parts = (x for x in self._strings if x.startswith("_") or x.endswith("_"))
        is_whole = name in self._strings or name.rstrip("0123456789") in self._strings
        return is_whole or any(part in name for part in parts)

    def _users_bases(self, cls: type) -> list[type]:
        return [base for base in cls.__mro__ if self._is_users(package_of(base))]

    def _is_users(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = "site-packages" in file or "dist-packages" in file
        return package not in _NEVER_THE_USERS and (package == self._home or not is_installed)


def _parts_of_partial(partial: functools.partial[Any], path: str) -> Iterator[Node]:
    names = attempt(lambda x: list(inspect.signature(x).parameters), partial.func)
    yield Node(path, attrgetter("func"))
    yield Node(path, lambda x: (len(x.args), *x.keywords), same_if="keys")
    for i in range(len(partial.args)):
        name = attempt(itemgetter(i), names)
        yield Node(f"{path}.args[{i}]", lambda x, i=i: x.args[i], name)
    for name in partial.keywords:
        yield Node(name, lambda x, name=name: x.keywords[name], name)


def _fixed(path: str, value: Any, name: str | None = None) -> Node:
    return Node(path, lambda _: value, name, is_bound=False, value=value)


def _is_mapping(value: Any) -> bool:
    """A dict, or the like of a `ConfigDict`. A frozen pytree is told by its identity instead."""
    is_like = hasattr(type(value), "keys") and hasattr(type(value), "__getitem__")
    return isinstance(value, dict) or (is_like and jax.tree_util.all_leaves([value]))


def _has_arrays(value: Any) -> bool:
    """Scalars do not count, since a script's counters and figures may be arrays too."""
    return any(isinstance(x, jax.Array | np.ndarray) and x.ndim for x in jax.tree.leaves(value))


def _is_steady(read: Callable[[Any], Any], holder: Any) -> bool:
    """Whether reading gives the same thing each time, other than a method of `holder`."""
    first, second = attempt(read, holder), attempt(read, holder)
    if inspect.ismethod(first):
        return first.__self__ is not holder
    return first == second if isinstance(first, PLAIN) else first is second is not MISSING


def attempt(read: Callable[[Any], Any], holder: Any) -> Any:
    try:
        return read(holder)
    except Exception:  # Code may name what is not there, in a branch that it does not take.
        return MISSING


def attributes_of(value: Any) -> dict[str, Any]:
    """A copy of an object's attributes, from its dict and its slots. An empty slot is `MISSING`."""
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, tuple):
        attributes.update(zip(getattr(value, "_fields", ()), value, strict=False))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if inspect.ismemberdescriptor(slot):
                attributes[name] = attempt(slot.__get__, value)
    return attributes


def package_of(cls: type) -> str:
    """The package that defines a class, or "" if `exec` did and so left it in `builtins`."""
    package = str(cls.__module__).partition(".")[0]
    return "" if package == "builtins" and cls.__flags__ & _HEAP_TYPE else package


def innermost(function: Any) -> Any:
    """The callable inside any partials and decorators."""
    function = inspect.unwrap(function)
    return innermost(function.func) if isinstance(function, functools.partial) else function
