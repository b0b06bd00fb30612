"""The one way to word a user's mistake, and to raise it from compiled code."""

import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import jax
import numpy as np

from jaxagents._core.types import PyTree

_MOST = 2**31 - 1  # Compiled code counts rows and steps in int32.


def mistake(subject: str, expected: object, found: object, fix: str = "") -> str:
    """Words an error: what is at fault, what was due, what was there, and the repair."""
    return f"{subject}: expected {expected}, found {found}. {fix}".rstrip()


def warn(message: str) -> None:
    """Warns of input that is legal but nearly always a mistake, at the user's own line."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("jaxagents.", "jax.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def named_leaves(
    tree: PyTree, name: str, is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its path as a user would write it, such as `action['arm']`."""
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
        yield name + jax.tree_util.keystr(path), leaf


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is a tracer, whose value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def require_concrete(tree: PyTree, subject: str, fix: str) -> None:
    """Guards a host-only feature; `fix` names the traceable way."""
    if is_traced(tree):
        raise TypeError(mistake(f"{subject} is host only", "concrete arrays", "traced ones", fix))


def static_int(value: Any, name: str, minimum: int = 0, any_size: bool = False) -> int:
    """Returns a size or a count as a Python int. It must fit int32, unless `any_size`."""
    if type(value) is int and minimum <= value <= _MOST:
        return value
    if is_traced(value):
        fix = "It decides a shape, so make it a static argument."
        raise TypeError(mistake(name, "a Python int", "a traced value", fix))
    is_int = hasattr(value, "__index__") and np.ndim(value) == 0
    if not is_int or np.dtype(getattr(value, "dtype", type(value))).kind in "bf":
        raise TypeError(mistake(name, "an int", repr(value)))
    if operator.index(value) < minimum:
        raise ValueError(mistake(name, f"at least {minimum}", value))
    if operator.index(value) > _MOST and not any_size:
        raise ValueError(mistake(name, f"at most {_MOST}, which 32 bits can count", value))
    return operator.index(value)


def static_shape(value: Any, name: str, fix: str) -> tuple[int, ...]:
    """Returns a sequence of sizes as a tuple of Python ints."""
    if not isinstance(value, Sequence):
        raise TypeError(mistake(name, "a tuple of ints", repr(value), fix))
    return tuple(static_int(size, f"{name}[{axis}]") for axis, size in enumerate(value))


def check_choice(value: Any, name: str, choices: Any) -> None:
    """Refuses a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        raise ValueError(mistake(name, f"one of {get_args(choices)}", repr(value)))


def fail_if(condition: Any, describe: Callable[..., str], *values: Any) -> None:
    """Raises `ValueError(describe(*values))` if the scalar `condition` holds, compiled or not.

    Under a trace this costs a host callback, and JAX wraps the error in its runtime error.
    """

    def check(condition: Any, *values: Any) -> None:
        # The condition is tested again here, because `vmap` runs both branches of a `cond`.
        if condition:
            raise ValueError(describe(*(np.asarray(value) for value in values)))

    if not is_traced(condition, values):
        return check(condition, *values)
    jax.lax.cond(condition, lambda: jax.debug.callback(check, condition, *values), lambda: None)
