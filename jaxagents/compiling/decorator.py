"""`jax.jit` under TF-Agents' name, for methods and functions that update their objects."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, overload

from jaxagents._core.errors import mistake
from jaxagents.compiling import lifting
from jaxagents.compiling.jitted import Jitted, check_options

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Owners that allow no weak reference, such as named tuples, are kept alive: this many at most.
_MAX_PINNED_OWNERS = 32


@overload
def function_in_tf1(function: _Function, /, **options: Any) -> _Function: ...
@overload
def function_in_tf1(**options: Any) -> Callable[[_Function], _Function]: ...
def function_in_tf1(*args: Any, **options: Any) -> Any:
    """Returns a decorator that applies `jax.jit` with `options`. It also works bare.

    Flax NNX objects, as the method's owner or among the arguments, are read afresh at each call
    and updated in place. Any other owner is read once, like a closure, and a method that changes
    it raises `TypeError`. Argument numbers in `options` don't count `self`.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> class Agent(nnx.Module):
    ...     def __init__(self):
    ...         self.total = nnx.Variable(jnp.zeros(()))
    ...     def train(self, rewards):
    ...         self.total[...] += rewards.sum()
    >>> agent = Agent()
    >>> train = function_in_tf1()(agent.train)
    >>> for _ in range(3):
    ...     train(jnp.ones(2))
    >>> float(agent.total[...])
    6.0
    """
    check_options(options)

    def decorate(*functions: Any) -> Callable[..., Any]:
        if len(functions) != 1 or not callable(functions[0]):
            found = ", ".join(map(repr, functions)) or "nothing"
            fix = "Give jax.jit's options by keyword."
            raise TypeError(mistake("function_in_tf1", "one function", found, fix))
        return _compile(functions[0], options)

    return decorate(*args) if args else decorate


def _compile(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    if inspect.ismethod(function):
        return types.MethodType(_method(function.__func__, options), function.__self__)
    if lifting.is_nnx(function) or (
        not inspect.isroutine(function) and inspect.isfunction(type(function).__call__)
    ):
        return types.MethodType(_method(type(function).__call__, options), function)
    if next(iter(inspect.signature(function).parameters), None) in ("self", "cls"):
        return _method(function, options)
    jitted = Jitted(function, options, is_method=False)
    # JAX does not trace what a partial has bound, so that is guarded like a method's owner.
    owner = function if isinstance(function, functools.partial) else None

    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return jitted(owner, args, kwargs)

    return compiled


def _method(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Compiles `function(self, ...)`: once for all NNX owners, and once for each other owner."""
    shared = Jitted(function, options, is_method=True)
    # Keyed by identity and kept here: owners may be unhashable, frozen, copied or pickled.
    per_owner: dict[int, Jitted] = {}
    pinned: list[Any] = []

    def jitted_for(owner: Any) -> Jitted:
        if lifting.is_nnx(owner):
            return shared
        if id(owner) not in per_owner:
            per_owner[id(owner)] = Jitted(function, options, is_method=True)
            try:
                weakref.finalize(owner, per_owner.pop, id(owner))
            except TypeError:
                pinned.append(owner)
                if len(pinned) > _MAX_PINNED_OWNERS:
                    del per_owner[id(pinned.pop(0))]
        return per_owner[id(owner)]

    @functools.wraps(function, updated=())
    def compiled(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return jitted_for(owner)(owner, args, kwargs)

    lifting.COMPILED_METHODS.add(compiled)
    return compiled
