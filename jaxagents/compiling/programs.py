"""Compiled programs, each kept until its function is freed or its constants change."""

import collections
import contextlib
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from jaxagents._core.errors import is_traced, mistake, warn
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import traces_of
from jaxagents.compiling.constants import Constants, innermost

Compiled = TypeVar("Compiled")

# Most functions are held weakly. Those that cannot be, or that equal their copies, are held
# strongly, and only this many of them.
_MAX_KEPT = 32


class Watched:
    """The user's function behind one program. It notes what the function names as it is traced."""

    def __init__(
        self, function: Any, name: str, fix: str, held: Callable[[], Any], attributes: Iterable[str]
    ) -> None:
        self._method = function.__func__ if inspect.ismethod(function) else None
        self.name, self._fix, self._held, self._attributes = name, fix, held, attributes
        self._version = object()
        self.constants: Constants | None = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[Any]:
        """Gives the function to trace, and records its constants. Raises if the trace moves one."""
        function = self._held()
        if self._method is not None:
            function = types.MethodType(self._method, function)
        self.constants = before = Constants(function, self.name, self._attributes)
        with traces_of(self._version):
            yield function
        if paths := before.advanced(function):
            found = f"that {self.name} reads and changes it"
            fix = f"Compiled code would do that once and never again. {self._fix}"
            raise TypeError(mistake(paths[0], "no change while compiling", found, fix))
        self.constants = Constants(function, self.name, self._attributes)


class Programs(Generic[Compiled]):
    """One program for each function, built again when the function's constants change.

    Args:
        build: Sets up the `jit`s, which reach the function only through `watched.tracing`.
        name: What to call the function in a message.
        fix: Where a user should keep the values that change.
        warn_if_new: Whether to warn when nearly every call brings a new function.
        attributes: As for `Constants`.
    """

    def __init__(
        self,
        build: Callable[[Watched], Compiled],
        name: str,
        fix: str,
        warn_if_new: bool = False,
        attributes: Iterable[str] = (),
    ) -> None:
        self._build, self._name, self._fix, self._warn_if_new = build, name, fix, warn_if_new
        self._programs: dict[Hashable, tuple[Watched, Compiled, Any]] = {}
        self._kept: dict[Hashable, None] = {}
        self._builds: collections.Counter[Any] = collections.Counter()  # By the function's code.
        self._attributes, self._calls, self._warned = attributes, 0, False

    def of(self, function: Any, arguments: PyTree) -> Compiled:
        """The program to call now with these arguments."""
        owner, method = function, None
        if inspect.ismethod(function):
            owner, method = function.__self__, function.__func__
        by_value = method is None and _equals_its_copies(function)
        key = function if by_value else (id(owner), method)
        self._calls += 1
        changed = None
        if known := self._programs.get(key):
            watched, program, _ = known
            changed = watched.constants.changed(function) if watched.constants else None
            if changed is None:
                return program

        code = getattr(innermost(function), "__code__", type(innermost(function)))
        # Inside the caller's own `jit` this runs once for each trace, which wastes nothing.
        if (changed or self._warn_if_new) and not is_traced(arguments):
            self._warn_of_waste(code, changed)
        watched = Watched(
            function, self._name, self._fix, self._hold(key, owner, by_value), self._attributes
        )
        self._programs[key] = watched, (program := self._build(watched)), code
        return program

    def _hold(self, key: Hashable, owner: Any, by_value: bool) -> Callable[[], Any]:
        programs = self._programs
        if type(owner).__weakrefoffset__ and not by_value:
            return weakref.ref(owner, lambda _: programs.pop(key, None))
        self._kept[key] = None
        if len(self._kept) > _MAX_KEPT:
            oldest = next(iter(self._kept))
            del self._kept[oldest], programs[oldest]
        return lambda: owner

    def _warn_of_waste(self, code: Any, changed: str | None) -> None:
        """Warns once, if the same code is compiled again and again for a few calls each time."""
        # Up to eight functions that share code and are all alive, such as a league's players, are
        # not counted as waste.
        alive = sum(x[2] is code for k, x in list(self._programs.items()) if k not in self._kept)
        wasted = self._builds[code] - (0 if changed else min(alive, 8))
        self._builds[code] += 1
        if wasted >= 3 and self._calls < 10 * self._builds.total() and not self._warned:
            self._warned = True
            cause = f"{changed} keeps changing" if changed else "it is made anew each time"
            once = "" if changed else "Make it once, outside the loop. "
            warn(f"{self._name} is compiled again and again, since {cause}. {once}{self._fix}")


def _equals_its_copies(function: Any) -> bool:
    if type(function).__eq__ is object.__eq__:
        return False
    try:
        hash(function)
    except TypeError:
        return False
    return True
