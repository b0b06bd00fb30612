"""Compiled programs, each kept until its function is freed or a value that it names changes."""

import collections
import contextlib
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import jax

from jaxagents._core.errors import is_traced, mistake, warn
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import traces_of, wait_for_programs
from jaxagents.compiling.lifting import is_nnx
from jaxagents.compiling.names import Walk, innermost
from jaxagents.compiling.snapshot import Snapshot

Compiled = TypeVar("Compiled")

# Most functions are held weakly. Those that cannot be, or that equal their copies, are held
# strongly, and only this many of them.
_MAX_KEPT = 32


class Watched(Generic[Compiled]):
    """One program, and the user's function behind it. To call the program, enter this.

    Attributes:
        snapshot: What the function named when it was last traced.
    """

    def __init__(self, programs: "Programs[Compiled]", function: Any, held: Callable[[], Any]):
        self._method = function.__func__ if inspect.ismethod(function) else None
        self.name, self._fix, self._attributes = programs.name, programs.fix, programs.attributes
        self._held, self._version = held, object()
        self._others: dict[int, Any] = {}
        self._logs: set[str] = set()
        self.code = getattr(innermost(function), "__code__", type(innermost(function)))
        self.snapshot: Snapshot | None = None
        self._program = programs.build(self)

    def __enter__(self) -> Compiled:
        return self._program

    def __exit__(self, *_: object) -> None:
        """A list that grew during the call is a callback's log, and is watched no more."""
        if self.snapshot and self.snapshot.may_log:
            wait_for_programs()
            if logs := self.snapshot.grown(self._function()):
                self._logs |= logs
                self.snapshot = self._snapshot_now()

    @contextlib.contextmanager
    def tracing(self, arguments: PyTree = None, objects: Iterable[Any] = ()) -> Iterator[Any]:
        """Gives the function to trace, and notes what it names. Raises if the trace moves that.

        The methods of its `arguments` are followed too, and what the code names of `objects`.
        """
        self._others |= {id(x): x for x in (*_code_in(arguments), *objects)}
        function = self._function()
        self.snapshot = before = self._snapshot_now()
        with traces_of(self._version):
            yield function
        for path in before.advanced(function):
            found = f"that {self.name} changes it or draws from it"
            fix = f"Compiled code would do that once and never again. {self._fix}"
            raise TypeError(mistake(path, "no change while compiling", found, fix))
        self._logs |= before.grown(function)
        self.snapshot = self._snapshot_now()

    def _function(self) -> Any:
        held = self._held()
        return held if self._method is None else types.MethodType(self._method, held)

    def _snapshot_now(self) -> Snapshot:
        others = self._others.values()
        return Snapshot(Walk(self._function(), self.name, others, self._attributes, self._logs))


def _code_in(tree: PyTree) -> Iterator[Any]:
    """The classes of a tree's nodes and leaves, and the functions among its static parts."""
    parts, structure = jax.tree.flatten(tree)
    structures: list[Any] = [structure]
    for each in structures:
        structures += each.children()
        parts += jax.tree.leaves(each.node_data(), callable)
    for part in parts:
        if inspect.ismethod(part) and is_nnx(part.__self__):
            part = part.__func__
        yield part if callable(part) and not is_nnx(part) else type(part)


class Programs(Generic[Compiled]):
    """One program for each function, built again when a value that the function names changes.

    Args:
        build: Sets up the `jit`s, which reach the function only through `watched.tracing`.
        name: What to call the function in a message.
        fix: Where a user should keep the values that change.
        warn_if_new: Whether to warn when nearly every call brings a new function.
        attributes: As for `Walk`.
    """

    def __init__(
        self,
        build: Callable[[Watched], Compiled],
        name: str,
        fix: str,
        warn_if_new: bool = False,
        attributes: Iterable[str] = (),
    ) -> None:
        self.build, self.name, self.fix, self.attributes = build, name, fix, set(attributes)
        self._programs: dict[Hashable, Watched[Compiled]] = {}
        self._kept: dict[Hashable, None] = {}
        self._builds: collections.Counter[Any] = collections.Counter()  # By the function's code.
        self._warn_if_new, self._calls, self._warned = warn_if_new, 0, False

    def of(self, function: Any, arguments: PyTree) -> Watched[Compiled]:
        """The program to call now with these arguments."""
        owner, method = function, None
        if type(function) is types.MethodType:
            owner, method = function.__self__, function.__func__
        by_value = method is None and _equals_its_copies(function)
        key = function if by_value else (id(owner), method)
        self._calls += 1
        changed = None
        if watched := self._programs.get(key):
            changed = watched.snapshot.changed(function) if watched.snapshot else None
            if changed is None:
                return watched

        watched = Watched(self, function, self._hold(key, owner, by_value))
        # Inside the caller's own `jit` this runs once for each trace, which wastes nothing.
        if (changed or self._warn_if_new) and not is_traced(arguments):
            self._warn_of_waste(watched.code, changed)
        self._programs[key] = watched
        return watched

    def _hold(self, key: Hashable, owner: Any, by_value: bool) -> Callable[[], Any]:
        programs = self._programs
        if type(owner).__weakrefoffset__ and not by_value:
            return weakref.ref(owner, lambda _: programs.pop(key, None))
        self._kept[key] = None
        if len(self._kept) > _MAX_KEPT:
            oldest = next(iter(self._kept))
            del self._kept[oldest]
            programs.pop(oldest, None)
        return lambda: owner

    def _warn_of_waste(self, code: Any, changed: str | None) -> None:
        """Warns once, if the same code is compiled again and again for a few calls each time."""
        # Up to eight functions that share code and are all alive, such as a league's players, are
        # not counted as waste.
        alive = sum(x.code is code for k, x in list(self._programs.items()) if k not in self._kept)
        wasted = self._builds[code] - (0 if changed else min(alive, 8))
        self._builds[code] += 1
        if wasted >= 3 and self._calls < 10 * self._builds.total() and not self._warned:
            self._warned = True
            cause = f"{changed} keeps changing" if changed else "it is made anew each time"
            once = "" if changed else "Make it once, outside the loop. "
            warn(f"{self.name} is compiled again and again, since {cause}. {once}{self.fix}")


def _equals_its_copies(function: Any) -> bool:
    if type(function).__eq__ is object.__eq__:
        return False
    try:
        hash(function)
    except TypeError:
        return False
    return True
