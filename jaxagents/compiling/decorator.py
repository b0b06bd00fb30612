"""`jax.jit` under TF-Agents' name, for methods and functions that update their objects."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

from jaxagents._core.errors import mistake
from jaxagents.compiling import lifting
from jaxagents.compiling.jitted import Jitted, check_options
from jaxagents.compiling.programs import Programs

_Function = TypeVar("_Function", bound=Callable[..., Any])

_FIX = "Pass what changes as an argument, or keep it in an nnx.Variable of an nnx.Module."


@overload
def function_in_tf1(function: _Function, /, **options: Any) -> _Function: ...
@overload
def function_in_tf1(**options: Any) -> Callable[[_Function], _Function]: ...
def function_in_tf1(*args: Any, **options: Any) -> Any:
    """Returns a decorator that applies `jax.jit` with `options`. It also works bare.

    Flax NNX objects, as the method's owner or among the arguments, are read afresh at each call
    and updated in place. What else it names, of its owner, closure or globals, is compiled in, and
    compiled again when it changes. A method that changes a plain owner raises `TypeError`.
    Argument numbers in `options` don't count `self`.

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
    programs = _programs(function, options, is_method=False)
    # JAX does not trace what a partial has bound, so that is guarded like a method's owner.
    owner = function if isinstance(function, functools.partial) else None

    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return programs.of(function, args)(owner, args, kwargs)

    return compiled


def _method(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Compiles `function(self, ...)`: once for a class of NNX owners, and for each other owner."""
    programs = _programs(function, options, is_method=True)

    @functools.wraps(function, updated=())
    def compiled(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = types.MethodType(function, type(owner) if lifting.is_nnx(owner) else owner)
        return programs.of(method, args)(owner, args, kwargs)

    lifting.COMPILED_METHODS.add(compiled)
    return compiled


def _programs(function: Any, options: dict[str, Any], is_method: bool) -> Programs[Jitted]:
    name = getattr(function, "__name__", type(function).__name__)
    return Programs(functools.partial(Jitted, function, options, is_method), name, _FIX)
