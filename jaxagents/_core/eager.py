"""Running an eager call as one compiled program, in place of one for each operation."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxagents._core.arrays import as_arrays
from jaxagents._core.flags import as_flags

F = TypeVar("F", bound=Callable[..., Any])
_FLAGS = ("terminated", "truncated", "valid", "is_first")


def jit(function: F, **options: Any) -> F:
    """`jax.jit`, which waits if it is given NumPy arrays, which their owner may refill next."""
    program = jax.jit(function, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = program(*args, **kwargs)
        is_on_host = np.ndarray in map(type, jax.tree_util.tree_leaves((args, kwargs)))
        return jax.block_until_ready(result) if is_on_host else result

    return cast(F, call)


def compiled(*static: str, keeps_numpy: bool = False, **checks: Any) -> Callable[[F], F]:
    """Has a function call its own `jit` if it is given concrete arrays, and run as written if not.

    A trace cannot see values, so those are checked first: NumPy's that 32 bits must hold, flags,
    and whatever `checks` names. Only those parameters take a Python number into the program, where
    a new one compiles nothing.

    A call that fails is run as written too. So what `jit` cannot take still works, such as an
    unhashable static value, and an error shows the caller's values in the place of tracers.

    Args:
        static: The parameters that decide shapes.
        keeps_numpy: NumPy arrays run it as written, which gives NumPy arrays.
        checks: By parameter, `check(value, name)`. It gives the value to pass on, or
            `NotImplemented` if the function must see the values itself.
    """
    checks = dict.fromkeys(_FLAGS, as_flags) | checks

    def decorate(function: F) -> F:
        names = inspect.getfullargspec(function).args
        program = jit(function, static_argnames=static)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            is_one_each = len(given) == len(args) + len(kwargs)
            arrays = {name: x for name, x in given.items() if name not in static and x is not None}
            if is_one_each and all(_suits(x, n in checks, keeps_numpy) for n, x in arrays.items()):
                with contextlib.suppress(AttributeError, TypeError, ValueError):
                    given |= {n: checks.get(n, as_arrays)(x, n) for n, x in arrays.items()}
                    if not any(x is NotImplemented for x in given.values()):
                        return program(**given)
            return function(*args, **kwargs)

        return cast(F, call)

    return decorate


def as_given(value: Any, name: str) -> Any:
    """The check of a parameter that may be any number."""
    return value


def _suits(value: Any, takes_number: bool, keeps_numpy: bool) -> bool:
    """A list does not, since it may be a column; nor do steps whose flags are not yet booleans."""
    kinds = set(map(type, jax.tree_util.tree_leaves(value, lambda x: type(x) is list)))
    if np.ndarray in kinds and not keeps_numpy:
        kinds.remove(np.ndarray)
    if not all(issubclass(x, jax.Array) and not issubclass(x, jax.core.Tracer) for x in kinds):
        return takes_number and isinstance(value, float | int)
    fields = getattr(value, "__dict__", {})
    return all(getattr(fields.get(name), "dtype", "bool") == "bool" for name in _FLAGS)
